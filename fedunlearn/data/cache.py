"""Decoded records on disk. They are memory-mapped, and single ones can be erased."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.errors import reading
from fedunlearn.files import write_atomically

ERASED = -1
"""The label of a record that was erased. Its row stays, so that the others keep theirs."""


def scratch(shape: tuple[int, ...], near: Path) -> Images:
    """Return an array in a file without a name, so that no crash can leave its images behind.

    It lies on the disk of `near`, because the temporary folder is often in memory.
    """
    folder = next(path for path in (near.resolve(), *near.resolve().parents) if path.is_dir())
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)


def pool(parts: Sequence[Records], near: Path) -> Records:
    """Join sets that share no patient in one scratch file."""
    store, start = scratch((sum(map(len, parts)) + 1, *parts[0].image_shape), near), 0
    pooled = Records.unrelated(store, np.empty(0, np.int64))
    for part in parts:
        places = start + np.arange(len(part))
        for rows in part.slices(16):
            store[places[rows]] = part[rows].images
        pooled += Records(store, part.labels, part.patients, places)
        start += len(part)
    return pooled[:]


def save_records(records: Records, directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True)
    with (directory / "images.npy").open("wb") as file:
        shape = (len(records), *records.image_shape)
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for rows in records.slices(16):
            file.write(records[rows].images.tobytes())
    np.save(directory / "labels.npy", records.labels)
    np.save(directory / "patients.npy", records.patients)


def load_records(directory: Path) -> Records:
    """Open every row, erased ones too."""

    def load(name: str, mode: Literal["r"] | None = None) -> np.ndarray:
        with reading(path := directory / f"{name}.npy"):
            return cast(np.ndarray, np.load(path, mode))

    return Records(load("images", "r"), load("labels"), load("patients"))


def erase_records(directory: Path, rows: Integers) -> None:
    """Overwrite these rows. Safe to repeat, so it also finishes what a crash left."""
    stored = load_records(directory)
    if (stored.labels[rows] != ERASED).any():
        stored.labels[rows] = ERASED
        np.save(content := io.BytesIO(), stored.labels)
        write_atomically(directory / "labels.npy", content.getvalue())
    doomed = stored[rows]
    if any(doomed[piece].images.any() for piece in doomed.slices(16)):
        images = np.load(directory / "images.npy", mmap_mode="r+")
        images[rows] = 0
        images.flush()
