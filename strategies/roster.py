"""What a strategy knows of the federation, and the orders that follow from it."""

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

    @property
    def seed(self) -> int:
        return self.state.settings.seed + self.reseed

    @property
    def blueprint(self) -> Blueprint:
        return self.state.blueprint.model_copy(update={"seed": self.seed})

    @property
    def active(self) -> list[str]:
        leaving = self.trial.client if self.trial and self.trial.kind == "client" else None
        return [client for client in self.state.active if client != leaving]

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
            "excluded": self.state.requests_of(client),
            "trial": self.trial.id if self.trial and self.trial.client == client else None,
            "retired": self.retired,
        }

    def order_about(self, request: Request) -> dict[str, Any]:
        """Return the fields of a `RequestOrder`."""
        others = (client for client in self.active if client != request.client)
        elsewhere = {label for c in others for label in self.state.trained_classes.get(c, [])}
        applied = filter(self.state.is_applied, self.state.requests_of(request.client))
        return self.order_for(request.client) | {
            "request": request.id,
            "done": [other for other in applied if other != request.id],
            # Before any round nobody has said what it holds, and nothing has been learned.
            "classes_elsewhere": sorted(
                elsewhere if self.state.round else range(len(self.state.classes))
            ),
            "past": Past(
                clients=len({request.client, *self.active}),
                rounds=self.state.round,
                training=self.state.settings.training,
            ),
        }
