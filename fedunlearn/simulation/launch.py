"""Has Flower carry out a job, and follows it. The app is submitted as files, never imported."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import fedunlearn
from fedunlearn.errors import Failure
from fedunlearn.job import JOB_FILE, NEWS_FILE, Job
from fedunlearn.progress import NEWS, Ended, Issued, News, Progress, Reporter, Started
from fedunlearn.receipt import Receipt
from fedunlearn.simulation.isolation import isolated, workspace
from fedunlearn.simulation.resources import federation_config, this_machine
from fedunlearn.simulation.supervisor import START_SECONDS
from fedunlearn.store.federation import Federation

APP_PACKAGES = ("clients", "server", "strategies")
STARTING = "Starting Flower"


def run_job(federation: Federation, job: Job, report: Reporter) -> list[Receipt]:
    """Run the job to its end, or raise. The caller holds the federation's lock."""
    clients = len(federation.state.clients)
    busy = clients if job.needs_every_client else 1
    resources = federation_config(job.runtime, this_machine(), clients=clients, busy=busy)
    receipts = []
    report(Progress(task=STARTING, done=0, total=1))
    with workspace() as folder, (folder / "flower.log").open("wb") as log:
        (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        (folder / NEWS_FILE).touch()
        # A file, because Flower's inline run config has no way to quote every path.
        paths = {"directory": federation.directory.resolve(), "job": folder}
        toml = "".join(
            f"{k} = {json.dumps(str(p), ensure_ascii=False)}\n" for k, p in paths.items()
        )
        (folder / "run.toml").write_text(toml, encoding="utf-8")
        command = ["flwr", "run", str(_assemble_app(folder / "app")), "--stream"]
        command += ["--run-config", str(folder / "run.toml"), "--federation-config", resources]
        with isolated(command, folder, log) as flower:
            for news in _follow(folder, flower):
                report(
                    Progress(task=STARTING, done=1, total=1) if isinstance(news, Started) else news
                )
                if isinstance(news, Issued):
                    receipts.append(news.receipt)
    federation.reload()
    return receipts


def _assemble_app(target: Path) -> Path:
    """Copy the four packages together. A wheel keeps the app's three inside the library."""
    library = Path(fedunlearn.__file__).parent
    root = library / "_app" if (library / "_app").is_dir() else library.parent
    for package in (library, *(root / name for name in APP_PACKAGES)):
        shutil.copytree(
            package, target / package.name, ignore=shutil.ignore_patterns("_app", "*.pyc")
        )
    shutil.copy(root / "pyproject.toml", target)
    return target


def _follow(folder: Path, flower: subprocess.Popen[bytes]) -> Iterator[News]:
    """Yield the server's news until it says that it is done. Any other end is a failure."""
    deadline = time.monotonic() + 2 * START_SECONDS
    server: int | None = None
    line = b""
    with (folder / NEWS_FILE).open("rb") as file:
        while True:
            # Looked at before reading, so that a server's last words are not missed.
            alive = flower.poll() is None and (
                _is_running(server) if server else time.monotonic() < deadline
            )
            line += file.readline()
            if not line.endswith(b"\n"):
                if not alive:
                    raise Failure(f"Flower stopped before the work was done: {_last_words(folder)}")
                time.sleep(0.05)
                continue
            news, line = NEWS.validate_json(line), b""
            if isinstance(news, Ended):
                if news.error:
                    raise Failure(news.error)
                return
            if isinstance(news, Started):
                server = news.pid
            yield news


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _last_words(folder: Path) -> str:
    lines = (folder / "flower.log").read_text(errors="replace").splitlines()
    errors = [line.strip() for line in lines if "Error" in line or "did not start" in line]
    return errors[-1] if errors else "it was killed, perhaps for lack of memory."
