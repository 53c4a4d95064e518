"""What a strategy knows of the federation, and the orders that follow from it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from fedunlearn.flower.link import Link
from fedunlearn.flower.messages import Order
from fedunlearn.request import Request
from fedunlearn.settings import Blueprint, Runtime
from fedunlearn.store.state import State

T = TypeVar("T", bound=Order)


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
        return [c for c in self.members if self.state.can_connect(c)]

    @property
    def retired(self) -> list[int]:
        label = self.trial.label if self.trial else None
        return sorted({*self.state.retired, *([] if label is None else [label])})

    def instruction(self, kind: type[T], client: str, **own: object) -> T:
        """Return a message to one client. `own` has the fields that only this kind has."""
        return kind(
            client=client,
            blueprint=self.blueprint,
            runtime=self.runtime,
            excluded=[self.state.requests[r] for r in self.state.requests_of(client)],
            trial=self.trial if self.trial and self.trial.client == client else None,
            retired=self.retired,
            **own,
        )

    def classes_beside(self, client: str) -> set[int]:
        return self.classes_of(set(self.active) - {client})

    def classes_of(self, clients: Iterable[str]) -> set[int]:
        """Return what these clients train on. One that no round has drawn may hold any class."""
        state = self.state
        known = {c: list[int]() for trained in state.rounds for c in trained.dropped}
        known |= state.trained_classes
        return {label for c in clients for label in known.get(c, range(len(state.classes)))}
