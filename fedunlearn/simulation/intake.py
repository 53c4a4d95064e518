"""Turns what a person asks for into a request. Ids go to the client's site and no further."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedunlearn.data.dataset import canonical, class_index, client_name
from fedunlearn.data.id_list import read_ids
from fedunlearn.errors import BadInput, unknown
from fedunlearn.request import FEW, Request
from fedunlearn.simulation.held_out import HeldOut
from fedunlearn.store.federation import Federation
from fedunlearn.store.index import UnknownRecords
from fedunlearn.store.site import Selection, Site


@dataclass(frozen=True)
class Ask:
    """The flags of `forget` that say what is to be forgotten."""

    client: str | None = None
    records: Path | None = None
    patient: str | None = None
    label: str | None = None
    everything: bool = False
    request: str | None = None


@dataclass(frozen=True)
class Draft:
    """A checked request. `selection` is `None` if its site has it already, or is gone."""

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


def tidy_sites(federation: Federation) -> None:
    """Do each site's part of every request. Safe to repeat, so it also mends a crash."""
    federation.reload()
    held_out = HeldOut(federation)
    for request in federation.state.requests.values():
        if request.kind == "client":
            held_out.erase(held_out.index.rows_with("clients", [request.client]))
        if (site := federation.site(request.client)).exists():
            site.exclude(request.id)
            held_out.erase(site.selection(request.id).held_out)
            if federation.state.is_applied(request.id):
                site.erase(request.id)


def check(federation: Federation, ask: Ask) -> Draft:
    """Work out the request without writing anything. Asking again gives the same request."""
    state = federation.state
    parts = [ask.records, ask.patient, ask.label, ask.everything or None]
    named = sum(part is not None for part in parts)
    if ask.request is not None:
        if named or ask.client is not None:
            raise BadInput("--request names an earlier request; give no client or data with it.")
        if ask.request not in state.requests:
            raise unknown("request", ask.request, state.requests)
        return Draft(state.requests[ask.request])
    if ask.client is None or named != 1:
        raise BadInput("Give --client and exactly one of --records, --patient, --class and --all.")

    site = federation.site(client_name(ask.client, state.clients))
    if ask.everything:
        earlier = state.requests_of(site.name, ["client"])
        if earlier:
            return Draft(state.requests[earlier[0]])
        everything = Selection(rows=list(range(len(site.records)))) if site.exists() else None
        return _new(federation, site, everything, kind="client")
    if not site.exists():
        raise BadInput(
            f"The files of {site.name} are gone; withdraw it with --all --method retrain."
        )
    if ask.label is not None:
        return _of_class(federation, site, class_index(ask.label, state.classes))
    if ask.records is not None:
        return _of_ids(federation, site, read_ids(ask.records))
    return _of_patient(federation, site, canonical(str(ask.patient)))


def _of_class(federation: Federation, site: Site, label: int) -> Draft:
    state = federation.state
    earlier = next((r for r in state.requests.values() if r.label == label), None)
    if earlier and (earlier.client == site.name or state.is_applied(earlier.id)):
        return Draft(earlier)
    if len({*state.retired, label}) == len(state.classes):
        raise BadInput(f'"{state.classes[label]}" is the last class; a model needs at least one.')
    rows = np.flatnonzero(site.records.labels == label).tolist()
    if not rows:
        holders = [c for c in state.active if label in state.trained_classes.get(c, [])]
        way_out = f"; ask {holders[0]}, which does" if holders else ""
        raise BadInput(f'{site.name} has no record of class "{state.classes[label]}"{way_out}.')
    # An open class request passes to the client that is named now.
    same = {"id": earlier.id} if earlier else {}
    return _new(federation, site, Selection(rows=rows), kind="class", label=label, **same)


def _of_ids(federation: Federation, site: Site, ids: list[str]) -> Draft:
    held_out = HeldOut(federation)
    selection = _select(site, held_out, "ids", ids)
    found = {site.index.columns["ids"][row] for row in selection.rows}
    found |= {held_out.index.columns["ids"][row] for row in selection.held_out}
    if missing := [name for name in ids if name not in found]:
        holders = _holders(federation, held_out, "ids", missing[0])
        way_out = f" {holders[0]} has that one." if holders else ""
        raise UnknownRecords(
            f'{site.name} has no record "{missing[0]}"; '
            f"{len(missing)} of {len(ids)} ids are unknown.{way_out}"
        )
    return _repeated_or_new(federation, site, selection, kind="records")


def _of_patient(federation: Federation, site: Site, patient: str) -> Draft:
    held_out = HeldOut(federation)
    if not any(site.index.columns["patients"] + held_out.index.columns["patients"]):
        raise BadInput("This data set names no patients; give the records with --records.")
    if not patient:
        raise BadInput("--patient is empty.")
    selection = _select(site, held_out, "patients", [patient])
    elsewhere = [c for c in _holders(federation, held_out, "patients", patient) if c != site.name]
    if selection == Selection(rows=[]):
        way_out = f"; {elsewhere[0]} does" if elsewhere else ""
        raise UnknownRecords(f'{site.name} has no patient "{patient}"{way_out}.')
    return _repeated_or_new(federation, site, selection, kind="patient", held_elsewhere=elsewhere)


def _select(site: Site, held_out: HeldOut, column: str, names: list[str]) -> Selection:
    return Selection(
        rows=site.index.rows_with(column, names),
        held_out=held_out.rows_with(column, names, client=site.name),
    )


def _holders(federation: Federation, held_out: HeldOut, column: str, name: str) -> list[str]:
    """List the clients that have records under this name which no applied request has removed."""
    state, owners, holders = federation.state, held_out.index.columns["clients"], []
    for site in filter(Site.exists, map(federation.site, state.clients)):
        found = _select(site, held_out, column, [name])
        rows, given = set(found.rows), {row for row in found.held_out if owners[row]}
        for request in filter(state.is_applied, state.requests_of(site.name)):
            removed = site.selection(request)
            rows, given = rows - {*removed.rows}, given - {*removed.held_out}
        if (rows or given) and state.standing(site.name) != "withdrawn":
            holders.append(site.name)
    return holders


def _repeated_or_new(
    federation: Federation, site: Site, selection: Selection, **fields: Any
) -> Draft:
    state = federation.state
    # An earlier request that did not know of the patient's other sites would hide them.
    elsewhere = set(fields.get("held_elsewhere", []))
    own = state.requests_of(site.name, ["records", "patient"])
    earlier = site.request_naming(
        selection, (r for r in own if elsewhere <= {*state.requests[r].held_elsewhere})
    )
    if earlier:
        return Draft(state.requests[earlier])
    return _new(federation, site, selection, **fields)


def _new(federation: Federation, site: Site, selection: Selection | None, **fields: Any) -> Draft:
    standing = federation.state.standing(site.name)
    if standing != "active":
        raise BadInput(f"{site.name} is {standing}; that request covers all of its records.")
    count = len(selection.rows) if selection and len(selection.rows) >= FEW else None
    fields = {"id": f"r-{secrets.token_hex(4)}"} | fields
    return Draft(Request(client=site.name, records=count, **fields), selection)
