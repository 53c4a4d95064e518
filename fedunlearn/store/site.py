"""What one client keeps at its own site: its records, their ids, and which are excluded."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np

from fedunlearn.data.cache import ERASED, erase_records, load_records, save_records
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Mask, Records
from fedunlearn.documents import Document
from fedunlearn.errors import Failure
from fedunlearn.store.atomic import move_durably, write_atomically
from fedunlearn.store.index import Index


class Selection(Document):
    """The records that a request names."""

    rows: list[int]
    held_out: list[int] = []
    """In a simulation: those that went to the server's splits, by their rows in `HeldOut`."""


class Site:
    """A request is first a draft, which changes nothing, and then an exclusion, for good."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory
        self.index = Index(directory / "index.json")

    @classmethod
    def simulated(cls, federation: Path, name: str) -> Self:
        return cls(name, federation / "clients" / quote(name, safe="").replace(".", "%2E"))

    def exists(self) -> bool:
        return self.index.path.is_file()

    def create(self, share: Dataset) -> None:
        save_records(share.records, self.directory / "records")
        (self.directory / "requests").mkdir()
        self.index.create(share)

    @property
    def records(self) -> Records:
        """Every row, those that were erased too."""
        return load_records(self.directory / "records")

    def request_naming(self, selection: Selection, among: Iterable[str]) -> str | None:
        """Find the request, if any, that names exactly these records."""
        return next((request for request in among if self.selection(request) == selection), None)

    def draft(self, request: str, selection: Selection) -> None:
        write_atomically(self._path(request, "draft"), selection.model_dump_json().encode())

    def discard(self, request: str) -> None:
        self._path(request, "draft").unlink(missing_ok=True)

    def exclude(self, request: str) -> None:
        if not self._file(request).match("*.excluded.json"):
            move_durably(self._path(request, "draft"), self._path(request, "excluded"))

    def erase(self, request: str) -> None:
        """Remove a request's images and labels. Until it is applied, unlearning needs them."""
        erase_records(self.directory / "records", np.array(self.selection(request).rows, int))

    def named_by(self, requests: Iterable[str]) -> Mask:
        named = np.zeros(len(self.records), bool)
        for request in requests:
            named[self.selection(request).rows] = True
        return named

    def forget_set(self, request: str) -> Records:
        """Return the request's records, apart from those that an earlier request removed."""
        records = self.records
        return records[self.named_by([request]) & (records.labels != ERASED)]

    def retained(self, *, retired: Collection[int], trial: str | None = None) -> Records:
        """Return what may be trained on. `trial`, a dry run's request, is left out this once."""
        files = (self.directory / "requests").glob("*.excluded.json")
        excluded = [file.name.partition(".")[0] for file in files]
        left_out, records = self.named_by([*excluded, trial] if trial else excluded), self.records
        return records[~left_out & ~records.having([*retired, ERASED])]

    def selection(self, request: str) -> Selection:
        return Selection(**json.loads(self._file(request).read_bytes()))

    def _file(self, request: str) -> Path:
        for stage in ("excluded", "draft"):
            if self._path(request, stage).exists():
                return self._path(request, stage)
        raise Failure(f"{self.name} has lost the list of records for request {request}.")

    def _path(self, request: str, stage: str) -> Path:
        return self.directory / "requests" / f"{request}.{stage}.json"
