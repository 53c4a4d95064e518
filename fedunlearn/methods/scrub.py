"""SCRUB (Kurmanji et al., 2023): leave the original model on the forget set, follow it elsewhere.

`rewind` is SCRUB+R: go back to the epoch whose error on the forget set is nearest to the last
model's error on unseen records of the same classes.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedunlearn.data.records import Records
from fedunlearn.methods.blocks.descent import Descent
from fedunlearn.methods.blocks.distillation import distillation_loss
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend, use_batch_statistics


class Settings(Descent):
    lr: float = Field(5e-4, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    epochs: int = Field(3, ge=1)
    forget_epochs: int = Field(2, ge=0)
    temperature: float = Field(4.0, gt=0)
    label_weight: float = Field(0.99, ge=0)
    teacher_weight: float = Field(0.001, ge=0)
    rewind: bool = False


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    def distance(logits: Tensor, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            teacher = task.original(inputs)
        return distillation_loss(logits, teacher, settings.temperature) * settings.temperature**2

    optimizer, passed = settings.optimizer(model), []
    for epoch in range(settings.epochs):
        use_batch_statistics(model, True, len(task.forget))
        if epoch < settings.forget_epochs:
            for inputs, _ in task.batches(task.forget, settings.batch_size, rng):
                descend(optimizer, -distance(model(inputs), inputs))
        model.network.train()
        for inputs, labels in task.batches(task.anchors, settings.batch_size, rng):
            logits = model(inputs)
            loss = settings.label_weight * functional.cross_entropy(logits, labels)
            descend(optimizer, loss + settings.teacher_weight * distance(logits, inputs))
        if settings.rewind:
            passed.append((_error(model, task.forget), model.weights()))

    unseen = task.unseen[task.unseen.having(task.forget.classes)]
    if passed and len(unseen):
        wanted = _error(model, unseen)
        model.load(min(passed, key=lambda stage: abs(stage[0] - wanted))[1])


def _error(model: Classifier, records: Records) -> float:
    return float(np.mean(model.predict(records) != records.labels))
