"""What the cells of an experiment share: the cache's folder, and data that is read only once."""

import hashlib
from pathlib import Path
from typing import Any

from fedunlearn.configuration import dotted
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.sources import load_dataset
from fedunlearn.errors import BadInput
from fedunlearn.settings import Source

PLACES = ("data-dir", "due-days", "images.folder", "runtime.")
"""Settings that play no part in a result."""
FILES = ("model.weights", "weights.original", "weights.retrained", "forget.records")


class Shelf:
    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self._datasets: dict[Source, Dataset] = {}

    def dataset(self, settings: Source) -> Dataset:
        source = Source(**{name: getattr(settings, name) for name in Source.model_fields})
        if source not in self._datasets:
            self._datasets[source] = load_dataset(source, near=self.cache)
        return self._datasets[source]

    @staticmethod
    def portable(settings: Source) -> tuple[dict[str, Any], list[str]]:
        """Return the settings without this machine's paths, and hashes of the files they name."""
        flat = {k: v for k, v in dotted(settings.model_dump()).items() if not k.startswith(PLACES)}
        hashes = [file_hash(Path(flat[key])) for key in FILES if key in flat]
        names = {key: Path(flat[key]).name for key in ("dataset", *FILES) if key in flat}
        return flat | names, hashes


def file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
