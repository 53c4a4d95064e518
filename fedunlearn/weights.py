"""A model's state as named arrays: its flat form for messages, and FedAvg's mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]
Flat = NDArray[np.uint8]


def flatten(weights: Weights) -> Flat:
    """Lay all arrays end to end as bytes, so that integer buffers travel exactly."""
    flat = np.empty(sum(array.nbytes for array in weights.values()), np.uint8)
    for name, view in unflatten(flat, like=weights).items():
        view[...] = weights[name]
    return flat


def unflatten(flat: Flat, *, like: Weights) -> Weights:
    """View a flat array as weights with the names, shapes and types of `like`."""
    size = sum(array.nbytes for array in like.values())
    if flat.dtype != np.uint8 or flat.shape != (size,):
        raise ValueError(f"the model is {size} bytes, but got {flat.dtype} of shape {flat.shape}")
    weights, start = {}, 0
    # The widest types come first, which keeps every view aligned.
    for name in sorted(like, key=lambda name: (-like[name].itemsize, name)):
        end = start + like[name].nbytes
        weights[name] = flat[start:end].view(like[name].dtype).reshape(like[name].shape)
        start = end
    return weights


def is_finite(weights: Weights) -> bool:
    return all(np.isfinite(array).all() for array in weights.values())


def weighted_mean(updates: Mapping[str, tuple[Weights, int]]) -> Weights:
    """Average clients' weights by their record counts, in an order that only their names decide."""
    ordered = [updates[client] for client in sorted(updates)]
    total = sum(count for _, count in ordered)
    mean = {}
    for name, first in ordered[0][0].items():
        is_float = first.dtype.kind == "f"
        result = np.zeros(first.shape, first.dtype if is_float else np.float64)
        for weights, count in ordered:
            result += weights[name] * (count / total)
        mean[name] = result if is_float else np.asarray(result.round(), first.dtype)
    return mean


def parameter_vector(weights: Weights) -> NDArray[np.float32]:
    """Lay the learned parameters end to end, without BatchNorm's statistics."""
    return np.concatenate([weights[name].ravel() for name in _parameters(weights)])


def with_parameters(weights: Weights, vector: NDArray[Any]) -> Weights:
    """Return weights with the same statistics, and this `parameter_vector`."""
    names = _parameters(weights)
    parts = np.split(vector.astype(np.float32), np.cumsum([weights[n].size for n in names])[:-1])
    return weights | {n: p.reshape(weights[n].shape) for n, p in zip(names, parts, strict=True)}


def _parameters(weights: Weights) -> list[str]:
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    return sorted(name for name in weights if not name.endswith(statistics))
