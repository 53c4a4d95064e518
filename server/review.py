"""Weighs the requester's findings and the guard's, and decides whether a candidate is used."""

import time
from dataclasses import dataclass

import numpy as np

from fedunlearn import guard
from fedunlearn.data.records import Mask
from fedunlearn.evidence.findings import REFUSED, Finding, Verdict, overall
from fedunlearn.receipt import Audit
from fedunlearn.settings import Guard
from fedunlearn.weights import is_finite
from server.run import Run
from strategies.assignment import Assignment, Candidate

EXACT = "The model was trained again from the start, without the data."
UNMEASURED = Finding(
    verdict="inconclusive", reason="The requester did not measure the candidate on its records."
)
NOT_FINITE = Finding(verdict="not-forgotten", reason="The candidate's weights are not finite.")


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
    state, reply, labels = run.state, candidate.reply, run.validation.labels
    leaving = set(reply.leaving if reply else [])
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

    verdict: Verdict
    if finite and assignment.method.exact:
        # The guard has no say: were retraining refused for its cost, there would be no way out.
        verdict, reasons, refusals = "exact", [EXACT], []
    else:
        findings = [*(reply.findings.conclusions if reply else [UNMEASURED])]
        if audit and (audit.tests or reply):
            # The cheap findings guess at what a retrained model would do. The audit has one.
            findings = [*audit.conclusions]
        applied = (r for r in state.requests.values() if state.is_applied(r.id))
        erased = leaving | {request.label for request in applied if request.label is not None}
        findings += guard.surviving_classes(
            labels=labels, correct=after, classes=state.classes, erased=sorted(erased)
        )
        findings = findings if finite else [NOT_FINITE]
        verdict, reasons = overall(findings), [finding.reason for finding in findings]
        refusals = [finding.reason for finding in findings if finding.verdict in REFUSED]
        refusals += guard.objections(
            labels=labels,
            baseline=run.from_digits(state.baseline) if state.baseline else before,
            correct=after,
            classes=state.classes,
            gone=gone,
            budget=settings.budget,
        )
    seconds = time.perf_counter() - started
    return Review(verdict, reasons + candidate.notes, refusals, gone, before, after, seconds)


def _untaught(run: Run) -> set[int]:
    """Classes that left with earlier requests. Their loss is not this candidate's cost."""
    return {
        run.state.classes.index(name)
        for receipt in run.state.receipts.values()
        if receipt.status == "applied"
        for name in receipt.classes_gone
    } - run.roster.classes_of(run.roster.active)
