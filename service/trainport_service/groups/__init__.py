"""Comparisons and sweeps. `life` is the place to begin."""
