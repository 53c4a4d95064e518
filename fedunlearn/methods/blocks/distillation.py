"""Distils a student from two teachers, on batches that mix forget and retained records."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedunlearn.configuration import Section
from fedunlearn.data.records import Integers, Records
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches, descend, divergence, use_batch_statistics

Batch = tuple[Integers, Integers]
"""Rows of the forget set, and retained rows."""
Teacher = Callable[[Integers, Tensor], Tensor]
"""Gives logits for some rows of its records, whose inputs come with them."""
Step = Callable[[Tensor], None]
REFRESH_RECORDS = 48


class Beta(Section):
    """The share of forget records in a batch. It starts anew each epoch."""

    first: float = Field(0.9, gt=0, le=1)
    step: float = Field(0.1, ge=0, le=1)
    last: float = Field(0.3, gt=0, le=1)
    every: int = Field(1, ge=1)

    def at(self, batch: int) -> float:
        return max(min(self.first, self.last), self.first - self.step * (batch // self.every))


def shuffled_batches(
    forget: int, retain: Integers, size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    for rows in batches(forget + len(retain), size, rng):
        yield rows[rows < forget], retain[rows[rows >= forget] - forget]


def smart_batches(
    forget: int, retain: Integers, size: int, beta: Beta, rng: np.random.Generator
) -> Iterator[Batch]:
    """Smart Batch Construction (thesis, Section 3.2.1): each forget row once, the most come first.

    Retained rows that are left fill the later batches. If they run out first, they are used again.
    """
    waiting, kept, served = rng.permutation(forget), rng.permutation(retain), 0
    for number in itertools.count():
        share = max(1, math.floor(round(size * beta.at(number), 9)))
        unwanted, waiting = waiting[:share], waiting[share:]
        count = size - len(unwanted)
        if len(unwanted) < share:  # the last of them: go on only as far as the retained rows do
            count = min(count, max(len(kept) - served, len(unwanted) * (size - share) // share))
        if not len(unwanted) and count <= 0:
            return
        yield unwanted, kept.take(np.arange(served, served + count), mode="wrap")
        served += count


class Distillation(Section):
    lr: float = Field(1e-4, ge=0)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(256, ge=2)
    temperature: float = Field(1.0, gt=0)
    batch_norm: Literal["train", "frozen"] = "train"


def teacher_of(
    model: Classifier, records: Records, task: Task, known: Tensor | None = None
) -> Teacher:
    """Make a teacher of a model. Without augmentation, its logits are computed once or `known`."""
    if task.augment:
        return torch.no_grad()(lambda _, inputs: model(inputs))
    logits = model.logits(records) if known is None else known
    return lambda rows, _: logits[model.tensor(rows)]


def distillation_loss(student: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """Return KL(teacher || student), with each record's own teacher (thesis, Section 2.1.1)."""
    return divergence(student / temperature, (teachers / temperature).softmax(dim=1))


def adam_steps(model: Classifier, lr: float) -> Step:
    return partial(descend, torch.optim.Adam(model.network.parameters(), lr, fused=True))


@dataclass(frozen=True)
class Distiller:
    """Trains a student on two teachers: one for retained records, one for the forget set."""

    student: Classifier
    task: Task
    retain: Records
    competent: Teacher
    incompetent: Teacher
    settings: Distillation
    step: Step
    refreshed: Callable[[Tensor, Tensor], Tensor] | None = None
    """The student after a BatchNorm refresh, if that must follow the forget set's teacher too."""

    def train(self, batches: Iterable[Batch], rng: np.random.Generator) -> None:
        temperature = self.settings.temperature
        for unwanted, kept in batches:
            inputs = self.task.inputs(self.task.forget[unwanted] + self.retain[kept], rng)
            x, others = inputs.split([len(unwanted), len(kept)])
            parts = (self.incompetent, unwanted, x), (self.competent, kept, others)
            teachers = torch.cat(
                [teacher(rows, part) for teacher, rows, part in parts if len(rows)]
            )
            use_batch_statistics(self.student, self.settings.batch_norm == "train", len(inputs))
            loss = distillation_loss(self.student(inputs), teachers, temperature)
            if self.refreshed and len(x):
                # An early batch has too few retained records to estimate statistics from.
                others = self.task.inputs(self.retain.sample(REFRESH_RECORDS, rng), rng)
                again = distillation_loss(
                    self.refreshed(x, others), teachers[: len(x)], temperature
                )
                loss = loss + again * len(x) / len(inputs)
            self.step(loss)
