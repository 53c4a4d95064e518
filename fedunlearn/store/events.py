"""Everything that can happen to a federation. The ledger stores each event as JSON."""

from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from fedunlearn.findings import Attention
from fedunlearn.receipt import Receipt, RoundMetrics, Score, SiteScore, Traffic
from fedunlearn.request import Copy, Request
from fedunlearn.schema import Document
from fedunlearn.settings import ModelSpec, Settings
from fedunlearn.store.checkpoints import Checkpoint


class Created(Document):
    event: Literal["created"] = "created"
    settings: Settings
    clients: list[str]
    classes: list[str]
    image_size: int
    start: Checkpoint | None = None
    """The weights that the user gave to start from."""
    weights_sha256: str | None = None
    """The hash of the file that `model.weights` named, as it was given or downloaded."""
    address: str | None = None
    """Where sites reach a deployed federation, as HOST:PORT. A simulated one has none."""

    @property
    def model_spec(self) -> ModelSpec:
        settings = self.settings
        spec = ModelSpec.of(settings.model, self.classes, self.image_size, settings.seed)
        size = max(self.image_size, settings.ridge.input_size) if settings.is_ridge else None
        return spec.model_copy(update={"backbone_size": size})


class Planned(Document):
    """The total number of rounds that `train` now aims for."""

    event: Literal["planned"] = "planned"
    rounds: int


class Rescheduled(Document):
    """The learning rate and its decay, from the next round on. A retraining repeats that."""

    event: Literal["rescheduled"] = "rescheduled"
    schedule: dict[str, int | float]


class Updates(Document):
    """One round's updates. The file has an array for each client, named by its place here."""

    file: Checkpoint
    records: dict[str, int]


class Trained(Document):
    event: Literal["trained"] = "trained"
    round: int
    model: Checkpoint
    seconds: float
    val_accuracy: float | None
    val_correct: str
    """One character for each validation record, 1 if it is classified correctly."""
    classes: dict[str, list[int]]
    """The clients whose updates were averaged, each with the classes that it trained on."""
    dropped: dict[str, str]
    updates: Updates | None = None
    metrics: RoundMetrics | None = None
    evaluators: list[str] = []
    """The clients that have validation or test images of their own."""
    optimizer: Checkpoint | None = None
    """The state of a strategy that keeps one, such as its momentum."""


class Upload(Document):
    """A site's sums for `ridge`. It has no file if the site has too few records to send any."""

    file: Checkpoint | None
    classes: list[int]
    """Those of all its retained records, drawn or not."""
    requests: int
    """How many requests the ledger had when it was made. It holds none of their data."""
    revision: str = ""

    @property
    def hash(self) -> str | None:
        return self.file.sha256 if self.file else None


class Summed(Document):
    """These sites' sums are replaced, or with `None` dropped. The next event has the new head."""

    event: Literal["summed"] = "summed"
    uploads: dict[str, Upload | None]


class Updated(Document):
    """A site's data has changed, or the server's own. Nothing says how."""

    event: Literal["updated"] = "updated"
    client: str
    revision: str
    dataset: str | None = None
    """What the operator read it from."""


class Readmitted(Document):
    """A request's patient has consented again, so her images may be trained on."""

    event: Literal["readmitted"] = "readmitted"
    request: str
    time: str


class Requested(Document):
    event: Literal["requested"] = "requested"
    request: Request
    by_site: bool = False
    """A deployed site filed it, so the server serves it without being told."""


class Proposed(Document):
    """A site asked to retire a class. That concerns all sites, so it waits for the operator."""

    event: Literal["proposed"] = "proposed"
    request: Request


class SigningKey(Document):
    event: Literal["signing-key"] = "signing-key"
    key: str
    """The public key that receipts and exports are signed with from now on, as PEM."""


class Enrolled(Document):
    event: Literal["enrolled"] = "enrolled"
    client: str
    key: str
    """Its public key, in OpenSSH's format."""


class Revoked(Document):
    event: Literal["revoked"] = "revoked"
    client: str


class Delivered(Document):
    """A site has confirmed that it holds a request's latest receipt."""

    event: Literal["delivered"] = "delivered"
    request: str
    ledger_head: str | None


class Erased(Document):
    """A client has confirmed that it holds no image of these requests any more."""

    event: Literal["erased"] = "erased"
    client: str
    requests: list[str]


