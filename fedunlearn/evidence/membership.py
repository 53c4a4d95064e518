"""The two-sided membership test: do these records score like unseen records of their classes?"""

from dataclasses import replace

import numpy as np

from fedunlearn.data.records import Floats, Records
from fedunlearn.evidence.estimate import Estimate
from fedunlearn.findings import Interval
from fedunlearn.request import MIN_REPORTABLE


def can_be_judged(records: Records) -> bool:
    return len(np.unique(records.patients)) >= MIN_REPORTABLE


def class_placements(
    records: Records, scores: Floats, unseen: Records, unseen_scores: Floats
) -> Floats:
    """For each record, the share of its class's unseen ones below it. The AUC is their mean."""
    placed = np.empty(len(records))
    for label in np.unique(records.labels):
        own = records.labels == label
        placed[own] = _placements(scores[own], unseen_scores[unseen.labels == label])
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
        theirs = _placements(unseen_scores[peers], scores[own])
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
    low, high = max(0.0, auc.value - auc.reach), min(1.0, auc.value + auc.reach)
    return Interval(value=auc.value, low=low, high=high)


def is_visible(auc: Interval) -> bool:
    """Whether records measurably stand out from unseen ones by their low loss."""
    return auc.low > 0.5


def _placements(scores: Floats, others: Floats) -> Floats:
    """For each score, the share of `others` below it; a tie counts half."""
    below, not_above = (np.searchsorted(np.sort(others), scores, s) for s in ("left", "right"))
    shares: Floats = (below + not_above) / (2 * len(others))
    return shares
