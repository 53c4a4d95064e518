"""Runs Flower's programs in a private folder, with their outside calls switched off."""

import contextlib
import fcntl
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from fedunlearn.errors import Failure

SILENCE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on 127.0.0.1, on Linux too
}
# Lets model-sized buffers be reused, where glibc would map and fault in fresh pages for each one.
# Huge pages spare address lookups in each pass over the weights.
ALLOCATOR = (
    "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456"
    ":glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"
)
SPINS = "5000"
"""How long torch's threads spin for work. At its default, a busy machine makes them crawl."""
SUPERVISOR = "fedunlearn.runtime.supervisor"
STOP_SECONDS = 30
MAX_TEMP_PATH = 24  # Ray's sockets lie below it, and a socket's path has at most 107 bytes
START_SECONDS = 120
CONNECT_SECONDS = 5
WRAPPER = "An error was encountered"
"""Flower's last word on a failed simulation. The cause comes before it."""


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """Yield a private folder for all that Flower and Ray store, models in messages included."""
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="fu-", dir=parent if len(parent) <= MAX_TEMP_PATH else "/tmp")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # unlocked, systemd would clear out its older files
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield Path(folder)
    finally:
        os.close(descriptor)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def isolated(
    command: Sequence[object],
    folder: Path,
    output: IO[bytes] | None = None,
    *,
    grace: float = 0,
    variables: Mapping[str, str] = {},
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command. It ends with the block, or with this process, however that ends."""
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", SUPERVISOR, *map(str, [folder, grace, *command])],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment(folder) | dict(variables),
        start_new_session=True,
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate(b".", timeout=grace + STOP_SECONDS)


def environment(folder: Path) -> dict[str, str]:
    if not (home := folder / "home").exists():
        home.mkdir()
        # Ray asks cloud metadata services unless this file exists. No variable turns that off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        # Downloads outlive the run. With a read-only home they go to the private folder instead.
        with contextlib.suppress(OSError):
            (downloads := Path.home() / ".medmnist").mkdir(mode=0o700, exist_ok=True)
            (home / ".medmnist").symlink_to(downloads)
    programs = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    direct = ["127.0.0.1", "localhost", os.environ.get("no_proxy"), os.environ.get("NO_PROXY")]
    unproxied = dict.fromkeys(["NO_PROXY", "no_proxy"], ",".join(filter(None, direct)))
    inherited = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    hub = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return inherited | SILENCE | unproxied | {
        "HOME": str(home),
        "HF_HOME": str(Path(os.environ.get("HF_HOME", hub)).expanduser()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": os.pathsep.join(programs),
        "FLWR_HOME": str(folder / "flwr"),
        "RAY_TMPDIR": str(folder),
        "RAY_worker_niceness": "0",  # or any other busy program starves the clients
        "PYTHONUNBUFFERED": "1",
        "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", SPINS),
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ALLOCATOR),
    }  # fmt: skip


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def await_start(
    is_ready: Callable[[], bool], process: subprocess.Popen[bytes], name: str, log: Path
) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise Failure(f"{name} did not start: {last_error(log)}")
        time.sleep(0.05)


def is_listening(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-200:]
    errors = [line for line in lines if any(w in line for w in ("Error", "[emerg]", "Cannot run"))]
    causes = [line for line in errors if WRAPPER not in line] or errors
    cause = causes[-1] if causes else "it was killed, perhaps for lack of memory."
    return cause.strip().removeprefix("Error: ")
