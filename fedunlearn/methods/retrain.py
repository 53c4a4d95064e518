"""Trains again from the federation's first weights, without everything ever excluded."""

from fedunlearn.configuration import Section


class Settings(Section):
    """Has no keys: retraining is exact because it uses the federation's own settings."""
