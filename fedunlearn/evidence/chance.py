"""Tail probabilities, from `scipy.special`: importing `scipy.stats` would slow every request."""

import numpy as np
from scipy.special import bdtrc, betaln, ndtri, stdtrit


def at_least(hits: int, trials: int, chance: float) -> float:
    """The chance of so many hits, or more."""
    return float(bdtrc(hits - 1, trials, chance)) if hits > 0 else 1.0


def at_least_drawn(hits: int, drawn: int, wanted: int, among: int) -> float:
    """The same when drawing without replacement: Fisher's exact test."""
    more = np.arange(max(hits, drawn + wanted - among), min(drawn, wanted) + 1)
    ways = _log_choices(wanted, more) + _log_choices(among - wanted, drawn - more)
    return float(np.exp(ways - _log_choices(among, np.array(drawn))).sum())


def errors_wide(level: float, freedom: int | None = None) -> float:
    """Half a two-sided interval, in standard errors: Student's, or else the normal one."""
    return float(-ndtri(level / 2) if freedom is None else -stdtrit(freedom, level / 2))


def _log_choices(count: int, chosen: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(count + 1) - betaln(count - chosen + 1, chosen + 1))
