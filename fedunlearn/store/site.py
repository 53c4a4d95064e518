"""What one client keeps at its own site: its records, their ids, and which are excluded."""

import json
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np

from fedunlearn.data.records import Integers, Mask, Records
from fedunlearn.errors import BadInput, Failure
from fedunlearn.store.atomic import move_durably, write_atomically


class UnknownRecords(BadInput):
    """Its message quotes an id, so it must not reach anything that the server stores."""


class Site:
    """A request is first a draft, which changes nothing, and then an exclusion, for good."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory

    @classmethod
    def simulated(cls, federation: Path, name: str) -> Self:
        return cls(name, federation / "clients" / quote(name, safe="").replace(".", "%2E"))

    def exists(self) -> bool:
        return self.directory.is_dir()

    def create(self, records: Records, ids: Sequence[str], patients: Sequence[str] | None) -> None:
        records.save(self.directory / "records")
        (self.directory / "requests").mkdir()
        index = {"ids": ids, "patients": patients}
        write_atomically(self.directory / "index.json", json.dumps(index).encode())

    @cached_property
    def records(self) -> Records:
        return Records.load(self.directory / "records")

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = json.loads((self.directory / "index.json").read_bytes())
        return index

    def rows_of_ids(self, ids: Sequence[str]) -> Integers:
        row_of = {name: row for row, name in enumerate(self._index["ids"])}
        if missing := [name for name in ids if name not in row_of]:
            raise UnknownRecords(
                f'{self.name} has no record "{missing[0]}"; '
                f"{len(missing)} of {len(ids)} ids are unknown."
            )
        return np.sort([row_of[name] for name in ids])

    def rows_of_patient(self, patient: str) -> Integers:
        if self._index["patients"] is None:
            raise BadInput("This data set names no patients; give the records with --records.")
        return np.flatnonzero([name == patient for name in self._index["patients"]])

    def request_naming(self, rows: Integers, among: Iterable[str]) -> str | None:
        """Find the request, if any, that names exactly these rows."""
        return next((r for r in among if np.array_equal(self._rows(r), rows)), None)

    def draft(self, request: str, rows: Integers) -> None:
        write_atomically(self._path(request, "draft"), json.dumps(rows.tolist()).encode())

    def discard(self, request: str) -> None:
        self._path(request, "draft").unlink(missing_ok=True)

    def exclude(self, request: str) -> None:
        if not self._file(request).match("*.excluded.json"):
            move_durably(self._path(request, "draft"), self._path(request, "excluded"))

    def named_by(self, requests: Iterable[str]) -> Mask:
        named = np.zeros(len(self.records), bool)
        for request in requests:
            named[self._rows(request)] = True
        return named

    def retained(self, *, retired: Collection[int], trial: str | None = None) -> Records:
        """Return what may be trained on. `trial`, a dry run's request, is left out this once."""
        files = (self.directory / "requests").glob("*.excluded.json")
        excluded = [file.name.partition(".")[0] for file in files]
        left_out = self.named_by([*excluded, trial] if trial else excluded)
        return self.records[~left_out & ~self.records.having(retired)]

    def _rows(self, request: str) -> Integers:
        return np.array(json.loads(self._file(request).read_bytes()), np.int64)

    def _file(self, request: str) -> Path:
        for stage in ("excluded", "draft"):
            if self._path(request, stage).exists():
                return self._path(request, stage)
        raise Failure(f"{self.name} has lost the list of records for request {request}.")

    def _path(self, request: str, stage: str) -> Path:
        return self.directory / "requests" / f"{request}.{stage}.json"
