"""The life of a request at the server: ledger, method, guard, commit, deletion, receipt."""

from safetensors.numpy import save

from fedunlearn.errors import one_line
from fedunlearn.evidence.attention import attention
from fedunlearn.exhibits import exhibits
from fedunlearn.job import Forget
from fedunlearn.receipt import Receipt
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.events import Answered, Failed
from server.attempt import Attempt, attempt
from server.receipts import covered_by, write_receipt
from server.run import Run


def serve_request(run: Run, step: Forget) -> Receipt:
    federation, request = run.federation, step.request
    if not step.dry_run:
        federation.file_request(request)
        federation.settle()
    if step.is_settled(run.state):
        return run.state.receipts[request.id]
    if step.dry_run:
        made = attempt(run, step)
        if step.keeping:
            write_atomically(step.keeping.candidate, save(made.candidate.weights))
        return write_receipt(run, step, made)
    try:
        step.check_needs(run.state)
        _commit(run, step, attempt(run, step))
    except Exception as error:
        if run.state.errors.get(request.id) != one_line(error):
            federation.record(Failed(request=request.id, error=one_line(error)))
        raise
    federation.settle()
    run.record_test_score()
    return run.state.receipts[request.id]


def _commit(run: Run, step: Forget, made: Attempt) -> None:
    """Record the attempt. For an accepted candidate, that one event makes it the current model."""
    receipt, reply = write_receipt(run, step, made), made.candidate.reply
    receipts, checkpoint = [receipt], None
    if receipt.status == "applied":
        receipts += covered_by(receipt, run.state)
        checkpoint = run.federation.checkpoints.save(
            made.candidate.weights, f"after-{receipt.request}"
        )
    # Taken now, because the models that they are of may be deleted in a moment.
    shown = exhibits(run.federation, step.request)
    maps = {name: attention(run.model.load(w), shown) for name, w in made.models.items()}
    run.federation.record(
        Answered(
            receipts=receipts,
            model=checkpoint,
            val_correct=run.to_digits(made.review.after) if receipt.verdict == "exact" else None,
            classes={receipt.client: reply.retained_classes} if reply else {},
            attention={name: found for name, found in maps.items() if found},
        )
    )
