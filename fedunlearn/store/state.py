"""Where a federation stands, worked out from its events alone."""

from collections.abc import Collection
from typing import Literal

from fedunlearn.receipt import Export, Receipt
from fedunlearn.request import Request
from fedunlearn.settings import Blueprint
from fedunlearn.store import events
from fedunlearn.store.checkpoints import Checkpoint
from fedunlearn.store.ledger import Entry

Standing = Literal["active", "withdrawing", "withdrawn"]


class State:
    def __init__(self, created: events.Created) -> None:
        self.settings = created.settings
        self.clients = created.clients
        self.classes = created.classes
        self.blueprint = Blueprint(
            architecture=created.settings.model,
            classes=len(created.classes),
            image_size=created.image_size,
            seed=created.settings.seed,
        )
        self.planned_rounds = created.settings.rounds
        self.rounds: list[events.Trained] = []
        self.models: list[Checkpoint] = []
        self.baseline: str | None = None
        self.trained_classes: dict[str, list[int]] = {}
        self.requests: dict[str, Request] = {}
        self.filed: dict[str, str] = {}
        self.receipts: dict[str, Receipt] = {}
        self.errors: dict[str, str] = {}
        self.scores: dict[str, events.Scored] = {}
        self.exports: list[Export] = []

    def apply(self, event: events.Event, entry: Entry) -> None:
        match event:
            case events.Planned():
                self.planned_rounds = event.rounds
            case events.Trained():
                self.rounds.append(event)
                self.models.append(event.model)
                self.baseline = event.val_correct
                self.trained_classes |= event.classes
            case events.Requested(request=request):
                self.requests[request.id] = request
                self.filed.setdefault(request.id, entry.time)
            case events.Answered():
                seal = {"time": entry.time, "ledger_head": entry.hash}
                for receipt in event.receipts:
                    self.receipts[receipt.request] = receipt.model_copy(update=seal)
                    self.errors.pop(receipt.request, None)
                if event.model:
                    self.models.append(event.model)
                self.baseline = event.val_correct or self.baseline
            case events.Failed():
                self.errors[event.request] = event.error
            case events.Scored():
                self.scores[event.model] = event
            case events.Exported():
                self.exports.append(Export(file=event.file, model=event.model, time=entry.time))

    @property
    def round(self) -> int:
        return len(self.rounds)

    @property
    def model(self) -> Checkpoint | None:
        return self.models[-1] if self.models else None

    @property
    def score(self) -> events.Scored | None:
        return self.scores.get(self.model.sha256) if self.model else None

    @property
    def open_requests(self) -> list[Request]:
        return [request for request in self.requests.values() if not self.is_applied(request.id)]

    @property
    def retired(self) -> list[int]:
        return sorted({r.label for r in self.requests.values() if r.label is not None})

    @property
    def active(self) -> list[str]:
        return [client for client in self.clients if self.standing(client) == "active"]

    def is_applied(self, request: str) -> bool:
        return request in self.receipts and self.receipts[request].status == "applied"

    def is_settled_for(self, request: str, *, exact: bool) -> bool:
        """Whether a method has nothing to add. Only an exact one improves on an applied request."""
        return self.is_applied(request) and (not exact or self.receipts[request].verdict == "exact")

    def requests_of(self, client: str, kinds: Collection[str] | None = None) -> list[str]:
        own = (request for request in self.requests.values() if request.client == client)
        return [request.id for request in own if kinds is None or request.kind in kinds]

    def standing(self, client: str) -> Standing:
        withdrawals = self.requests_of(client, ["client"])
        if not withdrawals:
            return "active"
        return "withdrawn" if self.is_applied(withdrawals[0]) else "withdrawing"
