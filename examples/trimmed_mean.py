"""A strategy from outside the package: Flower's trimmed mean, which outvotes a bad site.

From this folder: fedunlearn train runs/trimmed --strategy trimmed_mean:strategy
"""

from flwr.serverapp.strategy import FedTrimmedAvg, Strategy


def strategy() -> Strategy:
    return FedTrimmedAvg(beta=0.34)
