"""How `maverick` forgets ordinary records: it takes back their lead over unseen ones."""

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Floats, Records, one_hot
from fedunlearn.evidence.chance import errors_wide
from fedunlearn.evidence.findings import LEVEL, Interval
from fedunlearn.evidence.membership import membership_auc
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.survey import Survey
from fedunlearn.methods.matching import matched_margins
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.editor import Editor
from fedunlearn.training import log_odds

SHORTEST, FIRST, LONGEST = 0.1, 0.6, 12.0
"""Step lengths, in the log-odds that the records' labels lose on average."""
MOST_TRIES = 6
CLOSE_ENOUGH = 0.008
MOST_ANCHORS = 256
MOST_MEASURED = 1024


def level(model: Classifier, editor: Editor, survey: Survey, rng: np.random.Generator) -> None:
    """Take one step, and let it grow until the membership AUC is a retrained model's."""
    direction = _direction(model, editor, survey, rng)
    rows = rng.permutation(np.flatnonzero(survey.comparable))[:MOST_MEASURED]
    judged = survey.forget[rows]
    unseen = survey.unseen[survey.unseen.records.having(set(judged.labels))]

    def auc(margins: Floats, others: Observed = unseen) -> Interval | None:
        return membership_auc(judged.records, margins, others.records, others.margins)

    def auc_now() -> Interval | None:
        return auc(observe(model, judged.records).margins, observe(model, unseen.records))

    start = auc_now() if survey.erase.any() else auc(judged.margins)
    matched = auc(matched_margins(survey)[rows])
    wanted = _excess(start, matched) if start and matched else 0.0
    if start is None or wanted <= CLOSE_ENOUGH:
        return
    length, better, misses = 0.0, FIRST, dict[float, float]()
    while len(misses) < MOST_TRIES and better not in misses:
        editor.move(direction, better - length)
        length, fallen = better, start.value - (auc_now() or start).value
        misses[length] = abs(fallen - wanted)
        if misses[length] >= CLOSE_ENOUGH:
            # The AUC falls about in proportion to the step, so the secant says how far to go.
            better = float(np.clip(length * wanted / max(fallen, wanted / 3), SHORTEST, LONGEST))
    editor.move(direction, min(misses, key=misses.__getitem__) - length)


def _excess(auc: Interval, matched: Interval) -> float:
    """How far the AUC should fall. Chasing a lead that may be chance would overshoot."""
    lead, error = auc.value - 0.5, (auc.value - auc.low) / errors_wide(LEVEL)
    if auc.low <= 0.5:
        return lead - 1.5 * error
    # Records that are easier than the retained ones would lead in a retrained model too.
    return lead - float(np.clip(matched.value - 0.5, -error / 2, min(error, lead / 3)))


def _direction(
    model: Classifier, editor: Editor, survey: Survey, rng: np.random.Generator
) -> list[Tensor]:
    """Lower the records' log-odds against those of other records of the same classes.

    The difference of the two gradients leaves out what a class has in common, and keeps what is
    particular to these records.
    """
    records = survey.forget.records[~survey.erase]
    anchors = survey.anchors.records
    anchors = anchors[anchors.having(set(records.labels))].sample(MOST_ANCHORS, rng)
    shares = np.bincount(records.labels) / len(records)
    weights = shares[anchors.labels] / np.bincount(anchors.labels)[anchors.labels]
    own = _gradient(model, editor, records, np.full(len(records), 1 / len(records)))
    others = _gradient(model, editor, anchors, weights)
    return editor.direction([a - b for a, b in zip(own, others, strict=True)])


def _gradient(model: Classifier, editor: Editor, records: Records, weights: Floats) -> list[Tensor]:
    """Return the gradient of the weighted sum of the records' log-odds."""
    total = [torch.zeros_like(weight) for weight in editor.weights]
    for rows in model.slices(records):
        logits = model(model.inputs(records[rows].images))
        own = model.tensor(one_hot(records.labels[rows], logits.shape[1]))
        odds = log_odds(logits, records.labels[rows], own)
        gradient = editor.gradient(odds @ model.tensor(weights[rows]).float())
        total = [a + b for a, b in zip(total, gradient, strict=True)]
    return total
