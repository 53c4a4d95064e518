"""What one client keeps at its own site: its records, their ids, and which are excluded."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np

from fedunlearn.data.cache import ERASED, erase_records, has_content, load_records, save_records
from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Mask, Records
from fedunlearn.errors import BadInput, Damaged, reading
from fedunlearn.files import write_atomically
from fedunlearn.randomness import stream
from fedunlearn.request import Filing, Kind, Request
from fedunlearn.schema import Document
from fedunlearn.store import signing
from fedunlearn.store.lock import locked
from fedunlearn.store.records import (
    ADDED,
    IMAGES,
    NO_IMAGE,
    RETYPED,
    REVISIONS,
    Index,
    RecordStore,
    completed,
    create_index,
)

SPLITS = ("train", "validation", "test", "reference")
EVALUATED_SPLITS = ("validation", "test")
PRIVATE_KEY, SECRET, KEPT_SECRET, SIGNING_KEY = "key", "secret", "secret.kept", "signing.key"
LOCK_PATIENCE = 600.0
CHECK = "check"
MAX_FILE_NAME = 255


class UnknownRecords(BadInput):
    """Its message quotes an id, so it must not reach anything that the server stores."""


def unknown_ids(holder: str, missing: list[str], ids: list[str]) -> str:
    return f'{holder} has no record "{missing[0]}"; {len(missing)} of {len(ids)} ids are unknown.'


class Selection(Document):
    """The records that a request names."""

    rows: list[int]
    copies: list[int] = []
    """Rows under other names whose images are identical to one of those."""
    held_out: list[int] = []
    """In a simulation: those that went to the server's splits, by their rows in `HeldOut`."""
    revision: str = ""
    held_out_revision: str = ""
    """The data that those numbers are of. A restored site may not have it."""
    keys: list[str] = []
    """Keyed hashes of the ids, the images and any patient, by which they are known again."""
    label: int | None = None
    readmitted: str | None = None
    """When the patient consented again."""
    filing: Filing | None = None
    """In a deployment: what the server is to be told, if the site filed the request."""
    case: str | None = None
    """The site's own reference for the request. It appears in the letter, and is never sent."""

    @property
    def all_rows(self) -> list[int]:
        return sorted({*self.rows, *self.copies})

    @property
    def named(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Two requests that agree in this are the same request."""
        return tuple(self.rows), tuple(self.held_out)


class Site:
    """A request is first a draft, which changes nothing, and then an exclusion, for good."""

    def __init__(
        self, name: str, directory: Path, shared_secret: Callable[[], bytes] | None = None
    ) -> None:
        """A simulation's sites hash names with one `shared_secret`, so that theirs compare."""
        self.name = name
        self.directory = directory
        self.is_simulated = shared_secret is not None
        self.records_folder = directory / "records"
        self.index = Index(directory / "index.json", shared_secret or (lambda: self._secret))
        self.store = RecordStore(self.index, dict.fromkeys(SPLITS, self.records_folder))

    @classmethod
    def simulated(
        cls, federation: Path, name: str, secret: Callable[[], bytes] | None = None
    ) -> Self:
        folder = quote(name, safe="").replace(".", "%2E")
        if len(folder) > MAX_FILE_NAME:
            raise BadInput(f'The client\'s name "{name}" is too long for a folder; shorten it.')
        secret = secret or (federation / SIGNING_KEY).read_bytes
        return cls(name, federation / "clients" / folder, secret)

    def exists(self) -> bool:
        return self.index.path.is_file()

    def create(self, share: Dataset, secret: str | None = None) -> None:
        """Store the records. Of a reference split only the ids stay, for requests to name."""
        save_records(share.records, self.records_folder)
        erase_records(self.records_folder, np.flatnonzero(share.splits == "reference"))
        (self.directory / "requests").mkdir(mode=0o700)
        write_atomically(self.directory / SECRET, (secret or secrets.token_hex(32)).encode())
        os.sync()
        create_index(self.index.path, share)
        self.index.reload()

    def create_empty(self, like: Records) -> None:
        """Add a site to a federation's directory. A restore may lose it, but not its secret."""
        shutil.rmtree(self.directory, ignore_errors=True)
        nothing = np.array([], str)
        self.create(
            Dataset([], like[:0], nothing, nothing, nothing, nothing),
            self.index.key(SECRET, self.name),
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Get the right to change its records and requests. Reading needs no lock."""
        with locked(self.directory / "requests", LOCK_PATIENCE):
            self.index.reload()
            if not (self.directory / SECRET).exists():  # it rests on the index, which may change
                write_atomically(self.directory / KEPT_SECRET, self._secret)
            yield

    @property
    def records(self) -> Records:
        """Every row, those that were erased too."""
        return next(self.store.parts())[2]

    def in_split(self, split: str) -> Mask:
        return np.isin(self.index.splits, split)

    def trained_on(self, rows: Collection[int]) -> Records:
        """Return those of these rows that are for training, and are not erased."""
        records, wanted = self.records, np.array(sorted(rows), int)
        return records[wanted[self.in_split("train")[wanted] & (records.labels[wanted] != ERASED)]]

    def problems(self) -> Iterator[Damaged]:
        """Yield an error for each of its files that cannot be read."""
        readers: list[Callable[[], object]] = [lambda: self.index.columns, lambda: self.records]
        readers += [partial(self.selection, request) for request in self._excluded()]
        for read in readers:
            try:
                read()
            except Damaged as problem:
                yield problem

    def draft(self, request: str, selection: Selection) -> None:
        self._write(request, "draft", selection)

    def discard(self, request: str) -> None:
        self._path(request, "draft").unlink(missing_ok=True)

    def exclude(self, request: Request) -> None:
        """Take a request's records out of training, also if a restore has lost their list."""
        with suppress(Damaged):
            if self._path(request.id, "excluded").exists() and self.selection(request.id):
                self.discard(request.id)
                return
        self.exclude_selection(request.id, self._selection_of(request))
        self.discard(request.id)

    def exclude_selection(self, request: str, selection: Selection) -> None:
        self._write(request, "excluded", selection)

    def encrypted(self, request: str, selection: Selection) -> str:
        """Return the list of records in a form that the server can keep, but not read."""
        rows = selection.model_dump_json(exclude={"filing", "case", "readmitted"})
        return signing.encrypt(rows, self._secret, request)

    def erase(self, applied: Collection[Request], *, needed: Collection[str]) -> list[str]:
        """Remove the images and labels of applied requests, and list those that have none left.

        An image stays as long as one of the `needed` requests names it too: without its images, an
        open request could be neither served nor judged. Safe to repeat, so it mends a crash.
        """
        if any(request.kind == "client" for request in applied):
            self._erase_everything()
        for label in {request.label for request in applied if request.label is not None}:
            self._note_retired(label)
        exclusions, labels = self.exclusions(), self.records.labels
        rows = {}
        for request in applied:
            own = exclusions[request.id].all_rows if request.id in exclusions else []
            rows[request.id] = set(own)
            if request.label is not None:
                rows[request.id].update(np.flatnonzero(labels == request.label).tolist())
        waiting = [exclusions[request] for request in needed if request in exclusions]
        kept = {row for selection in waiting for row in selection.all_rows if labels[row] != ERASED}
        self._erase_rows(set[int]().union(*rows.values()) - kept)
        known = (r.id for r in applied if r.id in exclusions or r.kind == "class")
        return [request for request in known if not rows[request] & kept]

    def _erase_rows(self, rows: Collection[int]) -> None:
        if self.store.needs_erasing(rows):
            with self.lock():
                self.store.erase(rows)

    def _erase_everything(self) -> None:
        try:
            self._erase_rows(range(len(self.index)))
        except Damaged:  # the images go even without their index
            erase_records(self.records_folder, np.arange(len(load_records(self.records_folder))))
            raise
        if not self.is_simulated:
            self._keep_no_names()

    def _keep_no_names(self) -> None:
        """Drop the keyed hashes too, and the secret that opens the server's copies of them."""
        if any(self.index.columns["ids"]):
            with self.lock():
                for request, selection in self.exclusions().items():
                    self.exclude_selection(request, selection.model_copy(update={"keys": []}))
                write_atomically(self.directory / SECRET, secrets.token_hex(32).encode())
                for file in [self.directory / KEPT_SECRET, *self._retired_files]:
                    file.unlink(missing_ok=True)
                kept = {name: self.index.columns[name] for name in ("splits", REVISIONS)}
                self.index.write(completed(kept | {IMAGES: [NO_IMAGE] * len(self.index)}))

    @property
    def retired(self) -> set[int]:
        """The classes that it has been told to erase."""
        return {int(file.stem) for file in self._retired_files}

    def keys_of_classes(self, retired: Collection[int]) -> set[str]:
        """Return the keyed hashes of the records that go with these classes, or have gone."""
        rows = np.flatnonzero(self.records.having(retired)).tolist()
        rows += [
            r for own in self.exclusions().values() if own.label in retired for r in own.all_rows
        ]
        files = (file for file in self._retired_files if int(file.stem) in retired)
        return self.store.keys_of(rows, ["ids", IMAGES]).union(
            *(f.read_text().split() for f in files)
        )

    def _note_retired(self, label: int) -> None:
        """Keep the hashes of a class's records, so that none comes back under another label."""
        if label not in self.retired or label in self.records.labels:
            keys = "\n".join(sorted(self.keys_of_classes([label])))
            write_atomically(self.directory / "requests" / f"{label}.retired", keys.encode())

    @property
    def _retired_files(self) -> list[Path]:
        return list((self.directory / "requests").glob("*.retired"))

    def has_erased(self, request: Request) -> bool:
        """Look at the disk itself, where a restored backup may have put the images back."""
        try:
            records = load_records(self.records_folder, len(self.index))
            rows = self.selection(request.id).all_rows if request.has_list else slice(None)
        except Damaged:
            return False
        if request.label is not None:
            return request.label not in records.labels
        own = records[np.arange(len(records))[rows]]
        return bool((own.labels == ERASED).all()) and not has_content(own)

    def has_readable_ids(self) -> bool:
        """Whether the index still names records whose images are erased."""
        try:
            return bool(((self.records.labels == ERASED) & ~self.index.is_erased).any())
        except Damaged:
            return True

    def readmit(self, request: str, time: str) -> None:
        """Stop keeping a request's patient out. The rows that it erased stay erased."""
        selection = self.selection(request).model_copy(update={"readmitted": time})
        self.exclude_selection(request, selection)

    def forget_set(self, request: Request) -> Records:
        """Return the request's records, apart from those that an earlier request removed."""
        return self.trained_on(self._selection_of(request).all_rows)

    def retained(
        self, *, retired: Collection[int], trial: Request | None = None, split: str = "train"
    ) -> Records:
        """Return the records of a split that may be used. `trial` is a dry run's request."""
        records = self.records
        kept = ~records.having([*retired, ERASED]) & self.in_split(split)
        for selection in [
            *self.exclusions().values(),
            *map(self._selection_of, filter(None, [trial])),
        ]:
            kept[selection.all_rows] = False
        return records[kept]

    def draw_stream(self, seed: int, records: Records) -> np.random.Generator:
        """Return the randomness for a draw from these records, for `ridge`.

        It is new whenever the records are, and else the same: asking again shows nothing, and no
        trace of a removed record is left in it. A deployment's server lacks the secret for it.
        """
        ids, added = self.index.columns["ids"], self.index.columns[ADDED]
        revisions = {name: f"\n{n}" if n else "" for n, name in enumerate(self.index.revisions)}
        names = (ids[row] + revisions[added[row]] for row in records.places.tolist())
        return stream(seed, "draw", self.name if self.is_simulated else self._secret.hex(), *names)

    def exclusions(self) -> dict[str, Selection]:
        return {request: self.selection(request) for request in self._excluded()}

    def selection(self, request: str) -> Selection:
        stages = [self._path(request, stage) for stage in ("excluded", "draft")]
        with reading(path := next(filter(Path.exists, stages), stages[0])):
            stored = Selection.model_validate_json(path.read_bytes())
        is_valid = not stored.revision or stored.revision in self.index.revisions
        return stored if is_valid else self._found_again(stored)

    def _found_again(self, selection: Selection) -> Selection:
        """Look for a selection's records in other data than it was made on, as after a restore."""
        if selection.label is not None:
            rows = self.all_of(selection.label).all_rows
        else:
            rows = self.store.matching(self.checked_keys(selection))
        update = {"rows": rows, "copies": [], "revision": self.index.revisions[-1]}
        return selection.model_copy(update=update)

    def keys_for(self, selection: Selection, kind: Kind, held_out: RecordStore | None) -> set[str]:
        """Return the keyed hashes by which a selection's records are known in other data."""
        keys = {self.index.key(CHECK, CHECK)}
        for store, rows, copies in [
            (self.store, selection.rows, selection.copies),
            *([(held_out, selection.held_out, list[int]())] if held_out else []),
        ]:
            keys |= store.keys_of([*rows, *copies], ["ids", IMAGES])
            if kind in ("patient", "client"):
                keys |= store.keys_of(rows, ["patients", RETYPED])
        return keys

    def checked_keys(self, selection: Selection) -> set[str]:
        """Refuse hashes that were made with another secret. They would silently match nothing."""
        if selection.keys and self.index.key(CHECK, CHECK) not in selection.keys:
            own = self.directory.parents[1] / SIGNING_KEY
            raise Damaged(own if self.is_simulated else self.directory / SECRET)
        return set(selection.keys)

    def all_of(self, label: int | None) -> Selection:
        """Select a class, or with `None` everything. Such a request needs no list of records."""
        records, revision = self.records, self.index.revisions[-1]
        if label is None:
            rows = np.flatnonzero(records.labels != ERASED).tolist()
            return Selection(rows=rows, revision=revision)
        others = records[~records.having([label, ERASED])]
        own = records[records.labels == label]
        copies = list(copies_among(others, own))
        return Selection(rows=own.places.tolist(), copies=copies, revision=revision, label=label)

    def _selection_of(self, request: Request) -> Selection:
        if request.members:
            parts = (self.selection(member).all_rows for member in request.members)
            return Selection(rows=sorted(set().union(*parts)))
        if not request.has_list:
            return self.all_of(request.label)
        try:
            return self.selection(request.id)
        except Damaged:
            if rows := signing.decrypt(request.encrypted_rows or "", self._secret, request.id):
                kept = Selection.model_validate_json(rows)
                is_same = kept.revision == self.index.revisions[-1] or not kept.keys
                return kept if is_same else self._found_again(kept)
            raise

    @cached_property
    def _secret(self) -> bytes:
        """Every backup of the site has this, and the server does not. Format 1 made no secret."""
        own = self.directory / SECRET
        if not own.exists() and (kept := self.directory / KEPT_SECRET).exists():
            return kept.read_bytes()
        files = [own] if own.exists() else [self.index.path, self.directory / PRIVATE_KEY]
        return _digest(b"".join(file.read_bytes() for file in files if file.exists()))

    def _excluded(self) -> Iterable[str]:
        files = (self.directory / "requests").glob("*.excluded.json")
        return sorted(file.name.partition(".")[0] for file in files)

    def _write(self, request: str, stage: str, selection: Selection) -> None:
        write_atomically(self._path(request, stage), selection.model_dump_json().encode())

    def _path(self, request: str, stage: str) -> Path:
        return self.directory / "requests" / f"{request}.{stage}.json"


def copies_among(records: Records, originals: Records) -> dict[int, list[int]]:
    """Find the records whose images are identical to one of the originals.

    Return each one's row, with the rows of its originals. One line of pixels rules out nearly all,
    so that little of a large store is read.
    """
    middle, found = records.image_shape[0] // 2, {}
    by_line: dict[bytes, list[int]] = {}
    own, theirs = np.asarray(originals.store), np.asarray(records.store)
    for row in originals.places.tolist():
        by_line.setdefault(own[row, middle].tobytes(), []).append(row)
    whole: dict[bytes, list[int]] = {}
    for row in records.places.tolist() if by_line else []:
        if (alike := by_line.get(theirs[row, middle].tobytes())) is not None:
            while alike:
                original = alike.pop()
                whole.setdefault(_digest(own[original].tobytes()), []).append(original)
            if same := whole.get(_digest(theirs[row].tobytes())):
                found[row] = same
    return found


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
