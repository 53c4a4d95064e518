"""Decoded records on disk. They are memory-mapped, and single ones can be erased."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.store.atomic import write_atomically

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
    directory.mkdir(parents=True)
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
    return Records(
        np.load(directory / "images.npy", mmap_mode="r"),
        np.load(directory / "labels.npy"),
        np.load(directory / "patients.npy"),
    )


def erase_records(directory: Path, rows: Integers) -> None:
    """Overwrite these rows. Safe to repeat, so it also finishes what a crash left."""
    labels = np.load(directory / "labels.npy")
    if (labels[rows] != ERASED).any():
        labels[rows] = ERASED
        np.save(content := io.BytesIO(), labels)
        write_atomically(directory / "labels.npy", content.getvalue())
    stored = np.load(directory / "images.npy", mmap_mode="r")
    if left := [row for row in rows if stored[row].any()]:
        images = np.load(directory / "images.npy", mmap_mode="r+")
        images[left] = 0
        images.flush()