class RetrainingStarted(Document):
    """A retraining that is to replace the model has begun, or was resumed by the operator."""

    event: Literal["retraining-started"] = "retraining-started"
    without: list[str]
    from_scratch: bool


class RetrainingPaused(Document):
    event: Literal["retraining-paused"] = "retraining-paused"
    absent: dict[str, str]


class Retrained(Document):
    """A round of a retraining, with the federation's seed plus `reseed`. It is not in use yet."""

    event: Literal["retrained"] = "retrained"
    reseed: int
    round: int
    model: Checkpoint
    seconds: float
    notes: list[str]
    requests: int = 0
    """How many requests the ledger had when it began. It never trained on the data of those."""
    classes: dict[str, list[int]] = {}
    """The clients that have taken part, each with the classes that it trained on."""
    traffic: Traffic = Traffic()
    metrics: RoundMetrics = RoundMetrics()
    optimizer: Checkpoint | None = None


class Answered(Document):
    """A method ran. If it has a `model`, this event is the commit that makes it the current one."""

    event: Literal["answered"] = "answered"
    receipts: list[Receipt]
    model: Checkpoint | None
    val_correct: str | None = None
    """Set when the model was retrained, which gives the guard a new baseline."""
    classes: dict[str, list[int]]
    """The classes that the requester still trains on, if it answered."""
    attention: dict[str, Attention]
    contributors: list[str] | None = None
    """The clients whose data a retrained model holds."""


class Failed(Document):
    event: Literal["failed"] = "failed"
    request: str
    error: str


class Scored(Score):
    event: Literal["scored"] = "scored"
    model: str
    retired: list[int] | None = None
    records: int | None = None
    majority_class: str | None = None


class ScoredAtSites(Document):
    event: Literal["scored-at-sites"] = "scored-at-sites"
    model: str
    retired: list[int]
    scores: dict[str, dict[str, SiteScore]]
    """By client, and then by split."""


class Exported(Document):
    event: Literal["exported"] = "exported"
    kind: Literal["export", "backup"] = "export"
    file: str
    model: str
    site: str | None = None
    """The site that was sent it, to use."""


class CopyDeleted(Document):
    """The operator says that the exports and backups of this name no longer exist."""

    event: Literal["copy-deleted"] = "copy-deleted"
    file: str


class Summary(Document):
    """What a restore must not lose of a ledger that ended with the event `head`."""

    head: str
    requests: list[Request] = []
    filed_by_site: list[str] = []
    receipts: dict[str, str] = {}
    """For each request whose images are erased, the hash of the event that has its receipt."""
    clients: list[str] = []
    keys: dict[str, str] = {}
    revoked_keys: dict[str, str] = {}
    copies: list[Copy] = []
    readmitted: dict[str, str] = {}

    @classmethod
    def of_receipt(cls, receipt: Receipt, classes: list[str]) -> Self:
        """Return what one receipt tells of the ledger that it came from."""
        request = Request.model_validate(
            receipt.model_dump(include={"kind", "client", "records"})
            | {
                "id": receipt.request,
                "label": None if receipt.label is None else classes.index(receipt.label),
                "filed": receipt.filed or receipt.time,
            }
        )
        head = str(receipt.ledger_head)
        erased = {request.id: head} if receipt.status == "applied" else {}
        return cls(head=head, requests=[request], receipts=erased)


class Restored(Document):
    """This ledger comes from a backup. `lost` is what has become known of the later one."""

    event: Literal["restored"] = "restored"
    lost: Summary


Event = (
    Created
    | Planned
    | Rescheduled
    | Trained
    | Summed
    | Updated
    | Readmitted
    | Requested
    | Retrained
    | Answered
    | Failed
    | Scored
    | ScoredAtSites
    | Exported
    | Proposed
    | Enrolled
    | Revoked
    | Delivered
    | Erased
    | SigningKey
    | RetrainingStarted
    | RetrainingPaused
    | CopyDeleted
    | Restored
)
SUMMARISED = (Requested, Answered, Readmitted, Enrolled, Revoked, Exported, CopyDeleted, Restored)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def read_event(body: str) -> Event:
    """Parse a stored event. It may have a setting or a field that this release no longer has."""
    return EVENT.validate_json(body, extra="ignore")
