"""Unlearning without a federation, as in the thesis: a general model, a gold one, and methods."""
