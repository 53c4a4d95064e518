"""The folders through which a command hands the ServerApp a job, and follows its progress."""

import json
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedunlearn.errors import Failure, one_line
from fedunlearn.files import write_atomically
from fedunlearn.progress import PROGRESS_EVENT, Ended, Issued, ProgressEvent, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.runtime.job import Job
from fedunlearn.store.lock import is_locked

JOB = "job.json"


@dataclass(frozen=True)
class JobChannel:
    folder: Path

    @property
    def federation(self) -> Path:
        """A link, so that the run config, which every node gets, needs no path but the folder's."""
        return self.folder / "federation"

    @property
    def _events(self) -> Path:
        return self.folder / "events.jsonl"

    def begin_run(self, directory: Path, job: Job) -> None:
        """Get ready for a new ServerApp, which has to be told of its federation."""
        self.federation.symlink_to(directory.resolve())
        self.post(job)

    def post(self, job: Job) -> None:
        self._events.touch()
        write_atomically(self.folder / JOB, job.model_dump_json().encode())

    def follow(
        self, report: Reporter, is_alive: Callable[[], bool], last_words: Callable[[], str]
    ) -> list[Receipt]:
        """Pass the server's events on until it says that it is done. Any other end is a failure."""
        receipts: list[Receipt] = []
        for event in self._read(is_alive):
            if isinstance(event, Ended):
                if event.error:
                    raise Failure(event.error)
                return receipts
            report(event)
            if isinstance(event, Issued):
                receipts.append(event.receipt)
        raise Failure(f"Flower stopped before the work was done: {last_words()}")

    def carry_out(self, work: Callable[[Job, Reporter], object]) -> None:
        """Do the job, in the ServerApp. If the command takes the folder away, the work stops."""

        def report(event: ProgressEvent) -> None:
            if not self._events.exists():
                raise Failure("The command that asked for this was interrupted.")
            with self._events.open("a", encoding="utf-8") as file:
                file.write(event.model_dump_json() + "\n")

        content = (self.folder / JOB).read_bytes()
        (self.folder / JOB).unlink()
        report(Started(pid=os.getpid()))
        try:
            work(Job.model_validate_json(content), report)
        except Exception as error:
            traceback.print_exc()  # first, since the command may end this process once it is told
            report(Ended(error=one_line(error)))
            raise
        report(Ended())

    def _read(self, is_alive: Callable[[], bool]) -> Iterator[ProgressEvent]:
        line = b""
        with self._events.open("rb") as file:
            while True:
                alive = is_alive()  # looked at first, so that a server's last words are not missed
                line += file.readline()
                if line.endswith(b"\n"):
                    yield PROGRESS_EVENT.validate_json(line)
                    line = b""
                elif alive:
                    time.sleep(0.05)
                else:
                    return


class Liveness:
    """Says whether a ServerApp of this machine is running, or may still be about to."""

    def __init__(self, start_seconds: float) -> None:
        self._deadline = time.monotonic() + start_seconds
        self._pid: int | None = None

    def note(self, event: ProgressEvent) -> None:
        if isinstance(event, Started):
            self._pid = event.pid

    def __call__(self) -> bool:
        if self._pid is None:
            return time.monotonic() < self._deadline
        try:
            return psutil.Process(self._pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class JobQueue:
    """The server holds this folder's lock for as long as it runs."""

    def __init__(self, federation: Path) -> None:
        self.folder = federation / "deploy"
        self.log = self.folder / "server.log"
        self._federation = federation
        self._jobs = self.folder / "jobs"
        self._connected = self._jobs / "connected.json"

    def clear(self) -> None:
        """Drop the jobs of an earlier server. Their commands were told that they failed."""
        shutil.rmtree(self._jobs, ignore_errors=True)
        self._jobs.mkdir()

    def note_connected(self, clients: list[str]) -> None:
        write_atomically(self._connected, json.dumps(clients).encode())

    def connected(self) -> list[str] | None:
        """List the connected sites, or return `None` unless the server is ready."""
        try:
            return list(json.loads(self._connected.read_bytes())) if self.is_held() else None
        except FileNotFoundError:
            return None

    def is_held(self) -> bool:
        return is_locked(self.folder)

    def send(self, job: Job, report: Reporter) -> list[Receipt]:
        while self.connected() is None:
            if not self.is_held():
                raise Failure(
                    f"The server is not running; `fedunlearn deploy start {self._federation}`."
                )
            time.sleep(0.2)
        (folder := self._jobs / str(time.time_ns())).mkdir()
        try:
            (channel := JobChannel(folder)).post(job)
            return channel.follow(
                report, lambda: self.is_held() and folder.exists(), lambda: "the server has ended."
            )
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def next_job(self) -> JobChannel | None:
        return next((JobChannel(file.parent) for file in sorted(self._jobs.glob(f"*/{JOB}"))), None)
