"""Imports `work`, and with it torch."""

from fedunlearn.flower.garbage import importing

with importing():
    from clients import work

__all__ = ["work"]
