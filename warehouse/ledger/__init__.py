"""The SQLite record of loads, decisions and measurements."""
