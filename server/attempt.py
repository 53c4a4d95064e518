"""One try at a request: make a candidate, gather evidence on it, and have it reviewed."""

import time
from dataclasses import dataclass, replace
from importlib import import_module

from fedunlearn.flower.messages import MeasureOrder, RequestReply
from fedunlearn.flower.routing import route_measurement
from fedunlearn.job import Forget, Plan
from fedunlearn.methods import Needs, find_method
from fedunlearn.progress import Progress
from fedunlearn.receipt import Audit, Traffic
from fedunlearn.store.retrainings import LedgerRetrainings
from fedunlearn.weights import Weights, is_finite
from server.archive import FederationArchive
from server.audit import run_audit
from server.review import Review, review
from server.run import Run
from strategies.assignment import Assignment, Candidate
from strategies.checked import more_rounds


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    candidate: Candidate
    traffic: Traffic
    """Of the unlearning and its cheap evidence. The audit counts its own."""
    audit: Audit | None
    models: dict[str, Weights]
    """The original, the candidate if it is finite, and an audit's retrained model."""
    review: Review
    seconds: float


def attempt(run: Run, step: Forget) -> Attempt:
    """The current model is not touched."""
    started, task = time.perf_counter(), f"Forgetting at {step.request.client}"
    run.report(Progress(task=task, done=0, total=1))
    run.link.take_traffic()
    names = [request.id for request in step.requests]
    assignment = Assignment(
        roster=replace(run.roster, trial=step.request) if step.dry_run else run.roster,
        request=step.request,
        method=find_method(step.method),
        settings=step.settings,
        weights=run.current_weights(),
        model=run.model,
        reference=run.federation.split("reference"),
        archive=FederationArchive(run.federation),
        retrainings=step.cache.open()
        if step.cache
        else LedgerRetrainings(run.federation, names, step.dry_run),
        report=run.report,
    )
    candidate = _candidate(run, assignment, step)
    traffic, audit, models = run.link.take_traffic(), None, {"original": assignment.weights}
    run.report(Progress(task=task, done=1, total=1))
    if is_finite(candidate.weights):
        models["candidate"] = candidate.weights
        if step.audit:
            audit, models["retrained"] = run_audit(run, assignment, candidate, step.options.audit)
    outcome = review(run, assignment, candidate, audit, step.options.guard)
    seconds = time.perf_counter() - started
    return Attempt(step, candidate, traffic, audit, models, outcome, seconds)


def _candidate(run: Run, assignment: Assignment, step: Forget) -> Candidate:
    module = {Needs.REQUESTER: "requester", Needs.POOLED: "central"}.get(step.needs, step.method)
    candidate: Candidate = import_module(f"strategies.{module.replace('-', '_')}").answer(
        assignment
    )
    if not is_finite(candidate.weights):
        return candidate
    if recovery_rounds := step.options.recovery_rounds:
        started = time.perf_counter()
        weights, notes = more_rounds(assignment, candidate.weights, recovery_rounds, "Recovering")
        seconds = candidate.seconds + time.perf_counter() - started
        candidate = Candidate(weights, seconds, notes=candidate.notes + notes)
    return replace(candidate, reply=candidate.reply or _measure(run, assignment, candidate))


def _measure(run: Run, assignment: Assignment, candidate: Candidate) -> RequestReply | None:
    """Ask the requester to judge a candidate that it did not make."""
    order = assignment.instruction(MeasureOrder)
    with assignment.excusing_the_requester("measured"):
        return route_measurement(
            run.link, order, assignment.weights, candidate.weights, assignment.reference
        )
    return None
