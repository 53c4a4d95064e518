"""Weighs the requester's findings and the guard's, and decides whether a candidate is used."""

import time
from dataclasses import dataclass

import numpy as np

from fedunlearn import guard
from fedunlearn.data.records import Mask
from fedunlearn.evidence.findings import Finding, Verdict
from fedunlearn.receipt import Audit
from fedunlearn.settings import Guard
from fedunlearn.weights import is_finite
from server.run import Run
from strategies.assignment import Assignment, Candidate

EXACT = "The model was trained again from the start, without the data."
UNMEASURED = Finding(
    verdict="inconclusive", reason="The requester did not measure the candidate on its records."
)


@dataclass(frozen=True)
class Review:
    """`before` and `after` say which validation records each model classifies correctly."""

    verdict: Verdict
    reasons: list[str]
    refusals: list[str]
    gone: set[int]
    before: Mask
    after: Mask
    seconds: float


def review(
    run: Run, assignment: Assignment, candidate: Candidate, audit: Audit | None, settings: Guard
) -> Review:
    started = time.perf_counter()
    state, reply = run.state, candidate.reply
    # The guard overlooks a class that leaves, so the requester's word is not enough for that.
    taught = set(assignment.order["classes_elsewhere"]) - set(assignment.roster.retired)
    leaving = set(reply.leaving if reply else []) & (set(range(len(state.classes))) - taught)
    # Any class request of the requester's is served too if it withdraws.
    request = assignment.request
    own = state.requests_of(request.client, ["class"]) if request.kind == "client" else []
    leaving |= {
        r.label for r in [request, *map(state.requests.get, own)] if r and r.label is not None
    }
    gone = {*assignment.roster.retired, *leaving, *_untaught(run)}
    finite = is_finite(candidate.weights)
    before = run.validate(assignment.weights)
    after = run.validate(candidate.weights) if finite else np.zeros_like(before)

    if finite and assignment.method.exact:
        # The guard has no say: were retraining refused for its cost, there would be no way out.
        ruling = guard.Ruling("exact", [EXACT], [])
    else:
        findings = reply.findings.conclusions if reply else [UNMEASURED]
        if audit and (audit.tests or reply):
            # The cheap findings guess at what a retrained model would do. The audit has one.
            findings = audit.conclusions
        ruling = guard.rule(
            findings if finite else [guard.NOT_FINITE],
            labels=run.validation.labels,
            baseline=run.from_digits(state.baseline) if state.baseline else before,
            correct=after,
            classes=state.classes,
            gone=gone,
            erased=sorted(leaving | state.erased),
            budget=settings.budget,
        )
    reasons, seconds = ruling.reasons + candidate.notes, time.perf_counter() - started
    return Review(ruling.verdict, reasons, ruling.refusals, gone, before, after, seconds)


def _untaught(run: Run) -> set[int]:
    """Classes that left with earlier requests. Their loss is not this candidate's cost."""
    return {
        run.state.classes.index(name)
        for receipt in run.state.receipts.values()
        if receipt.status == "applied"
        for name in receipt.classes_gone
    } - run.roster.classes_of(run.roster.active)
