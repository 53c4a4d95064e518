"""What a client does with each message. All that lasts between them is in the site's directory."""

import math
from collections.abc import Callable
from functools import lru_cache

import joblib
import numpy as np
from flwr.app import Context, Message

from clients.site import (
    check_enough_to_unlearn,
    is_deployed,
    open_site,
    runtime_of,
    training_records,
)
from fedunlearn.data.records import Records
from fedunlearn.evidence.metrics import classification_metrics
from fedunlearn.flower import messages
from fedunlearn.flower.handler import handle_audit, handle_measurement, handle_unlearning
from fedunlearn.flower.memory import free_old_messages
from fedunlearn.flower.messages import (
    ChannelIns,
    ChannelMeans,
    ChannelRes,
    EvaluateIns,
    EvaluateRes,
    RequestIns,
    SiteIns,
    TrainIns,
    TrainRes,
)
from fedunlearn.methods.fedcdp import channel_means
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware, threads
from fedunlearn.models.training import train_locally
from fedunlearn.models.weights import Weights
from fedunlearn.randomness import stream
from fedunlearn.receipt import SiteScore
from fedunlearn.request import MIN_REPORTABLE
from fedunlearn.settings import ModelSpec
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.store.site import EVALUATED_SPLITS


def train(message: Message, context: Context) -> Message:
    free_old_messages()
    ins = messages.unpack(message.content, TrainIns)
    site, parts, loss = open_site(ins, context), {}, math.nan
    if len(records := training_records(site, ins, context)):
        rng = stream(ins.model_spec.seed, "training", ins.client, ins.server_round)
        # Even a copy waits for all of its threads, and the other cores are busy.
        with threads(runtime_of(ins, context).cpus_per_client):
            model = _model(message, ins, context)
            loss = train_locally(
                model,
                records,
                ins.training,
                server_round=ins.server_round,
                rng=rng,
                proximal_mu=ins.proximal_mu,
            )
            parts[messages.ARRAYS] = messages.pack_weights(model.weights())
    reply = TrainRes(
        classes=records.classes,
        loss=loss if len(records) >= MIN_REPORTABLE and math.isfinite(loss) else None,
        has_filings=Mailbox(site).has_filings(),
        has_held_out=any(
            site.in_split(split).sum() >= MIN_REPORTABLE for split in EVALUATED_SPLITS
        ),
    )
    return Message(
        messages.pack(reply, None, **parts, **messages.pack_num_examples(len(records))),
        reply_to=message,
    )


def evaluate(message: Message, context: Context) -> Message:
    """Score the model on the site's own held-out images. No figure is about fewer than ten."""
    ins = messages.unpack(message.content, EvaluateIns)
    site, splits = open_site(ins, context), {}
    with threads(runtime_of(ins, context).cpus_per_client):
        model = _model(message, ins, context)
        for split in EVALUATED_SPLITS:
            if len(records := site.retained(retired=ins.retired, split=split)) >= MIN_REPORTABLE:
                labels, probabilities = records.labels, model.probabilities(records)
                rare = np.flatnonzero(np.bincount(labels) < MIN_REPORTABLE).tolist()
                common = classification_metrics(labels, probabilities, rare)
                splits[split] = SiteScore(
                    records=len(records),
                    accuracy=float(np.mean(probabilities.argmax(axis=1) == labels)),
                    # With one class, it and the accuracy would give away the rare classes' results.
                    balanced_accuracy=common.balanced_accuracy if len(common.recall) > 1 else None,
                    auc=common.auc,
                )
    counts = messages.pack_num_examples(sum(score.records for score in splits.values()))
    return Message(messages.pack(EvaluateRes(splits=splits), None, **counts), reply_to=message)


def unlearn(message: Message, context: Context) -> Message:
    return _serve_request(handle_unlearning, message, context)


def measure(message: Message, context: Context) -> Message:
    return _serve_request(handle_measurement, message, context)


def audit(message: Message, context: Context) -> Message:
    return _serve_request(handle_audit, message, context)


def channels(message: Message, context: Context) -> Message:
    ins = messages.unpack(message.content, ChannelIns)
    site = open_site(ins, context)
    retain = training_records(site, ins, context)

    def means(records: Records) -> ChannelMeans | None:
        if len(records) < MIN_REPORTABLE:
            return None
        return ChannelMeans(records=len(records), means=channel_means(model, records).tolist())

    with threads(runtime_of(ins, context).cpus_per_client):
        model = _model(message, ins, context)
        by_class = {label: means(retain[retain.labels == label]) for label in retain.classes}
        reply = ChannelRes(
            classes={label: found for label, found in by_class.items() if found},
            forget=means(site.forget_set(ins.request)) if ins.request else None,
        )
    return Message(messages.pack(reply), reply_to=message)


def _serve_request(handle: Callable[..., Message], message: Message, context: Context) -> Message:
    ins = messages.unpack(message.content, RequestIns)
    site = open_site(ins, context)
    forget = site.forget_set(ins.request)
    retain = training_records(site, ins, context)
    if handle is handle_unlearning and is_deployed(context):
        check_enough_to_unlearn(site, forget=forget, retain=retain)
    # No other client works during a request, so the requester takes every core.
    with threads(joblib.cpu_count()):
        return handle(message, _model(message, ins, context), forget=forget, retain=retain)


def _model(message: Message, ins: SiteIns, context: Context) -> Classifier:
    # A deployed site keeps no model between messages, so none can outlast a request.
    build = _blank_model.__wrapped__ if is_deployed(context) else _blank_model
    model, like = build(ins.model_spec, Hardware.choose(runtime_of(ins, context)))
    return model.load(messages.unpack_model(message.content, like=like))


@lru_cache(maxsize=1)
def _blank_model(model_spec: ModelSpec, hardware: Hardware) -> tuple[Classifier, Weights]:
    """Build the model once a process. Clients on one Ray actor each overwrite all of it."""
    model = Classifier.build(model_spec, hardware)
    return model, model.weights()
