"""Waits for a program to be ready, and finds out why one has failed."""

import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from fedunlearn.errors import Failure

START_SECONDS = 120
CONNECT_SECONDS = 5
WRAPPER = "An error was encountered"
"""Flower's last word on a failed simulation. The cause comes before it."""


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
    return causes[-1].strip() if causes else "it was killed, perhaps for lack of memory."
