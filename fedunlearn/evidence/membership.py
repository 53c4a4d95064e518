"""The two-sided membership test: do these records' losses look like those of unseen records?"""

import numpy as np
from scipy.stats import norm, t

from fedunlearn.data.records import Floats, Records
from fedunlearn.evidence.findings import LEVEL, Interval
from fedunlearn.request import FEW


def placements(records: Records, scores: Floats, unseen: Records, unseen_scores: Floats) -> Floats:
    """For each record, the share of unseen records of its class that score lower."""
    placed = np.empty(len(records))
    for label in np.unique(records.labels):
        own, peers = records.labels == label, np.sort(unseen_scores[unseen.labels == label])
        below, not_above = (np.searchsorted(peers, scores[own], side) for side in ("left", "right"))
        placed[own] = (below + not_above) / (2 * len(peers))
    return placed


def membership_auc(
    records: Records, scores: Floats, unseen: Records, unseen_scores: Floats
) -> Interval | None:
    """Return the class-matched AUC, or `None` if there are too few patients to judge.

    Higher scores mean "member". 0.5 is what unseen records get. One patient's records are alike,
    so the interval counts patients, not records. Every label must occur in `unseen`.
    """
    _, patient_of = np.unique(records.patients, return_inverse=True)
    patients = patient_of.max(initial=-1) + 1
    if patients < FEW:
        return None
    placed = placements(records, scores, unseen, unseen_scores)
    auc = float(placed.mean())

    by_patient = np.bincount(patient_of, placed - auc)
    own_variance = np.sum(by_patient**2) / len(placed) ** 2 * patients / (patients - 1)
    labels, counts = np.unique(records.labels, return_counts=True)
    peers = np.bincount(unseen.labels)[labels]
    unseen_variance = np.sum((counts / len(placed)) ** 2 / (12 * peers))
    reach = np.sqrt(
        t.isf(LEVEL / 2, patients - 1) ** 2 * own_variance
        + norm.isf(LEVEL / 2) ** 2 * unseen_variance
    )
    return Interval(value=auc, low=max(0.0, auc - reach), high=min(1.0, auc + reach))
