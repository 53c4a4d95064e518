"""How sure of each forget record's label a model that had never seen it would be."""

import numpy as np

from fedunlearn.data.records import Floats
from fedunlearn.evidence.observation import Observed
from fedunlearn.evidence.survey import Survey

ENOUGH_PEERS = 30
TAIL = 0.02
"""Ranks nearer to either end than this rest on too few records."""
DENIED = -10.0


def matched_margins(survey: Survey) -> Floats:
    """Give each record the log-odds that has, among unseen records, its rank among trained ones.

    Records are ranked within their class where it has enough of both. A label that must be erased
    is denied. No record's log-odds rise, and without a visible lead no ordinary record's fall.
    """
    forget = survey.forget
    trained = forget[~survey.erase] + survey.retain
    unseen = survey.unseen[~survey.unseen.records.having(survey.gone)]
    margins = np.where(survey.erase, DENIED, forget.margins)
    for label in forget.records[~survey.erase].classes if survey.has_visible_lead else []:
        peers = [side[side.labels == label] for side in (trained, unseen)]
        members, others = peers if min(map(len, peers)) >= ENOUGH_PEERS else (trained, unseen)
        rows = ~survey.erase & (forget.labels == label)
        margins[rows] = np.quantile(others.margins, _ranks(forget[rows], members))
    return np.minimum(margins, forget.margins)


def _ranks(own: Observed, members: Observed) -> Floats:
    below = np.searchsorted(np.sort(members.margins), own.margins)
    return np.clip((below + 0.5) / len(members), TAIL, 1 - TAIL)
