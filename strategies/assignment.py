"""What a strategy is given to answer a request, and what it hands back to the guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fedunlearn.configuration import Given, S, parse
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.flower.messages import RequestOrder, RequestReply
from fedunlearn.methods import PREFIX, Method
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.models.classifier import Classifier
from fedunlearn.progress import Notice, Reporter
from fedunlearn.request import Request
from fedunlearn.settings import Past
from fedunlearn.store.retrainings import RetrainingStore
from fedunlearn.weights import Weights
from strategies.roster import Roster

R = TypeVar("R", bound=RequestOrder)


class Archive(Protocol):
    """The stored things that a strategy may use. The server decides where they are kept."""

    def start(self) -> Weights | None: ...

    def pooled(self, roster: Roster, request: Request) -> tuple[Records, Records, Records]:
        """Return the forget set, everybody's retained records, and unseen ones."""

    def updates(self) -> Iterator[Round]: ...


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
    retrainings: RetrainingStore
    report: Reporter

    def instruction(self, kind: type[R], **own: object) -> R:
        """Return a message to the requester. `own` has the fields that only this kind has."""
        roster, state = self.roster, self.roster.state
        clients = len({self.request.client, *roster.active})
        return roster.instruction(
            kind,
            self.request.client,
            request=self.request,
            method=self.method.name,
            classes_elsewhere=sorted(roster.classes_beside(self.request.client)),
            past=Past(clients=clients, rounds=state.round, training=state.settings.training),
            **own,
        )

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
