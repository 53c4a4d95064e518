"""Tail probabilities, paired estimates, and the class-matched membership AUC.

They are built on `scipy.special`: importing `scipy.stats` would slow every request.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import bdtrc, betaln, ndtri, stdtrit

from fedunlearn.data.records import Floats, Integers, Records
from fedunlearn.evidence.metrics import placements
from fedunlearn.findings import ALPHA, Interval
from fedunlearn.request import MIN_REPORTABLE


def binom_sf(hits: int, trials: int, probability: float) -> float:
    """Return P(X >= hits) for a binomial X. SciPy's `binom.sf` would take `hits - 1`."""
    return float(bdtrc(hits - 1, trials, probability)) if hits > 0 else 1.0


def hypergeom_sf(hits: int, drawn: int, wanted: int, among: int) -> float:
    """Return P(X >= hits) when drawing without replacement: Fisher's exact test."""
    more = np.arange(max(hits, drawn + wanted - among), min(drawn, wanted) + 1)
    ways = _log_choices(wanted, more) + _log_choices(among - wanted, drawn - more)
    return float(np.exp(ways - _log_choices(among, np.array(drawn))).sum())


def critical_value(alpha: float, degrees: int | None = None) -> float:
    """Return the two-sided critical value: Student's, or without `degrees` the normal one."""
    return float(-ndtri(alpha / 2) if degrees is None else -stdtrit(degrees, alpha / 2))


def _log_choices(count: int, chosen: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(count + 1) - betaln(count - chosen + 1, chosen + 1))


@dataclass(frozen=True)
class Estimate:
    """A mean with its error terms, so that two models can be compared record by record."""

    value: float
    patients: Floats
    """What each patient adds to the error. One patient's records are alike, so they count once."""
    unseen: Floats = field(default_factory=lambda: np.zeros(0))
    """What each unseen record adds, for a figure that is measured against them."""

    @classmethod
    def mean_of(cls, values: Floats, patients: Integers) -> Self:
        _, groups = np.unique(patients, return_inverse=True)
        if groups.max() + 1 < MIN_REPORTABLE:
            groups = np.arange(len(values))
        value = float(values.mean())
        return cls(value, np.bincount(groups, values - value) / len(values))

    def __sub__(self, other: Self) -> Self:
        parts = self.patients - other.patients, self.unseen - other.unseen
        return type(self)(self.value - other.value, *parts)

    @property
    def half_width(self) -> float:
        """Half the width of the two-sided interval at `ALPHA`."""
        count = len(self.patients)
        own = critical_value(ALPHA, count - 1) ** 2 * np.sum(self.patients**2) * count / (count - 1)
        return float(np.sqrt(own + critical_value(ALPHA) ** 2 * np.sum(self.unseen**2)))


def can_be_judged(records: Records) -> bool:
    return len(np.unique(records.patients)) >= MIN_REPORTABLE


def class_placements(
    records: Records, scores: Floats, unseen: Records, unseen_scores: Floats
) -> Floats:
    """Return each record's placement among its class's unseen ones. Their mean is the AUC."""
    placed = np.empty(len(records))
    for label in np.unique(records.labels):
        own = records.labels == label
        placed[own] = placements(scores[own], unseen_scores[unseen.labels == label])
    return placed


def auc_estimate(
    records: Records, scores: Floats, unseen: Records, unseen_scores: Floats
) -> Estimate:
    """Return the class-matched AUC, with DeLong's error terms. Higher scores mean "member".

    Every label must occur in `unseen`.
    """
    placed, errors = class_placements(records, scores, unseen, unseen_scores), np.zeros(len(unseen))
    for label in np.unique(records.labels):
        own, peers = records.labels == label, unseen.labels == label
        theirs = placements(unseen_scores[peers], scores[own])
        errors[peers] = (theirs - theirs.mean()) * own.mean() / max(1, peers.sum() - 0.5)
    return replace(Estimate.mean_of(placed, records.patients), unseen=errors)


def membership_auc(
    records: Records, scores: Floats, unseen: Records, unseen_scores: Floats
) -> Interval | None:
    """Return the AUC with its interval, or `None` if there are too few patients to judge."""
    if not can_be_judged(records):
        return None
    labels, counts = np.unique(records.labels, return_counts=True)
    # A rare class has too few unseen records to show their spread. If nothing tells the two sides
    # apart, it is known: their ranks are uniform, with variance 1/12.
    errors = counts / len(records) / np.sqrt(12 * np.bincount(unseen.labels)[labels])
    auc = replace(auc_estimate(records, scores, unseen, unseen_scores), unseen=errors)
    low, high = max(0.0, auc.value - auc.half_width), min(1.0, auc.value + auc.half_width)
    return Interval(value=auc.value, low=low, high=high)


def is_visible(auc: Interval) -> bool:
    """Whether records measurably stand out from unseen ones by their low loss."""
    return auc.low > 0.5
