"""The strategy `ridge`: gather the sites' sums, check each, add them up, and solve for the head."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.flower import messages
from fedunlearn.flower.messages import SumsIns, SumsRes
from fedunlearn.flower.transport import error_of
from fedunlearn.models.ridge import Head, Sums, problem_of, solve
from fedunlearn.progress import Progress, Reporter
from fedunlearn.store.checkpoints import Checkpoint, Checkpoints, fingerprint
from fedunlearn.store.events import Upload
from strategies.context import ClientManager


@dataclass
class RidgeResult:
    total: Sums
    uploads: dict[str, Upload] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """The clients that were asked and gave no usable sums, each with the reason."""
    with_filings: set[str] = field(default_factory=set)
    evaluators: list[str] = field(default_factory=list)


@dataclass
class RidgeStrategy(Strategy):
    """Asks some clients for new sums, and takes the stored ones of the other members.

    Each site's sums are added as they come, so memory does not grow with the sites.
    """

    manager: ClientManager
    validation: Records
    backbones: Checkpoints
    sums: Checkpoints
    report: Reporter
    keeps_uploads: bool = True
    recomputes: bool = False
    """Whether the clients compute their features again, from their images."""

    def __post_init__(self) -> None:
        features = self.validation[:0].features.shape[1] - 1
        self.result = RidgeResult(Sums.zero(features, len(self.manager.state.classes)))
        self._asked: list[str] = []
        self._computed: dict[str, int] = {}
        self._left: dict[str, int] = {}

    def run(self, clients: Collection[str]) -> Head:
        """Ask until each client has sent its sums or failed. One may need many messages."""
        transport, state = self.manager.transport, self.manager.state
        self._computed = dict.fromkeys(clients, 0)
        uploads, failed = self.result.uploads, self.result.failed
        while waiting := [c for c in clients if c not in uploads and c not in failed]:
            self._asked = waiting
            sent = self.configure_train(
                state.round + 1, ArrayRecord(), ConfigRecord(), transport.grid
            )
            self.aggregate_train(state.round + 1, transport.exchange(sent))
        for client in self.manager.members:
            stored = None if client in self.result.uploads else state.uploads.get(client)
            if stored and stored.file:
                self.result.total += Sums(**self.sums.load(stored.file))
        return solve(
            self.result.total, self.validation, self.manager.retired, state.settings.ridge.balance
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The backbone goes along only where features are to be computed."""
        state, transport = self.manager.state, self.manager.transport

        def instruction(client: str) -> SumsIns:
            start = self._computed[client] if self.recomputes else None
            share = state.settings.ridge.draw
            return self.manager.instruction(SumsIns, client, draw=share, recompute_from=start)

        computing = list(filter(self._needs_backbone, self._asked))
        yield from transport.messages(instruction(c) for c in self._asked if c not in computing)
        if computing and state.start:
            self._show_progress()
            backbone = messages.pack_file(self.backbones.read(state.start))
            yield from transport.messages(map(instruction, computing), backbone=backbone)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        transport, silent = self.manager.transport, set(self._asked)
        for message in replies:
            silent.remove(client := transport.sender(message))
            had_backbone = self._needs_backbone(client)
            try:
                self._add(client, message)
            except Failure as problem:
                self.result.failed[client] = str(problem)
            if had_backbone:
                self._show_progress()
        self.result.failed |= {client: f"it {transport.absence(client)}" for client in silent}
        return None, None

    def _needs_backbone(self, client: str) -> bool:
        return self.recomputes or client in self._left or client in self.manager.state.unsummed

    def _show_progress(self) -> None:
        done, images = len(self.result.uploads | self.result.failed), sum(self._computed.values())
        task, total = "Features at the sites", len(self._computed)
        self.report(Progress(task=task, done=done, total=total, detail=f"{images:,} images"))

    def _add(self, client: str, message: Message) -> None:
        if message.has_error():
            raise Failure(f"it failed ({error_of(message)})")
        state = self.manager.state
        try:
            reply = messages.unpack(message.content, SumsRes)
            count = messages.num_examples(message.content)
            sums = Sums(**messages.unpack_sums(message.content)) if count else None
        except (KeyError, TypeError, ValueError):
            raise Failure("its sums are misshapen") from None
        self._computed[client] += reply.computed
        if reply.left:
            if reply.left >= self._left.get(client, reply.left + 1):
                raise Failure("it gets no further with its features")
            self._left[client] = reply.left
            return
        file = None
        if sums:
            if problem := problem_of(sums, count, len(state.classes), self.validation):
                raise Failure(problem)
            if not set(sums.counts.nonzero()[0]) <= set(reply.classes) - set(self.manager.retired):
                raise Failure("its sums hold a class that they should not")
            self.result.total += sums
            file = self._kept(sums)
        self.result.uploads[client] = Upload(
            file=file, classes=reply.classes, requests=len(state.requests), revision=reply.revision
        )
        self.result.with_filings |= {client} if reply.has_filings else set()
        self.result.evaluators += [client] if reply.has_held_out else []

    def _kept(self, sums: Sums) -> Checkpoint:
        if self.keeps_uploads:
            return self.sums.save(sums.arrays, "sums")
        return Checkpoint(file="", sha256=fingerprint(sums.arrays))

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
        log(INFO, "Ridge, with %s", self.manager.state.settings.ridge)
