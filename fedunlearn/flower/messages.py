"""What the server and clients say to each other. Flower's records are packed only here."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, cast

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common.constant import SType
from flwr.supercore.differential_privacy import KEY_CLIPPING_NORM
from numpy.lib import format as npy
from pydantic import AwareDatetime, Field, NonNegativeInt

from fedunlearn.data.records import Records
from fedunlearn.findings import Findings
from fedunlearn.models.weights import Weights, flatten, unflatten
from fedunlearn.receipt import Receipt, SiteScore
from fedunlearn.request import Filing, Request, RequestId
from fedunlearn.schema import Document
from fedunlearn.settings import ModelSpec, Runtime, Training, TrainingHistory
from fedunlearn.store.mailbox import Delivery, KeptSummary

ARRAYS, CONFIG, METRICS, NUM_EXAMPLES = "arrays", "config", "metrics", "num-examples"
"""The keys that Flower's own strategies use."""
PROTOCOL = 2
"""Raised whenever a server and a site of different releases could misread each other."""
BACKBONE, WHITENING = "backbone", "whitening"
PROBE, PROBE_VALUE = "probe", 2.0**-20
MAX_FILINGS, MAX_EXAMPLES = 100, 10**9
D = TypeVar("D", bound=Document)
Revision = Annotated[str, Field(pattern="^[0-9a-f]{0,16}$")]
"""A random name for the state of a site's data."""


class Ins(Document):
    """Anything that the server sends to one client."""

    message_type: ClassVar[str]
    is_for_users_app: ClassVar[bool] = False

    client: str


class SiteIns(Ins):
    """What every message of this project's own app says."""

    directory: Path | None = None
    """In a simulation: the federation's, which has every client's files."""
    model_spec: ModelSpec
    runtime: Runtime
    excluded: list[Request]
    """This client's requests and proposals. Repeated, in case a crash or a restore lost one."""
    trial: Request | None
    """A dry run's request, to be left out of this message alone."""
    retired: list[int]


class PollIns(SiteIns):
    """Asks a deployed site for new requests, and hands it its receipts. It carries no model."""

    message_type = "query.requests"

    delivery: Delivery
    summary: KeptSummary | None
    """The ledger's latest summary, unless the site has it."""
    replaces: str | None
    """The head of the summary that the server takes the site to have. Only that is replaced."""


class PollRes(Document):
    filings: list[Filing] = Field([], max_length=MAX_FILINGS)
    held: dict[RequestId, str | None] = {}
    """The ledger head of each request's latest receipt at the site."""
    lost: list[Receipt] = []
    """Those of them that the server's ledger lacks."""
    erased: list[RequestId] = []
    revision: Revision | None = None
    readmitted: dict[RequestId, AwareDatetime] = {}
    summary_head: str | None = None
    summary: KeptSummary | None = None
    """The site's summary, if it is not the one that the server expected."""
    wants_model: bool = False
    model_head: str | None = None


class ModelIns(SiteIns):
    """Brings a site the current model, as a signed export."""

    message_type = "query.model"


class TrainIns(SiteIns):
    message_type = "train"

    server_round: int
    training: Training
    proximal_mu: float = 0.0


class TrainRes(Document):
    classes: list[NonNegativeInt]
    loss: float | None = None
    has_filings: bool = False
    has_held_out: bool = False


class SumsIns(SiteIns):
    """Asks for a site's sums. If the backbone comes along, the site computes missing features."""

    message_type = "train.sums"

    draw: float
    recompute_from: NonNegativeInt | None
    """For an audit: compute the features of the retained records again, from this one on."""


class SumsRes(Document):
    classes: list[NonNegativeInt]
    """Of all retained records, drawn or not."""
    has_filings: bool
    has_held_out: bool
    revision: Revision
    computed: NonNegativeInt
    left: NonNegativeInt
    """How many records still lack features. The sums come only once none does."""


class ReconstructionIns(SiteIns):
    message_type = "evaluate.reconstruction"

    request: Request


class ReconstructionRes(Document):
    """Each attack's best cosine with the features of a removed record."""

    two_heads: float | None = Field(None, ge=0, le=1)
    two_uploads: float | None = Field(None, ge=0, le=1)


class EvaluateIns(SiteIns):
    message_type = "evaluate"


class EvaluateRes(Document):
    splits: dict[str, SiteScore]


class RequestIns(SiteIns):
    request: Request
    method: str
    classes_elsewhere: list[int]
    """The classes that other clients train on."""
    history: TrainingHistory


class UnlearnIns(RequestIns):
    message_type = "train.unlearn"

    settings: dict[str, Any]


class MeasureIns(RequestIns):
    """Judge a candidate that was made elsewhere."""

    message_type = "evaluate.candidate"


class AuditIns(RequestIns):
    message_type = "evaluate.audit"


class RequestRes(Document):
    findings: Findings
    removed_classes: list[int]
    """Classes that go with the request, because no record of theirs remains anywhere."""
    retained_classes: list[int]
    unlearning_seconds: float
    evidence_seconds: float


class ModuleUnlearnIns(Ins):
    """A request to a client of the user's own app."""

    is_for_users_app = True
    message_type = "train.unlearn"

    request: str
    method: str
    settings: dict[str, Any]
    gone: list[int]
    seed: int


class NameIns(Ins):
    is_for_users_app = True
    message_type = "query.name"


class NameRes(Document):
    name: str


class ChannelIns(SiteIns):
    """FedCDP's question. `request` is set for the requester alone."""

    message_type = "query.channels"

    request: Request | None


