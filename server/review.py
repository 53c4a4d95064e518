"""Weighs the requester's findings and the guard's, and decides whether a candidate is used."""

import time
from dataclasses import dataclass, replace

from fedunlearn import guard
from fedunlearn.data.records import Mask
from fedunlearn.evidence.assessment import NO_RECORDS
from fedunlearn.evidence.findings import REFUSED, Finding, Verdict, after_audit
from fedunlearn.evidence.observation import frozen_head, observe
from fedunlearn.receipt import Audit
from fedunlearn.settings import Guard
from fedunlearn.weights import is_finite
from server.run import Run
from strategies.assignment import Assignment, Candidate

EXACT = "The model was trained again from the start, without the data."
UNMEASURED = Finding(
    verdict="inconclusive", reason="The requester did not measure the candidate on its records."
)
STILL_REFUSED = Finding(
    verdict="not-forgotten",
    reason="An earlier attempt was refused and this one measured nothing, so the refusal stands.",
)
RECORDS_GONE = "None of the request's records is left to test a candidate on."


@dataclass(frozen=True)
class Review:
    """`before` and `after` say which validation records each model classifies correctly."""

    verdict: Verdict
    reasons: list[str]
    refusals: list[str]
    parts: list[Finding]
    """The final finding on each part of the request. An exact one needs none."""
    gone: set[int]
    before: Mask | None
    after: Mask
    seconds: float


def review(
    run: Run, assignment: Assignment, candidate: Candidate, audit: Audit | None, settings: Guard
) -> Review:
    started = time.perf_counter()
    state, reply = run.state, candidate.reply
    # The guard overlooks a class that leaves, so the requester's word is not enough for that.
    taught = assignment.roster.classes_beside(assignment.request.client) - set(
        assignment.roster.retired
    )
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
    original_head = frozen_head(run.model.load(assignment.weights))
    validation = observe(run.model.load(candidate.weights), run.validation)

    if finite and assignment.method.exact:
        # The guard has no say: were retraining refused for its cost, there would be no way out.
        ruling = guard.Ruling("exact", [EXACT], [])
    else:
        findings = _findings(run, assignment, candidate, audit) if finite else [guard.NOT_FINITE]
        ruling = guard.rule(
            findings,
            validation=validation,
            baseline=run.from_digits(state.baseline) if state.baseline else before,
            original_head=original_head,
            unchanged=guard.is_unchanged(candidate.weights, assignment.weights),
            classes=state.classes,
            gone=gone,
            erased=sorted(leaving | state.erased),
            budget=settings.budget,
        )
        if request.records and NO_RECORDS in findings:
            ruling = replace(ruling, refusals=[*ruling.refusals, RECORDS_GONE])
    return Review(
        verdict=ruling.verdict,
        reasons=ruling.reasons + candidate.notes,
        refusals=ruling.refusals,
        parts=ruling.parts,
        gone=gone,
        before=before,
        after=validation.correct & finite,
        seconds=time.perf_counter() - started,
    )


def _findings(
    run: Run, assignment: Assignment, candidate: Candidate, audit: Audit | None
) -> list[Finding]:
    """Gather what was measured on the request's records. A lack of it overrules no refusal."""
    reported = candidate.reply.findings.conclusions if candidate.reply else []
    findings = after_audit(reported, audit.conclusions if audit else [])
    if any(finding.part for finding in findings):
        return findings
    earlier = run.state.receipts.get(assignment.request.id)
    standing = [STILL_REFUSED] if earlier and earlier.verdict in REFUSED else []
    return [*(findings or [UNMEASURED]), *standing]


def _untaught(run: Run) -> set[int]:
    """Classes that left with earlier requests. Their loss is not this candidate's cost."""
    return {
        run.state.classes.index(name)
        for receipt in run.state.receipts.values()
        if receipt.status == "applied"
        for name in receipt.classes_gone
    } - run.roster.classes_of(run.roster.active)
