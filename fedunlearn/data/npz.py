"""Reads an `.npz` in MedMNIST's layout."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.dataset import Dataset, Names
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput

Arrays = Mapping[str, NDArray[Any]]
MOST_CLASSES = 10_000


def read_npz(path: Path, classes: list[str] | None = None) -> Dataset:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"Cannot read {path}; is it truncated, or no .npz? ({error})") from None
    except ValueError as error:
        raise BadInput(
            f"Cannot read {path} ({error}). Save ids as a string array: pickles are never loaded."
        ) from None
    try:
        return _dataset(arrays, classes)
    except ValueError as error:
        raise BadInput(f"Cannot use {path}: {error}.") from None


def _dataset(arrays: Arrays, classes: list[str] | None) -> Dataset:
    train, validation, test = splits = [_split(arrays, name) for name in ("train", "val", "test")]
    if len({split.images.shape[1:] for split in splits}) > 1:
        raise ValueError("its splits have images of different shapes")
    if len(validation) < 2:
        raise ValueError("val_images needs at least two images")
    count = max(int(split.labels.max()) for split in splits) + 1
    if not 2 <= count <= MOST_CLASSES:
        raise ValueError(f"its labels give {count} classes; it needs 2 to {MOST_CLASSES}")

    ids = _names(arrays, "train_ids", len(train))
    if ids is None:
        ids = np.arange(len(train)).astype(str)
    _, first, repeats = np.unique(ids, return_index=True, return_counts=True)
    if repeats.max() > 1:
        raise ValueError(f"train_ids has the id of row {first[repeats.argmax()]} more than once")
    patients = _names(arrays, "train_patients", len(train))
    if patients is not None:
        train = replace(train, patients=np.unique(patients, return_inverse=True)[1])
    clients = _names(arrays, "train_clients", len(train))
    if clients is not None and arrays["train_clients"].dtype.kind in "iu":
        clients = np.strings.add("client-", clients)
    classes = classes or [str(label) for label in range(count)]
    return Dataset(classes, train, validation, test, ids, patients, clients)


def _split(arrays: Arrays, name: str) -> Records:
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
    return Records.unrelated(np.ascontiguousarray(images), labels.astype(np.int64).ravel())


def _names(arrays: Arrays, key: str, count: int) -> Names | None:
    if key not in arrays:
        return None
    values = arrays[key].ravel()
    if values.dtype.kind not in "iuUS" or len(values) != count:
        raise ValueError(f"{key} needs one string or integer for each of {count} training images")
    text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    names = np.strings.strip(text)
    if (names == "").any():
        raise ValueError(f"{key} is empty in row {np.flatnonzero(names == '')[0]}")
    return names
