"""Runs a `flwr` command against a private SuperLink that calls nobody and outlives nothing.

Left to themselves, Flower and Ray contact outside hosts, and `flwr run` leaves a SuperLink behind.
The work is done by a supervisor process, this module's `__main__`. It watches a pipe from the
command that started it, so it cleans up even after that command is killed outright.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil

SILENCE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1, on Linux too
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
}
# Lets model-sized buffers be reused, where glibc would map and fault in fresh pages for each one.
ALLOCATOR = (
    "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456"
    ":glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"
)
PR_SET_CHILD_SUBREAPER = 36
START_SECONDS = 120
STOP_SECONDS = 30
LONGEST_TEMP_PATH = 24  # Ray's sockets lie below it, and a socket's path has at most 107 bytes


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """Yield a private folder for all that Flower and Ray store, models in messages included."""
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(
        prefix="fu-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"
    )
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def isolated(
    command: Sequence[str], folder: Path, output: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command. Its process exits 0 only if every Flower run completed."""
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(folder), *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=_environment(folder),
        start_new_session=True,
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate(timeout=STOP_SECONDS)


def _environment(folder: Path) -> dict[str, str]:
    home = folder / "home"
    home.mkdir()
    # Ray asks cloud metadata services unless this file exists. No variable turns that off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".medmnist").symlink_to(Path.home() / ".medmnist")
    programs = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    return os.environ | SILENCE | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": os.pathsep.join(programs),
        "FLWR_HOME": str(folder / "flwr"),
        "RAY_TMPDIR": str(folder),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3",
        "PYTHONUNBUFFERED": "1",
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ALLOCATOR),
    }  # fmt: skip


def _supervise(folder: Path, command: list[str]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "flwr").mkdir()
    (folder / "flwr" / "config.toml").write_text(
        '[superlink]\ndefault = "private"\n'
        f'[superlink.private]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    with (folder / "superlink.log").open("wb") as log:
        superlink = subprocess.Popen(
            ["flower-superlink", "--insecure", "--simulation", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    deadline = time.monotonic() + START_SECONDS
    while not _is_listening(port):
        if superlink.poll() is not None or time.monotonic() > deadline:
            sys.stderr.write((folder / "superlink.log").read_text())
            print("Flower's SuperLink did not start.", file=sys.stderr)
            return 1
        time.sleep(0.05)
    return subprocess.call(command, stdin=subprocess.DEVNULL) or _outcome()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _outcome() -> int:
    """`flwr run --stream` exits 0 even when the app raised, so ask how each run ended."""
    listing = subprocess.check_output(["flwr", "ls", "--format", "json"], timeout=START_SECONDS)
    return int(any(run["status"] != "finished:completed" for run in json.loads(listing)["runs"]))


def _end_everything(*, remove: Path | None) -> None:
    """Kill all that descends from this process. Orphans are still known by their session."""
    own = psutil.Process()
    while True:
        others = set(own.children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process != own and os.getsid(process.pid) == own.pid:
                    others.add(process)
        killed = 0
        for process in others:
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed += 1
        if not killed:
            break
        time.sleep(0.05)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    if remove:
        shutil.rmtree(remove, ignore_errors=True)


def _main(folder: Path, command: list[str]) -> None:
    def leave_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def abandon(*_: object) -> None:
        _end_everything(remove=folder)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # adopt orphans, so as to reap them
    signal.signal(signal.SIGTERM, abandon)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        sys.exit(_supervise(folder, command))
    except OSError as error:
        sys.exit(f"Cannot run {error.filename}: {error.strerror}.")
    finally:
        _end_everything(remove=None)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
