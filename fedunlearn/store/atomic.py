"""Writes that a crash leaves either undone or complete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

UNFINISHED = ".unfinished"


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a private file that takes the place of `path` once the block has ended well."""
    draft = path.with_name(path.name + UNFINISHED)
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except Exception:
        draft.unlink()
        raise
    move_durably(draft, path)


def make_private(directory: Path) -> None:
    """Create a directory if need be, and close it to everyone but its owner."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A mounted volume may be another user's. The files in it are private all the same.
    with suppress(PermissionError):
        directory.chmod(0o700)


def move_durably(source: Path, target: Path) -> None:
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
