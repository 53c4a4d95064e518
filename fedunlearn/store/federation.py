"""A federation's directory. It holds no absolute path of its own, so it can be moved or copied."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock

from fedunlearn.data.cache import ERASED, load_records
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput, Failure, reading
from fedunlearn.files import make_private, spreadsheet, write_atomically
from fedunlearn.models.weights import Weights
from fedunlearn.receipt import Receipt, RoundMetrics
from fedunlearn.request import Request
from fedunlearn.settings import SCHEDULE, Training
from fedunlearn.store import events
from fedunlearn.store.checkpoints import Checkpoint, Checkpoints
from fedunlearn.store.ledger import Entry, Ledger
from fedunlearn.store.lock import FOREVER, Busy, is_locked, locked
from fedunlearn.store.signing import PUBLIC_KEY, Signer
from fedunlearn.store.site import Site
from fedunlearn.store.state import SIMULATION, State

LEDGER = "ledger.sqlite"
CURVES = "curves.csv"
START = "start"
Split = Literal["validation", "reference", "test"]
SERVER_SPLITS = get_args(Split)


def exists(directory: Path) -> bool:
    return (directory / LEDGER).is_file()


class StoredFederation:
    def __init__(self, directory: Path) -> None:
        if not exists(directory):
            raise BadInput(f"{directory} is not a federation; see `train` and `deploy create`.")
        self.directory = directory
        self.ledger = Ledger(directory / LEDGER)
        self.checkpoints = Checkpoints(directory / "models")
        self.updates = Checkpoints(directory / "updates")
        self.optimizers = Checkpoints(directory / "optimizer")
        self.sums = Checkpoints(directory / "sums")
        self.starts = Checkpoints(directory / START)
        self.is_locked_by_parent = False
        """Set in a simulation's server, which writes under its command's lock."""
        self._lock: FileLock | None = None
        self._written: dict[str, str | None] = {}
        self._read_event = cache(events.read_event)  # a command reloads several times
        self.reload()

    def reload(self) -> None:
        """Read the ledger. If files of a later ledger lie here, the state counts their requests."""
        # Listed first: a running command adds to the ledger before it writes these.
        summaries, receipts = self._summaries(), list(self.directory.glob("receipts/*.json"))
        entries = self.ledger.entries()
        created = self._read_event(entries[0].body)
        assert isinstance(created, events.Created)
        self.state, self.id, self.head = State(created), entries[0].hash, entries[-1]
        self.state.apply(created, entries[0])
        for entry in entries[1:]:
            self.state.apply(self._read_event(entry.body), entry)
        self.rollbacks = dict(self._later_summaries(summaries, receipts))
        for lost in self.rollbacks.values():
            self.state.apply(events.Restored(lost=lost), self.head)

    def refresh(self) -> None:
        """Reload, if another process has recorded something."""
        if self.ledger.last_hash() != self.head.hash:
            self.reload()

    @contextmanager
    def lock(self, *, accepting_rollback: bool = False) -> Iterator[None]:
        """Get the right to write. It is refused while a rollback has not been accepted."""
        if self.is_locked_by_parent or (self._lock and self._lock.is_locked):
            yield
            return
        with locked(self.directory, self.state.mode.lock_patience) as self._lock:
            self.reload()
            if self.rollbacks and not accepting_rollback:
                raise BadInput(self.rollback_notice)
            yield

    @contextmanager
    def lock_between_rounds(self) -> Iterator[None]:
        """Get the right to write, from a server that is training too. See `yield_lock`."""
        with ExitStack() as stack:
            stack.enter_context(locked(self._lock_queue, FOREVER))
            while not (self._lock and self._lock.is_locked):
                with suppress(Busy):
                    stack.enter_context(self.lock())
            yield

    def yield_lock(self) -> None:
        """Let a command that waits in `lock_between_rounds` write, and take in what it wrote."""
        if self._lock and self._lock.is_locked and is_locked(self._lock_queue):
            self._lock.release()
            with locked(self._lock_queue, FOREVER):
                self._lock.acquire()
            for entry in self.ledger.entries()[self.head.number :]:
                self.state.apply(self._read_event(entry.body), entry)
                self.head = entry

    @property
    def _lock_queue(self) -> Path:
        (folder := self.directory / "deploy" / "waiting").mkdir(mode=0o700, exist_ok=True)
        return folder

    def unlock(self) -> None:
        """Give the lock up before its block ends. Nothing may be written after this."""
        if self._lock:
            self._lock.release()

    @property
    def rollback_notice(self) -> str:
        return (
            f"An older copy was put over {self.directory}: {next(iter(self.rollbacks)).name} is "
            "newer than its ledger. Put the newer ledger back, or go on from the older one with "
            f"`fedunlearn restore {self.directory}`."
        )

    def accept_rollback(self, later: list[events.Summary]) -> None:
        """Record that this ledger comes from a backup, and what is known of the later one."""
        self.record(*(events.Restored(lost=lost) for lost in later))
        self.reload()

    def record(self, *new: events.Event) -> None:
        """Append events to the ledger, all of them or none."""
        if not new:
            return
        entries = [self.head]
        for event in new:
            entries.append(Entry.after(entries[-1], event.model_dump_json()))
        self.ledger.append(*entries[1:])
        for event, self.head in zip(new, entries[1:], strict=True):
            self.state.apply(event, self.head)
        if any(isinstance(event, events.Restored) for event in new):
            self._withdraw_documents()
        summary = self.state.summary(self.head.hash)
        write_atomically(self.summary_path, summary.model_dump_json().encode())
        for file in set(self._summaries()) - {self.summary_path}:
            file.unlink()

    def plan(self, rounds: int, training: Training | None = None) -> None:
        """Get ready to train up to this total, with the learning rate of `training`."""
        if rounds > self.state.round and not self.state.active:
            cause = "Every client has withdrawn" if self.state.clients else "No site is enrolled"
            raise BadInput(f"{cause}, so there is nobody to train.")
        if self.state.settings.is_ridge:  # it has neither rounds nor a rate
            rounds, training = self.state.planned_rounds, None
        if rounds != self.state.planned_rounds and rounds >= self.state.round:
            self.record(events.Planned(rounds=rounds))
        if training and training != self.state.training_at(self.state.round + 1):
            self.record(events.Rescheduled(schedule={k: getattr(training, k) for k in SCHEDULE}))
        self.reconcile()

    def file_requests(self, *requests: Request) -> None:
        """Record those that are new. An open class request may pass to another client."""
        known = {request.id: request.client for request in self.state.requests.values()}
        self.record(*(events.Requested(request=r) for r in requests if known.get(r.id) != r.client))

    def reconcile(self) -> None:
        """Bring the files in line with the ledger. Safe to repeat, so it also mends a crash.

        Models go first: a receipt may say that they are deleted only once they are.
        """
        make_private(self.directory)
        for store, kept in self.kept_files():
            store.keep_only(kept)
        if self.state.signing_keys[-1:] != [self.signer.public_key]:
            self.record(events.SigningKey(key=self.signer.public_key))
        _update(self.directory / PUBLIC_KEY, self.signer.public_key.encode())
        rows = ({"round": number} | dict(own) for number, own in self.state.curve.items())
        _update(self.directory / CURVES, spreadsheet(["round", *RoundMetrics.model_fields], rows))
        for request in self.state.reopened:
            self.receipt_path(request).unlink(missing_ok=True)
        for request, receipt in self.state.receipts.items():
            if self._written.get(request) != receipt.ledger_head:
                _update(self.receipt_path(request), self.receipt(request).to_json().encode())
                self._written[request] = receipt.ledger_head

    @cached_property
    def signer(self) -> Signer:
        return Signer(self.secret())

    def secret(self) -> bytes:
        file = self.directory / self.state.mode.secret_file
        if self.state.mode is SIMULATION and not file.exists():
            write_atomically(file, secrets.token_hex(32).encode())
        with reading(file):
            return file.read_bytes()

    def receipt(self, request: str) -> Receipt:
        """Return a request's latest receipt, signed. One of format 1 stays as it was issued."""
        return self._signed(self.state.receipts[request])

    def receipt_for_site(self, request: str) -> Receipt:
        """Return the copy that a deployed site gets, which names no other site."""
        sites = self.state.clients_at(self.state.answered[request])
        return self._signed(self.state.receipts[request].without_names(sites))

    def _signed(self, receipt: Receipt) -> Receipt:
        if receipt.format == 1:
            return receipt
        return receipt.model_copy(update={"signature": self.signer.sign(receipt.as_issued())})

    def kept_files(self) -> list[tuple[Checkpoints, list[Checkpoint]]]:
        """List the model files and stored updates that should exist."""
        state = self.state
        models = state.models if state.settings.keep_history else state.models[-1:]
        optimizers = [state.optimizer, *(r.optimizer for r in state.retrainings.values())]
        return [
            (self.optimizers, list(filter(None, optimizers))),
            (self.checkpoints, [*models, *(r.model for r in state.retrainings.values())]),
            (self.updates, [updates.file for updates in state.updates]),
            (self.sums, [own.file for own in state.uploads.values() if own.file]),
            (self.starts, [state.start] if state.start else []),
        ]

    def save_optimizer(self, state: Weights | None) -> Checkpoint | None:
        return self.optimizers.save(state, "optimizer") if state else None

    def load_optimizer(self, checkpoint: Checkpoint | None) -> Weights | None:
        return self.optimizers.load(checkpoint) if checkpoint else None

    def has_model(self) -> bool:
        """Whether there is a current model, and its files can be read."""
        with suppress(Failure):
            self.load_optimizer(self.state.optimizer)
            return bool(self.state.model and self.checkpoints.read(self.state.model))
        return False

    def is_whole(self) -> bool:
        """Whether every file that the current model is made of can be read."""
        with suppress(Failure):
            for own in self.state.uploads.values():
                _ = own.file and self.sums.read(own.file)
            return not self.state.model or self.has_model()
        return False

    @property
    def needs_retraining(self) -> bool:
        return bool(self.state.outstanding or self.state.retraining or not self.is_whole())

    def has_withdrawn(self, client: str) -> bool:
        return self.state.standing(client) == "withdrawn"

    def receipt_path(self, request: str) -> Path:
        return self.directory / "receipts" / f"{request}.json"

    def split_folder(self, name: str) -> Path:
        return self.directory / "data" / name

    def split(self, name: str) -> Records:
        records = load_records(self.split_folder(name))
        return records[records.labels != ERASED]

    def start(self) -> Weights | None:
        return self.starts.load(self.state.start) if self.state.start else None

    def site(self, client: str) -> Site:
        return Site.simulated(self.directory, client, self.secret)

    @property
    def local_sites(self) -> list[Site]:
        """The clients whose folders can be read from here. A deployment has none."""
        sites = map(self.site, self.state.clients if self.state.mode.has_local_sites else [])
        return [site for site in sites if site.directory.exists()]

    @property
    def summary_path(self) -> Path:
        """Its name is new for each event, so it stays when an older copy is put over the rest."""
        return self.directory / f"ledger.{self.head.hash}.summary"

    def _withdraw_documents(self) -> None:
        """Delete the report, and the letters that a restore has made untrue."""
        letters = (f"letters/{request}.html" for request in self.state.reopened)
        for name in ("report.html", "report.csv", *letters):
            (self.directory / name).unlink(missing_ok=True)

    def _summaries(self) -> list[Path]:
        return list(self.directory.glob("ledger.*.summary"))

    def _later_summaries(
        self, summaries: list[Path], receipts: list[Path]
    ) -> Iterator[tuple[Path, events.Summary]]:
        """Yield what files from a later ledger tell. Format 1 left only its receipts."""
        known = set(self.state.requests)
        for file in summaries:
            if file.suffixes[0][1:] not in self.state.heads:
                with reading(file):
                    summary = events.Summary.model_validate_json(file.read_bytes())
                yield file, summary
                known |= {request.id for request in summary.requests}
        for file in (file for file in receipts if file.stem not in known):
            with suppress(ValueError):  # some other file, which `verify` reports
                receipt = Receipt.model_validate_json(file.read_bytes())
                if receipt.client in self.state.clients and receipt.request == file.stem:
                    yield file, events.Summary.of_receipt(receipt, self.state.classes)


def _update(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
