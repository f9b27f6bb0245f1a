"""Detectors, which compare a load's profile with its baseline."""
