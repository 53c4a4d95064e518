"""FedAvg from the federation's first weights, without everything ever excluded."""

from fedunlearn.configuration import Section


class Settings(Section):
    """None: retraining is exact because it uses the federation's own settings."""
