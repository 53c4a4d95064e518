"""Where a federation stands, worked out from its events alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedunlearn import clock
from fedunlearn.findings import Attention
from fedunlearn.formatting import natural_order
from fedunlearn.receipt import Receipt, RoundMetrics, SiteScore
from fedunlearn.request import SERVER, Copy, Request
from fedunlearn.settings import Training
from fedunlearn.store import events
from fedunlearn.store.checkpoints import Checkpoint
from fedunlearn.store.ledger import Entry
from fedunlearn.store.lock import PATIENCE
from fedunlearn.store.site import SIGNING_KEY

Standing = Literal["active", "withdrawing", "withdrawn"]


@dataclass(frozen=True)
class Mode:
    """All that differs between a simulation and a deployment, below the process that runs it."""

    has_local_sites: bool
    """The clients' folders lie in the federation's own, so the operator can read them."""
    retraining_lead_days: int | None
    """The server starts to retrain this long before the earliest due date; with `None`, never."""
    lock_patience: float
    """A running server takes the lock whenever a site files a request, so commands wait for it."""
    secret_file: str
    """A deployment signs with its CA's secret, so that no restore can change the key."""


SIMULATION = Mode(True, None, PATIENCE, SIGNING_KEY)
DEPLOYMENT = Mode(False, 7, 60.0, "deploy/ca.key")


def sealed(receipt: Receipt, entry: Entry) -> Receipt:
    """Add what only the ledger can: when the receipt was recorded, and under which hash."""
    return receipt.model_copy(update={"time": entry.time, "ledger_head": entry.hash})


@dataclass
class ActiveRetraining:
    """The retraining that is to replace the model. Its progress is `State.retrainings[0]`."""

    started: str
    without: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    """While it is paused: the clients that it waits for, and why."""
    restarts: int = 0


