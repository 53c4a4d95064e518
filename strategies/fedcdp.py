"""Ask every client which channels its classes use, prune the forget set's, and fine-tune."""

import time

import numpy as np

from fedunlearn.data.records import Floats
from fedunlearn.errors import Failure
from fedunlearn.flower import messages
from fedunlearn.flower.messages import ChannelIns, ChannelRes
from fedunlearn.methods import fedcdp
from fedunlearn.request import MIN_REPORTABLE
from strategies.checked import more_rounds
from strategies.context import Candidate, UnlearnContext


def answer(context: UnlearnContext) -> Candidate:
    started, settings = time.perf_counter(), context.settings_as(fedcdp.Settings)
    model = context.model.load(context.weights)
    fedcdp.prune(model, *_gather(context), settings.share)
    weights, notes = more_rounds(context, model.weights(), settings.rounds, "Fine-tuning")
    return Candidate(weights, time.perf_counter() - started, notes=notes)


def _gather(context: UnlearnContext) -> tuple[Floats, Floats]:
    """Return the forget set's channel means, and those of each retained class."""
    manager, request = context.manager, context.request
    arrays = messages.pack_weights(context.weights)
    instructions = (
        manager.instruction(ChannelIns, c, request=request if c == request.client else None)
        for c in dict.fromkeys([request.client, *manager.active])
    )
    answers = manager.transport.exchange(manager.transport.messages(instructions, arrays=arrays))
    replies = {
        manager.transport.sender(message): messages.unpack(message.content, ChannelRes)
        for message in answers
        if message.has_content()
    }
    target = replies[request.client].forget if request.client in replies else None
    if target is None:
        raise Failure(f"{request.client} sent no channel means for the forget set.")
    means = []
    for label in sorted({label for reply in replies.values() for label in reply.classes}):
        parts = [reply.classes[label] for reply in replies.values() if label in reply.classes]
        means.append(np.average([p.means for p in parts], 0, [p.records for p in parts]))
    if not means:
        raise Failure(
            f"No client has the {MIN_REPORTABLE} records of a class that channel means need."
        )
    return np.array(target.means), np.array(means)
