"""Maverick (Ong and Chan, MICCAI 2025), calibrated so that it forgets, and needs no tuning.

The idea is the paper's: on the requester alone, pull f(x) toward f(x + delta). The departures:

- The target is the original model's, frozen, with the label masked out. Noise alone fails when it
  maps to the very label that is to go.
- BatchNorm is frozen, and the label must also stay away once its statistics are estimated anew.
- Other images anchor the model, in the loss and in the direction of each step (see `Editor`).
- Only a class or a shared trait is erased. Ordinary records are brought level with unseen ones.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.data.records import Records
from fedunlearn.evidence.observation import Observed, observe
from fedunlearn.evidence.refresh import always_refreshed
from fedunlearn.evidence.survey import Survey
from fedunlearn.methods.levelling import level
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.editor import Editor, close_outputs, editing
from fedunlearn.training import divergence, log_odds

SIGMAS = (0.5, 0.25, 0.1, 0.05)
MOST_PROTECTED = 512
MOST_POOLED = 2048
MOST_CHECKED = 256
AIM = -4.0
"""The label's log-odds that a step aims for."""


class Settings(Section):
    step: float = Field(0.6, ge=0, le=2)
    """The share of the loss that each step sets out to remove (Polyak's step size)."""
    most_steps: int = Field(40, ge=1)
    batch_size: int = Field(32, ge=1)
    anchors: int = Field(64, ge=2)
    anchor_weight: float = Field(20, ge=0)
    target_weight: float = Field(0.3, ge=0)
    sigma: float | None = Field(None, ge=0)
    draws: int = Field(2, ge=1)


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    survey = task.survey
    ordinary = survey.forget.records[~survey.erase]
    anchors = survey.others
    if len(anchors) < 2 and survey.erase.any():
        raise ValueError("too few images remain to anchor the model on; use retrain")
    protected = (survey.anchors.records + ordinary.sample(MOST_POOLED, rng)) or anchors.records
    with editing(model, protected.sample(MOST_PROTECTED, rng)) as editor:
        if survey.erase.any():
            _erase(model, editor, survey, anchors, settings, rng)
        if len(ordinary) and settings.step:
            level(model, editor, survey, rng)
    close_outputs(model, survey.leaving)


def _erase(
    model: Classifier,
    editor: Editor,
    survey: Survey,
    anchors: Observed,
    settings: Settings,
    rng: np.random.Generator,
) -> None:
    examples = survey.reference.records[survey.reference.records.having(survey.leaving)]
    records = survey.forget.records[survey.erase] + examples
    records = records.sample(len(records), rng)
    # A quarter is never stepped on, so it loses its label only if new images would as well.
    worked = records[min(len(records) // 4, MOST_CHECKED // 2) :]
    original, twin = model.copy(), always_refreshed(model, anchors.records, rng)
    sigma = _calibrate_sigma(original, anchors, rng) if settings.sigma is None else settings.sigma
    # A trait needs a margin against later rounds. A class has one: its output is closed.
    enough = -1.0 if survey.of_trait.any() else 0.0

    for _ in range(settings.most_steps):
        batch = worked.sample(settings.batch_size, rng)
        kept = anchors[rng.permutation(len(anchors))[: settings.anchors]]
        x, others = model.inputs(batch.images), model.inputs(kept.records.images)
        banned = _banned(model, batch, survey.gone)
        logits, anchored = model(torch.cat([x, others])).split([len(x), len(others)])
        odds = torch.cat([log_odds(z, batch.labels, banned) for z in (logits, twin(x, others))])
        if odds.max() < enough and _is_erased(model, records[:MOST_CHECKED], enough):
            return

        target = _noisy_target(original, x, banned, sigma, settings.draws, rng)
        before = model.tensor(kept.logits).float()
        before[:, survey.leaving] = -torch.inf
        loss = (
            functional.softplus(odds - AIM).mean()
            + settings.target_weight * divergence(logits, target)
            + settings.anchor_weight * divergence(anchored, before.softmax(dim=1))
        )
        editor.lower(loss, settings.step)


def _calibrate_sigma(model: Classifier, anchors: Observed, rng: np.random.Generator) -> float:
    """Find the most noise, in the paper's range, that leaves what an image shows recognisable."""
    sample = anchors[rng.permutation(len(anchors))[:64]]
    x = model.inputs(sample.records.images)
    for sigma in SIGMAS:
        with torch.no_grad():
            noisy = model(_perturbed(model, x, sigma, rng)).argmax(dim=1).cpu().numpy()
        if np.mean(noisy == sample.predictions) >= 0.75:
            break
    return sigma


def _perturbed(model: Classifier, x: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    return x + sigma * model.tensor(rng.standard_normal(tuple(x.shape), np.float32))


@torch.no_grad()
def _noisy_target(
    model: Classifier, x: Tensor, banned: Tensor, sigma: float, draws: int, rng: np.random.Generator
) -> Tensor:
    noisy = (model(_perturbed(model, x, sigma, rng)) for _ in range(draws))
    return torch.stack([z.masked_fill(banned, -torch.inf).softmax(dim=1) for z in noisy]).mean(
        dim=0
    )


def _banned(model: Classifier, batch: Records, gone: list[int]) -> Tensor:
    banned = np.eye(model.classes, dtype=bool)[batch.labels]
    banned[:, gone] = True
    if banned.all(axis=1).any():
        raise ValueError("no other class remains to give these records; use retrain")
    return model.tensor(banned)


def _is_erased(model: Classifier, records: Records, enough: float) -> bool:
    """An unsure model can still give a label whose odds are below even, so both are looked at."""
    seen = observe(model, records)
    return bool(np.mean(seen.margins > enough) < 0.005 and seen.correct.mean() < 0.05)
