"""Wraps any Flower strategy in our sampling, a check of every update, a quorum, and resuming."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, Strategy

from fedunlearn.errors import Failure, one_line
from fedunlearn.flower import messages
from fedunlearn.flower.messages import TrainIns, TrainRes
from fedunlearn.flower.transport import error_of
from fedunlearn.models.weights import (
    BUFFERS,
    PARAMETERS,
    WeightedMean,
    Weights,
    is_finite,
    is_plausible,
    split_buffers,
    unflatten,
)
from fedunlearn.progress import Progress
from fedunlearn.randomness import stream
from strategies.aggregation import StreamingFedAvg, build_strategy, state_of
from strategies.context import ClientManager, UnlearnContext

NOT_FINITE = "its update is not finite"
IMPLAUSIBLE = "its update is no result of training the model"
CLIENT_CONFIG = {"server-round", "proximal-mu"}
"""The keys of a strategy's config that our clients act on."""


@dataclass
class RoundResult:
    """The model after a round, who took part, and who did not."""

    server_round: int
    weights: Weights
    optimizer: Weights | None = None
    """The strategy's state, if it keeps any."""
    classes: dict[str, list[int]] = field(default_factory=dict)
    """The clients that took part, each with the classes that it trained on."""
    dropped: dict[str, str] = field(default_factory=dict)
    updates: dict[str, tuple[Weights, int]] = field(default_factory=dict)
    """Kept only if the federation stores them."""
    without_filings: set[str] = field(default_factory=set)
    evaluators: list[str] = field(default_factory=list)
    losses: list[tuple[float, int]] = field(default_factory=list)
    """Each client's mean training loss, with its number of records."""

    @property
    def loss(self) -> float | None:
        total = sum(records for _, records in self.losses)
        return sum(loss * records for loss, records in self.losses) / total if total else None

    @property
    def notes(self) -> list[str]:
        return [
            f"Round {self.server_round} left out {c}: {why}." for c, why in self.dropped.items()
        ]


@dataclass(frozen=True)
class _SampledNodes:
    """The `Grid` that the wrapped strategy sees: no withdrawn client, and no way to send."""

    nodes: list[int]

    def get_node_ids(self) -> list[int]:
        return self.nodes


