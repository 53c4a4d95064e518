"""The requester's side of a request: unlearn, measure, and reply with aggregates only.

Each handler takes the model that came with the message, and may change it.
"""

import time

import numpy as np
from flwr.app import Message

from fedunlearn.data.records import Records
from fedunlearn.evidence.assessment import assess
from fedunlearn.evidence.findings import Findings
from fedunlearn.evidence.survey import Survey, take_survey
from fedunlearn.flower import messages
from fedunlearn.flower.messages import RequestOrder, RequestReply, UnlearnOrder
from fedunlearn.methods import find_method
from fedunlearn.models.classifier import Classifier
from fedunlearn.randomness import stream


def handle_unlearning(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    order = messages.unpack(message.content, UnlearnOrder)
    method = find_method(order.method)
    settings = method.settings(order.settings)
    started = time.perf_counter()
    survey = _survey(message, order, model, forget, retain)
    if len(forget):
        method.module.unlearn(model, survey, settings, _stream(order, "unlearning"))
    reply = _report(order, survey, model, retain, time.perf_counter() - started)
    content = messages.pack(reply, model=messages.pack_weights(model.weights()))
    return Message(content, reply_to=message)


def handle_measurement(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    order = messages.unpack(message.content, RequestOrder)
    survey = _survey(message, order, model, forget, retain)
    reply = _report(order, survey, _models(message, model)["candidate"], retain, 0.0)
    return Message(messages.pack(reply), reply_to=message)


def handle_audit(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    from fedunlearn.evidence.audit import audit  # spares every other message scikit-learn

    order = messages.unpack(message.content, RequestOrder)
    survey, models = _survey(message, order, model, forget, retain), _models(message, model)
    cheap = _assess(order, survey, models["candidate"])
    findings = audit(
        survey,
        {"original": model} | models,
        cheap,
        _stream(order, "audit"),
        trained_anew=find_method(order.method).exact,
    )
    return Message(messages.pack(findings), reply_to=message)


def _models(message: Message, model: Classifier) -> dict[str, Classifier]:
    others = messages.unpack_others(message.content, like=model.weights())
    return {name: model.copy().load(weights) for name, weights in others.items()}


def _survey(
    message: Message, order: RequestOrder, model: Classifier, forget: Records, retain: Records
) -> Survey:
    orphaned = set(forget.classes) - {*retain.classes, *order.classes_elsewhere}
    return take_survey(
        model,
        forget=forget,
        retain=retain,
        reference=messages.unpack_records(message.content.array_records["reference"]),
        gone={*order.retired, *orphaned},
        past=order.past,
        rng=_stream(order, "survey"),
    )


def _report(
    order: RequestOrder, survey: Survey, candidate: Classifier, retain: Records, seconds: float
) -> RequestReply:
    started = time.perf_counter()
    return RequestReply(
        findings=_assess(order, survey, candidate),
        leaving=survey.leaving,
        retained_classes=retain.classes,
        unlearning_seconds=seconds,
        evidence_seconds=time.perf_counter() - started,
    )


def _assess(order: RequestOrder, survey: Survey, candidate: Classifier) -> Findings:
    steered = find_method(order.method).steered
    return assess(survey, candidate, _stream(order, "assessment"), steered=steered)


def _stream(order: RequestOrder, purpose: str) -> np.random.Generator:
    """Not keyed by the request's random id, so that a dry run foretells the real one."""
    return stream(order.blueprint.seed, purpose, order.client)
