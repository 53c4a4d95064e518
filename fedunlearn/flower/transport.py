"""Sends messages to clients by name, with a timeout, and counts the traffic."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput, Failure
from fedunlearn.findings import REFUSED, AuditFindings, Finding, Findings
from fedunlearn.flower import messages
from fedunlearn.flower.memory import free_old_messages
from fedunlearn.flower.messages import (
    AuditIns,
    D,
    Ins,
    MeasureIns,
    ModuleUnlearnIns,
    PollIns,
    RequestRes,
    SiteIns,
    UnlearnIns,
    for_mods,
    pack,
    size_of,
)
from fedunlearn.formatting import natural_order
from fedunlearn.models.weights import Weights
from fedunlearn.receipt import Traffic
from fedunlearn.store.keys import key_text

MIN_TTL = 12 * 3600.0
MAX_ERROR_LENGTH = 400
MAX_IN_FLIGHT = 64
REGISTRATION_SECONDS = 30.0
MIN_PAUSE = 0.02
CHANGED = Finding(
    verdict="inconclusive",
    reason="The client's mods clipped the candidate or added noise, after it had been measured.",
)


@dataclass
class _Awaited:
    client: str
    node: int
    deadline: float
    reply: Message | None = None


class Transport:
    """At most `window` messages are under way, so the replies held do not grow with the clients.

    Each pull names every message that is still awaited, because our SuperLink deletes all others.
    """

    def __init__(
        self,
        grid: Grid,
        connected: Callable[[], Mapping[str, int]],
        *,
        timeout: float,
        window: int = MAX_IN_FLIGHT,
        pause: float = 0.2,
        is_withdrawn: Callable[[str], bool] = lambda _: False,
        directory: Path | None = None,
    ) -> None:
        """`directory` is a simulated federation's, which its nodes are told of."""
        self._directory = directory
        self.grid = grid
        self.connected = connected
        self.timeout = timeout
        self._contacted, self._bytes_sent, self._bytes_received = set[str](), 0, 0
        self._window = window
        self._pause = pause
        self._is_withdrawn = is_withdrawn
        self._names: dict[int, str] = {}
        self._absences: dict[str, str] = {}
        self._unanswered: dict[str, _Awaited] = {}
        self._abandoned: set[str] = set()

    def messages(
        self,
        instructions: Iterable[Ins],
        config: Mapping[str, bytes] | None = None,
        **parts: ArrayRecord,
    ) -> Iterator[Message]:
        """Yield a message for each instruction whose client is connected."""
        nodes = self.connected()
        self._names = {node: client for client, node in nodes.items()}
        for ins in instructions:
            if self._is_withdrawn(ins.client) and not isinstance(ins, PollIns):
                raise Failure(f"{ins.client} has withdrawn, and is sent nothing.")
            if ins.client not in nodes:
                self._absences[ins.client] = "did not answer: it is not connected"
                continue
            if isinstance(ins, SiteIns):
                ins = ins.model_copy(update={"directory": self._directory})
            life = max(MIN_TTL, 2 * self.timeout)
            content = pack(ins, config, **parts)
            content = for_mods(content) if ins.is_for_users_app else content
            yield Message(content, nodes[ins.client], ins.message_type, ttl=life)

    def exchange(
        self, messages: Iterable[Message], timeout: float | None = None
    ) -> Iterator[Message]:
        """Send messages, and yield the replies that come in time, in the order of the messages."""
        waiting, seconds = iter(messages), timeout or self.timeout
        awaited: dict[str, _Awaited] = {}
        if self._abandoned:
            self._pull(late=self._abandoned)
        try:
            while True:
                free_old_messages()
                awaited |= self._send(list(islice(waiting, self._window - len(awaited))), seconds)
                if not awaited:
                    return
                name, first = next(iter(awaited.items()))
                self._await(first)
                del awaited[name]
                if first.reply is None:
                    self._abandon([name])
                    self._absences[first.client] = f"did not answer within {seconds:g} s"
                elif first.reply.metadata.src_node_id != first.node:
                    # Flower itself answers for a node that it has lost.
                    self._absences[first.client] = "did not answer: its connection was lost"
                else:
                    self._bytes_received += _size(first.reply)
                    yield first.reply
        finally:
            self._abandon(awaited)
            self._pull()  # so that the SuperLink keeps no model of this exchange

    def sender(self, reply: Message) -> str:
        return self._names[reply.metadata.src_node_id]

    def absence(self, client: str) -> str:
        """Say why the last exchange with this client gave no reply."""
        return self._absences[client]

    def take_traffic(self) -> Traffic:
        """Return what was exchanged since the last call."""
        traffic = Traffic(
            contacted=sorted(self._contacted, key=natural_order),
            bytes_sent=self._bytes_sent,
            bytes_received=self._bytes_received,
        )
        self._contacted, self._bytes_sent, self._bytes_received = set(), 0, 0
        return traffic

    def count_traffic(self, traffic: Traffic) -> None:
        self._contacted.update(traffic.contacted)
        self._bytes_sent += traffic.bytes_sent
        self._bytes_received += traffic.bytes_received

    def _send(self, batch: list[Message], seconds: float) -> dict[str, _Awaited]:
        if batch:
            self.grid.push_messages(batch)
        sent, deadline = {}, time.monotonic() + seconds
        for message in batch:
            node = message.metadata.dst_node_id
            sent[message.metadata.message_id] = _Awaited(self._names[node], node, deadline)
            self.count_traffic(Traffic(contacted=[self._names[node]], bytes_sent=_size(message)))
        self._unanswered |= sent
        return sent

    def _await(self, entry: _Awaited) -> None:
        """Pull until it is answered or overdue: often at first, and less so for long work."""
        start = time.monotonic()
        while entry.reply is None:
            self._pull()
            if entry.reply is not None or (moment := time.monotonic()) >= entry.deadline:
                return
            time.sleep(min(self._pause, MIN_PAUSE + (moment - start) / 10))

    def _pull(self, late: Iterable[str] = ()) -> None:
        """Fetch replies. Each counts only for the message, and so the model, that it answers.

        Those to `late` messages are discarded. Flower's own grids would keep them, models and all.
        """
        for reply in self.grid.pull_messages([*self._unanswered, *late]):
            self._abandoned.discard(name := reply.metadata.reply_to_message_id)
            if entry := self._unanswered.pop(name, None):
                entry.reply = reply

    def _abandon(self, names: Iterable[str]) -> None:
        self._abandoned |= {name for name in names if self._unanswered.pop(name, None)}


