"""CF-k (Goel et al., 2022): fine-tune the last k blocks on the retain set, and freeze the rest.

A block is a child of the network that has parameters. ResNet18's last three are layer3, layer4 and
the head. Frozen blocks keep their BatchNorm statistics too.
"""

import numpy as np
from pydantic import Field
from torch.nn import functional

from fedunlearn.methods.blocks.descent import Descent
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend


class Settings(Descent):
    k: int = Field(3, ge=1)


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    blocks = [child for child in model.network.children() if list(child.parameters())]
    model.network.eval().requires_grad_(False)
    for block in blocks[-settings.k :] or [model.network]:
        block.train().requires_grad_(True)
    optimizer = settings.optimizer(model)
    for _ in range(settings.epochs):
        for inputs, labels in task.batches(task.anchors, settings.batch_size, rng):
            descend(optimizer, functional.cross_entropy(model(inputs), labels))
    model.network.requires_grad_(True)
