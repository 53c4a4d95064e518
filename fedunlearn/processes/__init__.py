"""Starts Flower's programs so that they call nobody and outlive nothing, and follows a run."""
