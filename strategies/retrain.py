"""Run every round again from the first weights, without everything ever excluded."""

import time
from dataclasses import replace

from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.progress import Progress
from strategies.assignment import Assignment, Candidate, Retraining
from strategies.fedavg import FedAvg

FROM_START = "It began from the weights that the federation was given, and keeps what those hold."


def answer(assignment: Assignment) -> Candidate:
    done = retrained(assignment, reseed=0)
    notes = [*done.notes, *([FROM_START] if assignment.roster.state.start else [])]
    return Candidate(done.weights, done.seconds, notes=notes)


def retrained(assignment: Assignment, *, reseed: int) -> Retraining:
    """Retrain with the federation's seed plus `reseed`, going on from any stored attempt."""
    roster = replace(assignment.roster, reseed=reseed)
    strategy, total = FedAvg(roster, like=assignment.weights), roster.state.round
    task = "Retraining with another seed" if reseed else "Retraining"
    done = assignment.retrainings.find(reseed)
    if done is None:
        first = Classifier.build(roster.blueprint, Hardware(), assignment.archive.start()).weights()
        done = Retraining(first, round=0, seconds=0.0, notes=[])
    assignment.report(Progress(task=task, done=done.round, total=total))
    while done.round < total:
        started = time.perf_counter()
        weights = strategy.run_round(done.round + 1, done.weights)
        seconds = done.seconds + time.perf_counter() - started
        done = Retraining(weights, done.round + 1, seconds, done.notes + strategy.attendance.notes)
        assignment.retrainings.keep(reseed, done)
        assignment.report(Progress(task=task, done=done.round, total=total))
    return done
