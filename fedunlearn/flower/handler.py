"""The requester's side of a request: unlearn, measure, and reply with aggregates only."""

import time

from flwr.app import Message

from fedunlearn.configuration import Overrides
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.evidence.triage import find_absent_classes
from fedunlearn.flower import messages
from fedunlearn.flower.messages import RequestIns, RequestRes, UnlearnIns
from fedunlearn.methods import Method, find_method
from fedunlearn.methods.task import Task
from fedunlearn.models.classifier import Classifier
from fedunlearn.randomness import stream

EXACT_BY_DUE_DATE = "A retraining makes the request exact by its due date."
"""A site reads a method's failure too, and can run none of the operator's commands."""


def handle_unlearning(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    ins = messages.unpack(message.content, UnlearnIns)
    task = _task(message, ins, model, forget, retain)
    try:
        return reply_with_candidate(message, task, find_method(ins.method), ins.settings)
    except Failure as error:
        raise Failure(f"{error} {EXACT_BY_DUE_DATE}") from error


def reply_with_candidate(message: Message, task: Task, method: Method, given: Overrides) -> Message:
    candidate, seconds = task.solved_by(method, method.settings(given))
    reply = _report(task, candidate, seconds)
    content = messages.pack(reply, arrays=messages.pack_weights(candidate.weights()))
    return Message(content, reply_to=message)


def handle_measurement(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    ins = messages.unpack(message.content, RequestIns)
    task = _task(message, ins, model, forget, retain)
    reply = _report(task, _models(message, model)["candidate"], 0.0)
    return Message(messages.pack(reply), reply_to=message)


def handle_audit(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    from fedunlearn.evidence.audit import audit  # spares every other message scikit-learn

    ins = messages.unpack(message.content, RequestIns)
    task, models = _task(message, ins, model, forget, retain), _models(message, model)
    findings = audit(
        task.triage,
        {"original": model} | models,
        task.assessed(models["candidate"]),
        stream(task.seed, "audit"),
        trained_anew=find_method(ins.method).exact,
    )
    return Message(messages.pack(findings), reply_to=message)


def _models(message: Message, model: Classifier) -> dict[str, Classifier]:
    others = messages.unpack_others(message.content, like=model.weights())
    return {name: model.copy().load(weights) for name, weights in others.items()}


def _task(
    message: Message, ins: RequestIns, model: Classifier, forget: Records, retain: Records
) -> Task:
    taught = [*retain.classes, *ins.classes_elsewhere]
    reference = messages.unpack_reference(message.content)
    if reference.image_shape != forget.image_shape:  # one side's files were grey
        forget, retain, reference = (part.in_colour() for part in (forget, retain, reference))
    return Task(
        model,
        forget=forget,
        retain=retain,
        reference=reference,
        absent_classes=find_absent_classes(forget.classes, taught=taught, retired=ins.retired),
        # Not keyed by the request's random id, so that a dry run foretells the real one.
        seed=ins.model_spec.seed,
        history=ins.history,
    )


def _report(task: Task, candidate: Classifier, seconds: float) -> RequestRes:
    started = time.perf_counter()
    return RequestRes(
        findings=task.assessed(candidate),
        removed_classes=task.triage.removed_classes,
        retained_classes=task.retain.classes,
        unlearning_seconds=seconds,
        evidence_seconds=time.perf_counter() - started,
    )
