"""Creates a federation's directory, or opens one to go on with its stored settings."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.configuration import Overrides, dotted, find_factory, parse
from fedunlearn.data.cache import save_records
from fedunlearn.data.dataset import Dataset, Names, client_name
from fedunlearn.data.holdout import with_reference
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.scenario import give_class, plant
from fedunlearn.data.sources import load_dataset
from fedunlearn.data.summary import announce
from fedunlearn.errors import BadInput
from fedunlearn.federation.held_out import HELD_OUT_INDEX
from fedunlearn.federation.simulated_sites import sync_sites
from fedunlearn.files import file_hash, make_private, write_atomically
from fedunlearn.formatting import counted
from fedunlearn.models.pretrained import weights_path
from fedunlearn.models.weights import Weights
from fedunlearn.progress import Notice, Reporter
from fedunlearn.randomness import stream
from fedunlearn.request import MIN_PATIENTS, MIN_REPORTABLE
from fedunlearn.settings import SCHEDULE, Architecture, ModelSpec, Runtime, Settings
from fedunlearn.store.checkpoints import Checkpoints
from fedunlearn.store.events import Created
from fedunlearn.store.federation import LEDGER, SERVER_SPLITS, START, StoredFederation, exists
from fedunlearn.store.ledger import Ledger
from fedunlearn.store.lock import check_own, locked
from fedunlearn.store.records import create_index
from fedunlearn.store.site import EVALUATED_SPLITS, Site

CREATING = ".founding"
FOLDERS = ("clients", "data", "deploy", "models", "receipts", START)
MARKED = "marked.txt"


def check_free(directory: Path) -> None:
    """Refuse a directory that holds more than what an interrupted creation left."""
    check_own(directory, "no federation", signs=[CREATING])


@contextmanager
def creating(
    directory: Path,
    settings: Settings,
    dataset: Dataset,
    clients: list[str],
    address: str | None = None,
) -> Iterator[Created]:
    """Write the server's files. The federation exists only if the caller's writes succeed too."""
    size, count = dataset.image_size, len(clients) or settings.clients
    images = dataset.with_its_scale(settings.images)
    stored = settings.model_copy(
        update={"clients": count, "image_size": size, "images": images, "runtime": Runtime()}
    )
    created = Created(
        settings=stored, clients=clients, classes=dataset.classes, image_size=size, address=address
    )
    if ":" in settings.strategy:
        find_factory(settings.strategy)
    start = _checked_start(created.model_spec, settings.model.weights)
    make_private(directory)
    with locked(directory):
        if exists(directory):
            raise BadInput(f"Another command has just created {directory}.")
        (directory / CREATING).touch()
        for folder in FOLDERS:
            shutil.rmtree(directory / folder, ignore_errors=True)
        (directory / "receipts").mkdir()
        for split in SERVER_SPLITS:
            save_records(dataset.part(split).records, directory / "data" / split)
        (directory / HELD_OUT_INDEX).parent.mkdir(mode=0o700)
        create_index(directory / HELD_OUT_INDEX, dataset[dataset.splits != "train"])
        if start:
            checkpoint, weights = (
                Checkpoints(directory / START).save(start, START),
                settings.model.weights,
            )
            digest = weights and file_hash(weights_path(weights))
            created = created.model_copy(update={"start": checkpoint, "weights_sha256": digest})
        yield created
        os.sync()
        Ledger(directory / LEDGER).create(created.model_dump_json())
        (directory / CREATING).unlink()


def _checked_start(model_spec: ModelSpec, file: str | None) -> Weights | None:
    if model_spec.architecture == Architecture() and not (file or model_spec.backbone_size):
        return None  # spares the seconds that torch takes to load
    from fedunlearn.models.weights_file import checked_start

    return checked_start(model_spec, file)


def settings_for(directory: Path, given: Overrides) -> Settings:
    """Return what `train` runs with. Of stored settings, only the learning rate can change."""
    if not exists(directory):
        return Settings.for_new_federation(given)
    state = StoredFederation(directory).state
    stored = dotted(state.settings.model_dump())
    stored |= dotted(state.training_at(state.round + 1).model_dump(), "training.")
    free = {"rounds", *dotted(dict.fromkeys(SCHEDULE, 0), "training.")}
    settings = parse(Settings, stored | {"rounds": state.planned_rounds} | given)
    for key, value in dotted(settings.model_dump()).items():
        is_fixed = key not in free and not key.startswith("runtime.")
        if key in given and is_fixed and value != stored.get(key):
            way_out = "use `fedunlearn update`" if key == "dataset" else "leave the setting out"
            raise BadInput(
                f"{directory} was created with {key}={stored.get(key)}, not {value}; "
                f"{way_out}, or train in a new directory."
            )
    return settings


@contextmanager
def open_or_create(
    directory: Path, settings: Settings, report: Reporter
) -> Iterator[StoredFederation]:
    """Yield the federation under its lock, after creating it if there is none."""
    if not exists(directory):
        check_free(directory)
        dataset = load_dataset(settings, near=directory, report=report)
        create_simulation(directory, settings, dataset, report)
    federation = StoredFederation(directory)
    with federation.lock():
        try:
            yield federation
        finally:
            sync_sites(federation)


def create_simulation(
    directory: Path, settings: Settings, dataset: Dataset, report: Reporter
) -> None:
    if not settings.is_ridge:  # only the evidence for approximate methods needs one
        dataset = with_reference(dataset, settings.seed)
    shares, marked = partition(dataset, settings)
    for client, share in shares.items() if settings.is_ridge else []:
        check_cover(client, share, report)
    sites = [Site.simulated(directory, client) for client in shares]
    with creating(directory, settings, dataset, list(shares)):
        for site in sites:
            site.create(shares[site.name])
            note_marked(site, marked.get(site.name))
    announce(dataset, report)


def check_cover(client: str, share: Dataset, warn: Callable[[Notice], None]) -> None:
    """Refuse a site that is too small for `ridge`, and warn of classes that it cannot send."""
    records = share.part("train").records
    if (patients := len(np.unique(records.patients))) < MIN_PATIENTS:
        raise BadInput(
            f"{client} has {counted(patients, 'patient')}; ridge needs {MIN_PATIENTS} at a site, "
            "to hide who leaves. Join sites together, or use the default strategy."
        )
    counts = np.bincount(records.labels)
    if rare := ", ".join(share.classes[c] for c in records.classes if counts[c] < MIN_REPORTABLE):
        warn(Notice(text=f"{client} has under {MIN_REPORTABLE} records of {rare}; they stay out."))


def partition(dataset: Dataset, settings: Settings) -> tuple[dict[str, Dataset], dict[str, Names]]:
    """Return each client's share, with the scenario planted, and the ids of any marked records.

    A share includes the validation and test records that the data gives to that client.
    """
    train = dataset.part("train")
    if count := settings.scenario.records:
        train = train[np.sort(stream(settings.seed, "few").permutation(len(train.ids))[:count])]
    clients, client_of = assign_clients(train, settings)
    if owner := settings.scenario.class_owner:
        client_of = give_class(
            owner, train.records, client_of, clients=clients, classes=train.classes
        )
    shares = {client: train[np.equal(client_of, place)] for place, client in enumerate(clients)}
    marked = {}
    if marker := settings.scenario.marker:
        client = client_name(marker.client, clients)
        share, rng = shares[client], stream(settings.seed, "marker")
        records, rows = plant(marker, share.records, dataset.classes, rng)
        shares[client], marked[client] = replace(share, records=records), share.ids[rows]
    held_out = dataset[np.isin(dataset.splits, EVALUATED_SPLITS)]
    return {c: share + held_out[held_out.clients == c] for c, share in shares.items()}, marked


def note_marked(site: Site, ids: Names | None) -> None:
    if ids is not None:
        write_atomically(site.directory / MARKED, "".join(f"{name}\n" for name in ids).encode())
