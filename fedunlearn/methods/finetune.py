"""Fine-tuning: go on training on the retain set alone (thesis, Section 2.1.3)."""

import numpy as np

from fedunlearn.methods.blocks.descent import Descent, fit_epoch
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier


class Settings(Descent):
    pass


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    optimizer = settings.optimizer(model)
    for _ in range(settings.epochs):
        fit_epoch(model, optimizer, task.batches(task.anchors, settings.batch_size, rng))
