"""Sends the current model to a site that asks for it, and replaces its copy after a request."""

from fedunlearn.errors import Failure
from fedunlearn.federation.export import record_export
from fedunlearn.flower import messages
from fedunlearn.flower.messages import ModelIns, PollRes
from fedunlearn.store.events import CopyDeleted
from fedunlearn.store.state import State
from server.context import ServerContext


def is_owed_model(state: State, client: str, reply: PollRes) -> bool:
    """Say whether to send the model. As with any export, one that is asked for awaits requests."""
    is_stale = any(state.copies[copy] < state.replaced for copy in state.copies_at(client))
    is_stale |= reply.model_head not in (None, *state.fresh_exports)  # a restore brought it back
    is_wanted = is_stale or (reply.wants_model and not state.open_requests)
    return is_wanted and state.model is not None and client in state.active


def send_model(server: ServerContext, client: str) -> None:
    """Export the model to a site. Its older copies count as deleted once it has confirmed."""
    federation, transport = server.federation, server.transport
    with federation.lock():
        name = f"model {federation.head.number + 1} at {client}"
        export = messages.pack_file(record_export(federation, name, site=client))
        sent = transport.messages([server.manager.instruction(ModelIns, client)], file=export)
        if not any(reply.has_content() for reply in transport.exchange(sent)):
            raise Failure(f"{client} did not take the model.")
        older = (copy for copy in server.state.copies_at(client) if copy.file != name)
        federation.record(*(CopyDeleted(file=copy.file) for copy in older))
