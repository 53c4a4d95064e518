"""Lets the user's own ServerApp send a request to one client, and guard the answer."""

import time
from collections.abc import Collection, Mapping

from flwr.serverapp import Grid
from torch import nn

from fedunlearn.configuration import dotted, parse
from fedunlearn.errors import BadInput, unknown
from fedunlearn.flower import messages
from fedunlearn.flower.messages import ModuleUnlearnIns, NameIns, NameRes
from fedunlearn.flower.transport import REGISTRATION_SECONDS, Transport, route_unlearning
from fedunlearn.methods import DEFAULT, PREFIX, find_method
from fedunlearn.methods.adapter import (
    Data,
    ModuleAdapter,
    Outcome,
    guarded,
    tensors,
    torch_defaults,
)
from fedunlearn.randomness import stream
from fedunlearn.settings import Guard, Runtime

NAME_SECONDS = 60.0


@torch_defaults()
def request_unlearning(
    grid: Grid,
    model: nn.Module,
    *,
    client: str,
    request: str,
    validation: Data,
    reference: Data | None = None,
    gone: Collection[int] = (),
    method: str = DEFAULT,
    settings: Mapping[str, object] | None = None,
    budget: float = Guard().budget,
    timeout: float = Runtime().timeout,
    seed: int = 0,
) -> Outcome:
    """Send the model to one client, which unlearns the records that it knows as `request`.

    `validation` stays here, for the guard. `reference`, never trained on, goes to the client.
    """
    given, limit = dotted(settings or {}, PREFIX), parse(Guard, {"budget": budget})
    find_method(method, on_records=True).settings(given)
    inputs, labels = tensors("validation", validation)
    if not len(labels):
        raise BadInput("The guard needs validation data.")
    adapter = ModuleAdapter.of(model, inputs)
    checked, shared = (
        adapter.records("validation", (inputs, labels)),
        adapter.records("reference", reference),
    )
    gone, nodes = adapter.checked_classes(gone), {client: _find(grid, client)}
    ins = ModuleUnlearnIns(
        client=client, request=request, method=method, settings=given, gone=gone, seed=seed
    )
    weights, reply = route_unlearning(
        Transport(grid, lambda: nodes, timeout=timeout),
        ins,
        adapter.model.weights(),
        shared.sample(len(shared), stream(seed, "reference")),
    )
    candidate = adapter.model.copy().load(weights).round_to(adapter.dtypes)
    return guarded(
        adapter, candidate, reply.findings, checked, gone, limit, reply.unlearning_seconds
    )


def _find(grid: Grid, client: str) -> int:
    """Find a node by its registered name or its id, or else by asking the unnamed ones."""
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while not (nodes := list(grid.get_nodes())) and time.monotonic() < deadline:
        time.sleep(0.2)
    found = [node.node_id for node in nodes if client in (node.name, str(node.node_id))]
    names = {node.node_id: node.name for node in nodes if node.name}
    if not found:
        unnamed = {str(node.node_id): node.node_id for node in nodes if not node.name}
        transport = Transport(grid, lambda: unnamed, timeout=NAME_SECONDS)
        for reply in transport.exchange(
            transport.messages(NameIns(client=name) for name in unnamed)
        ):
            if reply.has_content():
                names[reply.metadata.src_node_id] = messages.unpack(reply.content, NameRes).name
        found = [node for node, name in names.items() if name == client]
    if not found:
        raise unknown("client", client, sorted(names.values()))
    if len(found) > 1:
        raise BadInput(f'{len(found)} nodes have the name "{client}".')
    return found[0]
