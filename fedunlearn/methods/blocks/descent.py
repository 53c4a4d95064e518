"""Runs SGD on the cross-entropy, for the thesis's gradient baselines."""

from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend, use_batch_statistics


class Descent(Section):
    lr: float = Field(1e-3, ge=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    batch_size: int = Field(64, ge=2)
    epochs: int = Field(2, ge=1)

    def optimizer(self, model: Classifier) -> torch.optim.Optimizer:
        moving = [parameter for parameter in model.network.parameters() if parameter.requires_grad]
        return torch.optim.SGD(moving, self.lr, self.momentum, fused=True)


def fit_epoch(
    model: Classifier, optimizer: torch.optim.Optimizer, batches: Iterable[tuple[Tensor, Tensor]]
) -> None:
    for inputs, labels in batches:
        use_batch_statistics(model, True, len(inputs))
        descend(optimizer, functional.cross_entropy(model(inputs), labels))
