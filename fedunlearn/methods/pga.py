"""Projected gradient ascent (Halimi et al., 2022), at the requester alone.

The ascent starts from the mean of the other clients' models, which the paper gets by taking the
requester's last local model out of the global one. No client stores that model here, as it would
be one more copy of the data's influence; it is made again by one local round, which is subtracted
and thrown away. BatchNorm is frozen.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedunlearn.configuration import Section
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches, train_locally


class Settings(Section):
    lr: float = Field(0.01, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    clip: float = Field(5.0, gt=0)
    epochs: int = Field(5, ge=1)
    batch_size: int = Field(128, ge=1)
    stop_accuracy: float = Field(0.12, ge=0, le=1)
    radius: float | None = Field(None, gt=0)
    """By default a third of the distance to a random model, as in the paper."""


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    forget, parameters = task.forget, list(model.network.parameters())
    centre = _move_to_the_others_mean(model, task, rng)
    # A random model is all but orthogonal to this one, and about as long.
    radius = settings.radius or 2**0.5 * _length(centre) / 3
    optimizer = torch.optim.SGD(parameters, settings.lr, settings.momentum, maximize=True)
    model.network.eval()
    for _ in range(settings.epochs):
        for rows in batches(len(forget), settings.batch_size, rng):
            logits = model(model.inputs(forget[rows].images))
            labels = model.tensor(forget.labels[rows])
            if (logits.argmax(dim=1) == labels).float().mean() <= settings.stop_accuracy:
                return
            functional.cross_entropy(logits, labels).backward()
            nn.utils.clip_grad_norm_(parameters, settings.clip)
            optimizer.step()
            optimizer.zero_grad()
            project(parameters, centre, radius)


@torch.no_grad()
def project(parameters: list[nn.Parameter], centre: list[Tensor], radius: float) -> None:
    """Pull the parameters back onto the ball around `centre`, if they have left it."""
    distance = _length([p - c for p, c in zip(parameters, centre, strict=True)])
    if distance > radius:
        for parameter, middle in zip(parameters, centre, strict=True):
            parameter.lerp_(middle, 1 - radius / distance)


def _move_to_the_others_mean(
    model: Classifier, task: Task, rng: np.random.Generator
) -> list[Tensor]:
    """Move the model to the other N - 1 clients' mean: (N x global - local) / (N - 1)."""
    history, local = task.history, model.copy()
    if history and history.clients > 1:
        records = task.forget + task.retain
        train_locally(
            local, records, history.training, server_round=max(1, history.rounds), rng=rng
        )
        for own, trained in zip(
            model.network.parameters(), local.network.parameters(), strict=True
        ):
            own.detach().lerp_(trained.detach(), -1 / (history.clients - 1))
    return [parameter.detach().clone() for parameter in model.network.parameters()]


def _length(tensors: list[Tensor]) -> float:
    return float(nn.utils.get_total_norm(tensors))
