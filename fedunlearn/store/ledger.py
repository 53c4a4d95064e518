"""An append-only SQLite table of events, each of which seals all those before it with a hash."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedunlearn import clock
from fedunlearn.errors import BadInput, Failure
from fedunlearn.files import UNFINISHED, move_durably, write_atomically

FORMAT = 2
SCHEMA = """CREATE TABLE events (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, body TEXT NOT NULL, hash TEXT NOT NULL
)"""


@dataclass(frozen=True)
class Entry:
    number: int
    time: str
    body: str
    hash: str

    @classmethod
    def after(cls, previous: "Entry | None", body: str, time: str | None = None) -> Self:
        number = previous.number + 1 if previous else 1
        time = time or clock.timestamp()
        sealed = "\n".join([previous.hash if previous else "", str(number), time, body])
        return cls(number, time, body, hashlib.sha256(sealed.encode()).hexdigest())


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        # A chain cannot show that its last links were cut off. This note of its end can.
        self.head_file = path.with_name("ledger.head")

    def create(self, first: str) -> None:
        draft = self.path.with_name(self.path.name + UNFINISHED)
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        with closing(sqlite3.connect(draft)) as database:
            database.executescript(SCHEMA)
        Ledger(draft).append(Entry.after(None, first))
        move_durably(draft, self.path)

    def append(self, *entries: Entry) -> None:
        """Commit events together. A writer that missed one collides with its number, and fails."""
        with self._connect() as database:
            database.executemany(
                "INSERT INTO events VALUES (:number, :time, :body, :hash)", map(vars, entries)
            )
            # An earlier release does not know every kind of event, and must ask for an upgrade.
            database.execute(f"PRAGMA user_version = {FORMAT}")
        write_atomically(self.head_file, f"{entries[-1].hash}\n".encode())

    def last_hash(self) -> str | None:
        return self.head_file.read_text().strip() if self.head_file.exists() else None

    def entries(self) -> list[Entry]:
        """Read every event. A broken chain is an error: nothing may be built on it."""
        # Read first: a running command may append, and a crash may leave the note one event behind.
        head = self.last_hash()
        with self._connect() as database:
            rows = database.execute("SELECT number, time, body, hash FROM events ORDER BY number")
            entries = [Entry(*row) for row in rows]
        if not entries:
            raise Failure(f"{self.path} has lost all its events.")
        for previous, entry in zip([None, *entries], entries, strict=False):
            if entry != Entry.after(previous, entry.body, entry.time):
                raise Failure(
                    f"{self.path} was altered: its chain breaks at event {entry.number}, "
                    "which was edited or moved, or follows one that was removed."
                )
        if head is not None and head not in {entry.hash for entry in entries}:
            raise Failure(f"{self.path} was altered: the event that it last ended with is gone.")
        return entries

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
                if found > FORMAT:
                    raise BadInput(
                        f"{self.path} has format {found}; upgrade fedunlearn to open it."
                    )
                yield database
        except sqlite3.Error as error:
            raise Failure(f"Cannot use the ledger {self.path}: {error}.") from None
