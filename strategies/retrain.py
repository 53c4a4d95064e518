"""Run every round again from the first weights, without everything ever excluded."""

import time
from dataclasses import replace

from fedunlearn.errors import Failure
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.weights import Weights
from fedunlearn.progress import Progress
from fedunlearn.store.retrainings import Retraining
from strategies.checked import CheckedStrategy
from strategies.context import Candidate, ClientManager, UnlearnContext

FROM_START = "It began from the weights that the federation was given, and keeps what those hold."


class Paused(Failure):
    """A client that the current model has learned from did not take part in a round."""

    def __init__(self, server_round: int, absent: dict[str, str]) -> None:
        causes = "; ".join(f"{client}: {why}" for client, why in absent.items())
        super().__init__(f"The retraining is paused before round {server_round}. {causes}.")
        self.absent = absent


def answer(context: UnlearnContext) -> Candidate:
    return candidate_of(retrained(context, reseed=0), context.manager)


def candidate_of(done: Retraining, manager: ClientManager) -> Candidate:
    notes = [*done.notes, *([FROM_START] if manager.state.settings.model.weights else [])]
    return Candidate(done.weights, done.seconds, notes=notes)


def retrained(context: UnlearnContext, *, reseed: int) -> Retraining:
    """Retrain with the federation's seed plus `reseed`, going on from any stored attempt."""
    manager = replace(context.manager, reseed=reseed)
    task, total = "Retraining with another seed" if reseed else "Retraining", manager.state.round
    done = context.retrainings.find(reseed) or from_scratch(manager, context.archive.start())
    context.report(Progress(task=task, done=done.round, total=total))
    while done.round < total:
        context.retrainings.keep(reseed, done := next_round(manager, done))
        context.report(Progress(task=task, done=done.round, total=total))
    return done


def from_scratch(manager: ClientManager, start: Weights | None) -> Retraining:
    weights = Classifier.build(manager.model_spec, Hardware(), start).weights()
    return Retraining(weights, requests=len(manager.state.requests))


def next_round(manager: ClientManager, done: Retraining) -> Retraining:
    """Train one more round, or pause: a quorum could cost the model its largest site."""
    started, server_round, transport = time.perf_counter(), done.round + 1, manager.transport
    strategy = CheckedStrategy(manager, done.weights, done.optimizer, needs_quorum=False)
    required = [client for client in manager.members if client in manager.state.contributors]
    connected, active = transport.connected(), manager.active
    if absent := [client for client in required if client not in connected]:
        why = {c: "it is not connected" if c in active else "its key is revoked" for c in absent}
        raise Paused(server_round, why)
    earlier = transport.take_traffic()
    result = strategy.run_round(server_round)
    traffic = transport.take_traffic()
    transport.count_traffic(earlier + traffic)
    if dropped := {c: why for c, why in result.dropped.items() if c in required}:
        raise Paused(server_round, dropped)
    left_out = dict.fromkeys([*manager.without, *result.dropped])
    notes = [f"{client} was left out of some or all of its rounds." for client in left_out]
    return replace(
        done,
        weights=result.weights,
        optimizer=result.optimizer,
        loss=result.loss,
        round=server_round,
        seconds=done.seconds + time.perf_counter() - started,
        notes=list(dict.fromkeys(done.notes + notes)),
        classes=done.classes | result.classes,
        traffic=done.traffic + traffic,
    )
