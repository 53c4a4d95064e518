"""A method from another package: train on, with wrong labels for the forget set."""

import numpy as np
import torch
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier


class Settings(Section):
    lr: float = 1e-4
    steps: int = 20


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    """Change `model`, a copy of the original, in place."""
    optimizer = torch.optim.Adam(model.network.parameters(), settings.lr)
    for _ in range(settings.steps):
        forget, kept = task.forget.sample(32, rng), task.anchors.sample(64, rng)
        wrong = (forget.labels + rng.integers(1, model.classes, len(forget))) % model.classes
        labels = model.tensor(np.concatenate([wrong, kept.labels]))
        optimizer.zero_grad()
        functional.cross_entropy(model(task.inputs(forget + kept, rng)), labels).backward()
        optimizer.step()
