"""Creates a simulated federation, or opens one to go on with its stored settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset, client_name
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.scenario import give_class, plant
from fedunlearn.data.sources import load_dataset
from fedunlearn.progress import Notice, Reporter
from fedunlearn.randomness import stream
from fedunlearn.settings import Settings
from fedunlearn.simulation.held_out import INDEX
from fedunlearn.simulation.intake import tidy_sites
from fedunlearn.store.creation import check_free, creating, with_reference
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
            tidy_sites(federation)


def _found(directory: Path, settings: Settings, report: Reporter) -> None:
    check_free(directory)
    dataset = with_reference(load_dataset(settings, near=directory), settings.seed)
    shares = _shares(dataset.part("train"), settings)
    marked = {}
    if marker := settings.scenario.marker:
        client = client_name(marker.client, list(shares))
        share, rng = shares[client], stream(settings.seed, "marker")
        records, rows = plant(marker, share.records, dataset.classes, rng)
        shares[client], marked[client] = replace(share, records=records), share.ids[rows]

    with creating(directory, settings, dataset, list(shares)):
        for client, share in shares.items():
            Site.simulated(directory, client).create(share)
        for client, ids in marked.items():
            lines = "".join(f"{name}\n" for name in ids)
            (Site.simulated(directory, client).directory / MARKED).write_text(lines, "utf-8")
        Index(directory / INDEX).create(dataset[dataset.splits != "train"])
    for note in dataset.notes:
        report(Notice(text=note))


def _shares(train: Dataset, settings: Settings) -> dict[str, Dataset]:
    clients, client_of = assign_clients(train, settings)
    if owner := settings.scenario.class_owner:
        client_of = give_class(
            owner, train.records, client_of, clients=clients, classes=train.classes
        )
    return {client: train[np.equal(client_of, place)] for place, client in enumerate(clients)}
