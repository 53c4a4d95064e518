"""Maverick as printed: Ong and Chan, MICCAI 2025, Eq. 3 to 5, with the values of Section 5.1.

The paper leaves the optimizer, the batch size and BatchNorm's mode open; the defaults here are
plain SGD, 64 and train mode. Sigma is drawn uniformly from the paper's range for each draw, as in
the authors' code. `frozen-branch`, `region` and `mean` are that code's other departures.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedunlearn.configuration import Section
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches, descend, use_batch_statistics


class Region(Section):
    """A square that confines the noise. The user states it; no method is told of a marker."""

    row: int = Field(ge=0)
    column: int = Field(ge=0)
    size: int = Field(ge=1)


class Settings(Section):
    lr: float = Field(1e-4, ge=0)
    optimizer: Literal["sgd", "adam"] = "sgd"
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(64, ge=2)
    draws: int = Field(10, ge=1)
    sigma_min: float = Field(0.05, gt=0)
    sigma_max: float = Field(0.5, gt=0)
    mean: float = 0.0
    region: Region | None = None
    frozen_branch: bool = False
    batch_norm: Literal["train", "frozen"] = "train"
    lipschitz: bool = True
    """False drops the denominator: the ablation of Section 5.7."""


def sensitivity(
    f: Callable[[Tensor], Tensor],
    x: Tensor,
    deltas: list[Tensor],
    *,
    perturbed: Callable[[Tensor], Tensor] | None = None,
    lipschitz: bool = True,
) -> Tensor:
    """Return a batch's mean of |f(x) - f(x + delta)| / |delta| over the draws (Eq. 4)."""
    clean, ratios = f(x), []
    for delta in deltas:
        change = (clean - (perturbed or f)(x + delta)).norm(dim=1)
        ratios.append(change / delta.flatten(1).norm(dim=1) if lipschitz else change)
    return torch.stack(ratios).mean()


def unlearn(model: Classifier, task: Task, settings: Settings, rng: np.random.Generator) -> None:
    forget = task.forget
    frozen = torch.no_grad()(model.copy()) if settings.frozen_branch else None
    optimizer_class = torch.optim.SGD if settings.optimizer == "sgd" else torch.optim.Adam
    optimizer = optimizer_class(model.network.parameters(), lr=settings.lr)
    use_batch_statistics(model, settings.batch_norm == "train", len(forget))
    for _ in range(settings.epochs):
        for rows in batches(len(forget), settings.batch_size, rng):
            x = model.inputs(forget[rows].images)
            deltas = [model.tensor(_noise(x.shape, settings, rng)) for _ in range(settings.draws)]
            loss = sensitivity(model, x, deltas, perturbed=frozen, lipschitz=settings.lipschitz)
            descend(optimizer, loss)


def _noise(shape: torch.Size, settings: Settings, rng: np.random.Generator) -> np.ndarray:
    """Draw Eq. 3's noise, in the units of the normalised input."""
    sigma = settings.sigma_min + rng.random() * (settings.sigma_max - settings.sigma_min)
    noise = settings.mean + sigma * rng.standard_normal(tuple(shape), np.float32)
    if region := settings.region:
        inside = np.zeros(shape[2:], np.float32)
        inside[region.row :, region.column :][: region.size, : region.size] = 1
        if not inside.any():
            raise ValueError("method.region lies outside the image")
        noise *= inside
    return noise
