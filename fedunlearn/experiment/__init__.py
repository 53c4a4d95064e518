"""Grids of runs, described in YAML, with cached models and tables of results."""
