"""What one client keeps at its own site: its records, their ids, and which are excluded."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np

from fedunlearn.data.cache import ERASED, erase_records, load_records, save_records
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Records
from fedunlearn.documents import Document
from fedunlearn.errors import Failure
from fedunlearn.request import Filing, Request
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.index import Index


class Selection(Document):
    """The records that a request names."""

    rows: list[int]
    held_out: list[int] = []
    """In a simulation: those that went to the server's splits, by their rows in `HeldOut`."""
    filing: Filing | None = None
    """In a deployment: what the server is to be told, if the site filed the request."""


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
        """Of a record that is not for training, only the name is kept: a request may give it."""
        save_records(share.records, self.directory / "records")
        erase_records(self.directory / "records", np.flatnonzero(share.splits != "train"))
        (self.directory / "requests").mkdir()
        os.sync()
        self.index.create(share)

    @property
    def records(self) -> Records:
        """Every row, those that were erased too."""
        return load_records(self.directory / "records")

    def request_naming(self, selection: Selection, among: Iterable[str]) -> str | None:
        """Find the request, if any, that names exactly these records."""
        bare = {r: self.selection(r).model_copy(update={"filing": None}) for r in among}
        return next((request for request, found in bare.items() if found == selection), None)

    def draft(self, request: str, selection: Selection) -> None:
        write_atomically(self._path(request, "draft"), selection.model_dump_json().encode())

    def discard(self, request: str) -> None:
        self._path(request, "draft").unlink(missing_ok=True)

    def exclude(self, request: Request) -> None:
        if not self._path(request.id, "excluded").exists():
            self.exclude_selection(request.id, self._selection_of(request))
        self.discard(request.id)

    def exclude_selection(self, request: str, selection: Selection) -> None:
        write_atomically(self._path(request, "excluded"), selection.model_dump_json().encode())

    def erase(self, request: str) -> None:
        """Remove a request's images and labels. Until it is applied, unlearning needs them."""
        erase_records(self.directory / "records", np.array(self.selection(request).rows, int))

    def forget_set(self, request: Request) -> Records:
        """Return the request's records, apart from those that an earlier request removed."""
        records = self.records[np.array(self._selection_of(request).rows, int)]
        return records[records.labels != ERASED]

    def retained(self, *, retired: Collection[int], trial: Request | None = None) -> Records:
        """Return what may be trained on. `trial`, a dry run's request, is left out this once."""
        records = self.records
        kept = ~records.having([*retired, ERASED])
        for selection in [
            *self.exclusions().values(),
            *map(self._selection_of, filter(None, [trial])),
        ]:
            kept[selection.rows] = False
        return records[kept]

    def exclusions(self) -> dict[str, Selection]:
        files = (self.directory / "requests").glob("*.excluded.json")
        return {r: self.selection(r) for r in sorted(f.name.partition(".")[0] for f in files)}

    def selection(self, request: str) -> Selection:
        for stage in ("excluded", "draft"):
            if self._path(request, stage).exists():
                return Selection.model_validate_json(self._path(request, stage).read_bytes())
        raise Failure(f"the site has lost the list of records for request {request}")

    def all_of(self, label: int | None) -> Selection:
        """Select a class, or with `None` everything. Such a request needs no list of records."""
        labels = self.records.labels
        wanted = labels != ERASED if label is None else labels == label
        return Selection(rows=np.flatnonzero(wanted).tolist())

    def _selection_of(self, request: Request) -> Selection:
        if request.kind in ("class", "client"):
            return self.all_of(request.label)
        return self.selection(request.id)

    def _path(self, request: str, stage: str) -> Path:
        return self.directory / "requests" / f"{request}.{stage}.json"
