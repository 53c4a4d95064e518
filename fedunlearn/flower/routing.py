"""Sends a request to the one client that holds its data."""

from collections.abc import Mapping

from flwr.app import RecordDict

from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.evidence.findings import AuditFindings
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


def route_unlearning(
    link: Link, order: UnlearnOrder | PlainOrder, weights: Weights, reference: Records
) -> tuple[Weights, RequestReply]:
    """Return the client's candidate, and what the client measured on it."""
    reply, content = _ask(link, order, {"original": weights}, reference, RequestReply)
    try:
        return messages.unpack_model(content, like=weights), reply
    except (KeyError, TypeError, ValueError) as error:
        raise Failure(f"{order.client} sent a misshapen model: {error}.") from None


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
    parts = messages.pack_models(models) | {"reference": messages.pack_records(reference)}
    replies = list(link.exchange(link.messages([order], **parts)))
    if not replies:
        raise Failure(f"{order.client} {link.absence(order.client)}.")
    if replies[0].has_error():
        raise Failure(f"{order.client} failed: {error_of(replies[0])}.")
    try:
        return messages.unpack(replies[0].content, kind), replies[0].content
    except (KeyError, ValueError):
        raise Failure(f"{order.client} sent a reply that cannot be read.") from None
