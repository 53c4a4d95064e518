"""The life of a request at the server: ledger, method, guard, commit, deletion, receipt."""

import time
from dataclasses import replace

from fedunlearn.errors import Failure, one_line
from fedunlearn.flower.messages import MeasureOrder, RequestReply
from fedunlearn.flower.routing import route_measurement
from fedunlearn.job import Forget
from fedunlearn.methods import find_method
from fedunlearn.progress import Notice, Progress
from fedunlearn.receipt import Receipt
from fedunlearn.store.events import Answered, Failed, to_digits
from fedunlearn.weights import is_finite
from server.receipts import covered_by, write_receipt
from server.review import Review, review
from server.run import Run
from strategies import answer_for
from strategies.assignment import Assignment, Candidate


def serve_request(run: Run, step: Forget) -> Receipt:
    federation, request = run.federation, step.request
    if not step.dry_run:
        federation.file_request(request)
        federation.settle()
    if run.state.is_settled_for(request.id, exact=find_method(step.method).exact):
        return run.state.receipts[request.id]
    if step.dry_run:
        return _attempt(run, step)[0]
    try:
        receipt, candidate, outcome = _attempt(run, step)
    except Exception as error:
        federation.record(Failed(request=request.id, error=one_line(error)))
        raise
    _commit(run, receipt, candidate, outcome)
    return run.state.receipts[request.id]


def _attempt(run: Run, step: Forget) -> tuple[Receipt, Candidate, Review]:
    """Make and judge a candidate. Nothing is stored here."""
    started = time.perf_counter()
    run.link.take_traffic()
    assignment = Assignment(
        roster=replace(run.roster, trial=step.request) if step.dry_run else run.roster,
        request=step.request,
        method=find_method(step.method),
        settings=step.settings,
        weights=run.current_weights(),
        first_weights=run.first_weights,
        reference=run.federation.split("reference"),
        report=run.report,
    )
    task = f"Forgetting at {step.request.client}"
    run.report(Progress(task=task, done=0, total=1))
    candidate = answer_for(assignment.method)(assignment)
    if candidate.reply is None and is_finite(candidate.weights):
        candidate = replace(candidate, reply=_measure(run, assignment, candidate))
    outcome = review(run, assignment, candidate, step.guard)
    run.report(Progress(task=task, done=1, total=1))
    seconds = time.perf_counter() - started
    return write_receipt(run, step, assignment, candidate, outcome, seconds), candidate, outcome


def _measure(run: Run, assignment: Assignment, candidate: Candidate) -> RequestReply | None:
    """Ask the requester to judge a candidate that it did not make. It may well be gone."""
    request = assignment.request
    if run.state.standing(request.client) == "withdrawn":
        return None
    order = MeasureOrder(**assignment.roster.order_about(request))
    try:
        return route_measurement(
            run.link, order, assignment.weights, candidate.weights, assignment.reference
        )
    except Failure as problem:
        run.report(Notice(text=f"The forget set could not be measured: {problem}"))
        return None


def _commit(run: Run, receipt: Receipt, candidate: Candidate, outcome: Review) -> None:
    federation = run.federation
    if receipt.status == "open":
        federation.record(Answered(receipts=[receipt], model=None))
    else:
        checkpoint = federation.checkpoints.save(candidate.weights, f"after-{receipt.request}")
        federation.record(
            Answered(
                receipts=[receipt, *covered_by(receipt, run.state)],
                model=checkpoint,
                val_correct=to_digits(outcome.after) if receipt.verdict == "exact" else None,
            )
        )
    federation.settle()
    run.record_test_score()
