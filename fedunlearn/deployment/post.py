"""How commands on the operator's machine reach the running server: through `DIR/deploy/`."""

import json
import shutil
import time
from pathlib import Path

from fedunlearn.errors import Failure
from fedunlearn.job import Job
from fedunlearn.processes.errand import JOB, Errand
from fedunlearn.progress import Reporter
from fedunlearn.receipt import Receipt
from fedunlearn.store.atomic import write_atomically
from fedunlearn.store.lock import is_locked


class Post:
    """The server holds this folder's lock for as long as it runs."""

    def __init__(self, federation: Path) -> None:
        self.folder = federation / "deploy"
        self.log = self.folder / "server.log"
        self._federation = federation
        self._jobs = self.folder / "jobs"
        self._connected = self._jobs / "connected.json"

    def clear(self) -> None:
        """Whoever sent a job to an earlier server was told that it failed."""
        shutil.rmtree(self._jobs, ignore_errors=True)
        self._jobs.mkdir()

    def note_connected(self, clients: list[str]) -> None:
        write_atomically(self._connected, json.dumps(clients).encode())

    def connected(self) -> list[str] | None:
        """`None` unless the server is running, and ready."""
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
            (errand := Errand(folder)).post(job)
            return errand.follow(
                report, lambda: self.is_held() and folder.exists(), lambda: "the server has ended."
            )
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def next_errand(self) -> Errand | None:
        return next((Errand(file.parent) for file in sorted(self._jobs.glob(f"*/{JOB}"))), None)
