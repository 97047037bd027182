"""Upstream's modules that are run with `python -m`. Its other paths here are in `paths`."""
