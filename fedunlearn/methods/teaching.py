"""A student that follows a competent teacher on retained records, and another on the forget set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedunlearn.configuration import Section
from fedunlearn.data.records import Integers, Records
from fedunlearn.methods.batching import Batch
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend, divergence, use_batch_statistics

Teacher = Callable[[Integers, Tensor], Tensor]
"""Gives logits for some rows of its records, whose inputs come with them."""
Step = Callable[[Tensor], None]
FOR_STATISTICS = 48


class Teaching(Section):
    lr: float = Field(1e-4, ge=0)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(256, ge=2)
    temperature: float = Field(1.0, gt=0)
    batch_norm: Literal["train", "frozen"] = "train"


def teacher_of(
    model: Classifier, records: Records, task: Task, known: Tensor | None = None
) -> Teacher:
    """Its outputs are computed once, or are `known`, unless augmentation changes them."""
    if task.augment:
        return torch.no_grad()(lambda _, inputs: model(inputs))
    logits = model.logits(records) if known is None else known
    return lambda rows, _: logits[model.tensor(rows)]


def teaching_loss(student: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """The loss of Section 2.1.1: KL(teacher || student), with each record's own teacher."""
    return divergence(student / temperature, (teachers / temperature).softmax(dim=1))


def adam_steps(model: Classifier, lr: float) -> Step:
    return partial(descend, torch.optim.Adam(model.network.parameters(), lr, fused=True))


@dataclass(frozen=True)
class Lesson:
    student: Classifier
    task: Task
    retain: Records
    competent: Teacher
    incompetent: Teacher
    settings: Teaching
    step: Step
    refreshed: Callable[[Tensor, Tensor], Tensor] | None = None
    """The student after a BatchNorm refresh, if that must learn the forget set's lesson too."""

    def teach(self, batches: Iterable[Batch], rng: np.random.Generator) -> None:
        temperature = self.settings.temperature
        for unwanted, kept in batches:
            inputs = self.task.inputs(self.task.forget[unwanted] + self.retain[kept], rng)
            x, others = inputs.split([len(unwanted), len(kept)])
            parts = (self.incompetent, unwanted, x), (self.competent, kept, others)
            teachers = torch.cat(
                [teacher(rows, part) for teacher, rows, part in parts if len(rows)]
            )
            use_batch_statistics(self.student, self.settings.batch_norm == "train", len(inputs))
            loss = teaching_loss(self.student(inputs), teachers, temperature)
            if self.refreshed and len(x):
                # An early batch has too few retained records to estimate statistics from.
                others = self.task.inputs(self.retain.sample(FOR_STATISTICS, rng), rng)
                again = teaching_loss(self.refreshed(x, others), teachers[: len(x)], temperature)
                loss = loss + again * len(x) / len(inputs)
            self.step(loss)
