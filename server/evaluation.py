"""Asks the sites how the model does on their own held-out images. No decision depends on it."""

from contextlib import suppress

from fedunlearn.flower import messages
from fedunlearn.flower.messages import EvaluateIns, EvaluateRes
from fedunlearn.store.events import ScoredAtSites
from server.context import ServerContext


def evaluate_at_sites(server: ServerContext) -> None:
    """Ask once for each model: a second answer would show a withdrawn patient's results."""
    state, transport, scores = server.state, server.transport, {}
    clients = [client for client in server.manager.active if client in state.unevaluated]
    if not (state.model and clients):
        return
    instructions = (server.manager.instruction(EvaluateIns, client) for client in clients)
    arrays = messages.pack_weights(server.current_weights())
    for reply in transport.exchange(transport.messages(instructions, arrays=arrays)):
        with suppress(KeyError, ValueError):  # a site that fails is asked again by the next `train`
            scores[transport.sender(reply)] = messages.unpack(reply.content, EvaluateRes).splits
    if scores:
        scored = ScoredAtSites(model=state.model.sha256, retired=state.retired, scores=scores)
        server.federation.record(scored)
