"""The server's only way to its clients: by name, with a timeout, and with every message counted."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedunlearn.errors import Failure
from fedunlearn.flower.garbage import free_old_messages
from fedunlearn.flower.messages import Inquiry, Letter, for_mods, pack, size_of
from fedunlearn.receipt import Traffic

SHORTEST_LIFE = 12 * 3600.0
LONGEST_ERROR = 400
MOST_AT_ONCE = 64


@dataclass
class _Awaited:
    client: str
    node: int
    deadline: float
    reply: Message | None = None


class Link:
    """At most `window` messages are under way, so the replies held do not grow with the clients."""

    def __init__(
        self,
        grid: Grid,
        connected: Callable[[], Mapping[str, int]],
        *,
        timeout: float,
        window: int = MOST_AT_ONCE,
        pause: float = 0.2,
        is_withdrawn: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.grid = grid
        self.connected = connected
        self.timeout = timeout
        self.traffic = Traffic()
        self._window = window
        self._pause = pause
        self._is_withdrawn = is_withdrawn
        self._names: dict[int, str] = {}
        self._absences: dict[str, str] = {}
        self._abandoned: set[str] = set()

    def messages(
        self,
        letters: Iterable[Letter],
        config: Mapping[str, bytes] | None = None,
        **parts: ArrayRecord,
    ) -> Iterator[Message]:
        """Address each letter whose client is connected."""
        nodes = self.connected()
        self._names = {node: client for client, node in nodes.items()}
        for letter in letters:
            if self._is_withdrawn(letter.client) and not isinstance(letter, Inquiry):
                raise Failure(f"{letter.client} has withdrawn, and is sent nothing.")
            if letter.client not in nodes:
                self._absences[letter.client] = "did not answer: it is not connected"
                continue
            life = max(SHORTEST_LIFE, 2 * self.timeout)
            content = pack(letter, config, **parts)
            content = for_mods(content) if letter.is_for_users_app else content
            yield Message(content, nodes[letter.client], letter.message_type, ttl=life)

    def exchange(
        self, messages: Iterable[Message], timeout: float | None = None
    ) -> Iterator[Message]:
        """Send messages, and yield the replies that come in time, in the order of the messages."""
        waiting, seconds = iter(messages), timeout or self.timeout
        awaited: dict[str, _Awaited] = {}
        self._drop_late_replies()
        try:
            while True:
                free_old_messages()
                awaited |= self._send(list(islice(waiting, self._window - len(awaited))), seconds)
                if not awaited:
                    return
                name, first = next(iter(awaited.items()))
                while not self._pull(awaited, first) and time.monotonic() < first.deadline:
                    time.sleep(self._pause)
                del awaited[name]
                if first.reply is None:
                    self._abandoned.add(name)
                    self._absences[first.client] = f"did not answer within {seconds:g} s"
                elif first.reply.metadata.src_node_id != first.node:
                    # Flower itself answers for a node that it has lost.
                    self._absences[first.client] = "did not answer: its connection was lost"
                else:
                    self.traffic += Traffic(bytes_received=_size(first.reply))
                    yield first.reply
        finally:
            self._abandoned |= {name for name, left in awaited.items() if left.reply is None}

    def sender(self, reply: Message) -> str:
        return self._names[reply.metadata.src_node_id]

    def absence(self, client: str) -> str:
        """Say why the last exchange with this client gave no reply."""
        return self._absences[client]

    def take_traffic(self) -> Traffic:
        """Return what was exchanged since the last call."""
        traffic, self.traffic = self.traffic, Traffic()
        return traffic

    def _send(self, batch: list[Message], seconds: float) -> dict[str, _Awaited]:
        if batch:
            self.grid.push_messages(batch)
        sent, deadline = {}, time.monotonic() + seconds
        for message in batch:
            node = message.metadata.dst_node_id
            sent[message.metadata.message_id] = _Awaited(self._names[node], node, deadline)
            self.traffic += Traffic(contacted=[self._names[node]], bytes_sent=_size(message))
        return sent

    def _pull(self, awaited: Mapping[str, _Awaited], first: _Awaited) -> bool:
        """A reply counts only for the very message that it answers, and so for that one's model."""
        if first.reply is None:
            missing = [name for name, entry in awaited.items() if entry.reply is None]
            for reply in self.grid.pull_messages(missing):
                if reply.metadata.reply_to_message_id in missing:
                    awaited[reply.metadata.reply_to_message_id].reply = reply
        return first.reply is not None

    def _drop_late_replies(self) -> None:
        """Flower keeps a reply, and the model in it, until it is fetched."""
        if self._abandoned:
            late = self.grid.pull_messages(list(self._abandoned))
            self._abandoned -= {reply.metadata.reply_to_message_id for reply in late}


def error_of(reply: Message) -> str:
    """Return the gist of a failed reply. Ray wraps the client's own words in a traceback."""
    lines = (reply.error.reason or "").strip().splitlines() or ["no reason given"]
    gist = lines[-1].rpartition("Message: ")[2].removesuffix("'>").removesuffix(".")
    return "".join(filter(str.isprintable, gist))[:LONGEST_ERROR]


def _size(message: Message) -> int:
    return size_of(message.content) if message.has_content() else 0
