"""Check types, measures, the baseline, drift and causes."""
