"""What the server and clients say to each other. Flower's records are packed only here."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field, NonNegativeInt

from fedunlearn.data.records import Records
from fedunlearn.documents import Document
from fedunlearn.evidence.findings import Findings
from fedunlearn.receipt import Receipt
from fedunlearn.request import Filing, Request, RequestId
from fedunlearn.settings import Blueprint, Past, Runtime, Training
from fedunlearn.store.mailbox import Delivery, KeptSummary
from fedunlearn.weights import Weights, flatten, unflatten

MOST_FILINGS = 100
D = TypeVar("D", bound=Document)


class Letter(Document):
    """Anything that the server sends to one client."""

    message_type: ClassVar[str]

    client: str


class Order(Letter):
    """What every message of this project's own app says."""

    blueprint: Blueprint
    runtime: Runtime
    excluded: list[Request]
    """All of this client's requests. Repeated, in case a crash came before an exclusion."""
    trial: Request | None
    """A dry run's request, to be left out of this message alone."""
    retired: list[int]


class Inquiry(Order):
    """Asks a deployed site for new requests, and hands it its receipts. It carries no model."""

    message_type = "query.requests"

    delivery: Delivery
    summary: KeptSummary | None
    """The ledger's latest summary, unless the site has it."""
    replaces: str | None
    """The head of the summary that the server takes the site to have. Only that is replaced."""


class InquiryReply(Document):
    filings: list[Filing] = Field([], max_length=MOST_FILINGS)
    held: dict[RequestId, str | None] = {}
    """The ledger head of each request's latest receipt at the site."""
    lost: list[Receipt] = []
    """Those of them that the server's ledger lacks."""
    erased: list[RequestId] = []
    summary_head: str | None = None
    summary: KeptSummary | None = None
    """The site's summary, if it is not the one that the server expected."""


class TrainOrder(Order):
    message_type = "train"

    server_round: int
    training: Training


class TrainReply(Document):
    records: int = Field(ge=0, le=10**9)
    classes: list[NonNegativeInt]
    has_filings: bool = False


class RequestOrder(Order):
    request: Request
    method: str
    classes_elsewhere: list[int]
    """The classes that other clients train on."""
    past: Past


class UnlearnOrder(RequestOrder):
    message_type = "train.unlearn"

    settings: dict[str, Any]


class MeasureOrder(RequestOrder):
    """Judge a candidate that was made elsewhere."""

    message_type = "evaluate.candidate"


class AuditOrder(RequestOrder):
    message_type = "evaluate.audit"


class RequestReply(Document):
    findings: Findings
    leaving: list[int]
    """Classes that go with the request, because no record of theirs remains anywhere."""
    retained_classes: list[int]
    unlearning_seconds: float
    evidence_seconds: float


class PlainOrder(Letter):
    """A request to a client of the user's own app."""

    message_type = "train.unlearn"

    request: str
    method: str
    settings: dict[str, Any]
    gone: list[int]
    seed: int


class NameOrder(Letter):
    message_type = "query.name"


class NameReply(Document):
    name: str


class ChannelOrder(Order):
    """FedCDP's question. `request` is set for the requester alone."""

    message_type = "query.channels"

    request: Request | None


class ChannelMeans(Document):
    records: int
    means: list[float]


class ChannelReply(Document):
    classes: dict[int, ChannelMeans]
    forget: ChannelMeans | None


def pack(document: Document, **parts: ArrayRecord) -> RecordDict:
    return RecordDict({"document": ConfigRecord({"json": document.model_dump_json()}), **parts})


def unpack(content: RecordDict, kind: type[D]) -> D:
    return kind.model_validate_json(str(content.config_records["document"]["json"]))


def pack_weights(weights: Weights) -> ArrayRecord:
    """One flat array, because Flower pays for each. As plain bytes, it is read without a copy."""
    flat = flatten(weights)
    return ArrayRecord({"flat": Array("uint8", flat.shape, "bytes", flat.tobytes())})


def unpack_weights(arrays: ArrayRecord, *, like: Weights) -> Weights:
    return unflatten(np.frombuffer(arrays["flat"].data, np.uint8), like=like)


def unpack_model(content: RecordDict, *, like: Weights) -> Weights:
    return unpack_weights(content.array_records["model"], like=like)


def pack_models(models: Mapping[str, Weights]) -> dict[str, ArrayRecord]:
    """The original travels as the message's model; any others go beside it, by name."""
    return {
        "model" if name == "original" else f"model:{name}": pack_weights(weights)
        for name, weights in models.items()
    }


def unpack_others(content: RecordDict, *, like: Weights) -> dict[str, Weights]:
    return {
        key.removeprefix("model:"): unpack_weights(arrays, like=like)
        for key, arrays in sorted(content.array_records.items())
        if key.startswith("model:")
    }


def pack_records(records: Records) -> ArrayRecord:
    return ArrayRecord({"images": Array(records.images), "labels": Array(records.labels)})


def unpack_records(arrays: ArrayRecord) -> Records:
    return Records.unrelated(arrays["images"].numpy(), arrays["labels"].numpy())


def size_of(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())
