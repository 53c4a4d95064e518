"""A federation's directory. It holds no absolute path of its own, so it can be moved or copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock

from fedunlearn.data.cache import ERASED, load_records
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput
from fedunlearn.request import Request
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.checkpoints import Checkpoint, Checkpoints
from fedunlearn.store.events import EVENT, Created, Event, Planned, Requested
from fedunlearn.store.ledger import Entry, Ledger
from fedunlearn.store.lock import PATIENCE, locked
from fedunlearn.store.site import Site
from fedunlearn.store.state import State
from fedunlearn.weights import Weights

LEDGER = "ledger.sqlite"
START = "start"
DEPLOYED_PATIENCE = 60.0
Split = Literal["validation", "reference", "test"]
SPLITS = get_args(Split)


def exists(directory: Path) -> bool:
    return (directory / LEDGER).is_file()


class Federation:
    def __init__(self, directory: Path) -> None:
        if not exists(directory):
            raise BadInput(f"{directory} is not a federation; see `train` and `deploy create`.")
        self.directory = directory
        self.ledger = Ledger(directory / LEDGER)
        self.checkpoints = Checkpoints(directory / "models")
        self.updates = Checkpoints(directory / "updates")
        self.starts = Checkpoints(directory / START)
        self._lock: FileLock | None = None
        self.reload()

    def reload(self) -> None:
        first, *later = entries = self.ledger.entries()
        self.state = State(Created.model_validate_json(first.body))
        for entry in later:
            self.state.apply(EVENT.validate_json(entry.body), entry)
        self.head = entries[-1]

    def refresh(self) -> None:
        """Reload, if another process has recorded something."""
        if self.ledger.last_hash() != self.head.hash:
            self.reload()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """A deployed server may be serving a site, which nobody can foresee, so that is awaited."""
        if self._lock and self._lock.is_locked:
            yield
            return
        patience = DEPLOYED_PATIENCE if self.state.address else PATIENCE
        with locked(self.directory, patience) as self._lock:
            self.reload()
            yield

    def unlock(self) -> None:
        """Give the lock up before its block ends. Nothing may be written after this."""
        if self._lock:
            self._lock.release()

    def record(self, event: Event) -> None:
        entry = Entry.after(self.head, event.model_dump_json())
        self.ledger.append(entry)
        self.state.apply(event, entry)
        self.head = entry

    def plan(self, rounds: int) -> None:
        """Get ready to train up to this total."""
        if rounds > self.state.round and not self.state.active:
            cause = "Every client has withdrawn" if self.state.clients else "No site is enrolled"
            raise BadInput(f"{cause}, so there is nobody to train.")
        if rounds != self.state.planned_rounds and rounds >= self.state.round:
            self.record(Planned(rounds=rounds))
        self.settle()

    def file_request(self, request: Request) -> None:
        if self.state.requests.get(request.id) != request:
            self.record(Requested(request=request))

    def settle(self) -> None:
        """Bring the files in line with the ledger. Safe to repeat, so it also mends a crash.

        Models go first: a receipt may say that they are deleted only once they are.
        """
        for store, kept in self.kept_files():
            store.keep_only(kept)
        for request, receipt in self.state.receipts.items():
            path, content = self.receipt_path(request), receipt.to_json().encode()
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)

    def kept_files(self) -> list[tuple[Checkpoints, list[Checkpoint]]]:
        """List the model files and stored updates that should exist."""
        state = self.state
        models = state.models if state.settings.keep_history else state.models[-1:]
        return [
            (self.checkpoints, [*models, *(r.model for r in state.retrainings.values())]),
            (self.updates, [updates.file for updates in state.updates]),
            (self.starts, [state.start] if state.start else []),
        ]

    def has_withdrawn(self, client: str) -> bool:
        return self.state.standing(client) == "withdrawn"

    def receipt_path(self, request: str) -> Path:
        return self.directory / "receipts" / f"{request}.json"

    def split(self, name: Split) -> Records:
        records = load_records(self.directory / "data" / name)
        return records[records.labels != ERASED]

    def start(self) -> Weights | None:
        return self.starts.load(self.state.start) if self.state.start else None

    def site(self, client: str) -> Site:
        return Site.simulated(self.directory, client)