def error_of(reply: Message) -> str:
    """Return the gist of a failed reply. Ray wraps the client's own words in a traceback."""
    lines = (reply.error.reason or "").strip().splitlines() or ["no reason given"]
    gist = lines[-1].rpartition("Message: ")[2].removesuffix("'>").removesuffix(".")
    return "".join(filter(str.isprintable, gist))[:MAX_ERROR_LENGTH]


def _size(message: Message) -> int:
    return size_of(message.content) if message.has_content() else 0


def count_simulated_nodes(grid: Grid) -> int:
    """Wait until no more nodes appear. Flower registers them while the ServerApp starts."""
    deadline, count = time.monotonic() + REGISTRATION_SECONDS, 0
    while (now := len(list(grid.get_node_ids()))) > count or not (
        now or time.monotonic() > deadline
    ):
        count = now
        time.sleep(0.5)
    return count


def resolve_simulated_nodes(grid: Grid, clients: Sequence[str]) -> dict[str, int]:
    """Give each client a simulated node for this run.

    Simulated nodes are all alike, and a message names its client. So none is needed to learn
    who is where, which would reach withdrawn clients and those that a request must not involve.
    """
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while len(nodes := sorted(grid.get_node_ids())) < len(clients):
        if time.monotonic() > deadline:
            raise BadInput(
                f"The simulation has {len(nodes)} nodes for {len(clients)} clients; "
                f"add --federation-config 'num-supernodes={len(clients)}'."
            )
        time.sleep(0.1)
    return dict(zip(clients, nodes, strict=False))


def resolve_enrolled_nodes(grid: Grid, keys: Mapping[str, str]) -> dict[str, int]:
    """Name the connected nodes by the keys that they proved to hold. What they say is no matter."""
    online = {key_text(n.public_key): n.node_id for n in grid.get_nodes() if n.status == "online"}
    return {client: online[key] for client, key in keys.items() if key in online}


def route_unlearning(
    transport: Transport, ins: UnlearnIns | ModuleUnlearnIns, weights: Weights, reference: Records
) -> tuple[Weights, RequestRes]:
    """Return the client's candidate, and what the client measured on it."""
    reply, content = _ask(transport, ins, {"original": weights}, reference, RequestRes)
    try:
        candidate = messages.unpack_model(content, like=weights)
    except (KeyError, TypeError, ValueError) as error:
        raise Failure(f"{ins.client} sent a misshapen model: {error}.") from None
    if messages.was_changed_by_mods(content):
        refusals = [found for found in reply.findings.conclusions if found.verdict in REFUSED]
        reply = reply.model_copy(update={"findings": Findings(conclusions=[*refusals, CHANGED])})
    return candidate, reply


def route_measurement(
    transport: Transport, ins: MeasureIns, weights: Weights, candidate: Weights, reference: Records
) -> RequestRes:
    models = {"original": weights, "candidate": candidate}
    return _ask(transport, ins, models, reference, RequestRes)[0]


def route_audit(
    transport: Transport, ins: AuditIns, models: Mapping[str, Weights], reference: Records
) -> AuditFindings:
    return _ask(transport, ins, models, reference, AuditFindings)[0]


def _ask(
    transport: Transport,
    ins: Ins,
    models: Mapping[str, Weights],
    reference: Records,
    kind: type[D],
) -> tuple[D, RecordDict]:
    config, parts = messages.pack_reference(reference), messages.pack_models(models)
    replies = list(transport.exchange(transport.messages([ins], config, **parts)))
    if not replies:
        raise Failure(f"{ins.client} {transport.absence(ins.client)}.")
    if replies[0].has_error():
        raise Failure(f"{ins.client} failed: {error_of(replies[0])}.")
    try:
        return messages.unpack(replies[0].content, kind), replies[0].content
    except (KeyError, ValueError):
        raise Failure(f"{ins.client} sent a reply that cannot be read.") from None
