"""Held loads and their evidence, decisions on them, and alerts."""
