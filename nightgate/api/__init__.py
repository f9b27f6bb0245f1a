"""The Python API: `Gate` and `judge`."""
