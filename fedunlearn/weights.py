"""A model's state as named arrays: its flat form for messages, and FedAvg's mean."""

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


class WeightedMean:
    """FedAvg's mean, taken one update at a time. The same order gives the same bits."""

    def __init__(self) -> None:
        self.records = 0
        self._sums: Weights = {}
        self._types: dict[str, np.dtype[Any]] = {}

    def add(self, weights: Weights, records: int) -> None:
        self.records += records
        for name, array in weights.items():
            if name not in self._sums:
                self._types[name] = array.dtype
                self._sums[name] = np.zeros(array.shape, np.result_type(array, np.float32))
            self._sums[name] += array * self._sums[name].dtype.type(records)

    def result(self) -> Weights:
        means = {name: total / self.records for name, total in self._sums.items()}
        return {
            name: np.asarray(means[name] if kind.kind == "f" else means[name].round(), kind)
            for name, kind in self._types.items()
        }


def is_plausible(update: Weights, start: Weights) -> bool:
    """Whether training could have led from `start` to this. Junk can be finite, too."""
    before, after = (
        sum(float(np.vdot(weights[name], weights[name])) for name in _parameters(weights)) ** 0.5
        for weights in (start, update)
    )
    variances = (array for name, array in update.items() if name.endswith("running_var"))
    return before / 50 <= after <= 10 * before and all((array >= 0).all() for array in variances)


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
