"""Maverick (Ong and Chan, MICCAI 2025), calibrated so that it forgets, and needs no tuning.

The idea is the paper's: on the requester alone, pull f(x) toward f(x + delta). The departures:

- The target is the original model's, frozen, with the label masked out. Noise alone fails when it
  maps to the very label that is to go.
- The noise is put on a counterfactual of x, and x's features are pulled toward its features too.
  Otherwise a trigger is only redirected to another label, and a class stays in the features.
- BatchNorm is frozen, and the label must also stay away once its statistics are estimated anew.
- Other images anchor the model: in the loss, and through the `PreconditionedOptimizer`.
- Only a class or a trigger is erased. Ordinary records are calibrated to look like unseen ones,
  if they measurably stand out. If not, an edit would gain nothing and would point at them.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.data.records import Records
from fedunlearn.evidence.outputs import always_refreshed, compute_outputs, features_and_logits
from fedunlearn.evidence.triage import Triage
from fedunlearn.methods.blocks.calibration import calibrate
from fedunlearn.methods.blocks.counterfactuals import (
    Counterfactuals,
    banned_labels,
    calibrate_sigma,
    make_counterfactuals,
    noisy_targets,
)
from fedunlearn.methods.blocks.optimizer import (
    PreconditionedOptimizer,
    close_outputs,
    preconditioned,
)
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import divergence, log_odds

MAX_PROTECTED = 512
MAX_POOLED = 2048
MAX_CHECKED = 256
MAX_ERASED = 1024
CLASS_AIM, TRIGGER_AIM = -4.0, -8.0
"""The label's log-odds that a step aims for. Later rounds undo part of a trigger's fall."""
Change = Literal["masking", "stand-ins", "refresh", "anchors", "covariance", "closing", "sorting"]


class Settings(Section):
    step: float = Field(0.6, ge=0, le=2)
    """The share of the loss that each step sets out to remove (Polyak's step size)."""
    most_steps: int = Field(40, ge=1)
    batch_size: int = Field(32, ge=1)
    anchors: int = Field(64, ge=2)
    least_steps: int = Field(12, ge=0)
    """A label goes in a few steps. The features take this many to follow."""
    anchor_weight: float = Field(20, ge=0)
    target_weight: float = Field(1, ge=0)
    feature_weight: float = Field(1, ge=0)
    sigma: float | None = Field(None, ge=0)
    draws: int = Field(2, ge=1)
    without: Change | None = None
    """Takes one of the changes back, for an ablation."""


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    triage = task.triage
    if settings.without == "sorting":
        triage = replace(triage, of_trigger=~triage.of_class)
    if not triage.erase.any() and not triage.has_visible_lead:
        return
    ordinary = triage.forget.records[~triage.erase]
    if len(triage.others) < 2 and triage.erase.any():
        raise ValueError("it needs at least two retained or reference images")
    protected = triage.anchors.records + ordinary.sample(MAX_POOLED, rng)
    protected = (protected or triage.others.records).sample(MAX_PROTECTED, rng)
    if settings.without == "covariance":
        protected = protected[:0]
    with preconditioned(model, protected, lasting=bool(triage.of_trigger.any())) as optimizer:
        if triage.erase.any():
            _erase(model, optimizer, triage, settings, rng)
        if triage.has_visible_lead and settings.step:
            calibrate(model, optimizer, triage, rng)
    if settings.without != "closing":
        close_outputs(model, triage.removed_classes)


def _erase(
    model: Classifier,
    optimizer: PreconditionedOptimizer,
    triage: Triage,
    settings: Settings,
    rng: np.random.Generator,
) -> None:
    examples = triage.reference[triage.reference.records.having(triage.removed_classes)]
    seen, anchors, without = triage.forget[triage.erase] + examples, triage.others, settings.without
    seen = seen[rng.permutation(len(seen))[:MAX_ERASED]]
    # A quarter is never stepped on, so it loses its label only if new images would as well.
    worked = seen[min(len(seen) // 4, MAX_CHECKED // 2) :]
    clean_images = anchors[~anchors.records.having(seen.records.classes)] or anchors
    original, refreshed_logits = model.copy(), always_refreshed(model, anchors.records, rng)
    counterfactuals = Counterfactuals(worked.records, {})
    if without != "stand-ins":
        counterfactuals = make_counterfactuals(
            original, worked, clean_images, triage.absent_classes, rng
        )
    sigma = calibrate_sigma(original, anchors, rng) if settings.sigma is None else settings.sigma
    scale = max(float(anchors.features.var(axis=0).sum()), 1e-12)
    # A trigger needs a margin against later rounds. A class has one: its output is closed.
    threshold, aim = (-1.0, TRIGGER_AIM) if triage.of_trigger.any() else (0.0, CLASS_AIM)
    steps_on_target = 0
    for step in range(settings.most_steps):
        rows = rng.permutation(len(worked))[: settings.batch_size]
        batch = worked.records[rows]
        kept = anchors[rng.permutation(len(anchors))[: settings.anchors]]
        sources, targets = counterfactuals.paired(batch, rows, clean_images.records, rng)
        x, others = model.inputs(sources.images), model.inputs(kept.records.images)
        features, logits = features_and_logits(model, torch.cat([x, others]))
        banned, own = banned_labels(model, sources, triage.absent_classes), slice(len(batch))
        again = logits[own] if without == "refresh" else refreshed_logits(x[own], others)
        odds = torch.cat([log_odds(z, batch.labels, banned[own]) for z in (logits[own], again)])
        may_stop = step >= settings.least_steps and odds.max() < threshold
        if may_stop and _is_erased(model, seen.records[:MAX_CHECKED], threshold):
            return
        if without == "masking":
            banned = torch.zeros_like(banned)
        wanted, target = noisy_targets(original, targets, banned, sigma, settings.draws, rng)
        before = model.tensor(kept.logits).float()
        before[:, triage.removed_classes] = -torch.inf
        gaps = (features - torch.cat([wanted, model.tensor(kept.features)])).square().sum(dim=1)
        apart, moved, margin = torch.zeros(3, device=gaps.device)
        if without != "stand-ins":
            apart = gaps[: len(x)].mean()
        if without != "anchors":
            apart = apart + gaps[len(x) :].mean()
            moved = divergence(logits[len(x) :], before.softmax(dim=1))
        if without != "masking":
            margin = functional.softplus(odds - aim).mean()
        loss = (
            margin
            + settings.target_weight * divergence(logits[: len(x)], target)
            + settings.feature_weight * apart / scale
            + settings.anchor_weight * moved
        )
        # Part of the loss cannot be removed, so near the end a full step would overshoot.
        steps_on_target += bool(odds.max() < threshold)
        optimizer.step(loss, settings.step / (1 + steps_on_target / 2))


def _is_erased(model: Classifier, records: Records, threshold: float) -> bool:
    """Whether the records have low odds and are misclassified; an unsure model needs both tests."""
    seen = compute_outputs(model, records)
    return bool(np.mean(seen.margins > threshold) < 0.005 and seen.correct.mean() < 0.05)
