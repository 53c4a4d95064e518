"""A request's story in plain words, for a reader who is no engineer."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedunlearn.methods import methods
from fedunlearn.receipt import Receipt
from fedunlearn.request import FEW, Request
from fedunlearn.store.state import State
from fedunlearn.units import percent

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
METRICS = {
    "forget_accuracy": "Accuracy on the forget set",
    "retain_accuracy": "Accuracy on the requester's retained records",
    "fidelity": "Fidelity",
    "forgetting_score": "Forgetting score",
    "mia_success_rate": "MIA success rate",
    "membership_auc": "Loss attack AUC",
    "rmia_auc": "RMIA AUC",
    "difference_attack_auc": "Difference attack AUC",
    "test_accuracy": "Test accuracy",
    "test_balanced_accuracy": "Balanced test accuracy",
    "test_weighted_f1": "Weighted test F1",
    "test_marker_success": "Marker success",
    "test_marked_accuracy": "True-label accuracy on marked images",
    "prediction_agreement": "Agreement with the retrained model",
}


@dataclass(frozen=True)
class Answer:
    tone: str
    headline: str
    asked: str
    done: list[str]
    shows: list[str]
    limits: list[str]
    next_steps: list[str]


def answer(request: Request, state: State) -> Answer:
    receipt, asked = state.receipts.get(request.id), _asked(request, state)
    excluded = "The data has been kept out of all training since it was asked for."
    failure = (
        [f"The last try failed: {state.errors[request.id]}"] if request.id in state.errors else []
    )
    if receipt is None:
        shows = ["Nothing has been measured. Assume that the model still holds the data."]
        step = f"Run `fedunlearn forget DIR --request {request.id}`."
        return Answer("bad", "Not removed yet", asked, [excluded, *failure], shows, [], [step])
    tone, headline = _headline(receipt)
    done = [excluded, *_done(receipt), *failure]
    return Answer(
        tone,
        headline,
        asked,
        done,
        list(_shows(receipt)),
        list(_limits(receipt)),
        receipt.next_steps,
    )


def _asked(request: Request, state: State) -> str:
    count = f"{request.records:,}" if request.records else f"fewer than {FEW}"
    if request.label is not None:
        what = f'to retire the class "{state.classes[request.label]}"'
    elif request.kind == "client":
        what = "to withdraw, with all of its records"
    elif request.kind == "patient":
        what = f"to forget one patient ({count} records)"
    else:
        what = f"to forget {count} records"
    return f"On {state.filed[request.id][:10]}, {request.client} asked {what}."


def _headline(receipt: Receipt) -> tuple[str, str]:
    if receipt.status == "open":
        return "bad", "Not removed: the attempt was refused"
    if receipt.partial:
        return "unsure", "Handled at one site only: the patient has records elsewhere"
    if receipt.verdict == "exact":
        return "good", "Removed exactly"
    if receipt.verdict == "inconclusive":
        return "unsure", "Processed, but forgetting is not shown"
    if receipt.confirmed_by_retraining:
        return "good", "Forgotten, and confirmed against a retrained model"
    return "good", "Forgotten as far as measured, without a retrained model to compare"


def _done(receipt: Receipt) -> Iterator[str]:
    method = methods().get(receipt.method)
    summary = f" ({method.summary})" if method else ""
    yield f"The method {receipt.method}{summary} ran for {receipt.seconds.unlearning:.1f} seconds."
    if receipt.traffic.contacted == [receipt.client]:
        yield f"Only {receipt.client} took part in it."
    elif receipt.traffic.contacted:
        yield f"It involved {', '.join(receipt.traffic.contacted)}."
    if receipt.audit:
        yield "An audit then had the remaining clients train a model without the data, to compare."
    if receipt.status == "open":
        yield "The result was refused, and the model in use was not changed."
    elif receipt.older_models_kept:
        yield "The result became the model in use."
    else:
        yield "The result became the model in use, and all older models were deleted."


def _shows(receipt: Receipt) -> Iterator[str]:
    if receipt.forget_set and (trait := receipt.forget_set.of_trait):
        yield (
            f"{trait.records or 'Some'} of the records share a mark or another trigger that "
            "the model had learned to take as the sign of their label."
        )
    yield from dict.fromkeys(receipt.reasons + receipt.refusals)
    before, after = receipt.validation.before, receipt.validation.after
    if after:
        verb = "went" if receipt.status == "applied" else "would have gone"
        change = f"from {percent(before.accuracy)} to {percent(after.accuracy)}"
        yield f"Accuracy on other images {verb} {change}."


def _limits(receipt: Receipt) -> Iterator[str]:
    if receipt.verdict != "exact":
        yield "This is approximate unlearning. A test that was not run might still find a trace."
        if not receipt.audit:
            yield "The model was not compared with one that never saw the data."
        if receipt.forget_set and receipt.forget_set.of_trait:
            yield "The model may still react to the trait, though not with that label."
        if receipt.kind == "class":
            yield "Inside, the model may still tell the class apart, and could soon relearn it."
    if receipt.older_models_kept:
        yield f"{len(receipt.older_models_kept)} older models were kept; they hold the data."
    for export in receipt.earlier_exports:
        yield f"The export {export.file} of {export.time[:10]} may still hold the data."
    yield "Copies of earlier models, at clients or elsewhere, are beyond this record."
    yield "The client's working copy of the images is erased; its source files are its own duty."
