"""Reads an `.npz` in MedMNIST's layout."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from fedunlearn.data.dataset import Dataset, Names, canonical, patient_numbers
from fedunlearn.data.listing import SPLITS
from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.errors import BadInput

Arrays = Mapping[str, NDArray[Any]]
MOST_CLASSES = 10_000
ALWAYS_ALLOWED_BYTES = 2**29
HIGHEST_COMPRESSION = 100


def read_npz(path: Path, classes: list[str] | None = None) -> Dataset:
    try:
        with zipfile.ZipFile(path) as index:
            _check_size(path, sum(member.file_size for member in index.infolist()))
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"Cannot read {path}; is it truncated, or no .npz? ({error})") from None
    except ValueError as error:
        raise BadInput(
            f"Cannot read {path} ({error}). Save ids as a string array: pickles are never loaded."
        ) from None
    try:
        return dataset_of_arrays(arrays, classes)
    except ValueError as error:
        raise BadInput(f"Cannot use {path}: {error}.") from None


def _check_size(path: Path, unpacked: int) -> None:
    """Its index states what an archive unpacks to, so nothing has to be unpacked to refuse it."""
    plausible = max(ALWAYS_ALLOWED_BYTES, HIGHEST_COMPRESSION * path.stat().st_size)
    limit = min(plausible, psutil.virtual_memory().total // 2)
    if unpacked > limit:
        raise BadInput(
            f"{path} is too large: it unpacks to {unpacked / 1e9:,.1f} GB, and its limit is "
            f"{limit / 1e9:,.1f} GB. Image files in folders have no such limit."
        )


def dataset_of_arrays(arrays: Arrays, classes: list[str] | None) -> Dataset:
    keys = {name: {f"{name}_images", f"{name}_labels"} for name in ("train", "val", "test")}
    splits = [name for name, own in keys.items() if own & arrays.keys()] or ["train"]
    images, labels = zip(*(_split(arrays, name) for name in splits), strict=True)
    if len({part.shape[1:] for part in images}) > 1:
        raise ValueError("its splits have images of different shapes")
    count = max(int(part.max()) for part in labels) + 1
    if count > (most := len(classes) if classes else MOST_CLASSES):
        raise ValueError(f"its labels give {count} classes, and it may have {most}")

    sizes = {name: len(part) for name, part in zip(splits, labels, strict=True)}
    ids, patients, clients = (
        np.concatenate([_names(arrays, name, kind, size) for name, size in sizes.items()])
        for kind in ("ids", "patients", "clients")
    )
    _, first, repeats = np.unique(ids, return_index=True, return_counts=True)
    if repeats.max() > 1:
        raise ValueError(f"it has the id of row {first[repeats.argmax()]} more than once")
    dataset = Dataset(
        classes or [str(label) for label in range(count)],
        Records(np.concatenate(images), np.concatenate(labels), patient_numbers(patients)),
        np.repeat([SPLITS[name] for name in sizes], list(sizes.values())),
        ids,
        patients,
        clients,
        public=True,
    )
    return _without_seen_patients(dataset)


def _without_seen_patients(dataset: Dataset) -> Dataset:
    """A published split may repeat a patient. Each stays in the first split that has it."""
    patients = dataset.records.patients
    _, first, patient_of = np.unique(patients, return_index=True, return_inverse=True)
    seen = dataset.splits != dataset.splits[first][patient_of]
    if not seen.any():
        return dataset
    note = f"Left out {seen.sum()} held-out images whose patient is in an earlier split."
    return replace(dataset[~seen], notes=[note])


def _split(arrays: Arrays, name: str) -> tuple[Images, Integers]:
    for key in (f"{name}_images", f"{name}_labels"):
        if key not in arrays:
            raise ValueError(f"it has no {key}")
    images, labels = arrays[f"{name}_images"], arrays[f"{name}_labels"]
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        raise ValueError(
            f"{name}_images has shape {images.shape}; only 2D images with 1 or 3 channels, "
            "channels last, are supported, not 3D volumes"
        )
    if images.dtype != np.uint8:
        raise ValueError(f"{name}_images is {images.dtype}, not uint8 pixels from 0 to 255")
    if images.shape[1] != images.shape[2] or not images.size:
        raise ValueError(f"{name}_images has shape {images.shape}; it needs square images")
    if labels.ndim == 2 and labels.shape[1] > 1:
        raise ValueError(f"{name}_labels is multi-label; each image needs one class number")
    if labels.size != len(images):
        raise ValueError(f"it has {len(images)} {name}_images and {labels.size} {name}_labels")
    if labels.dtype.kind not in "biuf" or not np.all((labels >= 0) & (labels % 1 == 0)):
        raise ValueError(f"{name}_labels must be whole numbers from 0")
    return images, labels.astype(np.int64).ravel()


def _names(arrays: Arrays, split: str, kind: str, count: int) -> Names:
    key = f"{split}_{kind}"
    if key not in arrays:
        if kind != "ids":
            return np.full(count, "")
        return np.strings.add("" if split == "train" else f"{split}/", np.arange(count).astype(str))
    values = arrays[key].ravel()
    if values.dtype.kind not in "iuUS" or len(values) != count:
        raise ValueError(f"{key} needs one string or integer for each of {count} images")
    text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    names = np.array([canonical(name) for name in text.tolist()])
    if (names == "").any():
        raise ValueError(f"{key} is empty in row {np.flatnonzero(names == '')[0]}")
    if kind == "clients" and values.dtype.kind in "iu":
        return np.strings.add("client-", names)
    return names