class CheckedStrategy(Strategy):
    """One round of the federation's strategy. `run_round` takes the place of `Strategy.start`.

    The wrapped strategy gets the parameters as one flat array. BatchNorm's statistics are averaged
    here, since momentum could make a variance negative; only a median or trimmed mean gets them.
    """

    def __init__(
        self,
        manager: ClientManager,
        weights: Weights,
        optimizer: Weights | None = None,
        *,
        needs_quorum: bool = True,
    ) -> None:
        self.manager, self.settings = manager, manager.state.settings
        self.strategy = build_strategy(self.settings, optimizer)
        self.result = RoundResult(0, weights, optimizer)
        self._start, self._needs_quorum = weights, needs_quorum
        is_robust = isinstance(self.strategy, FedMedian | FedTrimmedAvg)
        self._keys = [PARAMETERS, BUFFERS] if is_robust else [PARAMETERS]

    def run_round(self, server_round: int) -> RoundResult:
        """Train one round. `Strategy.start` always counts from round 1, so it cannot resume."""
        transport, arrays = self.manager.transport, messages.pack_weights(self._start)
        self.result.server_round = server_round
        instructions = self.configure_train(server_round, arrays, ConfigRecord(), transport.grid)
        self.aggregate_train(server_round, transport.exchange(instructions))
        return self.result

    def sample(self, server_round: int) -> list[str]:
        """Draw the round's clients. Each has its own lot, so a withdrawal reshuffles nobody."""
        active, seed = self.manager.active, self.manager.seed
        count = max(1, round(self.settings.training.fraction * len(active)))
        drawn = sorted(active, key=lambda c: stream(seed, "sampling", server_round, c).random())
        chosen = set(drawn[:count])
        return [client for client in active if client in chosen]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        transport, clients = self.manager.transport, self.sample(server_round)
        connected = transport.connected()
        if nodes := [connected[client] for client in clients if client in connected]:
            own, sampled = self._for_strategy(arrays), cast(Grid, _SampledNodes(nodes))
            for message in self.strategy.configure_train(server_round, own, config, sampled):
                for record in message.content.config_records.values():
                    config.update(record)
        if unknown := sorted(config.keys() - CLIENT_CONFIG):
            raise Failure(
                f'The strategy {self.settings.strategy} asks clients for "{unknown[0]}", which '
                "fedunlearn's clients do not act on."
            )
        instructions = (
            self.manager.instruction(
                TrainIns,
                client,
                server_round=server_round,
                training=self.manager.state.training_at(server_round),
                proximal_mu=cast(float, config.get("proximal-mu", 0.0)),
            )
            for client in clients
        )
        return transport.messages(instructions, arrays=arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        buffers = WeightedMean()
        usable: Iterable[Message] = self._checked(replies, buffers)
        if not isinstance(self.strategy, StreamingFedAvg) and not (usable := list(usable)):
            return None, None
        try:
            arrays, metrics = self.strategy.aggregate_train(server_round, usable)
            if arrays is None:
                return None, metrics
            flat = messages.unpack_arrays(arrays)
            weights = unflatten(flat, like=self._start, buffers=buffers.result())
        except Failure:
            raise
        except Exception as error:  # it may be the user's own code
            raise Failure(f"{self.settings.strategy} failed: {one_line(error)}") from error
        if not is_finite(weights):
            raise Failure(f"{self.settings.strategy} gave weights that are not finite.")
        state, fresh = state_of(self.strategy), state_of(build_strategy(self.settings, None))
        is_stateless = state.keys() == fresh.keys() and all(
            state[name].tobytes() == fresh[name].tobytes() for name in state
        )
        self.result.weights, self.result.optimizer = weights, None if is_stateless else state
        return arrays, metrics

    def _checked(self, replies: Iterable[Message], buffers: WeightedMean) -> Iterator[Message]:
        """Yield the usable updates as Flower's strategies read them, and then check the quorum."""
        transport, result, usable = self.manager.transport, self.result, 0
        for message in replies:
            client = transport.sender(message)
            try:
                reply, update, records = self._read(message)
            except Failure as problem:
                result.dropped[client] = str(problem)
                continue
            result.classes[client] = reply.classes
            result.without_filings |= set() if reply.has_filings else {client}
            result.evaluators += [client] if reply.has_held_out else []
            result.losses += [] if reply.loss is None else [(reply.loss, records)]
            if update is not None:
                usable += 1
                buffers.add(split_buffers(update)[1], records)
                if self.manager.state.has_every_update:
                    result.updates[client] = update, records
                arrays = self._for_strategy(message.content.array_records[messages.ARRAYS])
                message.content = RecordDict({**messages.pack_num_examples(records)})
                message.content[messages.ARRAYS] = arrays
                yield message
        for client in self.sample(result.server_round):
            if client not in result.classes and client not in result.dropped:
                result.dropped[client] = f"it {transport.absence(client)}"
        self._check_quorum(usable)

    def _for_strategy(self, arrays: ArrayRecord) -> ArrayRecord:
        return ArrayRecord({key: arrays[key] for key in self._keys})

    def _check_quorum(self, usable: int) -> None:
        """Fail without a quorum. Clients without records can neither make one nor break one."""
        dropped, server_round = self.result.dropped, self.result.server_round
        needed = math.ceil(round(self.settings.training.quorum * (usable + len(dropped)), 9))
        if usable >= needed or not self._needs_quorum:
            return
        if not usable and set(dropped.values()) <= {NOT_FINITE, IMPLAUSIBLE}:
            raise Failure(
                f"Training diverged at every client in round {server_round}; go on with "
                f"training.lr below {self.manager.state.training_at(server_round).lr:g}."
            )
        client, why = next(iter(dropped.items()))
        raise Failure(
            f"Round {server_round} got {usable} usable updates, and its quorum is {needed}. "
            f"{client}: {why}."
        )

    def _read(self, message: Message) -> tuple[TrainRes, Weights | None, int]:
        if message.has_error():
            raise Failure(f"it failed ({error_of(message)})")
        try:
            reply = messages.unpack(message.content, TrainRes)
            if not (records := messages.num_examples(message.content)):
                return reply, None, 0
            update = messages.unpack_model(message.content, like=self._start)
        except (KeyError, TypeError, ValueError):
            raise Failure("its update is misshapen") from None
        if not is_finite(update):
            raise Failure(NOT_FINITE)
        if not is_plausible(update, self._start):
            raise Failure(IMPLAUSIBLE)
        return reply, update, records

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask no client: the server evaluates, on its own data."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        self.strategy.summary()


def more_rounds(
    context: UnlearnContext, weights: Weights, count: int, task: str
) -> tuple[Weights, list[str]]:
    """Run the rounds that would come next, without recording them. Also say who was left out."""
    manager, result, notes = context.manager, RoundResult(0, weights), []
    context.report(Progress(task=task, done=0, total=count))
    for done in range(1, count + 1):
        strategy = CheckedStrategy(manager, result.weights, result.optimizer)
        result = strategy.run_round(manager.state.round + done)
        notes += result.notes
        context.report(Progress(task=task, done=done, total=count))
    return result.weights, notes
