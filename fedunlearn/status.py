"""A federation's state as one JSON-ready document."""

from typing import Any

from fedunlearn.deployment.post import Post
from fedunlearn.request import Request
from fedunlearn.store.federation import Federation
from fedunlearn.store.state import State


def status_of(federation: Federation) -> dict[str, Any]:
    state = federation.state
    open_first = sorted(state.requests.values(), key=lambda request: state.is_applied(request.id))
    return {
        "requests": [_request(request, state) for request in open_first],
        "proposals": [
            {"request": r.id, "client": r.client, "label": state.classes[r.label or 0]}
            for r in state.proposals
        ],
        "server": _server(federation) if state.address else None,
        "round": state.round,
        "planned_rounds": state.planned_rounds,
        "clients": [{"name": name, "status": state.standing(name)} for name in state.clients],
        "classes": state.classes,
        "retired_classes": [state.classes[label] for label in state.retired],
        "model": state.model.model_dump() if state.model else None,
        "test": state.score.model_dump(exclude={"event", "model"}) if state.score else None,
        "rounds": [
            trained.model_dump(include={"round", "seconds", "val_accuracy", "dropped"})
            for trained in state.rounds
        ],
        "settings": state.settings.model_dump(exclude={"runtime", "rounds"}),
        "ledger_head": federation.head.hash,
    }


def _server(federation: Federation) -> dict[str, Any]:
    state, connected = federation.state, Post(federation.directory).connected()
    return {
        "address": state.address,
        "running": connected is not None,
        "connected": connected or [],
        "revoked": [client for client in state.clients if client not in state.keys],
    }


def _request(request: Request, state: State) -> dict[str, Any]:
    receipt = state.receipts.get(request.id)
    return {
        "request": request.id,
        "status": "applied" if state.is_applied(request.id) else "open",
        "kind": request.kind,
        "client": request.client,
        "label": None if request.label is None else state.classes[request.label],
        "filed": state.filed[request.id],
        "method": receipt.method if receipt else None,
        "verdict": receipt.verdict if receipt else None,
        "error": state.errors.get(request.id),
    }
