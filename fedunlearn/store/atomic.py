"""Writes that a crash leaves either undone or complete."""

import os
from pathlib import Path

UNFINISHED = ".unfinished"


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    draft.unlink(missing_ok=True)
    draft.touch(0o600 if secret else 0o666)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    move_durably(draft, path)


def move_durably(source: Path, target: Path) -> None:
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
