"""Running loads under Prefect, and on Dask."""
