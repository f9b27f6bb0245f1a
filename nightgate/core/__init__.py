"""Errors, records, the column schema, schedules, SQL quoting and formatting."""

from contextlib import suppress

# Import sqlite3 first: some builds need a newer libstdc++ than the one PyArrow or DuckDB loads.
# If it fails, commands that do not open the store still work.
with suppress(ImportError):
    import sqlite3  # noqa: F401
