"""Where a federation and each of its requests stand now."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

from pydantic import field_serializer

from fedunlearn.receipt import RoundMetrics, Score, SiteScore
from fedunlearn.request import Copy, Request, RequestStatus
from fedunlearn.schema import Document
from fedunlearn.store.checkpoints import Checkpoint
from fedunlearn.store.events import Scored
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.state import Standing, State

ROW = ["request", "status", "kind", "client", "label", "filed", "due", "method", "verdict", "error"]
"""What `status --json` gives of each request. The terminal and `report.csv` show some of it."""


class Proposal(Document):
    """A site's wish to retire a class, which waits for the operator."""

    request: str
    client: str
    label: str
    filed: str
    due: str


class RetrainingStatus(Document):
    started: str
    round: int
    without: list[str]
    waits_for: dict[str, str]


class ServerStatus(Document):
    address: str
    running: bool
    connected: list[str]
    revoked: list[str]


class ClientStatus(Document):
    name: str
    status: Standing


class ModelScore(Score):
    records: int | None
    majority_class: str | None
    no_better_than_constant: bool


class RoundStatus(RoundMetrics):
    round: int
    seconds: float
    dropped: dict[str, str]


class Status(Document):
    """Where a federation stands. As JSON, it is the output of `status --json`."""

    requests: list[RequestStatus]
    proposals: list[Proposal]
    retraining: RetrainingStatus | None
    next_retraining: str | None
    restored: str | None
    server: ServerStatus | None
    round: int
    planned_rounds: int
    clients: list[ClientStatus]
    classes: list[str]
    retired_classes: list[str]
    model: Checkpoint | None
    weights_sha256: str | None
    test: ModelScore | None
    sites: dict[str, dict[str, SiteScore]]
    rounds: list[RoundStatus]
    settings: dict[str, Any]
    ledger_head: str

    @field_serializer("requests")
    def _as_rows(self, requests: list[RequestStatus]) -> list[dict[str, Any]]:
        return list(map(row_of, requests))


def status_of(federation: StoredFederation, connected: list[str] | None) -> Status:
    """`connected` is `None` unless a server runs."""
    state, retraining, server, test = federation.state, None, None, None
    if active := state.retraining:
        done = state.retrainings[0].round if 0 in state.retrainings else 0
        retraining = RetrainingStatus(
            started=active.started, round=done, without=active.without, waits_for=active.absent
        )
    if state.address:
        server = ServerStatus(
            address=state.address,
            running=connected is not None,
            connected=connected or [],
            revoked=[client for client in state.clients if client not in state.keys],
        )
    if score := state.score:
        test = ModelScore(**dict(score), no_better_than_constant=is_no_better_than_constant(score))
    return Status(
        requests=request_statuses(federation),
        proposals=[
            Proposal(
                request=r.id,
                client=r.client,
                label=state.classes[r.label or 0],
                filed=r.filed,
                due=state.due(r),
            )
            for r in state.proposals
        ],
        retraining=retraining,
        next_retraining=state.retraining_starts,
        restored=state.restored,
        server=server,
        round=state.round,
        planned_rounds=state.planned_rounds,
        clients=[ClientStatus(name=name, status=state.standing(name)) for name in state.clients],
        classes=state.classes,
        retired_classes=[state.classes[label] for label in state.retired],
        model=state.model,
        weights_sha256=state.weights_sha256,
        test=test,
        sites=state.site_scores,
        rounds=[RoundStatus(**dict(own) | dict(state.curve[own.round])) for own in state.rounds],
        settings=state.settings.model_dump(exclude={"runtime", "rounds"}),
        ledger_head=federation.head.hash,
    )


def is_no_better_than_constant(score: Scored) -> bool:
    """Say whether chance explains the model's lead over always giving the commonest class."""
    share = score.majority_share
    if score.accuracy is None or share is None or not score.records:
        return False
    error = (share * (1 - share) / score.records) ** 0.5
    return bool(score.accuracy - share <= NormalDist().inv_cdf(0.95) * error)


def row_of(status: RequestStatus) -> dict[str, Any]:
    row = {key: getattr(status, key) for key in ROW}
    return row | {"overdue": status.overdue, "reopened": status.reopened}


def request_statuses(
    federation: StoredFederation, requests: Iterable[Request] | None = None
) -> list[RequestStatus]:
    """Describe these requests, or all. Overdue ones come first, and then open ones."""
    state, starts = federation.state, federation.state.retraining_starts
    kept = {
        f"{store.directory.name}/{c.file}" for store, own in federation.kept_files() for c in own
    }
    stores = federation.checkpoints, federation.updates, federation.optimizers, federation.sums
    files = {f"{store.directory.name}/{file}" for store in stores for file in store.files()}
    in_use = [f"models/{m.file}" for m in state.models[-1:]]
    in_use += [f"sums/{own.file.file}" for own in state.uploads.values() if own.file]
    older, leftovers = files - set(in_use), files - kept

    def status(request: Request) -> RequestStatus:
        name, receipt = request.id, state.receipts.get(request.id)
        exact, by_site = state.is_exact(name), name in state.filed_by_site
        until = state.answered[name] if exact else float("inf")
        listed = {*receipt.older_models_kept, *leftovers} if receipt and exact else older
        return RequestStatus(
            request=name,
            status="applied" if state.is_applied(name) else "open",
            kind=request.kind,
            client=request.client,
            label=None if request.label is None else state.classes[request.label],
            filed=request.filed,
            due=None if exact else state.due(request),
            method=receipt and receipt.method,
            verdict=receipt and receipt.verdict,
            error=state.errors.get(name),
            excluded=request.filed if by_site and request.label is None else state.recorded[name],
            answered=receipt and receipt.time,
            model_changed=bool(receipt and receipt.changed_the_model),
            reopened=name in state.reopened,
            erased=_erased(state, request),
            readmitted=state.readmitted.get(name),
            partial=request.is_partial,
            copies=copies_holding(state, name),
            older_models=len(older & listed),
            recipients=[client for client in state.clients if state.joined[client] < until],
            given_start=state.settings.model.weights is not None,
            from_sums=state.settings.is_ridge,
            retraining_starts=None if exact else starts,
            retraining_paused=bool(not exact and state.retraining and state.retraining.absent),
        )

    found = map(status, state.requests.values() if requests is None else requests)
    return sorted(found, key=lambda status: status.urgency)


def checked_on_disk(federation: StoredFederation, status: RequestStatus) -> RequestStatus:
    """Withdraw the word "erased" if a simulated site's restored folder has the images again."""
    state = federation.state
    if not status.erased:
        return status
    clients = state.clients if status.kind == "class" else [status.client]
    sites = [site for site in federation.local_sites if site.name in clients]
    is_erased = all(site.has_erased(state.requests[status.request]) for site in sites)
    return status if is_erased else status.model_copy(update={"erased": None})


def copies_holding(state: State, request: str) -> list[Copy]:
    """List the exports and backups that may hold what the request's data taught."""
    if not state.is_exact(request):
        return list(state.copies)
    return [
        copy
        for copy, number in state.copies.items()
        if number < state.answered[request]
        or (copy.kind == "backup" and state.settings.keep_history)
    ]


def _erased(state: State, request: Request) -> str | None:
    """Return when the last site that held a request's images confirmed their erasure."""

    def confirmed(client: str) -> str | None:
        either = request.id, state.withdrawals.get(client, "")
        return min(
            filter(None, (state.erasures.get(r, {}).get(client) for r in either)), default=None
        )

    times = [confirmed(c) for c in (state.clients if request.kind == "class" else [request.client])]
    return None if None in times else max(filter(None, times))
