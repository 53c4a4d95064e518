"""Creates a simulated federation, or opens one to go on with its stored settings."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedunlearn.configuration import Given, dotted, parse
from fedunlearn.data.dataset import Dataset, client_name
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.records import Integers, Records
from fedunlearn.data.scenario import give_class, plant
from fedunlearn.data.sources import is_file, load_dataset
from fedunlearn.errors import BadInput
from fedunlearn.randomness import stream
from fedunlearn.settings import Runtime, Settings
from fedunlearn.store.events import Created
from fedunlearn.store.federation import LEDGER, LOCK, Federation, exists, locked
from fedunlearn.store.ledger import Ledger
from fedunlearn.store.site import Site

REFERENCE_SIZE = 512
FOUNDING = ".founding"
FOLDERS = ("clients", "data", "models", "receipts")
MARKED = "marked.txt"


@dataclass(frozen=True)
class Share:
    """One client's part of the training split."""

    records: Records
    rows: Integers
    marked: Integers | None = None


def settings_for(directory: Path, given: Given) -> Settings:
    """Settle what `train` runs with. An existing federation's own settings cannot change."""
    if is_file(dataset := str(given.get("dataset", ""))):
        given = given | {"dataset": str(Path(dataset).expanduser().resolve())}
    if not exists(directory):
        return parse(Settings, given)
    state = Federation(directory).state
    stored = dotted(state.settings.model_dump())
    settings = parse(Settings, stored | {"rounds": state.planned_rounds} | given)
    for key, value in dotted(settings.model_dump()).items():
        if key != "rounds" and not key.startswith("runtime.") and value != stored.get(key):
            raise BadInput(
                f"{directory} was created with {key}={stored.get(key)}, not {value}; "
                "leave the setting out, or train in a new directory."
            )
    return settings


@contextmanager
def open_or_found(directory: Path, settings: Settings) -> Iterator[Federation]:
    """Yield the federation under its lock, after creating it if there is none."""
    if not exists(directory):
        _found(directory, settings)
    federation = Federation(directory)
    with federation.lock():
        yield federation


def _found(directory: Path, settings: Settings) -> None:
    if directory.exists() and not _is_free(directory):
        raise BadInput(f"{directory} exists and is no federation; name a new or empty directory.")
    dataset = load_dataset(settings)
    shares = _shares(dataset, settings)
    stored = settings.model_copy(
        update={"clients": len(shares), "image_size": dataset.image_size, "runtime": Runtime()}
    )
    created = Created(
        settings=stored,
        clients=list(shares),
        classes=dataset.classes,
        image_size=dataset.image_size,
    )
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(directory):
        if exists(directory):
            raise BadInput(f"Another command has just created {directory}.")
        (directory / FOUNDING).touch()
        for folder in FOLDERS:
            shutil.rmtree(directory / folder, ignore_errors=True)
            (directory / folder).mkdir()
        _write_data(directory, dataset, shares, settings.seed)
        os.sync()
        Ledger(directory / LEDGER).create(created.model_dump_json())
        (directory / FOUNDING).unlink()


def _is_free(directory: Path) -> bool:
    """Whether it is empty, or holds only what an interrupted founding left."""
    if not directory.is_dir():
        return False
    names = {path.name for path in directory.iterdir()}
    return names <= {LOCK} or FOUNDING in names


def _shares(dataset: Dataset, settings: Settings) -> dict[str, Share]:
    clients, client_of = assign_clients(dataset, settings)
    if owner := settings.scenario.class_owner:
        client_of = give_class(
            owner, dataset.train, client_of, clients=clients, classes=dataset.classes
        )
    shares = {}
    for place, client in enumerate(clients):
        rows = np.flatnonzero(client_of == place)
        shares[client] = Share(dataset.train[rows], rows)
    if marker := settings.scenario.marker:
        client = client_name(marker.client, clients)
        rng = stream(settings.seed, "marker")
        records, marked = plant(marker, shares[client].records, dataset.classes, rng)
        shares[client] = Share(records, shares[client].rows, marked)
    return shares


def _write_data(directory: Path, dataset: Dataset, shares: dict[str, Share], seed: int) -> None:
    validation = dataset.validation.sample(len(dataset.validation), stream(seed, "reference"))
    size = min(REFERENCE_SIZE, len(validation) // 2)
    validation[:size].save(directory / "data" / "reference")
    validation[size:].save(directory / "data" / "validation")
    dataset.test.save(directory / "data" / "test")
    for client, share in shares.items():
        site = Site.simulated(directory, client)
        ids = dataset.ids[share.rows]
        patients = None if dataset.patients is None else dataset.patients[share.rows].tolist()
        site.create(share.records, ids.tolist(), patients)
        if share.marked is not None:
            lines = "".join(f"{name}\n" for name in ids[share.marked])
            (site.directory / MARKED).write_text(lines, encoding="utf-8")
