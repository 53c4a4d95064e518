"""What a client does with each message. All that lasts between them is in the site's directory."""

from collections.abc import Callable
from functools import lru_cache

import joblib
from flwr.app import Context, Message

from clients.place import open_site, runtime_of
from fedunlearn.data.records import Records
from fedunlearn.flower import messages
from fedunlearn.flower.garbage import free_old_messages
from fedunlearn.flower.handler import handle_audit, handle_measurement, handle_unlearning
from fedunlearn.flower.messages import (
    ChannelMeans,
    ChannelOrder,
    ChannelReply,
    Order,
    RequestOrder,
    TrainOrder,
    TrainReply,
)
from fedunlearn.methods.fedcdp import channel_means
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, threads
from fedunlearn.randomness import stream
from fedunlearn.request import FEW
from fedunlearn.settings import Blueprint
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.training import train_locally
from fedunlearn.weights import Weights


def train(message: Message, context: Context) -> Message:
    free_old_messages()
    order = messages.unpack(message.content, TrainOrder)
    site, parts = open_site(order, context), {}
    if len(records := site.retained(retired=order.retired, trial=order.trial)):
        rng = stream(order.blueprint.seed, "training", order.client, order.server_round)
        # Even a copy waits for all of its threads, and the other cores are busy.
        with threads(runtime_of(order, context).cpus_per_client):
            model = _model(message, order, context)
            train_locally(
                model,
                records,
                order.training,
                server_round=order.server_round,
                rng=rng,
                proximal_mu=order.proximal_mu,
            )
            parts[messages.ARRAYS] = messages.pack_weights(model.weights())
    reply = TrainReply(classes=records.classes, has_filings=bool(Mailbox(site).unheard()))
    return Message(
        messages.pack(reply, None, **parts, **messages.pack_num_examples(len(records))),
        reply_to=message,
    )


def unlearn(message: Message, context: Context) -> Message:
    return _serve_request(handle_unlearning, message, context)


def measure(message: Message, context: Context) -> Message:
    return _serve_request(handle_measurement, message, context)


def audit(message: Message, context: Context) -> Message:
    return _serve_request(handle_audit, message, context)


def channels(message: Message, context: Context) -> Message:
    order = messages.unpack(message.content, ChannelOrder)
    site = open_site(order, context)
    retain = site.retained(retired=order.retired, trial=order.trial)

    def means(records: Records) -> ChannelMeans | None:
        if len(records) < FEW:
            return None
        return ChannelMeans(records=len(records), means=channel_means(model, records).tolist())

    with threads(runtime_of(order, context).cpus_per_client):
        model = _model(message, order, context)
        by_class = {label: means(retain[retain.labels == label]) for label in retain.classes}
        reply = ChannelReply(
            classes={label: found for label, found in by_class.items() if found},
            forget=means(site.forget_set(order.request)) if order.request else None,
        )
    return Message(messages.pack(reply), reply_to=message)


def _serve_request(handle: Callable[..., Message], message: Message, context: Context) -> Message:
    order = messages.unpack(message.content, RequestOrder)
    site = open_site(order, context)
    forget = site.forget_set(order.request)
    retain = site.retained(retired=order.retired, trial=order.trial)
    # No other client works during a request, so the requester takes every core.
    with threads(joblib.cpu_count()):
        return handle(message, _model(message, order, context), forget=forget, retain=retain)


def _model(message: Message, order: Order, context: Context) -> Classifier:
    model, like = _blank_model(order.blueprint, Hardware.choose(runtime_of(order, context)))
    return model.load(messages.unpack_model(message.content, like=like))


@lru_cache(maxsize=1)
def _blank_model(blueprint: Blueprint, hardware: Hardware) -> tuple[Classifier, Weights]:
    """Built once a process. Clients on one Ray actor share it; each overwrites all of it."""
    model = Classifier.build(blueprint, hardware)
    return model, model.weights()
