"""Creates a simulated federation, or opens one to go on with its stored settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset, Names, client_name
from fedunlearn.data.holdout import with_reference
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.scenario import give_class, plant
from fedunlearn.data.sources import load_dataset
from fedunlearn.data.summary import announce
from fedunlearn.federation.simulated_sites import HELD_OUT_INDEX, sync_sites
from fedunlearn.progress import Reporter
from fedunlearn.randomness import stream
from fedunlearn.settings import Settings
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.creation import check_free, creating
from fedunlearn.store.federation import Federation, exists
from fedunlearn.store.index import Index
from fedunlearn.store.site import Site

MARKED = "marked.txt"


@contextmanager
def open_or_found(directory: Path, settings: Settings, report: Reporter) -> Iterator[Federation]:
    """Yield the federation under its lock, after creating it if there is none."""
    if not exists(directory):
        _found(directory, settings, report)
    federation = Federation(directory)
    with federation.lock():
        try:
            yield federation
        finally:
            sync_sites(federation)


def _found(directory: Path, settings: Settings, report: Reporter) -> None:
    check_free(directory)
    dataset = with_reference(load_dataset(settings, near=directory, report=report), settings.seed)
    shares, marked = deal(dataset, settings)
    sites = [Site.simulated(directory, client) for client in shares]
    with creating(directory, settings, dataset, list(shares)):
        for site in sites:
            site.create(shares[site.name])
            note_marked(site, marked.get(site.name))
        Index(directory / HELD_OUT_INDEX).create(dataset[dataset.splits != "train"])
    announce(dataset, report)


def deal(dataset: Dataset, settings: Settings) -> tuple[dict[str, Dataset], dict[str, Names]]:
    """Return each client's share, with the scenario planted, and the ids of any marked records."""
    train = dataset.part("train")
    if count := settings.scenario.records:
        train = train[np.sort(stream(settings.seed, "few").permutation(len(train.ids))[:count])]
    clients, client_of = assign_clients(train, settings)
    if owner := settings.scenario.class_owner:
        client_of = give_class(
            owner, train.records, client_of, clients=clients, classes=train.classes
        )
    shares = {client: train[np.equal(client_of, place)] for place, client in enumerate(clients)}
    if not (marker := settings.scenario.marker):
        return shares, {}
    client = client_name(marker.client, clients)
    share, rng = shares[client], stream(settings.seed, "marker")
    records, rows = plant(marker, share.records, dataset.classes, rng)
    return shares | {client: replace(share, records=records)}, {client: share.ids[rows]}


def note_marked(site: Site, ids: Names | None) -> None:
    if ids is not None:
        write_atomically(site.directory / MARKED, "".join(f"{name}\n" for name in ids).encode())
