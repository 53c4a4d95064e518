"""How `maverick` forgets ordinary records: it takes back their lead over unseen ones."""

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Floats, Records
from fedunlearn.evidence.chance import errors_wide
from fedunlearn.evidence.findings import LEVEL, Interval
from fedunlearn.evidence.membership import membership_auc
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.survey import Survey
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.editor import Editor
from fedunlearn.training import log_odds

SHORTEST, FIRST, LONGEST = 0.1, 0.6, 6.0
"""Step lengths, in the log-odds that the records' labels lose on average."""
MOST_TRIES = 5
CLOSE_ENOUGH = 0.008
MOST_ANCHORS = 256
MOST_MEASURED = 1024


def level(model: Classifier, editor: Editor, survey: Survey, rng: np.random.Generator) -> None:
    """Lower the records' log-odds against those of other records of the same classes.

    The difference of the two gradients leaves out what a class has in common, and keeps what is
    particular to these records. The step grows until their membership AUC is near 0.5. If their
    lead cannot be measured, it stays short: a long one would only make them stand out.
    """
    records = survey.forget.records[~survey.erase]
    anchors = survey.anchors.records
    anchors = anchors[anchors.having(set(records.labels))].sample(MOST_ANCHORS, rng)
    shares = np.bincount(records.labels) / len(records)
    weights = shares[anchors.labels] / np.bincount(anchors.labels)[anchors.labels]
    own = _gradient(model, editor, records, np.full(len(records), 1 / len(records)))
    others = _gradient(model, editor, anchors, weights)
    direction = editor.direction([a - b for a, b in zip(own, others, strict=True)])

    judged = survey.forget[survey.comparable]
    judged = judged[rng.permutation(len(judged))[:MOST_MEASURED]]
    unseen = survey.unseen[survey.unseen.records.having(set(judged.labels))]
    start = _auc(judged, unseen)
    wanted = _excess(start) if start else 0.0
    length = FIRST if wanted > CLOSE_ENOUGH else SHORTEST
    editor.move(direction, length)
    if start is None or wanted <= CLOSE_ENOUGH:
        return
    for _ in range(MOST_TRIES):
        now = _auc(observe(model, judged.records), observe(model, unseen.records)) or start
        fallen = start.value - now.value
        # The AUC falls about in proportion to the step, so the secant says how far to go.
        better = float(np.clip(length * wanted / max(fallen, wanted / 3), SHORTEST, LONGEST))
        if abs(fallen - wanted) < CLOSE_ENOUGH or better == length:
            break
        editor.move(direction, better - length)
        length = better


def _auc(own: Observed, unseen: Observed) -> Interval | None:
    return membership_auc(own.records, own.margins, unseen.records, unseen.margins)


def _excess(auc: Interval) -> float:
    """How far the AUC should fall. Chasing the part that may be chance would overshoot."""
    lead, error = auc.value - 0.5, (auc.value - auc.low) / errors_wide(LEVEL)
    return float(lead - (min(error, lead / 3) if auc.low > 0.5 else 1.5 * error))


def _gradient(model: Classifier, editor: Editor, records: Records, weights: Floats) -> list[Tensor]:
    """Return the gradient of the weighted sum of the records' log-odds."""
    total = [torch.zeros_like(weight) for weight in editor.weights]
    for rows in model.slices(records):
        logits = model(model.inputs(records[rows].images))
        own = model.tensor(np.eye(logits.shape[1], dtype=bool)[records.labels[rows]])
        odds = log_odds(logits, records.labels[rows], own)
        gradient = editor.gradient(odds @ model.tensor(weights[rows]).float())
        total = [a + b for a, b in zip(total, gradient, strict=True)]
    return total
