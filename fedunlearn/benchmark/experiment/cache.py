"""Caches what the cells of an experiment share: data sets, candidates and retrained models."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.numpy import load_file, save

from fedunlearn.configuration import dotted
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.sources import load_dataset
from fedunlearn.files import file_hash, write_atomically
from fedunlearn.models.pretrained import weights_path
from fedunlearn.models.weights import Weights
from fedunlearn.settings import Source
from fedunlearn.store.retrainings import Retraining

PLACES = ("data-dir", "due-days", "images.folder", "runtime.")
"""Settings that play no part in a result."""
OPTIMIZER = "optimizer:"
FILES = ("model.weights", "weights.original", "weights.retrained", "forget.records")


class Cache:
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
        hashes = [file_hash(weights_path(flat[key])) for key in FILES if key in flat]
        names = {key: Path(flat[key]).name for key in ("dataset", *FILES) if key in flat}
        return flat | names, hashes


@dataclass(frozen=True)
class DryRunFiles:
    """Keeps a dry run's candidate, and the retrainings that the runs of one request share."""

    candidate: Path
    folder: Path

    def keep_candidate(self, weights: Weights) -> None:
        write_atomically(self.candidate, save(weights))

    def find(self, reseed: int) -> Retraining | None:
        if not (file := self.folder / f"{reseed}.safetensors").exists():
            return None
        with safe_open(file, "numpy") as stored:
            progress = json.loads(stored.metadata()["progress"])
        weights = load_file(file)
        own = [name for name in weights if name.startswith(OPTIMIZER)]
        optimizer = {name.removeprefix(OPTIMIZER): weights.pop(name) for name in own} or None
        return Retraining(weights, optimizer=optimizer, **{"requests": 0} | progress)

    def keep(self, reseed: int, retraining: Retraining) -> None:
        progress = {key: value for key, value in retraining.progress.items() if key != "traffic"}
        optimizer = {OPTIMIZER + name: own for name, own in (retraining.optimizer or {}).items()}
        content = save(retraining.weights | optimizer, {"progress": json.dumps(progress)})
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{reseed}.safetensors", content)
