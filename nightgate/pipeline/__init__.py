"""Plan loads and take each through its steps, with no Prefect import."""
