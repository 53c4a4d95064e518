"""The BatchNorm refresh: whoever holds a model can undo a change that lives in its statistics."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from fedunlearn.data.records import Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.training import batches

MAX_RECORDS = 512
BATCH_SIZE = 128
Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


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
    sample = records.sample(MAX_RECORDS, rng)
    with torch.no_grad():
        for rows in batches(len(sample), BATCH_SIZE, rng):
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
    twin = refreshed(model, records.sample(MAX_RECORDS // 2, rng), rng)
    for own, shared in zip(twin.network.modules(), model.network.modules(), strict=True):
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
            for norm in _norms(twin):
                hooks.enter_context(norm.register_forward_hook(normalise))
            return twin(torch.cat([x, others]))[: len(x)]

    return logits


def _norms(model: Classifier) -> list[Norm]:
    return [module for module in model.network.modules() if isinstance(module, Norm)]
