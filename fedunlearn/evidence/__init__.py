"""Measures what influence a model shows, and what verdict that supports. See docs/evidence.md."""
