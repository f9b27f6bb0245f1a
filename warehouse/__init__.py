"""The store: its ledger, dashboard tables and locks, and the DuckDB session."""
