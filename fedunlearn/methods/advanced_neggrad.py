"""Advanced NegGrad (Choi and Na, 2023): the retain loss minus the forget loss, on paired batches.

An epoch is one pass over the retain set; the forget set is drawn from again and again.
"""

import numpy as np
import torch
from torch.nn import functional

from fedunlearn.methods.blocks.descent import Descent
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend


class Settings(Descent):
    pass


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    optimizer = settings.optimizer(model)
    model.network.train()
    for _ in range(settings.epochs):
        for inputs, labels in task.batches(task.anchors, settings.batch_size, rng):
            forget = task.forget.sample(settings.batch_size, rng)
            both = torch.cat([inputs, task.inputs(forget, rng)])
            kept, unwanted = model(both).split([len(inputs), len(forget)])
            loss = functional.cross_entropy(kept, labels)
            loss = loss - functional.cross_entropy(unwanted, model.tensor(forget.labels))
            descend(optimizer, loss)
