"""What a strategy is given to answer a request, and what it hands back to the guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedunlearn.configuration import Given, S, parse
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.flower.messages import RequestReply
from fedunlearn.methods import PREFIX, Method
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.models.classifier import Classifier
from fedunlearn.progress import Notice, Reporter
from fedunlearn.receipt import Traffic
from fedunlearn.request import Request
from fedunlearn.weights import Weights
from strategies.roster import Roster


@dataclass(frozen=True)
class Retraining:
    """A retraining as far as it has come. The fields are those of the event `Retrained`."""

    weights: Weights
    requests: int
    optimizer: Weights | None = None
    round: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    classes: dict[str, list[int]] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)


class Archive(Protocol):
    """The stored things that a strategy may use. The server decides where they are kept."""

    def start(self) -> Weights | None: ...

    def pooled(self, roster: Roster, request: Request) -> tuple[Records, Records, Records]:
        """Return the forget set, everybody's retained records, and unseen ones."""

    def updates(self) -> Iterator[Round]: ...


class Retrainings(Protocol):
    """Each is known by what it adds to the federation's seed."""

    def find(self, reseed: int) -> Retraining | None: ...

    def keep(self, reseed: int, retraining: Retraining) -> None: ...


@dataclass(frozen=True)
class Assignment:
    roster: Roster
    request: Request
    method: Method
    settings: Given
    weights: Weights
    model: Classifier
    """The server's model, to load any weights into."""
    reference: Records
    archive: Archive
    retrainings: Retrainings
    report: Reporter

    @property
    def order(self) -> dict[str, Any]:
        """The fields of a `RequestOrder` to the requester."""
        return self.roster.order_about(self.request, self.method.name)

    @contextmanager
    def excusing_the_requester(self, undone: str) -> Iterator[None]:
        """A method that needs no requester goes on if that fails, and says what was left undone."""
        try:
            yield
        except Failure as problem:
            if not self.method.unattended:
                raise
            self.report(Notice(text=f"The forget set could not be {undone}: {problem}"))

    def settings_as(self, kind: type[S]) -> S:
        return parse(kind, self.settings, prefix=PREFIX)


@dataclass(frozen=True)
class Candidate:
    weights: Weights
    seconds: float
    reply: RequestReply | None = None
    """The requester's measurements of these very weights."""
    notes: list[str] = field(default_factory=list)
