"""What a strategy knows of the federation, and the orders that follow from it."""

from dataclasses import dataclass
from typing import Any

from fedunlearn.flower.link import Link
from fedunlearn.request import Request
from fedunlearn.settings import Runtime
from fedunlearn.store.state import State


@dataclass(frozen=True)
class Roster:
    """`trial` is a dry run's request: it counts as filed, though the ledger does not have it."""

    link: Link
    state: State
    runtime: Runtime
    trial: Request | None = None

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
            "blueprint": self.state.blueprint,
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
            "classes_elsewhere": sorted(elsewhere),
        }
