"""The Flower strategies that the setting `strategy` names, and the state that they keep."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord
from flwr.serverapp.strategy import (
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedProx,
    FedYogi,
    Strategy,
)

from fedunlearn.configuration import find_factory
from fedunlearn.errors import BadInput
from fedunlearn.flower import messages
from fedunlearn.models.weights import WeightedMean, Weights
from fedunlearn.settings import Aggregation, Settings

FEDAVGM_MOMENTUM = 0.9
ADAPTIVE_LR = 0.01
"""Starting points, not tuned here; `aggregation.*` overrides them."""
STRUCTURE = "structure"


class StreamingFedAvg(FedAvg):
    """FedAvg that adds each update as it comes, so its memory does not grow with the clients."""

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean = WeightedMean()
        for reply in replies:
            arrays = messages.unpack_arrays(reply.content.array_records[self.arrayrecord_key])
            mean.add(arrays, messages.num_examples(reply.content))
        if not mean.records:
            return None, None
        metrics = MetricRecord({self.weighted_by_key: mean.records})
        return messages.pack_arrays(mean.result()), metrics


class StreamingFedAvgM(FedAvgM, StreamingFedAvg):
    """Flower's server momentum, on the streaming mean."""


def _with_momentum(own: Aggregation, usual: float) -> Strategy:
    momentum = usual if own.momentum is None else own.momentum
    if not (momentum or own.lr):
        return StreamingFedAvg()
    return StreamingFedAvgM(server_learning_rate=own.lr or 1, server_momentum=momentum)


STRATEGIES: dict[str, Callable[[Aggregation], Strategy]] = {
    "fedavg": lambda own: _with_momentum(own, 0),
    "fedprox": lambda own: FedProx(proximal_mu=own.proximal_mu),
    "fedavgm": lambda own: _with_momentum(own, FEDAVGM_MOMENTUM),
    "fedadam": lambda own: FedAdam(eta=own.lr or ADAPTIVE_LR),
    "fedyogi": lambda own: FedYogi(eta=own.lr or ADAPTIVE_LR),
    "fedmedian": lambda own: FedMedian(),
}


def build_strategy(settings: Settings, state: Weights | None) -> Strategy:
    """Return a new instance of the federation's strategy, with the state of an earlier one."""
    name = settings.strategy
    strategy = (
        STRATEGIES[name](settings.aggregation) if name in STRATEGIES else find_factory(name)()
    )
    if not isinstance(strategy, Strategy):
        raise BadInput(f"{name} must return a Strategy of flwr.serverapp.strategy.")
    inner: Any = strategy
    while inner:  # Flower's DP strategies wrap another
        if isinstance(inner, FedAvg):  # it would wait for more nodes than were sampled
            inner.min_available_nodes = inner.min_train_nodes = 1
        inner = getattr(inner, "strategy", None)
    if state:
        _decode(json.loads(state[STRUCTURE].tobytes()), state, strategy)
    return strategy


def state_of(strategy: Strategy) -> Weights:
    """Return a strategy's attributes as arrays, such as its momentum. Nothing is pickled.

    Numbers, texts, arrays, and lists and dicts of those are kept, also in a wrapped strategy.
    """
    arrays: Weights = {}
    structure = json.dumps(_encode(strategy, arrays))
    return arrays | {STRUCTURE: np.frombuffer(structure.encode(), np.uint8)}


def _encode(value: object, arrays: Weights) -> tuple[str, Any] | None:
    def encoded(items: Iterable[tuple[Any, object]]) -> list[tuple[Any, object]]:
        return [(key, own) for key, item in items if (own := _encode(item, arrays))]

    match value:
        case np.ndarray() | np.generic() | Array():
            array = value.numpy() if isinstance(value, Array) else value
            arrays[name := str(len(arrays))] = np.asarray(array, order="C")
            return "flower-array" if isinstance(value, Array) else "array", name
        case None | int() | float() | str():
            return "value", value
        case Strategy():
            # Flower's strategies take this copy of the model from `configure_train` again.
            own = (item for item in vars(value).items() if item[0] != "current_arrays")
            return "strategy", encoded(own)
        case ArrayRecord() | dict():
            return "record" if isinstance(value, ArrayRecord) else "dict", encoded(value.items())
        case list():
            return "list", encoded(enumerate(value))
    return None


def _decode(encoded: list[Any], arrays: Weights, fresh: Any = None) -> Any:
    kind, content = encoded
    match kind:
        case "value":
            return content
        case "array":
            return arrays[content].copy()
        case "flower-array":
            return Array(arrays[content])
        case "strategy":
            for name, own in content:
                setattr(fresh, name, _decode(own, arrays, getattr(fresh, name, None)))
            return fresh
    items = {key: _decode(own, arrays) for key, own in content}
    return (
        [*items.values()] if kind == "list" else ArrayRecord(items) if kind == "record" else items
    )
