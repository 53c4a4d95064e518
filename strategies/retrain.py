"""Run every round again from the first weights, without everything ever excluded."""

import time
from dataclasses import replace

from fedunlearn.errors import Failure
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.progress import Progress
from fedunlearn.store.retrainings import Retraining
from fedunlearn.weights import Weights
from strategies.assignment import Assignment, Candidate
from strategies.checked import CheckedStrategy
from strategies.roster import Roster

FROM_START = "It began from the weights that the federation was given, and keeps what those hold."


class Paused(Failure):
    """A client that the current model has learned from did not take part in a round."""

    def __init__(self, server_round: int, absent: dict[str, str]) -> None:
        causes = "; ".join(f"{client}: {why}" for client, why in absent.items())
        super().__init__(f"The retraining is paused before round {server_round}. {causes}.")
        self.absent = absent


def answer(assignment: Assignment) -> Candidate:
    return candidate_of(retrained(assignment, reseed=0), assignment.roster)


def candidate_of(done: Retraining, roster: Roster) -> Candidate:
    notes = [*done.notes, *([FROM_START] if roster.state.start else [])]
    return Candidate(done.weights, done.seconds, notes=notes)


def retrained(assignment: Assignment, *, reseed: int) -> Retraining:
    """Retrain with the federation's seed plus `reseed`, going on from any stored attempt."""
    roster = replace(assignment.roster, reseed=reseed)
    task, total = "Retraining with another seed" if reseed else "Retraining", roster.state.round
    done = assignment.retrainings.find(reseed) or from_scratch(roster, assignment.archive.start())
    assignment.report(Progress(task=task, done=done.round, total=total))
    while done.round < total:
        assignment.retrainings.keep(reseed, done := next_round(roster, done))
        assignment.report(Progress(task=task, done=done.round, total=total))
    return done


def from_scratch(roster: Roster, start: Weights | None) -> Retraining:
    weights = Classifier.build(roster.blueprint, Hardware(), start).weights()
    return Retraining(weights, requests=len(roster.state.requests))


def next_round(roster: Roster, done: Retraining) -> Retraining:
    """Train one more round, or pause: a quorum could cost the model its largest site."""
    started, server_round, link = time.perf_counter(), done.round + 1, roster.link
    strategy = CheckedStrategy(roster, done.weights, done.optimizer, needs_quorum=False)
    required = [client for client in roster.members if client in roster.state.contributors]
    connected, active = link.connected(), roster.active
    if absent := [client for client in required if client not in connected]:
        why = {c: "it is not connected" if c in active else "its key is revoked" for c in absent}
        raise Paused(server_round, why)
    earlier = link.take_traffic()
    result = strategy.run_round(server_round)
    traffic = link.take_traffic()
    link.traffic = earlier + traffic
    if dropped := {c: why for c, why in result.dropped.items() if c in required}:
        raise Paused(server_round, dropped)
    left_out = dict.fromkeys([*roster.without, *result.dropped])
    notes = [f"{client} was left out of some or all of its rounds." for client in left_out]
    return replace(
        done,
        weights=result.weights,
        optimizer=result.optimizer,
        round=server_round,
        seconds=done.seconds + time.perf_counter() - started,
        notes=list(dict.fromkeys(done.notes + notes)),
        classes=done.classes | result.classes,
        traffic=done.traffic + traffic,
    )
