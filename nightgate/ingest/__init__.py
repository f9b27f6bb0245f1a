"""Fetch exports, read them, and stage their typed rows."""
