"""Retrains the model round by round, and makes every request exact that came before its start."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from fedunlearn import clock
from fedunlearn.errors import Failure
from fedunlearn.evidence.triage import find_absent_classes
from fedunlearn.progress import Progress
from fedunlearn.receipt import Receipt, Traffic
from fedunlearn.runtime.job import Forget, Plan
from fedunlearn.settings import Forgetting
from fedunlearn.store.events import RetrainingPaused, RetrainingStarted
from fedunlearn.store.retrainings import Retraining
from fedunlearn.store.state import State
from server.attempt import EXACT, Attempt, Review, attempt
from server.context import ServerContext
from server.evaluation import evaluate_at_sites
from server.receipts import write_receipts
from server.requests import commit
from server.storage import LedgerRetrainings
from strategies.retrain import Paused, candidate_of, from_scratch, next_round


def retrain(
    server: ServerContext,
    without: Collection[str],
    between: Callable[[], object],
    step: Forget | None = None,
) -> list[Receipt]:
    """Make all outstanding requests exact. `step` is a `forget` that wants evidence as well."""
    _start(server, without)
    try:
        while (receipts := advance(server, step)) is None:
            between()
    except Paused as paused:
        raise Failure(f"{paused} {way_on(paused)}") from None
    return receipts


def is_due(state: State) -> bool:
    """Whether a deployed server should be retraining."""
    starts = state.retraining_starts
    return bool(state.retraining or (starts and starts <= clock.timestamp()))


def way_on(paused: Paused) -> str:
    flags = " ".join(f"--without {client}" for client in paused.absent)
    return f"`fedunlearn retrain DIR` resumes it; with {flags} it goes on without."


def advance(server: ServerContext, step: Forget | None = None) -> list[Receipt] | None:
    """Train one round, or if none is left commit the model and return the receipts.

    A deployed server holds no lock during a round, so that the operator can file requests.
    """
    federation, stored = server.federation, LedgerRetrainings(server)
    if not server.state.retraining:
        _start(server, [])
    assert server.state.retraining is not None
    manager = replace(server.manager, without=server.state.retraining.without)
    done = stored.find(0) or from_scratch(manager, federation.start())
    server.report(Progress(task="Retraining", done=done.round, total=server.state.round))
    if done.round >= server.state.round:
        with federation.lock():
            receipts = _finish(server, done, step)
            evaluate_at_sites(server)
            return receipts
    try:
        stored.keep(0, next_round(manager, done))
    except Paused as paused:
        if paused.absent != server.state.retraining.absent:
            with federation.lock():
                federation.record(RetrainingPaused(absent=paused.absent))
        raise
    return None


def _start(server: ServerContext, without: Collection[str]) -> None:
    """Go on from a stored retraining only if that leaves no request for another one."""
    with server.federation.lock():
        stored, wanted = server.state.retrainings.get(0), [r.id for r in server.state.outstanding]
        is_stale = bool(stored and not server.state.covers(stored, wanted))
        server.federation.record(RetrainingStarted(without=sorted(without), from_scratch=is_stale))


def _finish(server: ServerContext, done: Retraining, step: Forget | None) -> list[Receipt]:
    """Commit the retrained model. The current one is only read, if it can be, to compare."""
    state, started = server.state, time.perf_counter()
    covered = [
        r for r in list(state.requests.values())[: done.requests] if not state.is_exact(r.id)
    ]
    has_model = server.federation.has_model()
    measured = attempt(server, step) if step and has_model else None
    candidate = measured.candidate if measured else candidate_of(done, server.manager)
    taught = {label for classes in done.classes.values() for label in classes}
    review = Review(
        verdict="exact",
        reasons=[EXACT if state.round else "No round has been trained yet.", *candidate.notes],
        refusals=[],
        parts=[],
        absent_classes=find_absent_classes(state.once_taught, taught=taught, retired=state.retired),
        before=server.validate(server.current_weights()) if has_model else None,
        after=server.validate(candidate.weights),
        seconds=time.perf_counter() - started,
    )
    plain = Attempt(
        plan=step or Plan(method="retrain", options=Forgetting(guard=state.settings.guard)),
        candidate=replace(candidate, reply=None),
        traffic=done.traffic + (measured.traffic if measured else Traffic()),
        audit=None,
        models={},
        review=review,
        seconds=done.seconds + time.perf_counter() - started,
    )
    asked = [request for request in covered if step and request.id in {r.id for r in step.requests}]
    own = plain
    if measured:
        own = replace(plain, candidate=candidate, audit=measured.audit, models=measured.models)
    receipts = write_receipts(server, asked, own)
    receipts += write_receipts(
        server, [request for request in covered if request not in asked], plain
    )
    contributors = [client for client, classes in done.classes.items() if classes]
    return commit(server, receipts, own, contributors=contributors)
