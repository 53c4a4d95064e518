"""What a strategy knows of the federation, and the orders that follow from it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from fedunlearn.flower.link import Link
from fedunlearn.request import Request
from fedunlearn.settings import Blueprint, Past, Runtime
from fedunlearn.store.state import State


@dataclass(frozen=True)
class Roster:
    """`trial` is a dry run's request: it counts as filed, though the ledger does not have it."""

    link: Link
    state: State
    runtime: Runtime
    trial: Request | None = None
    reseed: int = 0
    without: Collection[str] = ()
    """Clients that the operator has left out of a retraining."""

    @property
    def seed(self) -> int:
        return self.state.settings.seed + self.reseed

    @property
    def blueprint(self) -> Blueprint:
        return self.state.blueprint.model_copy(update={"seed": self.seed})

    @property
    def members(self) -> list[str]:
        leaving = self.trial.client if self.trial and self.trial.kind == "client" else None
        return [c for c in self.state.active if c != leaving and c not in self.without]

    @property
    def active(self) -> list[str]:
        """The members that can be asked: in a deployment, those that have a key."""
        return [c for c in self.members if c in self.state.keys or not self.state.address]

    @property
    def retired(self) -> list[int]:
        label = self.trial.label if self.trial else None
        return sorted({*self.state.retired, *([] if label is None else [label])})

    def order_for(self, client: str) -> dict[str, Any]:
        """Return the fields of an `Order`."""
        return {
            "client": client,
            "blueprint": self.blueprint,
            "runtime": self.runtime,
            "excluded": [self.state.requests[r] for r in self.state.requests_of(client)],
            "trial": self.trial if self.trial and self.trial.client == client else None,
            "retired": self.retired,
        }

    def order_about(self, request: Request, method: str) -> dict[str, Any]:
        """Return the fields of a `RequestOrder`."""
        state = self.state
        return self.order_for(request.client) | {
            "request": request,
            "method": method,
            "classes_elsewhere": sorted(self.classes_of(set(self.active) - {request.client})),
            "past": Past(
                clients=len({request.client, *self.active}),
                rounds=state.round,
                training=state.settings.training,
            ),
        }

    def classes_of(self, clients: Iterable[str]) -> set[int]:
        """Return what these clients train on. One that no round has drawn may hold any class."""
        state = self.state
        known = {c: list[int]() for trained in state.rounds for c in trained.dropped}
        known |= state.trained_classes
        return {label for c in clients for label in known.get(c, range(len(state.classes)))}
