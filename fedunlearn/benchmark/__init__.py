"""Compares methods: the centralized job, and grids of experiments."""
