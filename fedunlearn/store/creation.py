"""Creates a federation's directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedunlearn.configuration import find_factory
from fedunlearn.data.cache import save_records
from fedunlearn.data.dataset import Dataset
from fedunlearn.errors import BadInput
from fedunlearn.settings import Architecture, Blueprint, Runtime, Settings
from fedunlearn.store.atomic import make_private
from fedunlearn.store.checkpoints import Checkpoints
from fedunlearn.store.events import Created
from fedunlearn.store.federation import LEDGER, SPLITS, START, exists
from fedunlearn.store.ledger import Ledger
from fedunlearn.store.lock import check_own, locked
from fedunlearn.weights import Weights

FOUNDING = ".founding"
FOLDERS = ("clients", "data", "deploy", "models", "receipts", START)


def check_free(directory: Path) -> None:
    """It must be new, empty, or hold only what an interrupted creation left."""
    check_own(directory, "no federation", signs=[FOUNDING])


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
    if ":" in settings.strategy:
        find_factory(settings.strategy)
    start = _checked_start(created.blueprint, settings.model.weights)
    make_private(directory)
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
    if blueprint.architecture == Architecture() and not file:
        return None  # spares the seconds that torch takes to load
    from fedunlearn.models.weights_file import checked_start

    return checked_start(blueprint, file)
