"""Where a federation stands, worked out from its events alone."""

from collections.abc import Collection
from typing import Literal

from fedunlearn.data.dataset import natural_order
from fedunlearn.evidence.findings import Attention
from fedunlearn.receipt import Export, Receipt
from fedunlearn.request import Request
from fedunlearn.store import events
from fedunlearn.store.checkpoints import Checkpoint
from fedunlearn.store.ledger import Entry

Standing = Literal["active", "withdrawing", "withdrawn"]


def sealed(receipt: Receipt, entry: Entry) -> Receipt:
    """Add what only the ledger can: when the receipt was recorded, and under which hash."""
    return receipt.model_copy(update={"time": entry.time, "ledger_head": entry.hash})


class State:
    def __init__(self, created: events.Created) -> None:
        self.settings = created.settings
        self.clients = created.clients
        self.classes = created.classes
        self.blueprint = created.blueprint
        self.start = created.start
        self.address = created.address
        self.keys: dict[str, str] = {}
        self.revoked_keys: set[str] = set()
        self.filed_by_site: set[str] = set()
        self.proposed: dict[str, Request] = {}
        self.delivered: dict[str, str | None] = {}
        self.planned_rounds = created.settings.rounds
        self.rounds: list[events.Trained] = []
        self.models: list[Checkpoint] = []
        self.updates: list[events.Updates] = []
        self.has_every_update = created.settings.store_updates
        self.retrainings: dict[int, events.Retrained] = {}
        self.attention: dict[str, dict[str, Attention]] = {}
        self.baseline: str | None = None
        self.trained_classes: dict[str, list[int]] = {}
        self.requests: dict[str, Request] = {}
        self.filed: dict[str, str] = {}
        self.filed_after_round: dict[str, int] = {}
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
                self.updates += [event.updates] if event.updates else []
            case events.Requested(request=request):
                if request.id not in self.requests:
                    self.filed[request.id] = entry.time
                    self.filed_after_round[request.id] = self.round
                    self.retrainings = {}  # they were trained on what this request names
                self.requests[request.id] = request
                self.filed_by_site |= {request.id} if event.by_site else set()
            case events.Proposed(request=request):
                self.proposed[request.id] = request
            case events.Enrolled():
                self.clients = sorted({*self.clients, event.client}, key=natural_order)
                self.keys[event.client] = event.key
            case events.Revoked():
                self.revoked_keys.add(self.keys.pop(event.client))
            case events.Delivered():
                self.delivered[event.request] = event.ledger_head
            case events.Retrained():
                self.retrainings[event.reseed] = event
            case events.Answered():
                self._apply_answer(event, entry)
            case events.Failed():
                self.errors[event.request] = event.error
            case events.Scored():
                self.scores[event.model] = event
            case events.Exported():
                self.exports.append(Export(file=event.file, model=event.model, time=entry.time))

    def _apply_answer(self, event: events.Answered, entry: Entry) -> None:
        for receipt in event.receipts:
            self.receipts[receipt.request] = sealed(receipt, entry)
            self.errors.pop(receipt.request, None)
            self.attention.pop(receipt.request, None)
        self.attention[event.receipts[0].request] = event.attention
        self.trained_classes |= event.classes
        if event.model is None:
            return
        self.models.append(event.model)
        self.baseline = event.val_correct or self.baseline
        self.retrainings = {}
        if not self.settings.keep_history:
            self.updates = []
        # After a retraining, the stored updates are no longer the ones that made the model.
        self.has_every_update &= self.settings.keep_history and event.val_correct is None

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
    def proposals(self) -> list[Request]:
        """The class requests that wait for the operator."""
        waiting = (r for r in self.proposed.values() if r.id not in self.requests)
        return [request for request in waiting if self.standing(request.client) == "active"]

    @property
    def retired(self) -> list[int]:
        return sorted({r.label for r in self.requests.values() if r.label is not None})

    @property
    def erased(self) -> set[int]:
        """The retired classes whose requests are applied."""
        applied = (r for r in self.requests.values() if self.is_applied(r.id))
        return {request.label for request in applied if request.label is not None}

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

    def undelivered(self, client: str) -> list[Receipt]:
        own = (receipt for receipt in self.receipts.values() if receipt.client == client)
        return [r for r in own if self.delivered.get(r.request) != r.ledger_head]

    def standing(self, client: str) -> Standing:
        withdrawals = self.requests_of(client, ["client"])
        if not withdrawals:
            return "active"
        return "withdrawn" if self.is_applied(withdrawals[0]) else "withdrawing"
