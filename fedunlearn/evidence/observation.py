"""What one model makes of a set of records."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor, nn

from fedunlearn.data.records import Floats, Integers, Mask, Records
from fedunlearn.models.classifier import Classifier


@dataclass(frozen=True)
class Observed:
    records: Records
    logits: Floats
    features: Floats
    """What the model's last linear layer is given."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Integers | Mask | slice) -> Self:
        return type(self)(self.records[rows], self.logits[rows], self.features[rows])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.records + other.records,
            np.concatenate([self.logits, other.logits]),
            np.concatenate([self.features, other.features]),
        )

    @property
    def labels(self) -> Integers:
        return self.records.labels

    @property
    def predictions(self) -> Integers:
        predictions: Integers = self.logits.argmax(axis=1)
        return predictions

    @property
    def correct(self) -> Mask:
        return np.equal(self.predictions, self.labels)

    @property
    def margins(self) -> Floats:
        """Each label's log-odds. They order records as the loss does, but never saturate."""
        own = np.eye(self.logits.shape[1], dtype=bool)[self.labels]
        margins: Floats = self.logits[own] - logsumexp(np.where(own, -np.inf, self.logits), axis=1)
        return margins

    @property
    def losses(self) -> Floats:
        losses: Floats = np.logaddexp(0, -self.margins.astype(float))
        return losses


def head_of(model: Classifier) -> nn.Linear:
    return [module for module in model.network.modules() if isinstance(module, nn.Linear)][-1]


def frozen_head(model: Classifier) -> Callable[[Floats], Floats]:
    """Return the head as it is now, as a function from features to logits."""
    layer = copy.deepcopy(head_of(model)).cpu().requires_grad_(False)
    return lambda features: np.asarray(layer(torch.tensor(features)))


def observe(model: Classifier, records: Records) -> Observed:
    head = head_of(model)
    if not len(records):
        sizes = head.out_features, head.in_features
        return Observed(records, *(np.empty((0, size), np.float32) for size in sizes))
    features: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float())):
        logits = model.logits(records.images)
    return Observed(records, logits.cpu().numpy(), torch.cat(features).cpu().numpy())
