"""Writes down what an attempt did, what it showed, and what is left to do."""

from collections.abc import Iterator
from typing import Any

from fedunlearn.data.records import Mask
from fedunlearn.job import Forget
from fedunlearn.methods import Needs
from fedunlearn.receipt import Performance, Receipt, Seconds, Validation
from fedunlearn.request import Request
from fedunlearn.scoring import recall
from fedunlearn.store.checkpoints import fingerprint
from fedunlearn.store.state import State
from fedunlearn.weights import is_finite
from server.attempt import Attempt
from server.review import Review
from server.run import Run

NOTHING_LEFT = "These records were never trained on, or earlier requests had covered all of them."


def write_receipt(run: Run, step: Forget, made: Attempt) -> Receipt:
    assignment, candidate, review = made.assignment, made.candidate, made.review
    state, reply = run.state, candidate.reply
    before, after = fingerprint(assignment.weights), fingerprint(candidate.weights)
    applied = not review.refusals
    older = [
        *(f"models/{m.file}" for m in state.models),
        *(f"updates/{u.file.file}" for u in state.updates),
    ]
    confirmed = made.audit is not None and made.audit.verdict == review.verdict == "forgotten"
    place = {"at": step.options.at} if assignment.method.needs is Needs.POOLED else {}
    return Receipt(
        **_identity(step.request, state),
        status="applied" if applied else "open",
        method=step.method,
        verdict=review.verdict,
        confirmed_by_retraining=confirmed or review.verdict == "exact",
        reasons=review.reasons or [NOTHING_LEFT],
        refusals=review.refusals,
        next_steps=list(_next_steps(step.request, applied, review.verdict, step.dry_run)),
        dry_run=step.dry_run,
        round=state.round,
        settings=assignment.method.settings(step.settings).model_dump() | place,
        recovery_rounds=step.options.recovery_rounds,
        model_before=before,
        model_after=after if applied else before,
        candidate=after,
        classes_gone=[state.classes[label] for label in sorted(review.gone)],
        validation=Validation(
            records=len(run.validation),
            budget=step.options.guard.budget,
            before=_performance(run, review.before, review),
            after=_performance(run, review.after, review) if is_finite(candidate.weights) else None,
        ),
        forget_set=reply.findings if reply else None,
        audit=made.audit,
        seconds=Seconds(
            unlearning=candidate.seconds,
            evidence=review.seconds + (reply.evidence_seconds if reply else 0),
            total=made.seconds,
        ),
        traffic=made.traffic,
        older_models_kept=older if state.settings.keep_history else [],
        earlier_exports=state.exports,
    )


def covered_by(receipt: Receipt, state: State) -> Iterator[Receipt]:
    """Yield receipts for the other requests that an applied one settles too.

    Retraining leaves out all that was ever excluded; a withdrawal names all of a client's records.
    """
    exact = receipt.verdict == "exact"
    withdrawn = receipt.client if receipt.kind == "client" else None
    for request in state.requests.values():
        covered = exact or request.client == withdrawn
        if (
            request.id == receipt.request
            or state.is_settled_for(request.id, exact=exact)
            or not covered
        ):
            continue
        # A withdrawal's verdict is about all the records together, not about these on their own.
        verdict = "exact" if exact else "inconclusive"
        reason = f"Settled by request {receipt.request}, which covered these records too."
        yield receipt.model_copy(
            update=_identity(request, state)
            | {
                "verdict": verdict,
                "reasons": [*receipt.reasons, reason] if exact else [reason],
                "next_steps": list(_next_steps(request, True, verdict, dry_run=False)),
                "forget_set": None,
                "audit": None,
                "confirmed_by_retraining": exact,
            }
        )


def _identity(request: Request, state: State) -> dict[str, Any]:
    return {
        "request": request.id,
        "kind": request.kind,
        "client": request.client,
        "label": None if request.label is None else state.classes[request.label],
        "records": request.records,
        "partial": bool(request.held_elsewhere),
        "held_elsewhere": request.held_elsewhere,
    }


def _performance(run: Run, correct: Mask, review: Review) -> Performance:
    remaining = correct[~run.validation.having(review.gone)]
    return Performance(
        accuracy=remaining.mean() if len(remaining) else None,
        recall=recall(run.validation.labels, correct, run.state.classes),
    )


def _next_steps(request: Request, applied: bool, verdict: str, dry_run: bool) -> Iterator[str]:
    retrain = "forget again with --method retrain"
    if not dry_run:
        retrain = f"run `fedunlearn forget DIR --request {request.id} --method retrain`"
    if not applied:
        yield f"The model was not changed. To remove the data exactly, {retrain}."
    elif verdict == "inconclusive":
        yield f"Nothing shows that the data is forgotten. To be certain, {retrain}."
    for client in request.held_elsewhere:
        yield f"{client} also holds records of this patient; file the same request there."
