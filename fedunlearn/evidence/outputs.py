"""Computes a model's logits and features on records, and refreshes its BatchNorm statistics.

Whoever holds a model can undo a change that lives only in those statistics, so a candidate is
measured both as it is and after a refresh.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor, nn

from fedunlearn.data.records import Floats, Integers, Mask, Records, one_hot
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches

MIN_HEAD_FIT = 0.8
HeadFunction = Callable[[Floats], Floats]
REFRESH_RECORDS = 512
REFRESH_BATCH_SIZE = 128
Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


@dataclass(frozen=True)
class Outputs:
    """One model's logits and features on a set of records."""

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

    def without_images(self) -> Self:
        """Drop the pixels, which joining two sets would copy."""
        return replace(self, records=self.records.with_images(np.empty((len(self), 0), np.uint8)))

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        return self[rng.permutation(len(self))[:count]]

    @property
    def labels(self) -> Integers:
        return self.records.labels

    @property
    def predictions(self) -> Integers:
        predictions: Integers = self.logits.argmax(axis=1)
        return predictions

    @property
    def probabilities(self) -> Floats:
        probabilities: Floats = softmax(self.logits.astype(float), axis=1)
        return probabilities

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


def frozen_head(model: Classifier) -> HeadFunction:
    """Return the head as it is now, as a function from features to logits."""
    head, bias = model.head.weight.detach().cpu().numpy(), getattr(model.head, "bias", None)
    matrix = head.reshape(*head.shape[:2], -1).sum(axis=2).T
    offset = 0 if bias is None else bias.detach().cpu().numpy().copy()
    zeros = (0, 0), (int(model.has_single_logit), 0)
    return lambda features: np.pad(features @ matrix + offset, zeros)


def correct_with(head: HeadFunction, seen: Outputs, others: Outputs) -> Mask | None:
    """Say which records get their label from a model's features and another model's last layer.

    `None` if that layer cannot read the features of `others` either, as after training anew.
    """

    def correct(outputs: Outputs) -> Mask:
        return replace(outputs, logits=head(outputs.features)).correct

    return correct(seen) if correct(others).sum() >= MIN_HEAD_FIT * others.correct.sum() else None


def features_and_logits(model: Classifier, inputs: Tensor) -> tuple[Tensor, Tensor]:
    features = []

    def note(_: nn.Module, given: tuple[Tensor]) -> None:
        # A head that is a convolution is pooled afterwards, so its input can be pooled before.
        features.append(given[0].float().reshape(*given[0].shape[:2], -1).mean(dim=2))

    with model.head.register_forward_pre_hook(note):
        logits = model(inputs)
    return features[-1], logits


@torch.no_grad()
def compute_outputs(model: Classifier, records: Records) -> Outputs:
    model.network.eval()
    features = np.empty((len(records), model.head.weight.shape[1]), np.float32)
    logits = np.empty((len(records), model.classes), np.float32)
    for rows in model.slices(records):
        seen = features_and_logits(model, model.inputs(records[rows].images))
        features[rows], logits[rows] = (part.cpu().numpy() for part in seen)
    return Outputs(records, logits, features)


def refreshed(model: Classifier, records: Records, rng: np.random.Generator) -> Classifier:
    """Return a copy whose statistics, if it has any, are estimated anew from these records."""
    copy = model.copy()
    norms = _norms(copy)
    if not norms or len(records) < 2:
        return copy
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    sample = records.sample(REFRESH_RECORDS, rng)
    with torch.no_grad():
        for rows in batches(len(sample), REFRESH_BATCH_SIZE, rng):
            copy(copy.inputs(sample[rows].images))
    copy.network.eval()
    return copy


def always_refreshed(
    model: Classifier, records: Records, rng: np.random.Generator
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return `f(x, others)`: the logits for `x` after a refresh on `others`, with gradients.

    It follows the model's weights as they change. A loss on it cannot be lowered by shifting
    activations, because the statistics shift along.
    """
    copy = refreshed(model, records.sample(REFRESH_RECORDS // 2, rng), rng)
    for own, shared in zip(copy.network.modules(), model.network.modules(), strict=True):
        own._parameters = shared._parameters

    def logits(x: Tensor, others: Tensor) -> Tensor:
        def normalise(norm: Norm, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            # If nothing before it changes, one refresh will do.
            if not inputs[0].requires_grad or not norm.affine:
                return output
            maps = inputs[0].float().movedim(1, -1)
            variance, mean = torch.var_mean(maps[len(x) :], dim=tuple(range(maps.ndim - 1)))
            scale = norm.weight * (variance + norm.eps).rsqrt()
            return ((maps - mean) * scale + norm.bias).movedim(-1, 1).to(output.dtype)

        with ExitStack() as hooks:
            for norm in _norms(copy):
                hooks.enter_context(norm.register_forward_hook(normalise))
            return copy(torch.cat([x, others]))[: len(x)]

    return logits


def _norms(model: Classifier) -> list[Norm]:
    return [module for module in model.network.modules() if isinstance(module, Norm)]
