"""Writes down what an attempt did, what it showed, and what is left to do."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedunlearn.data.records import Mask
from fedunlearn.federation.evaluation import recall
from fedunlearn.findings import Verdict
from fedunlearn.formatting import counted
from fedunlearn.methods import Needs, find_method
from fedunlearn.models.weights import is_finite
from fedunlearn.receipt import FORMAT, Export, Performance, Receipt, Seconds, Validation
from fedunlearn.request import SERVER, Request
from fedunlearn.store.checkpoints import fingerprint
from fedunlearn.store.state import State
from server.attempt import Attempt, Review
from server.context import ServerContext

NEEDS_REQUEST = "That needs a request of its own, unless it has had one."
NOT_RETIRED = (
    "The class was not retired, because the operator did not agree to that. This request stands "
    "for the site's own images of it."
)


def write_receipts(
    server: ServerContext, requests: Sequence[Request], made: Attempt
) -> list[Receipt]:
    """Return a receipt for each of the requests that one attempt was for."""
    state, plan, candidate, review = server.state, made.plan, made.candidate, made.review
    method, reply, applied = find_method(plan.method), candidate.reply, not review.refusals
    after = fingerprint(candidate.weights)
    before = state.model.sha256 if state.model else after
    is_replaced = review.verdict == "exact" or after != before
    older = [
        *(f"models/{m.file}" for m in (state.models if is_replaced else state.models[:-1])),
        *(f"updates/{u.file.file}" for u in state.updates),
    ]
    verdict, reasons, parts = review.verdict, review.reasons, review.parts
    if len(requests) > 1 and verdict != "exact":
        # What was measured on all of the records together says nothing about one patient's.
        together = f"It was served with {counted(len(requests) - 1, 'other request')}"
        reasons = [f"{together}, and these findings are about all of them together.", *reasons]
        verdict, parts = "inconclusive" if applied else verdict, []
    place = {"at": plan.options.at} if method.needs is Needs.POOLED else {}
    evidence = {
        "format": FORMAT,
        "status": "applied" if applied else "open",
        "method": plan.method,
        "verdict": verdict,
        "parts": parts,
        "confirmed_by_retraining": verdict in ("exact", "forgotten"),
        "refusals": review.refusals,
        "dry_run": plan.dry_run,
        "round": state.round,
        "settings": method.settings(plan.settings).model_dump() | place,
        "recovery_rounds": plan.options.recovery_rounds,
        "model_before": before,
        "model_after": after if applied else before,
        "candidate": after,
        "classes_gone": [state.classes[label] for label in review.absent_classes],
        "validation": Validation(
            records=len(server.validation),
            budget=plan.options.guard.budget,
            before=_performance(server, review.before, review),
            after=_performance(
                server, review.after if is_finite(candidate.weights) else None, review
            ),
        ),
        "forget_set": reply.findings if reply else None,
        "audit": made.audit,
        "seconds": Seconds(
            unlearning=candidate.seconds,
            evidence=review.seconds + (reply.evidence_seconds if reply else 0),
            total=made.seconds,
        ),
        "traffic": made.traffic,
        "older_models_kept": older if state.settings.keep_history else [],
    }
    return [
        Receipt(
            **evidence,
            **_about(request, state, verdict, applied=applied),
            reasons=[*reasons, *_remarks(request, state)],
        )
        for request in requests
    ]


def _remarks(request: Request, state: State) -> Iterator[str]:
    if request.id in state.proposed and request.label is None:
        yield NOT_RETIRED
    if readmitted := state.readmitted.get(request.id):
        yield (
            f"The patient consented again on {readmitted[:10]}. This receipt is about the records "
            "as they were erased; the model may hold the same images, as added since."
        )


def covered_by_others(state: State) -> tuple[list[Request], list[Receipt]]:
    """Settle the requests that another one covers: a withdrawal, or one for the same class.

    Return the requests that withdrawn clients' proposals become, and all the receipts.
    """

    def has_left(request: Request) -> bool:
        return state.standing(request.client) == "withdrawn"

    proposals = [request.as_records() for request in filter(has_left, state.proposals)]
    applied = [r for r in state.requests.values() if r.label is not None and state.is_applied(r.id)]
    by_class = {
        r.label: state.receipts[r.id] for r in sorted(applied, key=lambda r: state.is_exact(r.id))
    }
    receipts = []
    for request in [*state.outstanding, *proposals]:
        if (other := by_class.get(request.label)) is None and has_left(request):
            other = state.receipts[state.withdrawals[request.client]]
            label = None if request.label is None else state.classes[request.label]
            if label is not None and (other.verdict == "exact" or label not in other.classes_gone):
                continue  # the class came too late for that model, and other clients taught it too
        if other is None or request.id in state.reopened:
            continue
        # The other's verdict is about all of its records together, not about these on their own.
        verdict: Verdict = "exact" if other.verdict == "exact" else "inconclusive"
        if state.is_applied(request.id) and verdict != "exact":
            continue
        reasons = [f"Settled by request {other.request}, which covered these records too."]
        own = {
            "format": FORMAT,
            "verdict": verdict,
            "parts": [],
            "reasons": [*reasons, *_remarks(request, state)],
            "forget_set": None,
            "audit": None,
            "confirmed_by_retraining": verdict == "exact",
        }
        receipts.append(
            other.model_copy(update=own | _about(request, state, verdict, applied=True))
        )
    return proposals, receipts


def _about(request: Request, state: State, verdict: Verdict, *, applied: bool) -> dict[str, Any]:
    """Return the fields that say which request a receipt is for, and what is left of it."""
    request = state.requests.get(request.id, request)

    def copies(kind: str) -> list[Export]:
        return [Export(**copy.model_dump()) for copy in state.copies if copy.kind == kind]

    return {
        "request": request.id,
        "kind": request.kind,
        "client": request.client,
        "label": None if request.label is None else state.classes[request.label],
        "records": request.records,
        "filed": request.filed,
        "due": None if verdict == "exact" else state.due(request),
        "partial": request.is_partial,
        "held_elsewhere": list(dict.fromkeys(request.held_elsewhere + request.copies_elsewhere)),
        "next_steps": list(_next_steps(request, state, verdict, applied=applied)),
        "earlier_exports": copies("export"),
        "earlier_backups": copies("backup"),
    }


def _performance(server: ServerContext, correct: Mask | None, review: Review) -> Performance | None:
    if correct is None:
        return None
    remaining = correct[~server.validation.having(review.absent_classes)]
    return Performance(
        accuracy=remaining.mean() if len(remaining) else None,
        recall=recall(server.validation.labels, correct, server.state.classes),
    )


def _next_steps(
    request: Request, state: State, verdict: Verdict, *, applied: bool
) -> Iterator[str]:
    """Say what is left to do. A deployed site reads it too, so there it names no command."""
    if verdict != "exact":
        so_far = "The model may still hold the data" if applied else "The model was not changed"
        due = state.due(request)[:10]
        plan = f"To remove the data exactly, run `fedunlearn retrain DIR` by {due}."
        if state.settings.is_ridge and not state.mode.has_local_sites and applied:
            plan = (
                f"It is exact once each site that held the data has been connected; due by {due}."
            )
        elif start := state.latest_start(request):
            plan = (
                f"The server starts to retrain without the data by {start[:10]}, so that the "
                f"request is exact by {due}. Every site must be connected for that."
            )
        yield f"{so_far}. {plan}"
    for client in request.held_elsewhere:
        yield f"When this was filed, {client} also held records of this patient. {NEEDS_REQUEST}"
    for holder in [*request.copies_elsewhere, *[SERVER] * request.copies_at_server]:
        yield f"An identical copy of an image was found at {holder}. {NEEDS_REQUEST}"
