"""What a strategy is given: the federation's clients, and for a request all that answers it."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fedunlearn.configuration import Overrides, S, parse
from fedunlearn.data.records import Records
from fedunlearn.errors import Failure
from fedunlearn.flower.messages import RequestIns, RequestRes, SiteIns
from fedunlearn.flower.transport import Transport
from fedunlearn.methods import PREFIX, Method
from fedunlearn.methods.fedrecovery import Round
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.weights import Weights
from fedunlearn.progress import Notice, Reporter
from fedunlearn.request import Request
from fedunlearn.settings import ModelSpec, Runtime, TrainingHistory
from fedunlearn.store.retrainings import RetrainingStore
from fedunlearn.store.state import State

T = TypeVar("T", bound=SiteIns)
R = TypeVar("R", bound=RequestIns)


@dataclass(frozen=True)
class ClientManager:
    """`trial` is a dry run's request: it counts as filed, though the ledger does not have it."""

    transport: Transport
    state: State
    runtime: Runtime
    trial: Request | None = None
    reseed: int = 0
    without: Collection[str] = ()
    """Clients that the operator has left out of a retraining."""

    @property
    def seed(self) -> int:
        return self.state.settings.seed + self.reseed

    @property
    def model_spec(self) -> ModelSpec:
        return self.state.model_spec.model_copy(update={"seed": self.seed})

    @property
    def members(self) -> list[str]:
        leaving = self.trial.client if self.trial and self.trial.kind == "client" else None
        return [c for c in self.state.active if c != leaving and c not in self.without]

    @property
    def active(self) -> list[str]:
        """The members that can be asked: in a deployment, those that have a key."""
        return [c for c in self.members if self.state.can_connect(c)]

    @property
    def retired(self) -> list[int]:
        label = self.trial.label if self.trial else None
        return sorted({*self.state.retired, *([] if label is None else [label])})

    def instruction(self, kind: type[T], client: str, **own: object) -> T:
        """Return a message to one client. `own` has the fields that only this kind has."""
        return kind(
            client=client,
            model_spec=self.model_spec,
            runtime=self.runtime,
            excluded=[
                r
                for r in (*self.state.requests.values(), *self.state.proposals)
                if r.client == client
            ],
            trial=self.trial if self.trial and self.trial.client == client else None,
            retired=self.retired,
            **own,
        )

    def classes_beside(self, client: str) -> set[int]:
        return self.classes_of(set(self.active) - {client})

    def classes_of(self, clients: Iterable[str]) -> set[int]:
        """Return what these clients train on. One that no round has drawn may hold any class."""
        state = self.state
        known = {c: list[int]() for trained in state.rounds for c in trained.dropped}
        known |= state.trained_classes
        return {label for c in clients for label in known.get(c, range(len(state.classes)))}


class Archive(Protocol):
    """The stored things that a strategy may use. The server decides where they are kept."""

    def start(self) -> Weights | None: ...

    def pooled(self, manager: ClientManager, request: Request) -> tuple[Records, Records, Records]:
        """Return the forget set, everybody's retained records, and unseen ones."""

    def updates(self) -> Iterator[Round]: ...


@dataclass(frozen=True)
class UnlearnContext:
    manager: ClientManager
    request: Request
    method: Method
    settings: Overrides
    weights: Weights
    model: Classifier
    """The server's model, to load any weights into."""
    reference: Records
    archive: Archive
    retrainings: RetrainingStore
    report: Reporter

    def instruction(self, kind: type[R], **own: object) -> R:
        """Return a message to the requester. `own` has the fields that only this kind has."""
        manager, state = self.manager, self.manager.state
        clients = len({self.request.client, *manager.active})
        return manager.instruction(
            kind,
            self.request.client,
            request=self.request,
            method=self.method.name,
            classes_elsewhere=sorted(manager.classes_beside(self.request.client)),
            history=TrainingHistory(
                clients=clients, rounds=state.round, training=state.training_at(state.round or 1)
            ),
            **own,
        )

    @contextmanager
    def excusing_the_requester(self, undone: str) -> Iterator[None]:
        """Let a method that needs no requester go on if that one fails, and say what is undone."""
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
    reply: RequestRes | None = None
    """The requester's measurements of these very weights."""
    notes: list[str] = field(default_factory=list)
