"""The life of a request at the server: ledger, method, guard, commit, deletion, receipt."""

from fedunlearn.errors import Failure, one_line
from fedunlearn.evidence.attention import attention
from fedunlearn.exhibits import exhibits
from fedunlearn.job import Forget
from fedunlearn.receipt import Receipt
from fedunlearn.store.events import Answered, Failed, Requested
from server.attempt import Attempt, attempt
from server.receipts import covered_by_withdrawal, write_receipts
from server.run import Run

MAX_RESTARTS = 2
"""How often sites' requests may send a retraining back to its start. Then they wait for it."""


class Postponed(Failure):
    pass


def try_out(run: Run, step: Forget) -> list[Receipt]:
    """Return the receipts that a method would earn. Nothing is recorded."""
    made = attempt(run, step)
    if step.cache:
        step.cache.open().keep_candidate(made.candidate.weights)
    return write_receipts(run, step.requests, made)


def serve_requests(run: Run, step: Forget, *, can_wait: bool = False) -> list[Receipt]:
    """Serve requests that are in the ledger. With `can_wait`, a retraining may go first."""
    state, names = run.state, [request.id for request in step.requests]
    try:
        step.check_needs(state)
        made = attempt(run, step)
        receipts = write_receipts(run, step.requests, made)
        restarts = receipts[0].changed_the_model and state.would_restart_retraining(names)
        if can_wait and restarts and state.retraining and state.retraining.restarts >= MAX_RESTARTS:
            raise Postponed("It waits for the retraining that is under way.")
        return commit(run, receipts, made)
    except Exception as error:
        failed = [
            n for n in names if state.errors.get(n) != one_line(error) and not state.is_applied(n)
        ]
        run.federation.record(*(Failed(request=name, error=one_line(error)) for name in failed))
        raise


def commit(
    run: Run, receipts: list[Receipt], made: Attempt, *, contributors: list[str] | None = None
) -> list[Receipt]:
    """Record an attempt. For an accepted candidate, that one event makes it the current model."""
    federation, reply, exact = run.federation, made.candidate.reply, made.review.verdict == "exact"
    checkpoint, maps = None, {}
    if run.state.round and (exact or receipts[0].changed_the_model):
        title = f"after-{receipts[0].request}" if receipts else "retrained"
        checkpoint = federation.checkpoints.save(made.candidate.weights, title)
    if made.models:
        # Taken now, because the models that they are of may be deleted in a moment.
        shown = exhibits(federation, run.state.requests[receipts[0].request])
        maps = {name: attention(run.model.load(w), shown) for name, w in made.models.items()}
    federation.record(
        Answered(
            receipts=receipts,
            model=checkpoint,
            val_correct=run.to_digits(made.review.after) if exact else None,
            classes={receipts[0].client: reply.retained_classes} if reply else {},
            attention={name: found for name, found in maps.items() if found},
            contributors=contributors,
        )
    )
    close_covered(run)
    federation.settle()
    run.record_test_score()
    return [federation.receipt(receipt.request) for receipt in receipts]


def close_covered(run: Run) -> None:
    """Give a receipt to each request and proposal of a client that has withdrawn since."""
    requests, receipts = covered_by_withdrawal(run.state)
    if receipts:
        answer = Answered(receipts=receipts, model=None, classes={}, attention={})
        run.federation.record(*(Requested(request=request) for request in requests), answer)
