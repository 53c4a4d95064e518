"""Creates a federation's directory, and keeps its settings from changing afterwards."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedunlearn.configuration import Given, dotted, parse
from fedunlearn.data.cache import save_records
from fedunlearn.data.dataset import Dataset
from fedunlearn.errors import BadInput
from fedunlearn.settings import Architecture, Blueprint, Runtime, Settings
from fedunlearn.store.checkpoints import Checkpoints
from fedunlearn.store.events import Created
from fedunlearn.store.federation import LEDGER, LOCK, SPLITS, START, Federation, exists, locked
from fedunlearn.store.ledger import Ledger
from fedunlearn.weights import Weights

FOUNDING = ".founding"
FOLDERS = ("clients", "data", "deploy", "models", "receipts", START)


def settings_for(directory: Path, given: Given) -> Settings:
    """Settle what `train` runs with. An existing federation's own settings cannot change."""
    if not exists(directory):
        return parse(Settings, given)
    state = Federation(directory).state
    stored = dotted(state.settings.model_dump())
    settings = parse(Settings, stored | {"rounds": state.planned_rounds} | given)
    for key, value in dotted(settings.model_dump()).items():
        is_fixed = key != "rounds" and not key.startswith("runtime.")
        if key in given and is_fixed and value != stored.get(key):
            raise BadInput(
                f"{directory} was created with {key}={stored.get(key)}, not {value}; "
                "leave the setting out, or train in a new directory."
            )
    return settings


def check_free(directory: Path) -> None:
    """It must be new, empty, or hold only what an interrupted creation left."""
    names = {path.name for path in directory.iterdir()} if directory.is_dir() else set()
    if directory.is_file() or not (names <= {LOCK} or FOUNDING in names):
        raise BadInput(f"{directory} exists and is no federation; name a new or empty directory.")


@contextmanager
def creating(
    directory: Path,
    settings: Settings,
    dataset: Dataset,
    clients: list[str],
    address: str | None = None,
) -> Iterator[None]:
    """Write the server's files. The federation exists only if the caller's writes succeed too."""
    size, count = dataset.image_size, len(clients) or settings.clients
    stored = settings.model_copy(
        update={"clients": count, "image_size": size, "runtime": Runtime()}
    )
    created = Created(
        settings=stored, clients=clients, classes=dataset.classes, image_size=size, address=address
    )
    start = _checked_start(created.blueprint, settings.model.weights)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(directory):
        if exists(directory):
            raise BadInput(f"Another command has just created {directory}.")
        (directory / FOUNDING).touch()
        for folder in FOLDERS:
            shutil.rmtree(directory / folder, ignore_errors=True)
        (directory / "receipts").mkdir()
        for split in SPLITS:
            save_records(dataset.part(split).records, directory / "data" / split)
        if start:
            checkpoint = Checkpoints(directory / START).save(start, START)
            created = created.model_copy(update={"start": checkpoint})
        yield
        os.sync()
        Ledger(directory / LEDGER).create(created.model_dump_json())
        (directory / FOUNDING).unlink()


def _checked_start(blueprint: Blueprint, file: str | None) -> Weights | None:
    """Refuse a model that cannot work, and return the weights that it starts from."""
    if blueprint.architecture == Architecture() and not file:
        return None  # spares the seconds that torch takes to load
    from fedunlearn.models.classifier import Classifier
    from fedunlearn.models.hardware import Hardware
    from fedunlearn.models.weights_file import read_weights

    Classifier.build(blueprint, Hardware())
    return read_weights(Path(file), blueprint, any_head=True) if file else None
