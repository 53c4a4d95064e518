"""A retraining's progress. It is stored after each round, to resume it and to use it again."""

from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from fedunlearn.models.weights import Weights
from fedunlearn.receipt import Traffic


@dataclass(frozen=True)
class Retraining:
    """A retraining as far as it has come. `progress` is stored in the event `Retrained`."""

    weights: Weights
    requests: int
    optimizer: Weights | None = None
    loss: float | None = None
    """The training loss of its last round."""
    round: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def progress(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PROGRESS}


PROGRESS = [
    own.name for own in fields(Retraining) if own.name not in ("weights", "optimizer", "loss")
]


class RetrainingStore(Protocol):
    """Each retraining is known by what it adds to the federation's seed."""

    def find(self, reseed: int) -> Retraining | None: ...

    def keep(self, reseed: int, retraining: Retraining) -> None: ...
