"""Sends a request to the one client that holds its data."""

from collections.abc import Mapping

from flwr.app import RecordDict

from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.evidence.findings import REFUSED, AuditFindings, Finding, Findings
from fedunlearn.flower import messages
from fedunlearn.flower.link import Link, error_of
from fedunlearn.flower.messages import (
    AuditOrder,
    D,
    Letter,
    MeasureOrder,
    PlainOrder,
    RequestReply,
    UnlearnOrder,
)
from fedunlearn.weights import Weights

CHANGED = Finding(
    verdict="inconclusive",
    reason="The client's mods clipped the candidate or added noise, after it had been measured.",
)


def route_unlearning(
    link: Link, order: UnlearnOrder | PlainOrder, weights: Weights, reference: Records
) -> tuple[Weights, RequestReply]:
    """Return the client's candidate, and what the client measured on it."""
    reply, content = _ask(link, order, {"original": weights}, reference, RequestReply)
    try:
        candidate = messages.unpack_model(content, like=weights)
    except (KeyError, TypeError, ValueError) as error:
        raise Failure(f"{order.client} sent a misshapen model: {error}.") from None
    if messages.was_changed_by_mods(content):
        refusals = [found for found in reply.findings.conclusions if found.verdict in REFUSED]
        reply = reply.model_copy(update={"findings": Findings(conclusions=[*refusals, CHANGED])})
    return candidate, reply


def route_measurement(
    link: Link, order: MeasureOrder, weights: Weights, candidate: Weights, reference: Records
) -> RequestReply:
    models = {"original": weights, "candidate": candidate}
    return _ask(link, order, models, reference, RequestReply)[0]


def route_audit(
    link: Link, order: AuditOrder, models: Mapping[str, Weights], reference: Records
) -> AuditFindings:
    return _ask(link, order, models, reference, AuditFindings)[0]


def _ask(
    link: Link,
    order: Letter,
    models: Mapping[str, Weights],
    reference: Records,
    kind: type[D],
) -> tuple[D, RecordDict]:
    config, parts = messages.pack_reference(reference), messages.pack_models(models)
    replies = list(link.exchange(link.messages([order], config, **parts)))
    if not replies:
        raise Failure(f"{order.client} {link.absence(order.client)}.")
    if replies[0].has_error():
        raise Failure(f"{order.client} failed: {error_of(replies[0])}.")
    try:
        return messages.unpack(replies[0].content, kind), replies[0].content
    except (KeyError, ValueError):
        raise Failure(f"{order.client} sent a reply that cannot be read.") from None
