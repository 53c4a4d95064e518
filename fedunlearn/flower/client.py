"""Adds unlearning to the user's own ClientApp."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from torch import nn

from fedunlearn.flower import messages
from fedunlearn.flower.handler import reply_with_candidate
from fedunlearn.flower.messages import ModuleUnlearnIns, NameRes
from fedunlearn.flower.redaction import error_reply
from fedunlearn.methods import find_method
from fedunlearn.methods.adapter import Data, task_for, torch_defaults


@dataclass(frozen=True)
class Holdings:
    """What a client has for one request. The model's weights come from the server."""

    model: nn.Module
    forget: Data
    retain: Data | None = None


Lookup = Callable[[str, Context], Holdings]


def unlearning(app: ClientApp) -> Callable[[Lookup], Lookup]:
    """Decorate a function that finds a request's records, and keeps them out of later training."""

    def register(look_up: Lookup) -> Lookup:
        @app.query("name")
        def name(message: Message, context: Context) -> Message:
            config = context.node_config
            own = config.get("name", config.get("partition-id", context.node_id))
            content = messages.pack(NameRes(name=str(own)))
            return Message(messages.for_mods(content, is_reply=True), reply_to=message)

        @app.train("unlearn")
        def unlearn(message: Message, context: Context) -> Message:
            try:
                ins = messages.unpack(message.content, ModuleUnlearnIns)
                return _unlearn(message, ins, look_up(ins.request, context))
            except (Exception, SystemExit) as error:
                return error_reply(message, error)

        return look_up

    return register


@torch_defaults()
def _unlearn(message: Message, ins: ModuleUnlearnIns, held: Holdings) -> Message:
    _, task = task_for(
        held.model,
        forget=held.forget,
        retain=held.retain,
        unseen=None,
        absent_classes=ins.gone,
        seed=ins.seed,
    )
    task.original.load(messages.unpack_model(message.content, like=task.original.weights()))
    task = replace(task, reference=messages.unpack_reference(message.content))
    method = find_method(ins.method, on_records=True)
    reply = reply_with_candidate(message, task, method, ins.settings)
    messages.for_mods(reply.content, is_reply=True)
    return reply
