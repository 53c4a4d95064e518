"""The parent of one program: `python -m ...supervisor FOLDER GRACE COMMAND...`.

It watches a pipe from the command that started it, so it cleans up even if that is killed outright.
The program gets GRACE seconds to stop by itself; then it is killed with all that it has started.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def _end_everything() -> None:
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
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _main(folder: Path, grace: float, command: list[str]) -> int:
    stop, orphaned = threading.Event(), threading.Event()

    def listen() -> None:
        if not os.read(0, 1):  # an orderly end sends a byte first
            orphaned.set()
        stop.set()

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # adopt orphans, so as to reap them
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=listen, daemon=True).start()
    try:
        program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"Cannot run {error.filename}: {error.strerror}.")
    while program.poll() is None and not stop.is_set():
        time.sleep(0.05)  # `stop.wait` would hold the lock that the signal handler needs
    if program.returncode is None and grace:
        program.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(grace)
    code = program.returncode
    _end_everything()
    if orphaned.is_set():
        shutil.rmtree(folder, ignore_errors=True)
    return 1 if code is None or code < 0 else code


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
