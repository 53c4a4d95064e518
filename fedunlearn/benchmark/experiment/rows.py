"""One run's result, and the files in which finished runs are kept."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from fedunlearn.benchmark.experiment.grid import Trial
from fedunlearn.configuration import dotted
from fedunlearn.files import write_atomically
from fedunlearn.schema import Document, Metrics

ORIGINAL = Trial("original", "original", {})
RETRAIN = Trial("retrain", "retrain", {})


class Row(Document):
    key: str
    """A digest of the data and of every setting. A run with a known key is not repeated."""
    dataset: str
    scenario: str
    seed: int
    name: str
    method: str
    figures: Metrics
    settings: dict[str, Any]
    method_settings: dict[str, Any]
    commit: str
    hardware: str

    @property
    def flat_figures(self) -> Metrics:
        """Nested ones get names such as `validation.f1`."""
        return {key.replace("-", "_"): value for key, value in dotted(self.figures).items()}


class Backend(Protocol):
    """Where a cell's trials run. Making one checks the cell and trains nothing."""

    settings: dict[str, Any]
    """Every setting that decides the model and the request."""
    data: str
    """A digest of the records and files that those settings name."""
    model: str
    """Stations that agree in this share their trained model, and run together."""

    def resolved(self, trial: Trial) -> dict[str, Any]:
        """Check a trial, and return its settings with their defaults."""

    @classmethod
    def run(cls, works: Sequence["Work[Self]"]) -> Iterator[tuple[Row, Metrics]]: ...


S = TypeVar("S", bound=Backend, covariant=True)


@dataclass(frozen=True)
class Work(Generic[S]):
    """A trial in a cell, with its row, which has no figures yet."""

    backend: S
    trial: Trial
    row: Row


def finished_rows(directory: Path) -> Iterator[Row]:
    """Experiments in one directory share their rows, as they share their models."""
    for file in sorted([*directory.glob("*.json"), *directory.glob("cache/rows/*.json")]):
        try:
            yield from (Row(**row) for row in json.loads(file.read_bytes())["rows"])
        except (ValueError, KeyError, TypeError):
            continue  # some other file of the user's


def write_rows(file: Path, rows: Sequence[Row], **more: object) -> None:
    lines = ",\n".join(row.model_dump_json() for row in rows)
    head = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in more.items())
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, f'{{{head}"rows": [\n{lines}\n]}}\n'.encode())
