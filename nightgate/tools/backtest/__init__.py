"""Backtests and drills."""
