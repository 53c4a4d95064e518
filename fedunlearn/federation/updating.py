"""Takes the next export of a federation's data: a simulation's, or a deployed server's own."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fedunlearn import clock
from fedunlearn.configuration import dotted, parse
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.holdout import for_the_server, with_reference
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.sources import check_usable, with_splits
from fedunlearn.errors import BadInput
from fedunlearn.federation.changes import (
    EVERYWHERE,
    Changes,
    Update,
    UpdateResult,
    Withdrawn,
    compare,
    excluded_rows,
    read_export,
    to_readmit,
    withdrawn_keys,
)
from fedunlearn.federation.creation import check_cover
from fedunlearn.federation.held_out import HeldOut
from fedunlearn.federation.simulated_sites import sync_sites
from fedunlearn.progress import Reporter
from fedunlearn.request import SERVER
from fedunlearn.settings import Scenario, Settings
from fedunlearn.store.events import Readmitted, Updated
from fedunlearn.store.federation import StoredFederation
from fedunlearn.store.records import RecordStore
from fedunlearn.store.site import EVALUATED_SPLITS, SPLITS, Selection, Site

Place = tuple[str, str]
"""A record's split, and the client that holds it."""


def update_federation(
    federation: StoredFederation, update: Update, report: Reporter
) -> UpdateResult:
    """The caller holds the lock. Nothing is written until every holder's changes are known."""
    state = federation.state
    if state.settings.scenario != Scenario():
        raise BadInput("This federation has a planted scenario, which an update would undo.")
    if not update.dry_run:
        sync_sites(federation)
    state, held_out = federation.state, HeldOut(federation)
    settings = parse(Settings, dotted(state.settings.model_dump()) | update.given)
    sites = {c: federation.site(c) for c in state.active if state.is_local(c)}
    excluded = {client: excluded_rows(site, state.retired) for client, site in sites.items()}
    stores: dict[str, RecordStore] = {SERVER: held_out} | {c: s.store for c, s in sites.items()}

    withdrawn, readmitted = _withdrawn(federation, held_out, update)
    for holder, store in stores.items():
        withdrawn.note_in_use(store, excluded.get(holder, ()))
    dataset, held_back = read_export(
        update,
        settings,
        list(stores.values()),
        withdrawn,
        classes=state.classes,
        near=federation.directory,
        report=report,
    )
    place_of = _places(stores)
    dataset = _in_splits(dataset, settings, place_of, is_simulated=state.mode.has_local_sites)
    check_usable(dataset, settings, needs_train=False)

    changes = {SERVER: compare(held_out, dataset[dataset.splits != "train"], ())}
    shares = _shares(federation, dataset, settings, place_of) if state.mode.has_local_sites else {}
    of_classes = Withdrawn(held_out.index, records=withdrawn.records)
    for client, site in sites.items():
        of_classes.add(client, site.keys_of_classes(state.retired))
    for client, share in shares.items():
        is_retired = share.records.having(state.retired) | of_classes.among(share)
        held_back += int((is_retired & (share.splits == "train")).sum())
        site = sites.setdefault(client, federation.site(client))
        if settings.is_ridge and client not in state.clients:
            check_cover(client, share, report)
        own = site.store if site.exists() else None
        changes[client] = compare(own, share[~is_retired], excluded.get(client, ()))
    if not update.dry_run:
        _readmit(federation, readmitted)
        _apply(federation, held_out, sites, changes, settings.dataset)
    counts = {holder: own.counts for holder, own in changes.items()}
    return UpdateResult(
        changes=counts, held_back=held_back, readmitted=readmitted, dry_run=update.dry_run
    )


