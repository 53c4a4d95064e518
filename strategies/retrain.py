"""Run every round again from the first weights, without everything ever excluded."""

import time

from strategies.assignment import Assignment, Candidate
from strategies.fedavg import FedAvg


def answer(assignment: Assignment) -> Candidate:
    started = time.perf_counter()
    rounds = range(1, assignment.roster.state.round + 1)
    weights, notes = FedAvg(assignment.roster).run(
        assignment.first_weights, rounds, assignment.report, "Retraining"
    )
    return Candidate(weights, time.perf_counter() - started, notes=notes)
