"""Route the request to the one client that made it. No other client hears of it."""

from fedunlearn.flower.messages import UnlearnIns
from fedunlearn.flower.transport import route_unlearning
from strategies.context import Candidate, UnlearnContext


def answer(context: UnlearnContext) -> Candidate:
    ins = context.instruction(UnlearnIns, settings=context.settings)
    transport = context.manager.transport
    weights, reply = route_unlearning(transport, ins, context.weights, context.reference)
    return Candidate(weights, reply.unlearning_seconds, reply)
