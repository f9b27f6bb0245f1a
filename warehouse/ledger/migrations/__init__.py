"""The upgrade of a store from an earlier format. No other package reads those formats."""
