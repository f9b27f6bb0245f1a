"""Importers, learning, backtests and validation."""
