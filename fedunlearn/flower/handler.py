"""The requester's side of a request: unlearn, measure, and reply with aggregates only."""

import time

import numpy as np
from flwr.app import Message

from fedunlearn.data.records import Records
from fedunlearn.evidence.assessment import assess
from fedunlearn.evidence.survey import Survey, take_survey
from fedunlearn.flower import messages
from fedunlearn.flower.messages import MeasureOrder, RequestOrder, RequestReply, UnlearnOrder
from fedunlearn.methods import find_method
from fedunlearn.models.classifier import Classifier
from fedunlearn.randomness import stream


def handle_unlearning(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    """Answer an `UnlearnOrder`. `model` holds the weights that came with it, and is changed."""
    order = messages.unpack(message.content, UnlearnOrder)
    method = find_method(order.method)
    settings = method.settings(order.settings)
    started = time.perf_counter()
    survey = _survey(message, order, model, forget, retain)
    if len(forget):
        method.module.unlearn(model, survey, settings, _stream(order, "unlearning"))
    reply = _report(order, survey, model, time.perf_counter() - started)
    content = messages.pack(reply, model=messages.pack_weights(model.weights()))
    return Message(content, reply_to=message)


def handle_measurement(
    message: Message, model: Classifier, *, forget: Records, retain: Records
) -> Message:
    """Answer a `MeasureOrder`, with `model` as in `handle_unlearning`."""
    order = messages.unpack(message.content, MeasureOrder)
    survey = _survey(message, order, model, forget, retain)
    arrays = message.content.array_records["candidate"]
    model.load(messages.unpack_weights(arrays, like=model.weights()))
    return Message(messages.pack(_report(order, survey, model, 0.0)), reply_to=message)


def _survey(
    message: Message, order: RequestOrder, model: Classifier, forget: Records, retain: Records
) -> Survey:
    orphaned = set(forget.labels.tolist()) - {*retain.labels.tolist(), *order.classes_elsewhere}
    return take_survey(
        model,
        forget=forget,
        retain=retain,
        reference=messages.unpack_records(message.content.array_records["reference"]),
        gone={*order.retired, *orphaned},
        rng=_stream(order, "survey"),
    )


def _report(
    order: RequestOrder, survey: Survey, candidate: Classifier, seconds: float
) -> RequestReply:
    started = time.perf_counter()
    return RequestReply(
        findings=assess(survey, candidate, _stream(order, "assessment")),
        leaving=survey.leaving,
        unlearning_seconds=seconds,
        evidence_seconds=time.perf_counter() - started,
    )


def _stream(order: RequestOrder, purpose: str) -> np.random.Generator:
    """Not keyed by the request's random id, so that a dry run foretells the real one."""
    return stream(order.blueprint.seed, purpose, order.client)
