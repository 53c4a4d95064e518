"""The process that owns a private SuperLink: `python -m ...supervisor FOLDER COMMAND...`.

It watches a pipe from the command that started it, so it cleans up even if that is killed outright.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
START_SECONDS = 120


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
