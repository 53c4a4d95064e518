"""FedQUIT (Mora et al., 2024), in its logit form: distil from a teacher that denies the label.

BatchNorm is frozen. Otherwise its statistics would drift to the forget set and do the forgetting.
"""

import numpy as np
import torch
from pydantic import Field

from fedunlearn.configuration import Section
from fedunlearn.data.records import Floats, Integers, one_hot
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches, descend, divergence


class Settings(Section):
    lr: float = Field(1e-4, ge=0)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(32, ge=1)


def teacher_logits(logits: Floats, labels: Integers) -> Floats:
    """Set each record's true logit to that record's lowest."""
    own = one_hot(labels, logits.shape[1])
    return np.where(own, logits.min(axis=1, keepdims=True), logits)


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    forget = task.forget
    targets = model.tensor(teacher_logits(task.triage.forget.logits, forget.labels)).softmax(dim=1)
    optimizer = torch.optim.Adam(model.network.eval().parameters(), lr=settings.lr, fused=True)
    for _ in range(settings.epochs):
        for rows in batches(len(forget), settings.batch_size, rng):
            descend(optimizer, divergence(model(model.inputs(forget[rows].images)), targets[rows]))
