"""Measurements: `python -m genloop.bench`."""
