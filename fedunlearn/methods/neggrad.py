"""NegGrad: gradient ascent on the forget set's cross-entropy (thesis, Section 2.1.4)."""

import numpy as np
from torch.nn import functional

from fedunlearn.methods.blocks.descent import Descent
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend, use_batch_statistics


class Settings(Descent):
    pass


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    optimizer = settings.optimizer(model)
    use_batch_statistics(model, True, len(task.forget))
    for _ in range(settings.epochs):
        for inputs, labels in task.batches(task.forget, settings.batch_size, rng):
            descend(optimizer, -functional.cross_entropy(model(inputs), labels))
