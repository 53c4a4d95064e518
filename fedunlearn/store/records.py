"""Stored records with their names. Rows are only ever added or erased, so each keeps its number.

The index is the commit point: a row exists once the index lists it, and is gone once the index has
keyed hashes in place of its names. The arrays are brought in line before and after.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedunlearn.data.cache import (
    ERASED,
    append_records,
    erase_records,
    has_content,
    load_records,
    rows_on_disk,
)
from fedunlearn.data.dataset import Dataset, Names, find_names, name_key, retyped
from fedunlearn.data.records import Images, Integers, Mask, Records
from fedunlearn.errors import reading
from fedunlearn.files import write_atomically

NAMES = ("ids", "patients", "clients", "splits")
FILES, IMAGES, RETYPED, ADDED, REVISIONS = "files", "images", "retyped", "added", "revisions"
NO_IMAGE = "-"


class Index:
    """Beside `NAMES`, a row has its file's digest, the revision that added it, and once it is
    erased, keyed hashes of its image and of its patient's id as `retyped`. Format 1 has none.
    """

    def __init__(self, path: Path, secret: Callable[[], bytes]) -> None:
        self.path, self._secret = path, secret

    def write(self, columns: dict[str, list[str]]) -> None:
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self.path, json.dumps(columns).encode())
        self.reload()

    def note_files(self, digests: Mapping[str, str]) -> None:
        """Remember the files that the records now have, by id, so that none is decoded again."""
        files = [digests.get(name, "") for name in self.columns["ids"]]
        if files != self.columns[FILES]:
            self.write(self.columns | {FILES: files})

    def reload(self) -> None:
        for name in ("columns", "splits", "is_erased"):
            vars(self).pop(name, None)

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        with reading(self.path):
            return completed(json.loads(self.path.read_bytes()))

    def __len__(self) -> int:
        return len(self.columns["ids"])

    @cached_property
    def splits(self) -> Names:
        return np.array(self.columns["splits"], str)

    @cached_property
    def is_erased(self) -> Mask:
        return np.fromiter(map(bool, self.columns[IMAGES]), bool)

    @property
    def revisions(self) -> list[str]:
        """A random name for each update of the data, after an empty one for the first data."""
        return self.columns[REVISIONS]

    def key(self, column: str, value: str | Images) -> str:
        """Return the keyed hash of a name, in any of its spellings, or of an image."""
        content = name_key(value).encode() if isinstance(value, str) else value.tobytes()
        keyed = hashlib.blake2b(content, digest_size=12, key=self._key, person=column.encode())
        return keyed.hexdigest() if content else ""

    def key_at(self, column: str, row: int) -> str:
        if self.columns[IMAGES][row]:
            return self.columns[column][row]
        if column == RETYPED:
            return self.key(column, retyped(self.columns["patients"][row]))
        return self.key(column, self.columns[column][row])

    def find(self, column: str, names: Collection[str]) -> dict[str, list[int]]:
        """Return the rows of each name, erased ones too. An unknown one has none.

        Format 1 kept `1` and `1.0` apart, so a patient may be stored under both.
        """
        plain, erased = list(self.columns[column]), dict[str, list[int]]()
        for row in np.flatnonzero(self.is_erased).tolist():
            erased.setdefault(plain[row], []).append(row)
            plain[row] = ""
        found = find_names(names, plain, every_spelling=column == "patients")
        for name, rows in found.items() if erased else []:
            rows[:] = sorted(rows + erased.get(self.key(column, name), []))
        return found

    @cached_property
    def _key(self) -> bytes:
        return hashlib.sha256(b"fedunlearn names\n" + self._secret()).digest()


def create_index(path: Path, dataset: Dataset) -> None:
    write_atomically(path, json.dumps(_columns_of(dataset, "")).encode())


def completed(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    blank = [""] * len(columns["splits"])
    return (
        dict.fromkeys([*NAMES, FILES, IMAGES, RETYPED, ADDED], blank) | {REVISIONS: [""]} | columns
    )


def _columns_of(dataset: Dataset, revision: str) -> dict[str, list[str]]:
    columns = {name: getattr(dataset, name).tolist() for name in NAMES}
    files = [dataset.files.get(name, "") for name in columns["ids"]]
    added = {FILES: files, ADDED: [revision] * len(dataset), REVISIONS: [revision]}
    return completed(columns | added)


class RecordStore:
    """An index, and the folder that holds each split's arrays. Its writer must hold a lock."""

    def __init__(self, index: Index, folders: Mapping[str, Path]) -> None:
        self.index, self._folders = index, folders

    def parts(self) -> Iterator[tuple[Path, Integers, Records]]:
        """Yield each folder, with the index's row for each of its records, and the records."""
        splits, is_erased = self.index.splits, self.index.is_erased
        for folder in dict.fromkeys(self._folders.values()):
            rows = np.flatnonzero(self._belong(splits, folder))
            records = load_records(folder, len(rows))
            records.labels[is_erased[rows]] = ERASED
            yield folder, rows, records

    def live(self, rows: Collection[int] | None = None) -> Iterator[tuple[int, int, Images]]:
        """Yield the number, label and image of each of these rows that is not erased."""
        for _, places, records in self.parts():
            is_wanted = True if rows is None else np.isin(places, list(rows))
            store = np.asarray(records.store)
            for place in np.flatnonzero(is_wanted & (records.labels != ERASED)).tolist():
                yield int(places[place]), int(records.labels[place]), store[place]

    def keys_of(self, rows: Collection[int], columns: Iterable[str]) -> set[str]:
        """Return the keyed hashes of these rows' names and images."""
        index, keys = self.index, set[str]()
        for column in columns:
            if column == IMAGES:
                keys |= {index.columns[IMAGES][row] for row in rows}
                keys |= {index.key(IMAGES, image) for _, _, image in self.live(rows)}
            else:
                keys |= {index.key_at(column, row) for row in rows}
        return keys - {"", NO_IMAGE}

    def matching(self, keys: Collection[str]) -> list[int]:
        """Return the rows whose id, patient or image has one of these keyed hashes."""
        index = self.index
        rows = {row for row, _, image in self.live() if index.key(IMAGES, image) in keys}
        for row, image in enumerate(index.columns[IMAGES]):
            if any(
                k in keys for k in (image, index.key_at("ids", row), index.key_at("patients", row))
            ):
                rows.add(row)
        return sorted(rows)

    def renamed(self, rows: Collection[int]) -> Iterator[tuple[str, list[int], bool]]:
        """For a patient whose rows are all erased, yield each id that has taken her place.

        With it come its rows, and whether it is surely hers: only respelled, or with no other rows.
        """
        index, later = self.index, dict[str, list[int]]()
        if not (rows and index.is_erased[list(rows)].all()):
            return
        ids, spellings = self.keys_of(rows, ["ids"]), self.keys_of(rows, [RETYPED])
        for row in np.flatnonzero(~index.is_erased).tolist():
            later.setdefault(index.columns["patients"][row], []).append(row)
        for name, own in later.items():
            if name and any(added := [index.columns[ADDED][row] for row in own]):
                is_hers = [index.key_at("ids", row) in ids for row in own]
                is_respelled = all(added) and index.key_at(RETYPED, own[0]) in spellings
                if is_respelled or any(is_hers):
                    yield name, own, is_respelled or all(is_hers)

    def update(self, added: Dataset, dropped: Collection[int]) -> None:
        """Add and erase rows, all of them or none."""
        for folder, rows, stored in self.parts():
            own = added[self._belong(added.splits, folder)]
            names = [self.index.columns["patients"][row] for row in rows.tolist()]
            patients = _numbered(
                own, dict(zip(names, stored.patients.tolist(), strict=True)), stored
            )
            append_records(folder, len(rows), replace(own.records, patients=patients))
        new = _columns_of(added, secrets.token_hex(8))
        self.index.write({name: own + new[name] for name, own in self._without(dropped).items()})
        self.erase([])

    def needs_erasing(self, rows: Collection[int]) -> bool:
        """Whether `erase` has anything to do. Finding out needs no lock."""
        is_erased = self.index.is_erased
        for folder, places, _ in self.parts():
            if rows_on_disk(folder) > len(places):
                return True
            stored = load_records(folder, len(places))
            is_doomed = is_erased[places] | (stored.labels == ERASED) | np.isin(places, list(rows))
            is_marked = is_erased[places] & (stored.labels == ERASED)
            if (is_doomed & ~is_marked).any() or has_content(stored[is_doomed]):
                return True
        return False

    def erase(self, rows: Collection[int]) -> None:
        """Overwrite these rows and their names. It also finishes whatever a crash left."""
        gone = [places[own.labels == ERASED].tolist() for _, places, own in self.parts()]
        if (columns := self._without(set(rows).union(*gone))) != self.index.columns:
            self.index.write(columns)
        for folder, places, stored in self.parts():
            append_records(folder, len(places), stored[:0])
            erase_records(folder, np.flatnonzero(stored.labels == ERASED))

    def _without(self, rows: Collection[int]) -> dict[str, list[str]]:
        index = self.index
        columns = {name: list(own) for name, own in index.columns.items()}
        images = {row: index.key(IMAGES, image) for row, _, image in self.live(rows)}
        for row in (row for row in rows if not columns[IMAGES][row]):
            for name in ("ids", "patients", RETYPED):
                columns[name][row] = index.key_at(name, row)
            columns[FILES][row], columns[IMAGES][row] = "", images.get(row, NO_IMAGE)
        return columns

    def _belong(self, splits: np.ndarray, folder: Path) -> Mask:
        return np.isin(splits, [split for split, own in self._folders.items() if own == folder])


def _numbered(added: Dataset, known: Mapping[str, int], stored: Records) -> Integers:
    """Give a known patient's new records her number, and the others numbers that are free."""
    free = (stored.patients.max(initial=0) + 1 + added.records.patients).tolist()
    pairs = zip(added.patients.tolist(), free, strict=True)
    return np.array([known.get(name, new) if name else new for name, new in pairs], np.int64)
