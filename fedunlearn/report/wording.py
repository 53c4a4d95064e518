"""What was done for a request and what that shows, for a privacy officer who is no engineer."""

from collections.abc import Iterator

from fedunlearn.evidence.metrics import audit_titles
from fedunlearn.findings import SUBJECTS as SUBJECTS
from fedunlearn.formatting import percent
from fedunlearn.methods import methods
from fedunlearn.receipt import Receipt
from fedunlearn.request import MIN_REPORTABLE, SERVER, Request, RequestStatus

MODELS = {
    "image": "Test image",
    "original": "Original",
    "candidate": "Unlearned",
    "retrained": "Retrained",
    "second_seed": "Retrained again",
    "gap": "Gap",
}
OUTCOMES = {
    "passed": "passed",
    "failed": "failed",
    "overshot": "went too far",
    "unclear": "unclear",
    "blind": "cannot tell",
}
METRICS = audit_titles()


def account(
    request: Request, status: RequestStatus, receipt: Receipt | None
) -> dict[str, list[str]]:
    """Return the sentences on a request's history, under their headings."""
    failure = [f"The last try failed: {status.error}"] if status.error else []
    if receipt is None:
        shows = ["Nothing is known of the model in use. Assume that it holds the data."]
        return {
            "What was asked": [_asked(request, status)],
            "What was done": failure,
            "What the evidence shows": shows,
        }
    return {
        "What was asked": [_asked(request, status)],
        "What was done": [*_done(receipt), *failure],
        "What the evidence shows": list(_shows(receipt)),
        "What it does not show": list(_limits(receipt)),
    }


def next_step(status: RequestStatus) -> list[str]:
    """Say what the operator has to do. An old receipt's own advice may be out of date."""
    if status.due is None:
        return []
    if status.retraining_starts and not (status.overdue or status.retraining_paused):
        starts = status.retraining_starts[:10]
        return [f"If the server is running, it starts to retrain by itself on {starts}."]
    return [f"Run `fedunlearn retrain DIR`; it is due on {status.due[:10]}."]


def _asked(request: Request, status: RequestStatus) -> str:
    if request.client == SERVER:
        return f"On {status.filed[:10]}, the operator asked to erase images of the server's own."
    count = f"{request.records:,}" if request.records else f"fewer than {MIN_REPORTABLE}"
    what = {
        "class": f'to retire the class "{status.label}"',
        "client": "to withdraw, with all of its records",
        "patient": f"to forget one patient, with {count} records still in training",
        "records": f"to forget a list of records, {count} of them still in training",
    }[request.kind]
    return f"On {status.filed[:10]}, {request.client} asked {what}."


def _done(receipt: Receipt) -> Iterator[str]:
    method = methods().get(receipt.method)
    summary = f" ({method.summary})" if method else ""
    yield f"The method {receipt.method}{summary} ran for {receipt.seconds.unlearning:.1f} seconds."
    if receipt.settings.get("at") == "pool":
        yield "It ran at the server, and read the records of every client."
    elif receipt.traffic.contacted == [receipt.client]:
        yield f"No client but {receipt.client} was contacted for it."
    elif receipt.traffic.contacted:
        yield f"It involved {', '.join(receipt.traffic.contacted)}."
    if receipt.audit and not receipt.audit.relearning_rounds:
        yield "An audit then asked the remaining clients to compute their sums again, to compare."
    elif receipt.audit:
        yield "An audit then had the remaining clients train a model without the data, to compare."
    if receipt.status == "open":
        yield "Its result, the candidate, was refused, and the model in use was not changed."
    elif receipt.changed_the_model:
        yield "Its result, the candidate, became the model in use."
    else:
        yield "The model in use stayed as it was."


def _shows(receipt: Receipt) -> Iterator[str]:
    if receipt.forget_set and receipt.forget_set.of_trait:
        yield (
            "Some of the records share a trigger, such as a mark on the image, that the model had "
            "learned to take as the sign of their label."
        )
    yield from dict.fromkeys(receipt.reasons + receipt.refusals)
    before, after = receipt.validation.before, receipt.validation.after
    if before and after and receipt.candidate != receipt.model_before:
        verb = "went" if receipt.status == "applied" else "would have gone"
        change = f"from {percent(before.accuracy)} to {percent(after.accuracy)}"
        yield f"Accuracy on other images {verb} {change}."


def _limits(receipt: Receipt) -> Iterator[str]:
    if receipt.verdict == "exact":
        return
    yield "No test of a model can show that it holds nothing of a record; only retraining can."
    if not receipt.audit:
        yield "The model was not compared with one that never saw the data."
    if receipt.status == "applied" and receipt.forget_set and receipt.forget_set.of_trait:
        yield "The model may still react to the trigger."
    if receipt.kind == "class":
        yield "Inside, the model may still tell the class apart, and could soon relearn it."
