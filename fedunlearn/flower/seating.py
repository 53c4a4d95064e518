"""Finds the Flower node behind each client's name."""

import time
from collections.abc import Mapping, Sequence

from flwr.serverapp import Grid

from fedunlearn.deployment.keys import key_text
from fedunlearn.errors import BadInput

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


def seat_enrolled(grid: Grid, keys: Mapping[str, str]) -> dict[str, int]:
    """Name the connected nodes by the keys that they proved to hold. What they say is no matter."""
    online = {key_text(n.public_key): n.node_id for n in grid.get_nodes() if n.status == "online"}
    return {client: online[key] for client, key in keys.items() if key in online}
