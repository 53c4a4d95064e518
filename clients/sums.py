"""A site's part of the strategy `ridge`: compute features once, and send sums over a fresh draw."""

import time

import joblib
import numpy as np
from flwr.app import Context, Message

from clients.site import open_site, runtime_of
from fedunlearn.data.records import Integers, Records
from fedunlearn.evidence.reconstruction import likeness
from fedunlearn.flower import messages
from fedunlearn.flower.memory import free_old_messages
from fedunlearn.flower.messages import ReconstructionIns, ReconstructionRes, SumsIns, SumsRes
from fedunlearn.models.classifier import FrozenClassifier
from fedunlearn.models.features import cache_features
from fedunlearn.models.hardware import Hardware, threads
from fedunlearn.models.ridge import Sums, draw
from fedunlearn.request import MIN_REPORTABLE
from fedunlearn.store.mailbox import Mailbox
from fedunlearn.store.site import EVALUATED_SPLITS, Site

WORK_SECONDS = 30.0
"""A site answers this often while it computes features, to show progress and meet the timeout."""
COSINE_STEP = 0.05


def upload(message: Message, context: Context) -> Message:
    free_old_messages()
    ins = messages.unpack(message.content, SumsIns)
    site, parts = open_site(ins, context), {}

    def retained(split: str = "train") -> Records:
        return site.retained(retired=ins.retired, trial=ins.trial, split=split)

    held_out = [own for own in map(retained, EVALUATED_SPLITS) if len(own) >= MIN_REPORTABLE]
    if ins.recompute_from is None:
        wanted = np.concatenate([own.places[own.lacks_features] for own in [retained(), *held_out]])
    else:
        wanted = retained().places[ins.recompute_from :]
    done = _compute(message, ins, context, site, wanted) if len(wanted) else 0

    records = retained()
    drawn = draw(records, ins.draw, site.draw_stream(ins.model_spec.seed, records))
    if done == len(wanted) and len(drawn):
        parts[messages.ARRAYS] = messages.pack_arrays(Sums.of(drawn, ins.model_spec.classes).arrays)
    reply = SumsRes(
        classes=records.classes,
        has_filings=Mailbox(site).has_filings(ins.excluded),
        has_held_out=bool(held_out),
        revision=site.index.revisions[-1],
        computed=done,
        left=len(wanted) - done,
    )
    counts = messages.pack_num_examples(len(drawn) if parts else 0)
    return Message(messages.pack(reply, None, **parts, **counts), reply_to=message)


def _compute(message: Message, ins: SumsIns, context: Context, site: Site, rows: Integers) -> int:
    """Compute features for a while, if the backbone was sent. Return for how many records."""
    if not (backbone := messages.unpack_backbone(message.content)):
        return 0
    runtime, deadline, done = runtime_of(ins, context), time.monotonic() + WORK_SECONDS, 0
    with threads(min(runtime.cpus_per_client, joblib.cpu_count())):
        model = FrozenClassifier.of(ins.model_spec, Hardware.choose(runtime), backbone)
        for done in cache_features(model, site.records_folder, rows):
            if time.monotonic() > deadline:
                return done
    return done


def score_guesses(message: Message, context: Context) -> Message:
    """Say how near the server's guesses come to any of a request's records, rounded up."""
    ins = messages.unpack(message.content, ReconstructionIns)
    forget, cosines = open_site(ins, context).forget_set(ins.request), {}
    guesses = messages.unpack_arrays(message.content.array_records[messages.ARRAYS])
    white = guesses.pop(messages.WHITENING)
    if len(forget := forget[~forget.lacks_features]):
        for name in guesses.keys() & set(ReconstructionRes.model_fields):
            steps = np.ceil(likeness(forget.features, white, guesses[name]).max() / COSINE_STEP)
            cosines[name] = min(1.0, round(float(steps) * COSINE_STEP, 2))
    return Message(messages.pack(ReconstructionRes(**cosines)), reply_to=message)
