"""Plays the staff of a simulation's sites: looks up ids, excludes records, and erases them."""

from fedunlearn.errors import BadInput
from fedunlearn.simulation.held_out import HeldOut
from fedunlearn.store.federation import Federation
from fedunlearn.store.index import UnknownRecords, unknown_ids
from fedunlearn.store.site import Selection, Site


def tidy_sites(federation: Federation) -> None:
    """Do each site's part of every request. Safe to repeat, so it also mends a crash."""
    federation.reload()
    if federation.state.address:
        return  # deployed sites do it themselves
    held_out = HeldOut(federation)
    for request in federation.state.requests.values():
        if request.kind == "client":
            held_out.erase(held_out.index.rows_with("clients", [request.client]))
        if (site := federation.site(request.client)).exists():
            site.exclude(request)
            held_out.erase(site.selection(request.id).held_out)
            if federation.state.is_applied(request.id):
                site.erase(request.id)


def select_ids(federation: Federation, site: Site, ids: list[str]) -> Selection:
    held_out = HeldOut(federation)
    selection = _select(site, held_out, "ids", ids)
    found = {site.index.columns["ids"][row] for row in selection.rows}
    found |= {held_out.index.columns["ids"][row] for row in selection.held_out}
    if missing := [name for name in ids if name not in found]:
        holders = _holders(federation, held_out, "ids", missing[0])
        way_out = f" {holders[0]} has that one." if holders else ""
        raise UnknownRecords(unknown_ids(site.name, missing, ids) + way_out)
    return selection


def select_patient(federation: Federation, site: Site, patient: str) -> tuple[Selection, list[str]]:
    """Also return the other clients that hold records of the patient."""
    held_out = HeldOut(federation)
    if not any(site.index.columns["patients"] + held_out.index.columns["patients"]):
        raise BadInput("This data set names no patients; give the records with --records.")
    selection = _select(site, held_out, "patients", [patient])
    elsewhere = [c for c in _holders(federation, held_out, "patients", patient) if c != site.name]
    if selection == Selection(rows=[]):
        way_out = f"; {elsewhere[0]} does" if elsewhere else ""
        raise UnknownRecords(f'{site.name} has no patient "{patient}"{way_out}.')
    return selection, elsewhere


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
