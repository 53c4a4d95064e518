"""FedAvg (McMahan et al., 2017), with a quorum and a check of every update."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedunlearn.errors import Failure
from fedunlearn.flower import messages
from fedunlearn.flower.link import error_of
from fedunlearn.flower.messages import TrainOrder, TrainReply
from fedunlearn.progress import Progress
from fedunlearn.randomness import stream
from fedunlearn.weights import WeightedMean, Weights, is_finite, is_plausible
from strategies.assignment import Assignment
from strategies.roster import Roster

NOT_FINITE = "its update is not finite"
IMPLAUSIBLE = "its update is no result of training the model"


@dataclass
class Attendance:
    """Who took part in a round, with the classes they trained on, and who did not, and why."""

    server_round: int
    classes: dict[str, list[int]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    updates: dict[str, tuple[Weights, int]] = field(default_factory=dict)
    """Kept only if the federation stores them."""
    quiet: set[str] = field(default_factory=set)
    """Those that said that they have filed no new request."""

    @property
    def notes(self) -> list[str]:
        return [
            f"Round {self.server_round} left out {c}: {why}." for c, why in self.dropped.items()
        ]


class FedAvg(Strategy):
    """Its arrays are one flat array, laid out like `like`."""

    def __init__(self, roster: Roster, *, like: Weights, needs_quorum: bool = True) -> None:
        self.roster = roster
        self.settings = roster.state.settings
        self.attendance = Attendance(0)
        self._needs_quorum = needs_quorum
        self._start = like

    def run_round(self, server_round: int, weights: Weights) -> Weights:
        """`Strategy.start` always counts from round 1, so it cannot resume; this can."""
        link = self.roster.link
        arrays = messages.pack_weights(weights)
        orders = self.configure_train(server_round, arrays, ConfigRecord(), link.grid)
        mean, _ = self.aggregate_train(server_round, link.exchange(orders))
        return weights if mean is None else messages.unpack_weights(mean, like=weights)

    def sample(self, server_round: int) -> list[str]:
        """Each client draws its own lot, so that one's withdrawal does not reshuffle the rest."""
        active, seed = self.roster.active, self.roster.seed
        count = max(1, round(self.settings.training.fraction * len(active)))
        drawn = sorted(active, key=lambda c: stream(seed, "sampling", server_round, c).random())
        return [client for client in active if client in drawn[:count]]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._start, training = (
            messages.unpack_weights(arrays, like=self._start),
            self.settings.training,
        )
        orders = (
            TrainOrder(
                **self.roster.order_for(client), server_round=server_round, training=training
            )
            for client in self.sample(server_round)
        )
        return self.roster.link.messages(orders, model=arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Each update is added as it comes, and then let go."""
        link, mean, usable = self.roster.link, WeightedMean(), 0
        self.attendance = attendance = Attendance(server_round)
        for message in replies:
            client = link.sender(message)
            try:
                reply, update = self._read(message)
            except Failure as problem:
                attendance.dropped[client] = str(problem)
                continue
            attendance.classes[client] = reply.classes
            attendance.quiet |= set() if reply.has_filings else {client}
            if update is not None:
                mean.add(update, reply.records)
                usable += 1
                if self.roster.state.has_every_update:
                    attendance.updates[client] = update, reply.records
        for client in self.sample(server_round):
            if client not in {*attendance.classes, *attendance.dropped}:
                attendance.dropped[client] = f"it {link.absence(client)}"
        self._check_quorum(usable)
        if not usable:
            return None, None
        return messages.pack_weights(mean.result()), MetricRecord({"num-examples": mean.records})

    def _check_quorum(self, usable: int) -> None:
        """Clients without records answer, but can neither make a quorum nor break one."""
        dropped = self.attendance.dropped
        needed = math.ceil(round(self.settings.training.quorum * (usable + len(dropped)), 9))
        if usable < needed and self._needs_quorum:
            client, why = next(iter(dropped.items()))
            has_diverged = not usable and set(dropped.values()) <= {NOT_FINITE, IMPLAUSIBLE}
            if has_diverged:
                raise Failure(
                    f"Training diverged at every client in round {self.attendance.server_round}; "
                    "train in a new directory, with training.lr below "
                    f"{self.settings.training.lr:g}."
                )
            raise Failure(
                f"Round {self.attendance.server_round} got {usable} usable updates, and its quorum "
                f"is {needed}. {client}: {why}."
            )

    def _read(self, message: Message) -> tuple[TrainReply, Weights | None]:
        if message.has_error():
            raise Failure(f"it failed ({error_of(message)})")
        try:
            reply = messages.unpack(message.content, TrainReply)
            if reply.records == 0:
                return reply, None
            update = messages.unpack_model(message.content, like=self._start)
        except (KeyError, TypeError, ValueError):
            raise Failure("its update is misshapen") from None
        if not is_finite(update):
            raise Failure(NOT_FINITE)
        if not is_plausible(update, self._start):
            raise Failure(IMPLAUSIBLE)
        return reply, update

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """No client evaluates: the server does, on its own data."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        log(INFO, "FedAvg: %s", self.settings.training)


def more_rounds(
    assignment: Assignment, weights: Weights, count: int, task: str
) -> tuple[Weights, list[str]]:
    """Run the rounds that would come next, off the record. Also say who was left out of them."""
    strategy, notes = FedAvg(assignment.roster, like=weights), []
    assignment.report(Progress(task=task, done=0, total=count))
    for done in range(count):
        weights = strategy.run_round(assignment.roster.state.round + 1 + done, weights)
        notes += strategy.attendance.notes
        assignment.report(Progress(task=task, done=done + 1, total=count))
    return weights, notes
