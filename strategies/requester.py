"""Route the request to the one client that made it. No other client hears of it."""

from fedunlearn.flower.messages import UnlearnOrder
from fedunlearn.flower.routing import route_unlearning
from strategies.assignment import Assignment, Candidate


def answer(assignment: Assignment) -> Candidate:
    order = assignment.instruction(UnlearnOrder, settings=assignment.settings)
    link = assignment.roster.link
    weights, reply = route_unlearning(link, order, assignment.weights, assignment.reference)
    return Candidate(weights, reply.unlearning_seconds, reply)
