"""Bad teaching with Similarity-Based Sampling and Smart Batch Construction (Savelli, 2024, Ch. 3).

`recipe=thesis` is the method as published. The default departs from it in these ways:

- The incompetent teacher is the original model, made only as unsure of each label as it is on
  unseen records (see `matched_margins`). An untrained teacher takes every label away, whatever a
  retrained model would say, and that costs accuracy.
- Teaching stops once the student has come down to that teacher. If the records do not measurably
  stand out from unseen ones, there is none: an edit would only point at them.
- BatchNorm is frozen, and the `PreconditionedOptimizer` takes the steps. Adam cost a federated
  model some of its accuracy, and an erased label came back after a BatchNorm refresh.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit

from fedunlearn.data.records import Floats, Integers, Records
from fedunlearn.evidence.outputs import Outputs, always_refreshed, compute_outputs, refreshed
from fedunlearn.methods.blocks.calibration import matched_margins
from fedunlearn.methods.blocks.distillation import (
    Beta,
    Distillation,
    Distiller,
    Step,
    Teacher,
    adam_steps,
    shuffled_batches,
    smart_batches,
    teacher_of,
)
from fedunlearn.methods.blocks.optimizer import close_outputs, preconditioned
from fedunlearn.methods.blocks.similarity import most_similar, with_random_remainder
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier

MIN_RETAINED = 768
MAX_PROTECTED = 1024
REST = 0.04
"""The share of its way down to the teacher that the student may leave undone."""
SLACK = 0.002
THESIS = {
    "teacher": "untrained",
    "optimizer": "adam",
    "batch-norm": "train",
    "tf": 0.2,
    "epochs": 1,
    "batch-size": 256,
}


class Settings(Distillation):
    recipe: Literal["calibrated", "thesis"] = "calibrated"
    """Only chooses the defaults of the other settings."""
    tf: float | None = Field(None, gt=0, le=1)
    """The share of the retain set in an epoch. By default, twice the size of the forget set."""
    sf: float = Field(0.3, ge=0, le=1)
    """The share of those that is chosen by similarity."""
    sbs: bool = True
    sbc: bool = True
    beta: Beta = Beta()
    teacher: Literal["matched", "untrained"] = "matched"
    optimizer: Literal["editor", "adam"] = "editor"
    step: float = Field(1.5, ge=0, le=2)
    lr: float = Field(1e-3, ge=0)
    batch_size: int = Field(128, ge=2)
    batch_norm: Literal["train", "frozen"] = "frozen"
    epochs: int = Field(20, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _with_the_recipes_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {key.replace("_", "-"): value for key, value in given.items()}
        return THESIS | given if given.get("recipe") == "thesis" else given


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    goal = matched_margins(task.triage) if settings.teacher == "matched" else None
    if goal is not None and not task.triage.erase.any() and not task.triage.has_visible_lead:
        return
    count = _retained_count(task, settings.tf)
    retain, similar, competent = _sample(task, count, settings.sf * settings.sbs, rng)
    if goal is None:
        incompetent = teacher_of(model.untrained(rng), task.forget, task)
    else:
        incompetent = _matched_teacher(task, goal)

    erases = goal is not None and task.triage.erase.any() and settings.batch_norm == "frozen"
    # Beyond 1, a step suits a loss near its least. An erasure's starts far from that.
    share = min(1.0, settings.step) if erases else settings.step
    with _steps(model, retain, settings, share, rng) as step:
        refreshed_logits = always_refreshed(model, retain, rng) if erases else None
        distiller = Distiller(
            model, task, retain, competent, incompetent, settings, step, refreshed_logits
        )
        for _ in range(settings.epochs):
            sizes = len(task.forget), with_random_remainder(similar, len(retain), count, rng)
            if settings.sbc:
                distiller.train(smart_batches(*sizes, settings.batch_size, settings.beta, rng), rng)
            else:
                distiller.train(shuffled_batches(*sizes, settings.batch_size, rng), rng)
            if goal is not None and _has_converged(model, task, goal, rng):
                break
    if goal is not None:
        close_outputs(model, task.triage.removed_classes)


@contextmanager
def _steps(
    model: Classifier, retain: Records, settings: Settings, share: float, rng: np.random.Generator
) -> Iterator[Step]:
    if settings.optimizer == "adam":
        yield adam_steps(model, settings.lr)
        return
    with preconditioned(model, retain.sample(MAX_PROTECTED, rng)) as optimizer:
        yield lambda loss: optimizer.step(loss, share)


def _retained_count(task: Task, tf: float | None) -> int:
    if tf is None:
        return min(len(task.anchors), max(MIN_RETAINED, 2 * len(task.forget)))
    return max(1, round(tf * len(task.anchors)))


def _sample(
    task: Task, count: int, sf: float, rng: np.random.Generator
) -> tuple[Records, Integers, Teacher]:
    """Return the records to draw from, the rows that SBS chose, and the competent teacher."""
    model = task.original
    if not sf:
        retain = task.anchors.sample(count, rng)
        return retain, np.empty(0, np.int64), teacher_of(model, retain, task)
    # The one pass that gives the features gives the teacher's outputs too.
    kept, unwanted = compute_outputs(model, task.anchors), compute_outputs(model, task.forget)
    similar = most_similar(
        model.tensor(kept.features), model.tensor(unwanted.features), k=round(sf * count)
    )
    return task.anchors, similar, teacher_of(model, task.anchors, task, model.tensor(kept.logits))


def _matched_teacher(task: Task, goal: Floats) -> Teacher:
    model, forget = task.original, task.triage.forget
    shifts = np.zeros_like(forget.logits)
    shifts[np.arange(len(forget)), forget.labels] = goal - forget.margins
    original = teacher_of(model, task.forget, task, model.tensor(forget.logits))
    return lambda rows, inputs: original(rows, inputs) + model.tensor(shifts[rows])


def _has_converged(model: Classifier, task: Task, goal: Floats, rng: np.random.Generator) -> bool:
    """Compare the labels' mean probability with the teacher's. An erased label must be gone."""
    now, triage = compute_outputs(model, task.forget), task.triage
    before, after, wanted = (
        expit(margins[~triage.erase]) for margins in (triage.forget.margins, now.margins, goal)
    )
    if np.sum(after - wanted) > np.sum(REST * (before - wanted) + SLACK):
        return False

    def is_erased(erased: Outputs) -> bool:
        return bool(expit(erased.margins).mean() <= SLACK)

    return not triage.erase.any() or (
        is_erased(now[triage.erase])
        and is_erased(
            compute_outputs(refreshed(model, triage.remaining, rng), task.forget[triage.erase])
        )
    )