class State:
    def __init__(self, created: events.Created) -> None:
        self.settings = created.settings
        self.clients = created.clients
        self.classes = created.classes
        self.model_spec = created.model_spec
        self.start = created.start
        self.weights_sha256 = created.weights_sha256
        self.address = created.address
        self.mode = DEPLOYMENT if created.address else SIMULATION
        self.signing_keys: list[str] = []
        self.keys: dict[str, str] = {}
        self.revoked_keys: dict[str, str] = {}
        """Each with the client that had it."""

        self.planned_rounds = created.settings.rounds
        self.schedules = {1: created.settings.training}
        """The training settings, by the first round that had them."""
        self.rounds: list[events.Trained] = []
        self.models: list[Checkpoint] = []
        self.optimizer: Checkpoint | None = None
        """The strategy's state. It holds the clients' updates, so a request drops it."""
        self.updates: list[events.Updates] = []
        self.has_every_update = created.settings.store_updates
        self.uploads: dict[str, events.Upload] = {}
        """With `ridge`: each site's sums that the model is solved from."""
        self.revisions: dict[str, str] = {}
        self.updated: set[str] = set()
        """The sites, and the server, whose data has changed since the head was last solved."""
        self.baseline: str | None = None
        self.trained_classes: dict[str, list[int]] = {}
        self.contributors: set[str] = set()
        """The clients whose data the current model was trained on."""
        self.scores: dict[str, events.Scored] = {}
        self.scored_at_sites: list[events.ScoredAtSites] = []
        self.evaluators: set[str] = set()
        self.curve: dict[int, RoundMetrics] = {}
        """The rounds that made the current model: after a retraining, its rounds."""
        self._retraining_curve: dict[int, RoundMetrics] = {}
        self.retrainings: dict[int, events.Retrained] = {}
        self.retraining: ActiveRetraining | None = None

        self.requests: dict[str, Request] = {}
        self.proposed: dict[str, Request] = {}
        self.filed_by_site: set[str] = set()
        self.recorded: dict[str, str] = {}
        self.filed_after_round: dict[str, int] = {}
        self.receipts: dict[str, Receipt] = {}
        self.evidence: dict[str, Receipt] = {}
        """Each request's last receipt that measured its records. A retraining measures none."""
        self.attention: dict[str, dict[str, Attention]] = {}
        self.errors: dict[str, str] = {}
        self.delivered: dict[str, str | None] = {}
        self.erasures: dict[str, dict[str, str]] = {}
        """For each request: when each client confirmed that it has erased the images."""
        self.withdrawals: dict[str, str] = {}
        self.readmitted: dict[str, str] = {}

        self.copies: dict[Copy, int] = {}
        """The exports and backups that are not marked as deleted, with their events' numbers."""
        self.joined = dict.fromkeys(created.clients, 0)
        self.answered: dict[str, int] = {}
        """As in `joined`, the values are events' numbers."""
        self.replaced = 0
        """The number of the last event in which a request replaced the model."""
        self.fresh_exports: set[str] = set()
        """The hashes of the exports' events since then."""

        self.heads: set[str] = set()
        """The hashes of all events, those that are known to be lost in a restore too."""
        self.receipt_heads: dict[str, set[str]] = {}
        """Of those, the ones that each request's receipts may carry."""
        self.summary_head = ""
        """The hash of the last event that changed the `summary`."""
        self.reopened: set[str] = set()
        self.restored: str | None = None

    def apply(self, event: events.Event, entry: Entry) -> None:
        self.heads.add(entry.hash)
        if isinstance(event, events.SUMMARISED):
            self.summary_head = entry.hash
        match event:
            case events.Planned():
                self.planned_rounds = event.rounds
            case events.Rescheduled():
                changed = self.settings.training.model_copy(update=event.schedule)
                self.schedules[self.round + 1] = changed
            case events.Trained():
                self.rounds.append(event)
                self.models.append(event.model)
                self.planned_rounds = max(self.planned_rounds, event.round)
                self.evaluators.update(event.evaluators)
                plain = RoundMetrics(val_accuracy=event.val_accuracy)
                self.curve[event.round] = event.metrics or plain
                self.baseline, self.optimizer = event.val_correct, event.optimizer
                self.trained_classes |= event.classes
                self.contributors |= {client for client, own in event.classes.items() if own}
                self.updates += [event.updates] if event.updates else []
            case events.Summed():
                self.uploads = {c: own for c, own in (self.uploads | event.uploads).items() if own}
                self.updated -= {*event.uploads, SERVER}
            case events.Updated():
                self._apply_update(event, entry)
            case events.Readmitted():
                self.readmitted[event.request] = event.time
            case events.Requested(request=request):
                self._add_request(request, entry, by_site=event.by_site)
            case events.Proposed(request=request):
                self.proposed[request.id] = _dated(request, entry)
            case events.SigningKey():
                self.signing_keys.append(event.key)
            case events.Enrolled():
                self._add_client(event.client, entry)
                self.keys[event.client] = event.key
            case events.Revoked():
                self.revoked_keys[self.keys.pop(event.client)] = event.client
            case events.Delivered():
                self.delivered[event.request] = event.ledger_head
            case events.Erased():
                for erased in event.requests:
                    self.erasures.setdefault(erased, {})[event.client] = entry.time
            case events.RetrainingStarted():
                self.retraining = self.retraining or ActiveRetraining(entry.time)
                self.retraining.without, self.retraining.absent = event.without, {}
                if event.from_scratch:
                    self.retrainings = {}
            case events.RetrainingPaused() if self.retraining:
                self.retraining.absent = event.absent
            case events.Retrained():
                self.retrainings[event.reseed] = event
                if event.reseed == 0:
                    self._retraining_curve[event.round] = event.metrics
                if self.retraining and event.reseed == 0:
                    self.retraining.absent = {}
            case events.Answered():
                self._apply_answer(event, entry)
            case events.Failed():
                self.errors[event.request] = event.error
            case events.Scored():
                self.scores[event.model] = event
            case events.ScoredAtSites():
                self.scored_at_sites.append(event)
            case events.Exported():
                copy = Copy(time=entry.time, **event.model_dump(exclude={"event"}))
                self.copies[copy] = entry.number
                self.fresh_exports.add(entry.hash)
            case events.CopyDeleted():
                self.copies = {c: n for c, n in self.copies.items() if c.file != event.file}
            case events.Restored():
                self._apply_restore(event.lost, entry)

    def _apply_update(self, event: events.Updated, entry: Entry) -> None:
        self._add_client(event.client, entry)
        self.revisions[event.client] = event.revision
        self.updated.add(event.client)
        self._drop_references()
        if event.client == SERVER and self.model:
            self.scores.pop(self.model.sha256, None)
        if event.dataset:
            self.settings = self.settings.model_copy(update={"dataset": event.dataset})

    def _add_client(self, client: str, entry: Entry) -> None:
        if client not in self.joined and client != SERVER:
            self.joined[client] = entry.number
            self.clients = sorted(self.joined, key=natural_order)

    def _add_request(self, request: Request, entry: Entry, *, by_site: bool) -> None:
        if earlier := self.requests.get(request.id):
            request = request.model_copy(update={"filed": earlier.filed})
        else:
            self.recorded[request.id] = entry.time
            self.filed_after_round[request.id], self.optimizer = self.round, None
            self._drop_references()
        self.requests[request.id] = _dated(request, entry)
        if request.kind == "client":
            self.withdrawals.setdefault(request.client, request.id)
        if by_site:
            self.filed_by_site.add(request.id)

    def _drop_references(self) -> None:
        """Drop the retrainings that only an audit wanted. They hold a later request's data."""
        self.retrainings = {n: r for n, r in self.retrainings.items() if self.retraining and n == 0}

    def _apply_answer(self, event: events.Answered, entry: Entry) -> None:
        for receipt in event.receipts:
            self.receipts[receipt.request] = sealed(receipt, entry)
            self.answered[receipt.request] = entry.number
            self.receipt_heads.setdefault(receipt.request, set()).add(entry.hash)
            self.errors.pop(receipt.request, None)
            if receipt.forget_set:
                self.evidence[receipt.request] = self.receipts[receipt.request]
                self.attention.pop(receipt.request, None)
            self.reopened.discard(receipt.request)
        if event.attention:
            self.attention[event.receipts[0].request] = event.attention
        self.trained_classes |= event.classes
        applied = {receipt.request for receipt in event.receipts if receipt.status == "applied"}
        is_retraining = event.val_correct is not None
        if not (applied or is_retraining):
            return
        if event.contributors is not None:
            self.contributors = set(event.contributors)
        if event.model:
            self.optimizer, self.replaced, self.fresh_exports = None, entry.number, set()
        if is_retraining:
            if (done := self.retrainings.get(0)) and self.covers(done, self.requests):
                self.optimizer = done.optimizer
            self.retraining = None
            self.curve = {r: self._retraining_curve.get(r, RoundMetrics()) for r in self.curve}
        elif self.retraining and event.model and self.would_restart_retraining(applied):
            self.retrainings = {}
            self.retraining.restarts += 1
        self._drop_references()
        self.models += [event.model] if event.model else []
        self.baseline = event.val_correct or self.baseline
        if not self.settings.keep_history:
            self.updates = []
        # After a retraining, the stored updates are no longer the ones that made the model.
        self.has_every_update &= self.settings.keep_history and not is_retraining

    def _apply_restore(self, lost: events.Summary, entry: Entry) -> None:
        self.restored, self.retrainings = entry.time, {}
        for client in [*lost.clients, *(request.client for request in lost.requests)]:
            self._add_client(client, entry)
        for request in lost.requests:
            if (name := request.id) not in self.requests:
                self._add_request(request, entry, by_site=name in lost.filed_by_site)
            known, head = self.receipt_heads.setdefault(name, set()), lost.receipts.get(name)
            if head and head not in known and not self.is_exact(name):
                self.receipts.pop(name, None)
                self.evidence.pop(name, None)
                self.reopened.add(name)
            known.add(head or lost.head)
        self.heads.add(lost.head)
        self.readmitted |= lost.readmitted
        self.revoked_keys |= lost.revoked_keys
        self.keys = {
            c: key
            for c, key in [*lost.keys.items(), *self.keys.items()]
            if key not in self.revoked_keys
        }
        # Which models they hold is not known, so they count as older than every retraining.
        self.copies = dict.fromkeys(lost.copies, 0) | self.copies

    def summary(self, head: str) -> events.Summary:
        return events.Summary(
            head=head,
            requests=list(self.requests.values()),
            filed_by_site=sorted(self.filed_by_site),
            receipts={n: str(r.ledger_head) for n, r in self.receipts.items() if self.is_applied(n)}
            | dict.fromkeys(sorted(self.reopened), head),
            clients=self.clients,
            keys=self.keys,
            revoked_keys=self.revoked_keys,
            copies=list(self.copies),
            readmitted=self.readmitted,
        )

    @property
    def round(self) -> int:
        return len(self.rounds)

    @property
    def model(self) -> Checkpoint | None:
        return self.models[-1] if self.models else None

    @property
    def score(self) -> events.Scored | None:
        """The current model's test figures, unless a class has been retired since."""
        score = self.scores.get(self.model.sha256) if self.model else None
        return score if score and score.retired in (None, self.retired) else None

    @property
    def site_scores(self) -> dict[str, dict[str, SiteScore]]:
        """The current model's figures at each active site that has given any."""
        found = self._site_scores(self.retired)
        return {client: found[client] for client in self.active if found.get(client)}

    @property
    def unevaluated(self) -> set[str]:
        """The active sites that have held-out images, and have not scored the current model."""
        return self.evaluators.intersection(self.active) - self._site_scores().keys()

    def _site_scores(self, retired: list[int] | None = None) -> dict[str, dict[str, SiteScore]]:
        return {
            client: splits
            for scored in self.scored_at_sites
            if self.model and scored.model == self.model.sha256
            if retired in (None, scored.retired)
            for client, splits in scored.scores.items()
        }

    @property
    def open_requests(self) -> list[Request]:
        return [request for request in self.requests.values() if not self.is_applied(request.id)]

    @property
    def outstanding(self) -> list[Request]:
        """The requests that are not exact yet."""
        return [request for request in self.requests.values() if not self.is_exact(request.id)]

    @property
    def proposals(self) -> list[Request]:
        """The class requests that wait for the operator."""
        return [request for request in self.proposed.values() if request.id not in self.requests]

    @property
    def retired(self) -> list[int]:
        return sorted({r.label for r in self.requests.values() if r.label is not None})

    @property
    def erased(self) -> set[int]:
        """The retired classes whose requests are applied."""
        applied = (r for r in self.requests.values() if self.is_applied(r.id))
        return {request.label for request in applied if request.label is not None}

    @property
    def once_taught(self) -> set[int]:
        """The classes that any round has trained on."""
        return {label for r in self.rounds for own in r.classes.values() for label in own}

    @property
    def active(self) -> list[str]:
        return [client for client in self.clients if client not in self.withdrawals]

    @property
    def retraining_starts(self) -> str | None:
        """When the server next starts to retrain by itself. After a restore, that is at once."""
        starts = min(filter(None, map(self.latest_start, self.outstanding)), default=None)
        return self.restored if starts and self.reopened else starts

    def latest_start(self, request: Request) -> str | None:
        """Return when the server starts to retrain, if no earlier request has made it."""
        if (lead := self.mode.retraining_lead_days) is None or self.settings.is_ridge:
            return None
        return clock.days_after(request.filed, max(0, self.settings.due_days - lead))

    @property
    def unsummed(self) -> set[str]:
        """With `ridge`: the sites, and the server, whose current data the model does not have."""
        current = self.uploads.keys() - self.updated
        behind = {*self.active, *(self.updated & {SERVER})} - current
        return behind if self.settings.is_ridge else set()

    def holders(self, requests: Sequence[Request] | None = None) -> dict[str, set[str]]:
        """For these requests, or the outstanding ones: the sites whose sums may hold their data."""
        places = {request: place for place, request in enumerate(self.requests)}
        # An update of a simulation may have moved records from one of these to another client.
        outdated = self.updated if self.mode.has_local_sites else ()
        return {
            request.id: {
                client
                for client, own in self.uploads.items()
                if own.file and own.requests <= places.get(request.id, len(places))
                if client == request.client or request.label in own.classes or client in outdated
            }
            for request in (self.outstanding if requests is None else requests)
        }

    def copies_at(self, client: str) -> list[Copy]:
        return [copy for copy in self.copies if copy.site == client]

    def training_at(self, server_round: int) -> Training:
        return self.schedules[max(first for first in self.schedules if first <= server_round)]

    def clients_at(self, event_number: int) -> list[str]:
        return [client for client in self.clients if self.joined[client] < event_number]

    def is_local(self, client: str) -> bool:
        """Whether the operator can read its files."""
        return self.mode.has_local_sites or client == SERVER

    def can_connect(self, client: str) -> bool:
        return self.mode.has_local_sites or client in self.keys

    def covers(self, retraining: events.Retrained, requests: Collection[str]) -> bool:
        """Whether a retraining never trained on the data of these requests."""
        return set(requests) <= set(list(self.requests)[: retraining.requests])

    def would_restart_retraining(self, requests: Collection[str]) -> bool:
        """Whether the retraining's model would bring back what a change for these removes."""
        return 0 in self.retrainings and not self.covers(self.retrainings[0], requests)

    def due(self, request: Request) -> str:
        return clock.days_after(request.filed, self.settings.due_days)

    def is_applied(self, request: str) -> bool:
        return request in self.receipts and self.receipts[request].status == "applied"

    def is_exact(self, request: str) -> bool:
        return self.is_applied(request) and self.receipts[request].verdict == "exact"

    def is_settled_for(self, request: str, *, exact: bool) -> bool:
        """Whether a method has nothing to add. Only an exact one improves on an applied request."""
        return self.is_exact(request) if exact else self.is_applied(request)

    def requests_of(self, client: str, kinds: Collection[str] | None = None) -> list[str]:
        own = (request for request in self.requests.values() if request.client == client)
        return [request.id for request in own if kinds is None or request.kind in kinds]

    def to_erase(self, client: str) -> list[Request]:
        """List the requests whose images this client must not hold. A class concerns all."""
        return [
            request
            for request in self.requests.values()
            if request.client == client or request.kind == "class"
            if self.is_applied(request.id) or request.id in self.reopened
        ]

    def undelivered(self, client: str, held: Mapping[str, str | None]) -> list[str]:
        """List the client's requests whose latest receipt is not among those that it holds."""
        issued = (request for request in self.requests_of(client) if request in self.receipts)
        return [r for r in issued if held.get(r) != self.receipts[r].ledger_head]

    def unconfirmed(self, client: str, erased: Collection[str]) -> list[str]:
        """List the erasures that a client reports and the ledger does not have yet."""
        reported = set(erased)
        wanted = (request.id for request in self.to_erase(client) if request.id in reported)
        return [request for request in wanted if client not in self.erasures.get(request, {})]

    def standing(self, client: str) -> Standing:
        if client not in self.withdrawals:
            return "active"
        return "withdrawn" if self.is_applied(self.withdrawals[client]) else "withdrawing"


def _dated(request: Request, entry: Entry) -> Request:
    return request if request.filed else request.model_copy(update={"filed": entry.time})
