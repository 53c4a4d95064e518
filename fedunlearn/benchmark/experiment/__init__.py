"""Grids of data sets, methods and seeds, with their tables and plots."""
