"""Learning a suite from past loads."""
