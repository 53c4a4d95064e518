"""The server's only way to its clients: by name, with a timeout, and with every message counted."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedunlearn.errors import BadInput, Failure
from fedunlearn.flower.garbage import free_old_messages
from fedunlearn.flower.messages import Order, pack, size_of
from fedunlearn.receipt import Traffic

REGISTRATION_SECONDS = 30.0


def seat_simulated(grid: Grid, clients: Sequence[str]) -> dict[str, int]:
    """Give each client a simulated node for this run.

    Simulated nodes are all alike, and an order names its client. So no message is needed to learn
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


class Link:
    def __init__(
        self,
        grid: Grid,
        nodes: Mapping[str, int],
        *,
        timeout: float,
        is_withdrawn: Callable[[str], bool],
    ) -> None:
        self.grid = grid
        self.timeout = timeout
        self.traffic = Traffic()
        self._nodes = nodes
        self._names = {node: client for client, node in nodes.items()}
        self._is_withdrawn = is_withdrawn

    def message(self, order: Order, **parts: ArrayRecord) -> Message:
        if self._is_withdrawn(order.client):
            raise Failure(f"{order.client} has withdrawn, and is sent nothing.")
        node = self._nodes[order.client]
        return Message(pack(order, **parts), dst_node_id=node, message_type=order.message_type)

    def sender(self, reply: Message) -> str:
        return self._names[reply.metadata.src_node_id]

    def exchange(self, messages: Iterable[Message]) -> list[Message]:
        """Send messages, and return the replies that come in time."""
        free_old_messages()
        sent = list(messages)
        replies = list(self.grid.send_and_receive(sent, timeout=self.timeout))
        contacted = {self._names[message.metadata.dst_node_id] for message in sent}
        self.traffic = Traffic(
            contacted=[c for c in self._nodes if c in contacted or c in self.traffic.contacted],
            bytes_sent=self.traffic.bytes_sent + _size(sent),
            bytes_received=self.traffic.bytes_received + _size(replies),
        )
        # Flower itself answers for a node that it has lost; that is no reply from the client.
        return [reply for reply in replies if reply.metadata.src_node_id in self._names]

    def take_traffic(self) -> Traffic:
        """Return what was exchanged since the last call."""
        traffic, self.traffic = self.traffic, Traffic()
        return traffic


def error_of(reply: Message) -> str:
    """Return the gist of a failed reply. Ray wraps the client's own words in a traceback."""
    lines = reply.error.reason.strip().splitlines() if reply.error.reason else ["no reason given"]
    return lines[-1].rpartition("Message: ")[2].removesuffix("'>").removesuffix(".")


def _size(messages: Iterable[Message]) -> int:
    return sum(size_of(message.content) for message in messages if message.has_content())
