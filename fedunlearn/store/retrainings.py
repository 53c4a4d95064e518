"""Stores a retraining after each round, so that it resumes, and can be used again."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from fedunlearn.errors import Failure
from fedunlearn.receipt import Traffic
from fedunlearn.store.events import Retrained
from fedunlearn.store.federation import Federation
from fedunlearn.weights import Weights


@dataclass(frozen=True)
class Retraining:
    """A retraining as far as it has come. The fields are those of the event `Retrained`."""

    weights: Weights
    requests: int
    optimizer: Weights | None = None
    round: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def progress(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PROGRESS}


PROGRESS = [own.name for own in fields(Retraining) if own.name not in ("weights", "optimizer")]


class RetrainingStore(Protocol):
    """Each retraining is known by what it adds to the federation's seed."""

    def find(self, reseed: int) -> Retraining | None: ...

    def keep(self, reseed: int, retraining: Retraining) -> None: ...


@dataclass(frozen=True)
class LedgerRetrainings:
    federation: Federation
    requests: Collection[str] = ()
    """A stored retraining is of use only if it never trained on the data of these."""
    dry_run: bool = False

    def find(self, reseed: int) -> Retraining | None:
        state = self.federation.state
        stored = state.retrainings.get(reseed)
        if not (stored and state.covers(stored, self.requests)):
            return None
        try:
            weights = self.federation.checkpoints.load(stored.model)
            optimizer = self.federation.load_optimizer(stored.optimizer)
        except Failure:
            return None
        progress = {name: getattr(stored, name) for name in PROGRESS}
        return Retraining(weights, optimizer=optimizer, **progress)

    def keep(self, reseed: int, retraining: Retraining) -> None:
        if self.dry_run:
            return
        with (federation := self.federation).lock():
            model = federation.checkpoints.save(retraining.weights, f"retraining-{reseed}")
            optimizer = federation.save_optimizer(retraining.optimizer)
            federation.record(
                Retrained(reseed=reseed, model=model, optimizer=optimizer, **retraining.progress)
            )
            federation.settle()
