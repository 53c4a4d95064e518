"""Keeps a command out of a directory that another is using, or that holds something else."""

import fcntl
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedunlearn.errors import BadInput

LOCK = ".lock"
PATIENCE = 0.2


class Busy(BadInput):
    pass


@contextmanager
def locked(directory: Path, patience: float = PATIENCE) -> Iterator[FileLock]:
    """Keep every other command out. The lock ends with its process, however that ends."""
    lock = FileLock(directory / LOCK)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise Busy(f"{directory} is busy with other work; wait for it to end.") from None
    try:
        yield lock
    finally:
        lock.release()


def is_locked(directory: Path) -> bool:
    """Shared, so that two who only look never take each other for a holder."""
    with suppress(FileNotFoundError), (directory / LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def check_own(
    directory: Path, kind: str, *, signs: Collection[str], harmless: Collection[str] = ()
) -> None:
    """It must be new, empty but for `harmless` files, or have one of the `signs` of its kind."""
    names = {path.name for path in directory.iterdir()} if directory.is_dir() else set()
    if directory.is_file() or not (names <= {LOCK, *harmless} or names & set(signs)):
        raise BadInput(f"{directory} exists and is {kind}; name a new or empty directory.")