class ChannelMeans(Document):
    records: int
    means: list[float]


class ChannelRes(Document):
    classes: dict[int, ChannelMeans]
    forget: ChannelMeans | None


def pack(
    document: Document, config: Mapping[str, Any] | None = None, **parts: ArrayRecord | MetricRecord
) -> RecordDict:
    """Return a message's content. It has one ConfigRecord, as Flower's mods expect."""
    own: dict[str, Any] = {"json": document.model_dump_json(), "protocol": PROTOCOL}
    return RecordDict({CONFIG: ConfigRecord({**own, **(config or {})}), **parts})


def protocol_of(content: RecordDict) -> int:
    """Return the protocol of a message's sender. Release 0.1 named none."""
    return cast(int, content.config_records.get(CONFIG, ConfigRecord()).get("protocol", 1))


def unpack(content: RecordDict, kind: type[D]) -> D:
    return kind.model_validate_json(str(content.config_records[CONFIG]["json"]))


def pack_num_examples(count: int) -> dict[str, MetricRecord]:
    return {METRICS: MetricRecord({NUM_EXAMPLES: count})}


def num_examples(content: RecordDict) -> int:
    count = content.metric_records[METRICS][NUM_EXAMPLES]
    if not (isinstance(count, int) and 0 <= count <= MAX_EXAMPLES):
        raise ValueError(f"{NUM_EXAMPLES} is no count")
    return count


def pack_arrays(arrays: Weights) -> ArrayRecord:
    """Return what `ArrayRecord` makes of NumPy arrays, with one copy of each in place of three."""
    record = ArrayRecord()
    for name, array in arrays.items():
        npy.write_array_header_1_0(header := io.BytesIO(), npy.header_data_from_array_1_0(array))
        data = b"".join([header.getvalue(), array.data])
        record[name] = Array(str(array.dtype), array.shape, SType.NUMPY, data)
    return record


def unpack_arrays(record: ArrayRecord) -> Weights:
    """Return read-only views of a record's float arrays. `Array.numpy` would copy each twice."""
    arrays = {}
    for name, array in record.items():
        npy.read_magic(stream := io.BytesIO(array.data))
        shape, _, dtype = npy.read_array_header_1_0(stream)
        if dtype.kind != "f":
            raise ValueError(f"the array {name} has the type {dtype}")
        arrays[name] = np.frombuffer(array.data, dtype, offset=stream.tell()).reshape(shape)
    return arrays


def pack_weights(weights: Weights) -> ArrayRecord:
    """Return a model as two flat arrays, because Flower's cost grows with their number."""
    return pack_arrays(flatten(weights))


def unpack_model(content: RecordDict, *, like: Weights, key: str = ARRAYS) -> Weights:
    return unflatten(unpack_arrays(content.array_records[key]), like=like)


def pack_models(models: Mapping[str, Weights]) -> dict[str, ArrayRecord]:
    """Return records for the original model, and for any others, which go beside it by name."""
    return {
        ARRAYS if name == "original" else f"model:{name}": pack_weights(weights)
        for name, weights in models.items()
    }


def unpack_others(content: RecordDict, *, like: Weights) -> dict[str, Weights]:
    keys = sorted(key for key in content.array_records if key.startswith("model:"))
    return {key.removeprefix("model:"): unpack_model(content, like=like, key=key) for key in keys}


def pack_file(content: bytes) -> ArrayRecord:
    """Return a file as an array, which Flower sends in chunks."""
    return ArrayRecord({"file": Array(np.frombuffer(content, np.uint8))})


def unpack_file(content: RecordDict, key: str = "file") -> bytes:
    return content.array_records[key]["file"].numpy().tobytes()


def unpack_backbone(content: RecordDict) -> Weights | None:
    if (record := content.array_records.get(BACKBONE)) is None:
        return None
    return safetensors.numpy.load(record["file"].numpy().tobytes())


def unpack_sums(content: RecordDict) -> Weights:
    return {name: array.numpy() for name, array in content.array_records[ARRAYS].items()}


def pack_reference(records: Records) -> dict[str, bytes]:
    """Return the reference set as config. Flower's DP mods allow no second ArrayRecord."""
    np.savez(file := io.BytesIO(), images=records.images, labels=records.labels)
    return {"reference": file.getvalue()}


def unpack_reference(content: RecordDict) -> Records:
    with np.load(io.BytesIO(cast(bytes, content.config_records[CONFIG]["reference"]))) as arrays:
        return Records.unrelated(arrays["images"], arrays["labels"])


def for_mods(content: RecordDict, *, is_reply: bool = False) -> RecordDict:
    """Make a message pass the DP mods of a user's app, and show whether they changed its reply.

    They need a clipping norm, a MetricRecord, and one ArrayRecord whose update is not zero. So a
    probe goes from 0 to a known value, which clipping or noise would alter.
    """
    arrays = content.array_records.get(ARRAYS, ArrayRecord())
    content[ARRAYS] = ArrayRecord({**arrays, PROBE: Array(np.array([is_reply * PROBE_VALUE]))})
    content[METRICS] = MetricRecord()
    content.config_records[CONFIG][KEY_CLIPPING_NORM] = math.inf
    return content


def was_changed_by_mods(reply: RecordDict) -> bool:
    probe = reply.array_records[ARRAYS].get(PROBE)
    return probe is not None and probe.numpy().tolist() != [PROBE_VALUE]


def size_of(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())
