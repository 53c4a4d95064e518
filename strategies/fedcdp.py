"""Ask every client which channels its classes use, prune the forget set's, and fine-tune."""

import time

import numpy as np

from fedunlearn.data.records import Floats
from fedunlearn.errors import Failure
from fedunlearn.flower import messages
from fedunlearn.flower.messages import ChannelOrder, ChannelReply
from fedunlearn.methods import fedcdp
from fedunlearn.request import FEW
from strategies.assignment import Assignment, Candidate
from strategies.checked import more_rounds


def answer(assignment: Assignment) -> Candidate:
    started, settings = time.perf_counter(), assignment.settings_as(fedcdp.Settings)
    model = assignment.model.load(assignment.weights)
    fedcdp.prune(model, *_gather(assignment), settings.share)
    weights, notes = more_rounds(assignment, model.weights(), settings.rounds, "Fine-tuning")
    return Candidate(weights, time.perf_counter() - started, notes=notes)


def _gather(assignment: Assignment) -> tuple[Floats, Floats]:
    """Return the forget set's channel means, and those of each retained class."""
    roster, request = assignment.roster, assignment.request
    arrays = messages.pack_weights(assignment.weights)
    orders = (
        roster.instruction(ChannelOrder, c, request=request if c == request.client else None)
        for c in dict.fromkeys([request.client, *roster.active])
    )
    answers = roster.link.exchange(roster.link.messages(orders, arrays=arrays))
    replies = {
        roster.link.sender(message): messages.unpack(message.content, ChannelReply)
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
        raise Failure(f"No client has the {FEW} records of a class that channel means need.")
    return np.array(target.means), np.array(means)
