"""Turns what a person asks for into a request. Ids go to the client's site and no further."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedunlearn.data.dataset import class_index, client_name
from fedunlearn.data.id_list import read_ids
from fedunlearn.data.records import Integers
from fedunlearn.errors import BadInput, unknown
from fedunlearn.request import FEW, Request
from fedunlearn.store.federation import Federation
from fedunlearn.store.site import Site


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
    """A checked request. `rows` is `None` if its site has it already, or is gone."""

    request: Request
    rows: Integers | None = None

    def leave_at(self, site: Site) -> None:
        if self.rows is not None:
            site.draft(self.request.id, self.rows)


@contextmanager
def filed(federation: Federation, draft: Draft, *, dry_run: bool) -> Iterator[None]:
    """Put the request in the ledger and exclude its records, whatever happens next.

    A dry run only lends the site a draft, and takes it back.
    """
    site = federation.site(draft.request.client)
    draft.leave_at(site)
    if not dry_run:
        federation.file_request(draft.request)
        if site.exists():
            site.exclude(draft.request.id)
        federation.settle()
    try:
        yield
    finally:
        if dry_run and draft.rows is not None:
            site.discard(draft.request.id)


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
        rows = np.arange(len(site.records)) if site.exists() else None
        return _new(federation, site, rows, kind="client")
    if not site.exists():
        raise BadInput(
            f"The files of {site.name} are gone; withdraw it with --all --method retrain."
        )
    if ask.label is not None:
        return _of_class(federation, site, class_index(ask.label, state.classes))
    if ask.records is not None:
        return _of_rows(federation, site, site.rows_of_ids(read_ids(ask.records)), kind="records")
    return _of_patient(federation, site, str(ask.patient).strip())


def _of_class(federation: Federation, site: Site, label: int) -> Draft:
    state = federation.state
    earlier = next((r for r in state.requests.values() if r.label == label), None)
    if earlier and (earlier.client == site.name or state.is_applied(earlier.id)):
        return Draft(earlier)
    if len({*state.retired, label}) == len(state.classes):
        raise BadInput(f'"{state.classes[label]}" is the last class; a model needs at least one.')
    rows = np.flatnonzero(site.records.labels == label)
    if not len(rows):
        holders = [c for c in state.active if label in state.trained_classes.get(c, [])]
        way_out = f"; ask {holders[0]}, which does" if holders else ""
        raise BadInput(f'{site.name} has no record of class "{state.classes[label]}"{way_out}.')
    # An open class request passes to the client that is named now.
    same = {"id": earlier.id} if earlier else {}
    return _new(federation, site, rows, kind="class", label=label, **same)


def _of_patient(federation: Federation, site: Site, patient: str) -> Draft:
    rows = site.rows_of_patient(patient)
    elsewhere = [
        client
        for client in federation.state.clients
        if client != site.name and _still_holds(federation, client, patient)
    ]
    if not len(rows):
        way_out = f"; {elsewhere[0]} does" if elsewhere else ""
        raise BadInput(f'{site.name} has no patient "{patient}"{way_out}.')
    return _of_rows(federation, site, rows, kind="patient", held_elsewhere=elsewhere)


def _still_holds(federation: Federation, client: str, patient: str) -> bool:
    site, state = federation.site(client), federation.state
    if not site.exists():
        return False
    forgotten = site.named_by(filter(state.is_applied, state.requests_of(client)))
    return not forgotten[site.rows_of_patient(patient)].all()


def _of_rows(federation: Federation, site: Site, rows: Integers, **fields: Any) -> Draft:
    state = federation.state
    # An earlier request that did not know of the patient's other sites would hide them.
    elsewhere = set(fields.get("held_elsewhere", []))
    own = state.requests_of(site.name, ["records", "patient"])
    earlier = site.request_naming(
        rows, (r for r in own if elsewhere <= {*state.requests[r].held_elsewhere})
    )
    return Draft(state.requests[earlier]) if earlier else _new(federation, site, rows, **fields)


def _new(federation: Federation, site: Site, rows: Integers | None, **fields: Any) -> Draft:
    standing = federation.state.standing(site.name)
    if standing != "active":
        raise BadInput(f"{site.name} is {standing}; that request covers all of its records.")
    count = len(rows) if rows is not None and len(rows) >= FEW else None
    fields = {"id": f"r-{secrets.token_hex(4)}"} | fields
    return Draft(Request(client=site.name, records=count, **fields), rows)