def _withdrawn(
    federation: StoredFederation, held_out: HeldOut, update: Update
) -> tuple[Withdrawn, list[str]]:
    """Return all that is to be kept out, and the requests of the patients that are let back in."""
    state = federation.state
    local = [r for r in state.requests.values() if state.is_local(r.client)]
    listed = [r for r in local if r.has_list and federation.site(r.client).exists()]
    keys = {r.id: withdrawn_keys(federation.site(r.client), r, held_out) for r in listed}
    of_patients = {r.id: keys[r.id] for r in listed if r.kind == "patient"}
    exact = list(filter(state.is_exact, keys))
    readmitted = to_readmit(update.readmit, held_out.index, of_patients, exact)
    left = list(filter(state.is_local, state.withdrawals))
    withdrawn = Withdrawn(held_out.index, active=state.active, left=left)
    for request in (request for request in listed if request.id not in readmitted):
        withdrawn.add(EVERYWHERE if request.client == SERVER else request.client, keys[request.id])
    for site in filter(Site.exists, map(federation.site, left)):
        everything = Selection(rows=range(len(site.index)), held_out=held_out.rows_of(site.name))
        withdrawn.add(site.name, site.keys_for(everything, "client", held_out))
    return withdrawn, readmitted


def _places(stores: Mapping[str, RecordStore]) -> Callable[[str, str], Place | None]:
    """Return a function that says where a record, or else its patient, has been so far."""
    known, index = {}, stores[SERVER].index
    for holder, store in stores.items():
        for row, split in enumerate(store.index.columns["splits"]):
            for column in ("ids", "patients"):
                known[store.index.key_at(column, row)] = split, holder
    known.pop("", None)
    return lambda record, patient: (
        known.get(index.key("ids", record)) or known.get(index.key("patients", patient))
    )


def _in_splits(
    dataset: Dataset,
    settings: Settings,
    place_of: Callable[[str, str], Place | None],
    *,
    is_simulated: bool,
) -> Dataset:
    """Draw the splits that the data lacks, as at first. What was drawn before stays where it is."""
    drawn = set(SPLITS) - {"train", *dataset.splits}
    dataset = (with_splits if is_simulated else for_the_server)(dataset, settings)
    if not settings.is_ridge:
        dataset = with_reference(dataset, settings.seed)
    splits = dataset.splits.astype("U10")
    for row, place in enumerate(map(place_of, dataset.ids.tolist(), dataset.patients.tolist())):
        if place and {place[0], splits[row]} & drawn:
            splits[row] = place[0]
    return replace(dataset, splits=splits)


def _shares(
    federation: StoredFederation,
    dataset: Dataset,
    settings: Settings,
    place_of: Callable[[str, str], Place | None],
) -> dict[str, Dataset]:
    """Deal as at first, but leave each known patient with her client."""
    state, train = federation.state, dataset.part("train")
    clients = train.clients.astype(object)
    if not len(train):
        raise BadInput(f"{settings.dataset} has no training images.")
    if (clients == "").any():
        names, dealt = assign_clients(train, settings)
        if not set(names) <= {c for c in state.clients if federation.site(c).exists()}:
            raise BadInput(f"{settings.dataset} does not say which client has each record.")
        clients = np.array(state.active, object)[dealt % len(state.active)]
        for row, place in enumerate(map(place_of, train.ids.tolist(), train.patients.tolist())):
            clients[row] = place[1] if place and place[1] != SERVER else clients[row]
    held_out = dataset[np.isin(dataset.splits, EVALUATED_SPLITS)]
    return {
        client: train[clients == client] + held_out[held_out.clients == client]
        for client in dict.fromkeys([*state.active, *clients])
    }


def _readmit(federation: StoredFederation, requests: list[str]) -> None:
    now = clock.timestamp()
    federation.record(*(Readmitted(request=request, time=now) for request in requests))
    for request in requests:
        federation.site(federation.state.requests[request].client).readmit(request, now)


def _apply(
    federation: StoredFederation,
    held_out: HeldOut,
    sites: Mapping[str, Site],
    changes: Mapping[str, Changes],
    dataset: str,
) -> None:
    """Each holder's change is atomic. After a crash, repeating the update does the others'."""
    changes[SERVER].apply(held_out)
    revisions = {SERVER: held_out.index.revisions[-1]}
    for client, site in sites.items():
        if not site.exists():
            site.create_empty(changes[client].added.records)
        with site.lock():
            changes[client].apply(site.store)
        revisions[client] = site.index.revisions[-1]
    federation.record(
        *(
            Updated(client=holder, revision=revision, dataset=dataset)
            for holder, revision in revisions.items()
            if revision != federation.state.revisions.get(holder, "")
        )
    )
    federation.reconcile()
