"""A model's state as named arrays: its flat form for messages, and FedAvg's mean."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]
PARAMETERS, BUFFERS = "parameters", "buffers"
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def split_buffers(weights: Weights) -> tuple[Weights, Weights]:
    """Return the float32 parameters, and the rest: BatchNorm's statistics, counters and masks."""
    parameters, buffers = Weights(), Weights()
    for name, array in sorted(weights.items()):
        is_buffer = name.endswith(STATISTICS) or array.dtype != np.float32
        (buffers if is_buffer else parameters)[name] = array
    return parameters, buffers


def flatten(weights: Weights) -> Weights:
    """Lay the weights end to end in two arrays. float64 holds every buffer's value exactly."""
    parameters, buffers = split_buffers(weights)
    return {PARAMETERS: _joined(parameters, np.float32), BUFFERS: _joined(buffers, np.float64)}


def unflatten(flat: Weights, *, like: Weights, buffers: Weights | None = None) -> Weights:
    """Undo `flatten`, to the names, shapes and types of `like`. `flat` may leave out `buffers`."""
    own_parameters, own_buffers = split_buffers(like)
    if BUFFERS in flat or buffers is None:
        buffers = _split(flat[BUFFERS], own_buffers)
    return _split(flat[PARAMETERS], own_parameters) | buffers


def _joined(weights: Weights, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *map(np.ravel, weights.values())], dtype=dtype)


def _split(vector: NDArray[Any], like: Weights) -> Weights:
    ends = np.cumsum([0, *(array.size for array in like.values())])
    if vector.shape != (ends[-1],):
        raise ValueError(f"the model has {ends[-1]} such values, but got the shape {vector.shape}")
    weights = {}
    for (name, array), start, end in zip(like.items(), ends, ends[1:], strict=False):
        part = (
            vector[start:end]
            if array.dtype.kind == "f"
            else np.nan_to_num(vector[start:end]).round()
        )
        weights[name] = part.astype(array.dtype, copy=False).reshape(array.shape)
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
    return sorted(name for name in weights if not name.endswith(STATISTICS))
