"""Turns what a person asks of `forget` into a request. Ids go to the client's site, no further."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedunlearn.data.dataset import canonical, class_index, client_name
from fedunlearn.data.id_list import read_ids
from fedunlearn.errors import BadInput, unknown
from fedunlearn.request import Request, new_id, reportable
from fedunlearn.simulation.sites import select_ids, select_patient, tidy_sites
from fedunlearn.store.federation import Federation
from fedunlearn.store.site import Selection, Site
from fedunlearn.store.state import State

AT_THE_SITE = (
    "In a deployment, ids stay at their site; file this there, with `fedunlearn client request`."
)


@dataclass(frozen=True)
class Ask:
    """The flags that say what is to be forgotten."""

    client: str | None = None
    records: Path | None = None
    patient: str | None = None
    label: str | None = None
    everything: bool = False
    request: str | None = None

    def __post_init__(self) -> None:
        if self.patient is not None and not self.patient.strip():
            raise BadInput("--patient is empty.")

    @property
    def things_named(self) -> int:
        parts = [self.records, self.patient, self.label, self.everything or None]
        return sum(part is not None for part in parts)


@dataclass(frozen=True)
class Draft:
    """A checked request, with the list of its records if its site does not have that yet."""

    request: Request
    selection: Selection | None = None

    def leave_at(self, site: Site) -> None:
        if self.selection is not None:
            site.draft(self.request.id, self.selection)


@contextmanager
def filed(federation: Federation, draft: Draft, *, dry_run: bool) -> Iterator[None]:
    """Put the request in the ledger and exclude its records, whatever happens next.

    A dry run only lends the site a draft, and takes it back.
    """
    site = federation.site(draft.request.client)
    draft.leave_at(site)
    if not dry_run:
        federation.file_request(draft.request)
        tidy_sites(federation)
        federation.settle()
    try:
        yield
    finally:
        if not dry_run:
            tidy_sites(federation)
        elif draft.selection is not None:
            site.discard(draft.request.id)


def check(federation: Federation, ask: Ask) -> Draft:
    """Work out the request without writing anything. Asking again gives the same request."""
    state = federation.state
    if ask.request is not None:
        if ask.things_named or ask.client is not None:
            raise BadInput("--request names an earlier request; give no client or data with it.")
        return Draft(_earlier(state, ask.request))
    if ask.client is None or ask.things_named != 1:
        raise BadInput("Give --client and exactly one of --records, --patient, --class and --all.")
    site = federation.site(client_name(ask.client, state.clients))
    within_reach = not state.address and site.exists()
    if ask.everything:
        if earlier := state.requests_of(site.name, ["client"]):
            return Draft(state.requests[earlier[0]])
        count = len(site.all_of(None).rows) if within_reach else 0
        return Draft(_new(state, site.name, count, kind="client"))
    if not (within_reach or state.address):
        raise BadInput(
            f"The files of {site.name} are gone; withdraw it with --all --method retrain."
        )
    if ask.label is not None:
        return Draft(_of_class(state, site, class_index(ask.label, state.classes)))
    if state.address:
        raise BadInput(AT_THE_SITE)
    if ask.records is not None:
        selection = select_ids(federation, site, read_ids(ask.records))
        return _repeated_or_new(state, site, selection, kind="records")
    selection, elsewhere = select_patient(federation, site, canonical(str(ask.patient)))
    return _repeated_or_new(state, site, selection, kind="patient", held_elsewhere=elsewhere)


def _earlier(state: State, name: str) -> Request:
    proposals = {request.id: request for request in state.proposals}
    if name in proposals:
        _check_not_last(state, proposals[name].label)
    if name not in (known := proposals | state.requests):
        raise unknown("request", name, known)
    return known[name]


def _of_class(state: State, site: Site, label: int) -> Request:
    earlier = [request for request in state.requests.values() if request.label == label]
    if same := [r for r in earlier if r.client == site.name or state.is_applied(r.id)]:
        return same[0]
    _check_not_last(state, label)
    _check_active(state, site.name)
    if own := [r for r in state.proposals if (r.client, r.label) == (site.name, label)]:
        return own[0]
    count = 0 if state.address else len(site.all_of(label).rows)
    if not (count or (state.address and label in state.trained_classes.get(site.name, [label]))):
        holders = [c for c in state.active if label in state.trained_classes.get(c, [])]
        way_out = f"; ask {holders[0]}, which does" if holders else ""
        raise BadInput(f'{site.name} has no record of class "{state.classes[label]}"{way_out}.')
    # An open class request passes to the client that is named now, unless a site awaits its answer.
    name = next((r.id for r in earlier if r.id not in state.proposed), new_id())
    return _new(state, site.name, count, kind="class", label=label, id=name)


def _check_not_last(state: State, label: int | None) -> None:
    if label is not None and len({*state.retired, label}) == len(state.classes):
        raise BadInput(f'"{state.classes[label]}" is the last class; a model needs at least one.')


def _check_active(state: State, client: str) -> None:
    if (standing := state.standing(client)) != "active":
        raise BadInput(f"{client} is {standing}; that request covers all of its records.")


def _repeated_or_new(state: State, site: Site, selection: Selection, **fields: Any) -> Draft:
    # An earlier request that did not know of the patient's other sites would hide them.
    elsewhere = set(fields.get("held_elsewhere", []))
    own = state.requests_of(site.name, ["records", "patient"])
    earlier = site.request_naming(
        selection, (r for r in own if elsewhere <= {*state.requests[r].held_elsewhere})
    )
    if earlier:
        return Draft(state.requests[earlier])
    return Draft(_new(state, site.name, len(selection.rows), **fields), selection)


def _new(state: State, client: str, count: int, **fields: Any) -> Request:
    _check_active(state, client)
    return Request(client=client, records=reportable(count), **{"id": new_id()} | fields)
