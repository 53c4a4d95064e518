"""What one model makes of a set of records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor, nn

from fedunlearn.data.records import Floats, Integers, Mask, Records, one_hot
from fedunlearn.models.classifier import Classifier

HEAD_FITS = 0.8
Head = Callable[[Floats], Floats]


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

    @cached_property
    def margins(self) -> Floats:
        """Each label's log-odds. They order records as the loss does, but never saturate."""
        own = one_hot(self.labels, self.logits.shape[1])
        margins: Floats = self.logits[own] - logsumexp(np.where(own, -np.inf, self.logits), axis=1)
        return margins

    @property
    def losses(self) -> Floats:
        losses: Floats = np.logaddexp(0, -self.margins.astype(float))
        return losses


def frozen_head(model: Classifier) -> Head:
    """Return the head as it is now, as a function from features to logits."""
    head, bias = model.head.weight.detach().cpu().numpy(), getattr(model.head, "bias", None)
    matrix = head.reshape(*head.shape[:2], -1).sum(axis=2).T
    offset = 0 if bias is None else bias.detach().cpu().numpy().copy()
    zeros = (0, 0), (int(model.has_single_logit), 0)
    return lambda features: np.pad(features @ matrix + offset, zeros)


def correct_with(head: Head, seen: Observed, others: Observed) -> Mask | None:
    """Say which records get their label from a model's features and another model's last layer.

    `None` if that layer cannot read the features of `others` either, as after training anew.
    """

    def correct(observed: Observed) -> Mask:
        return replace(observed, logits=head(observed.features)).correct

    return correct(seen) if correct(others).sum() >= HEAD_FITS * others.correct.sum() else None


def features_and_logits(model: Classifier, inputs: Tensor) -> tuple[Tensor, Tensor]:
    features = []

    def note(_: nn.Module, given: tuple[Tensor]) -> None:
        # A head that is a convolution is pooled afterwards, so its input can be pooled before.
        features.append(given[0].float().reshape(*given[0].shape[:2], -1).mean(dim=2))

    with model.head.register_forward_pre_hook(note):
        logits = model(inputs)
    return features[-1], logits


@torch.no_grad()
def observe(model: Classifier, records: Records) -> Observed:
    model.network.eval()
    features = np.empty((len(records), model.head.weight.shape[1]), np.float32)
    logits = np.empty((len(records), model.classes), np.float32)
    for rows in model.slices(records):
        seen = features_and_logits(model, model.inputs(records[rows].images))
        features[rows], logits[rows] = (part.cpu().numpy() for part in seen)
    return Observed(records, logits, features)
