"""Load profiles, and the detectors that compare them with a baseline."""
