"""Everything that can happen to a federation. The ledger stores each event as JSON."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field, TypeAdapter

from fedunlearn.data.records import Mask
from fedunlearn.documents import Document
from fedunlearn.evidence.findings import Attention
from fedunlearn.receipt import Receipt
from fedunlearn.request import Request
from fedunlearn.settings import Settings
from fedunlearn.store.checkpoints import Checkpoint


def to_digits(correct: Mask) -> str:
    return "".join("1" if right else "0" for right in correct)


def from_digits(digits: str) -> Mask:
    return np.array([digit == "1" for digit in digits])


class Created(Document):
    event: Literal["created"] = "created"
    settings: Settings
    clients: list[str]
    classes: list[str]
    image_size: int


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
    val_accuracy: float
    val_correct: str
    """One character for each validation record, 1 if it is classified correctly."""
    classes: dict[str, list[int]]
    """The clients whose updates were averaged, each with the classes that it trained on."""
    dropped: dict[str, str]
    updates: Updates | None = None


class Requested(Document):
    event: Literal["requested"] = "requested"
    request: Request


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


class Score(Document):
    """Test figures of a model. The first three leave out the classes retired at the time."""

    accuracy: float | None = None
    balanced_accuracy: float | None = None
    weighted_f1: float | None = None
    marker_success: float | None = None
    marked_accuracy: float | None = None
    recall: dict[str, float]


class Scored(Score):
    event: Literal["scored"] = "scored"
    model: str


class Exported(Document):
    event: Literal["exported"] = "exported"
    file: str
    model: str


Event = Created | Planned | Trained | Requested | Retrained | Answered | Failed | Scored | Exported
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
