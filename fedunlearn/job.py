"""What one Flower run is to do. Starting Flower is slow, so a run can have several steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from fedunlearn.configuration import Given, dotted, parse, split_off
from fedunlearn.documents import Document
from fedunlearn.errors import BadInput
from fedunlearn.methods import DEFAULT, PREFIX, Needs, find_method
from fedunlearn.request import FEW, Request
from fedunlearn.settings import Forgetting, Guard, Runtime
from fedunlearn.store.state import State

PLACES = {"pool": [Needs.POOLED], "requester": [Needs.POOLED, Needs.REQUESTER]}


class Train(Document):
    step: Literal["train"] = "train"
    rounds: int
    """The total to reach."""


class Plan(Document):
    """How a request is to be served."""

    options: Forgetting
    method: str = DEFAULT
    settings: Given = {}
    audit: bool = False
    dry_run: bool = False

    @classmethod
    def checked(
        cls, method: str, given: Given, guard: Guard, *, audit: bool, dry_run: bool = False
    ) -> Self:
        """Validate the user's choices. `guard` is the federation's own."""
        settings, rest = split_off(given, PREFIX)
        chosen = find_method(method)
        if settings or chosen.home:  # looking at them imports the method, and torch with it
            chosen.settings(settings)
        options = parse(Forgetting, dotted(guard.model_dump(), "guard.") | rest)
        if "at" in rest and chosen.needs not in PLACES[options.at]:
            raise BadInput(
                f"{method} needs {chosen.needs.value}; it cannot run at the {options.at}."
            )
        return cls(options=options, method=method, settings=settings, audit=audit, dry_run=dry_run)

    @property
    def needs(self) -> Needs:
        needs = find_method(self.method).needs
        return Needs.REQUESTER if (needs, self.options.at) == (Needs.POOLED, "requester") else needs

    def check_place(self, state: State) -> None:
        """Refuse a method that this federation could run for no request."""
        if self.needs is Needs.POOLED and state.address:
            raise BadInput(
                f"{self.method} needs pooled data, and a deployment never pulls images from its "
                "sites. Run it at the requester with --at requester, or on data that you hold "
                "with `fedunlearn central`."
            )
        if self.needs is Needs.HISTORY and not state.settings.store_updates:
            raise BadInput(f"{self.method} needs a federation trained with store-updates=true.")

    def serving(self, request: Request, state: State) -> "Forget":
        step = Forget(request=request, **dict(self))
        step.check_needs(state)
        return step


class Keeping(Document):
    """Where an experiment's dry run leaves its models, outside the federation."""

    candidate: Path
    retrainings: Path
    """A folder that the dry runs of one request share."""


class Forget(Plan):
    step: Literal["forget"] = "forget"
    request: Request
    keeping: Keeping | None = None

    @property
    def involves_others(self) -> bool:
        alone = find_method(self.method).works_on_records
        return not alone or self.audit or self.options.recovery_rounds > 0

    def is_settled(self, state: State) -> bool:
        return state.is_settled_for(self.request.id, exact=find_method(self.method).exact)

    def check_needs(self, state: State) -> None:
        """Refuse, before any work, a method that cannot have what it needs."""
        if self.is_settled(state):
            return
        self.check_place(state)
        needs = self.needs
        if needs is Needs.HISTORY and not state.has_every_update:
            raise BadInput(f"{self.method} needs every round's updates; a request has ended them.")
        is_few = self.request.records is None and self.request.kind in ("records", "patient")
        if needs is Needs.EVERYONE and is_few:
            raise BadInput(
                f"{self.method} needs figures from the requester, on {FEW} or more records."
            )


class Collect(Document):
    """Ask a deployment's sites for their requests now, and serve them."""

    step: Literal["collect"] = "collect"


class Serve(Document):
    """Be a deployment's server: do the operator's jobs, and between them the sites' requests."""

    step: Literal["serve"] = "serve"
    plan: Plan
    interval: float


class Job(Document):
    runtime: Runtime
    steps: Sequence[Annotated[Train | Forget | Collect | Serve, Field(discriminator="step")]]

    @property
    def needs_every_client(self) -> bool:
        return any(not isinstance(step, Forget) or step.involves_others for step in self.steps)
