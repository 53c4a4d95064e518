"""Trains and unlearns with the strategy `ridge`. Both replace sites' sums, and solve again."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from fedunlearn.errors import Failure
from fedunlearn.evidence.triage import find_absent_classes
from fedunlearn.federation.held_out import erase_held_out
from fedunlearn.formatting import counted
from fedunlearn.models.classifier import FrozenClassifier
from fedunlearn.models.features import cache_features
from fedunlearn.models.ridge import Head
from fedunlearn.progress import Notice, Progress
from fedunlearn.receipt import Receipt
from fedunlearn.request import MIN_PATIENTS, MIN_REPORTABLE, SERVER, Request
from fedunlearn.runtime.job import Forget, Plan
from fedunlearn.settings import Forgetting
from fedunlearn.store.events import Summed, Trained, Upload
from server.attempt import Attempt, Review
from server.context import ServerContext
from server.evaluation import evaluate_at_sites
from server.receipts import write_receipts
from server.requests import commit, recording_failure
from server.ridge_audit import audit_sums
from strategies.context import Candidate, ClientManager
from strategies.retrain import FROM_START
from strategies.ridge import RidgeResult

EXACT = "The head was solved again from sums that hold none of the data. The backbone is frozen."
CLOSED = "The model no longer gives the class, but the sums of {} still hold its images."
NO_SUMS = (
    f"{{}} adds nothing: an upload needs {MIN_PATIENTS} patients, and {MIN_REPORTABLE} drawn "
    "records of a class."
)


def train(server: ServerContext) -> None:
    """Get the sums of every site that has sent none, or whose data has changed, and solve."""
    state, started = server.state, time.perf_counter()
    asked = [client for client in server.manager.active if client in state.unsummed]
    if asked or (state.round and SERVER in state.unsummed):
        head, result = _solved(server, server.manager, asked)
        if not (state.round or result.total.counts.any()):
            causes = [f"{client}: {why}." for client, why in result.failed.items()]
            raise Failure(f"No site sent any sums. {(causes or [NO_SUMS.format(asked[0])])[0]}")
        for note in _notes(result):
            server.report(Notice(text=note))
        if result.uploads or SERVER in state.unsummed:
            metrics, correct = server.round_metrics(head.weights, None)
            server.federation.record(
                _summed(server, server.manager, result),
                Trained(
                    round=state.round + 1,
                    model=server.federation.checkpoints.save(head.weights, "head"),
                    seconds=time.perf_counter() - started,
                    val_accuracy=metrics.val_accuracy,
                    metrics=metrics,
                    evaluators=result.evaluators,
                    val_correct=server.to_digits(correct),
                    classes={client: own.classes for client, own in result.uploads.items()},
                    dropped=result.failed,
                ),
            )
            server.federation.reconcile()
    if not all(state.holders().values()):
        solve_and_commit(server, _plan(server, "ridge"), [])
    _compute_features(server)
    server.record_test_score()
    evaluate_at_sites(server)


def forget(server: ServerContext, step: Forget) -> list[Receipt]:
    """Serve requests with the sites whose sums hold their data, and with no other."""
    manager = replace(server.manager, trial=step.request) if step.dry_run else server.manager
    holders = server.state.holders(step.requests).values()
    asked = set(server.state.uploads) if step.method == "retrain" else set().union(*holders)
    with recording_failure(server, step):
        receipts = {
            r.request: r for r in solve_and_commit(server, step, asked, manager, step.requests)
        }
    return [receipts.get(r.id) or server.federation.receipt(r.id) for r in step.requests]


def retrain(server: ServerContext, without: Collection[str]) -> list[Receipt]:
    """Have every site send its sums again. Those of the sites in `without` are dropped."""
    manager = replace(server.manager, without=without)
    receipts = solve_and_commit(server, _plan(server, "retrain"), server.state.uploads, manager)
    if waiting := sorted(set().union(*server.state.holders().values())):
        flags = " ".join(f"--without {client}" for client in waiting)
        raise Failure(
            f"{', '.join(waiting)} sent no new sums. `fedunlearn retrain DIR` asks again; with "
            f"{flags} it drops the old ones."
        )
    evaluate_at_sites(server)
    return receipts


def can_catch_up(server: ServerContext, *, beside: Collection[Request]) -> bool:
    """Whether another outstanding request waits for no site, or for one that is connected."""
    state = server.state
    refused = {name for name, receipt in state.receipts.items() if receipt.refusals}
    others = [r for r in state.outstanding if r not in beside and r.id not in refused]
    holders = state.holders(others).values()
    return any(not own or own & server.transport.connected().keys() for own in holders)


def catch_up(server: ServerContext) -> list[Receipt]:
    """Ask the connected sites that outstanding requests wait for."""
    with server.federation.lock():
        waiting = set().union(*server.state.holders().values())
        asked = waiting & server.transport.connected().keys()
        receipts = solve_and_commit(server, _plan(server, "ridge"), asked)
    if missing := sorted(asked & set().union(*server.state.holders().values())):
        raise Failure(f"{missing[0]} sent no usable sums.")
    return receipts


def solve_and_commit(
    server: ServerContext,
    plan: Plan,
    asked: Collection[str],
    manager: ClientManager | None = None,
    named: Sequence[Request] = (),
) -> list[Receipt]:
    """Solve with new sums from `asked`. Each request that no sums hold any more is then exact.

    The `named` requests fail if their own site does. A class is closed even so.
    """
    state, started, manager = server.state, time.perf_counter(), manager or server.manager
    server.transport.take_traffic()
    head, result = _solved(server, manager, [c for c in manager.members if c in asked])
    traffic, seconds = server.transport.take_traffic(), time.perf_counter() - started
    summed, requests = _summed(server, manager, result), named if plan.dry_run else None
    holders = {r: own - summed.uploads.keys() for r, own in state.holders(requests).items()}
    for request in (r for r in named if holders[r.id] and r.label is None):
        holder = min(holders[request.id])
        raise Failure(f"{holder} sent no new sums: {result.failed[holder]}.")

    audit = None
    if plan.audit and named and state.round:
        audit = audit_sums(server, manager, Request.joining(named), head, result)
    refusals = (
        [f.reason for f in audit.conclusions if f.verdict == "not-forgotten"] if audit else []
    )
    has_model = server.federation.has_model()
    review = Review(
        verdict="not-forgotten" if refusals else "exact",
        reasons=[
            *_reasons(server, head, refusals),
            *_notes(result),
            *(audit.notes if audit else []),
        ],
        refusals=refusals,
        parts=[],
        absent_classes=find_absent_classes(
            state.once_taught,
            taught=result.total.counts.nonzero()[0].tolist(),
            retired=manager.retired,
        ),
        before=server.validate(server.current_weights()) if has_model else None,
        after=server.validate(head.weights),
        seconds=time.perf_counter() - started - seconds - (audit.seconds if audit else 0),
    )
    candidate, total = Candidate(head.weights, seconds), time.perf_counter() - started
    made, receipts = Attempt(plan, candidate, traffic, audit, {}, review, total), []
    for request in named if plan.dry_run or refusals else state.outstanding:
        own = made if request.id in {r.id for r in named} else replace(made, audit=None)
        if (waiting := holders[request.id]) and not refusals:
            if request.label is None or state.is_applied(request.id):
                continue
            reasons = [CLOSED.format(counted(len(waiting), "site"))]
            own = replace(own, review=replace(review, verdict="inconclusive", reasons=reasons))
        receipts += write_receipts(server, [request], own)
    if plan.dry_run and isinstance(plan, Forget) and plan.cache:
        plan.cache.open().keep_candidate(head.weights)
    if plan.dry_run or not (receipts or summed.uploads):
        return receipts
    if refusals:
        return commit(server, receipts, made)
    members = [c for c, own in (state.uploads | summed.uploads).items() if own and own.file]
    return commit(server, receipts, made, contributors=members, along=[summed])


def _plan(server: ServerContext, method: str) -> Plan:
    return Plan(method=method, options=Forgetting(guard=server.state.settings.guard))


def _solved(
    server: ServerContext, manager: ClientManager, asked: Collection[str]
) -> tuple[Head, RidgeResult]:
    erase_held_out(server.federation)  # the command that filed a request may have been killed
    _compute_features(server)
    strategy = server.ridge(manager, keeps_uploads=not manager.trial)
    return strategy.run(asked), strategy.result


def _compute_features(server: ServerContext) -> None:
    assert isinstance(server.model, FrozenClassifier)
    for split in ("validation", "test"):
        records, folder = server.federation.split(split), server.federation.split_folder(split)
        task, missing = f"Features of the {split} images", records[records.lacks_features]
        for done in cache_features(server.model, folder, missing.places):
            server.report(Progress(task=task, done=done, total=len(missing)))


def _summed(server: ServerContext, manager: ClientManager, result: RidgeResult) -> Summed:
    dropped: dict[str, Upload | None] = dict.fromkeys(server.state.uploads.keys() - manager.members)
    return Summed(uploads=dict(sorted(dropped.items())) | result.uploads)


def _notes(result: RidgeResult) -> list[str]:
    empty = [NO_SUMS.format(client) for client, own in result.uploads.items() if not own.file]
    return [f"{client} sent no new sums: {why}." for client, why in result.failed.items()] + empty


def _reasons(server: ServerContext, head: Head, refusals: list[str]) -> list[str]:
    if refusals or not server.state.round:
        return refusals or ["No round has been trained yet."]
    chosen = (
        len(server.validation)
        and head.penalty
        and (
            f"Chosen again on validation data: penalty {head.penalty:g}, weight of the class prior "
            f"{head.prior_weight:.2f}, temperature {head.temperature:.2f}."
        )
    )
    given = FROM_START if server.state.settings.model.weights else None
    return [reason for reason in (EXACT, chosen or None, given) if reason]
