"""Everything that can happen to a federation. The ledger stores each event as JSON."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from fedunlearn.documents import Document
from fedunlearn.evidence.findings import Attention
from fedunlearn.receipt import Receipt, Score
from fedunlearn.request import Request
from fedunlearn.settings import Blueprint, Settings
from fedunlearn.store.checkpoints import Checkpoint


class Created(Document):
    event: Literal["created"] = "created"
    settings: Settings
    clients: list[str]
    classes: list[str]
    image_size: int
    start: Checkpoint | None = None
    """The weights that the user gave to start from."""
    address: str | None = None
    """Where sites reach a deployed federation, as HOST:PORT. A simulated one has none."""

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint.of(self.settings.model, self.classes, self.image_size, self.settings.seed)


class Planned(Document):
    """The total number of rounds that `train` now aims for."""

    event: Literal["planned"] = "planned"
    rounds: int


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


class Requested(Document):
    event: Literal["requested"] = "requested"
    request: Request
    by_site: bool = False
    """A deployed site filed it, so the server serves it without being told."""


class Proposed(Document):
    """A site asked to retire a class. That concerns all sites, so it waits for the operator."""

    event: Literal["proposed"] = "proposed"
    request: Request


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


class Retrained(Document):
    """A round of a retraining, with the federation's seed plus `reseed`. It is not in use yet."""

    event: Literal["retrained"] = "retrained"
    reseed: int
    round: int
    model: Checkpoint
    seconds: float
    notes: list[str]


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


class Failed(Document):
    event: Literal["failed"] = "failed"
    request: str
    error: str


class Scored(Score):
    event: Literal["scored"] = "scored"
    model: str


class Exported(Document):
    event: Literal["exported"] = "exported"
    file: str
    model: str


Event = (
    Created
    | Planned
    | Trained
    | Requested
    | Retrained
    | Answered
    | Failed
    | Scored
    | Exported
    | Proposed
    | Enrolled
    | Revoked
    | Delivered
)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
