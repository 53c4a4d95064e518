"""UNSIR (Tarun et al., 2023): impair the model with error-maximising noise, then repair it.

The noise is one batch for all of the forget set, labelled as a sample of it is. The impairing pass
takes as many retained records as `impair-share` says. `repair-epochs=0` is the thesis's UNSIR 1.
"""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.methods.blocks.descent import Descent, fit_epoch
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import descend


class Settings(Section):
    noises: int = Field(256, ge=1)
    noise_steps: int = Field(20, ge=0)
    noise_lr: float = Field(0.1, ge=0)
    noise_penalty: float = Field(0.1, ge=0)
    impair_lr: float = Field(0.01, ge=0)
    impair_share: float = Field(0.1, gt=0, le=1)
    repair_lr: float = Field(1e-3, ge=0)
    repair_epochs: int = Field(1, ge=0)
    batch_size: int = Field(64, ge=2)


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    noise, noise_labels = error_maximising_noise(model, task, settings, rng)

    def impairing() -> Iterator[tuple[Tensor, Tensor]]:
        retained = task.anchors.sample(
            max(2, round(settings.impair_share * len(task.anchors))), rng
        )
        for inputs, labels in task.batches(retained, settings.batch_size, rng):
            rows = model.tensor(rng.permutation(len(noise))[: len(inputs)])
            yield torch.cat([inputs, noise[rows]]), torch.cat([labels, noise_labels[rows]])

    fit_epoch(model, Descent(lr=settings.impair_lr).optimizer(model), impairing())
    optimizer = Descent(lr=settings.repair_lr).optimizer(model)
    for _ in range(settings.repair_epochs):
        fit_epoch(model, optimizer, task.batches(task.anchors, settings.batch_size, rng))


def error_maximising_noise(
    model: Classifier, task: Task, settings: Settings, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Find small inputs that the model is as sure as can be do not have the labels."""
    sample = task.forget.sample(settings.noises, rng)
    labels, noise = model.tensor(sample.labels), torch.randn_like(model.inputs(sample.images))
    optimizer = torch.optim.Adam([noise.requires_grad_()], settings.noise_lr)
    model.network.eval().requires_grad_(False)
    for _ in range(settings.noise_steps):
        size = noise.square().mean()
        descend(
            optimizer,
            settings.noise_penalty * size - functional.cross_entropy(model(noise), labels),
        )
    model.network.requires_grad_(True)
    return noise.detach(), labels
