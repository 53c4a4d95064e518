"""Imports `handlers`, and with it torch."""

from fedunlearn.flower.memory import importing

with importing():
    from clients import handlers

__all__ = ["handlers"]
