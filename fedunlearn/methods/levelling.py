"""How `maverick` forgets ordinary records: it takes back their lead over unseen ones.

Lowering every record a little would do that too. But whoever holds the models from before and
after could then pick out all of them by their fall in log-odds, far better than after retraining.
So only as many records are moved as the lead needs.
"""

import numpy as np
import torch
from torch import Tensor

from fedunlearn.data.records import Floats, Mask, Records, one_hot
from fedunlearn.evidence.chance import errors_wide
from fedunlearn.evidence.membership import class_placements, is_visible, membership_auc
from fedunlearn.evidence.observation import observe
from fedunlearn.evidence.survey import Survey
from fedunlearn.findings import ALPHA, Interval
from fedunlearn.methods.matching import matched_margins
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.editor import Editor
from fedunlearn.models.training import log_odds

FIRST_STEP, MAX_STEP = 0.6, 3.0
"""Step lengths, in the log-odds that the moved records' labels lose on average."""
LANDING = 0.4
"""The mean placement among unseen records that the moved ones come to. It is under 0.5, since the
others keep the upper places. On validation data, 0.5 gave more away and 0.3 cost more accuracy."""
MAX_GROWTH = 4
MAX_STEPS = 10
CLOSE_ENOUGH = 0.008
MAX_ANCHORS = 256


def level(model: Classifier, editor: Editor, survey: Survey, rng: np.random.Generator) -> None:
    """Lower the records that stand out most, until the membership AUC is a retrained model's."""
    records = survey.forget.records[survey.comparable]
    unseen = survey.unseen[survey.unseen.records.having(records.classes)]

    def scored() -> tuple[Records, Floats, Records, Floats]:
        own, others = (observe(model, part).margins for part in (records, unseen.records))
        return records, own, unseen.records, others

    scores, goal = scored(), matched_margins(survey)[survey.comparable]
    start = membership_auc(*scores)
    matched = membership_auc(records, goal, unseen.records, unseen.margins)
    if not (start and matched and is_visible(start)):
        return
    placed, excess, length = class_placements(*scores), _excess(start, matched), FIRST_STEP
    moved = fewest_to_move(placed, excess)
    for _ in range(MAX_STEPS):
        # A record weighs less as it sinks, so that none is driven below all unseen ones.
        direction = _direction(model, editor, records[moved], placed[moved], survey, rng)
        editor.move(direction, length)
        before, placed = placed, class_placements(*scored())
        fallen = float(before.mean() - placed.mean())
        excess -= fallen
        # The AUC falls about in proportion to a step, so the secant says how far to go, or back.
        if excess < CLOSE_ENOUGH or not placed[moved].any():
            editor.move(direction, length * min(excess, 0) / max(fallen, CLOSE_ENOUGH))
            return
        length = min(MAX_STEP, length * excess / max(fallen, excess / MAX_GROWTH))


def fewest_to_move(placements: Floats, excess: float) -> Mask:
    """Choose the fewest records that lower the AUC by `excess` if they come to lie at `LANDING`."""
    order = np.argsort(-placements, kind="stable")
    leads = np.maximum(placements[order] - LANDING, 0) / len(placements)
    chosen = np.zeros(len(placements), bool)
    chosen[order[: np.searchsorted(np.cumsum(leads), excess) + 1]] = True
    return chosen


def _excess(auc: Interval, matched: Interval) -> float:
    """How far the AUC should fall."""
    lead, error = auc.value - 0.5, (auc.value - auc.low) / errors_wide(ALPHA)
    # Records that are easier than the retained ones would lead in a retrained model too.
    return lead - float(np.clip(matched.value - 0.5, -error / 2, min(error, lead / 3)))


def _direction(
    model: Classifier,
    editor: Editor,
    records: Records,
    weights: Floats,
    survey: Survey,
    rng: np.random.Generator,
) -> list[Tensor]:
    """Lower the records' weighted log-odds against those of other records of the same classes.

    The difference of the two gradients leaves out what a class has in common, and keeps what is
    particular to these records.
    """
    anchors = survey.anchors.records
    anchors = anchors[anchors.having(records.classes)].sample(MAX_ANCHORS, rng)
    weights = weights / weights.sum()
    shares = np.bincount(records.labels, weights)
    balance = shares[anchors.labels] / np.bincount(anchors.labels)[anchors.labels]
    own = _gradient(model, editor, records, weights)
    others = _gradient(model, editor, anchors, balance)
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
