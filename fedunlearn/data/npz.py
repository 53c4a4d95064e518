"""Reads an `.npz` in MedMNIST's layout."""

import io
import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.cache import scratch
from fedunlearn.data.dataset import (
    BLANKS,
    Dataset,
    Names,
    canonical,
    name_key,
    one_spelling,
    patient_numbers,
)
from fedunlearn.data.listing import SPLIT_NAMES
from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.errors import BadInput

Arrays = Mapping[str, NDArray[Any]]
NPZ_SPLITS = ("train", "val", "test")
CHUNK_BYTES = 2**20
MAX_CLASSES = 10_000
ALWAYS_ALLOWED_BYTES = 2**29
HIGHEST_COMPRESSION = 100


def read_npz(path: Path, classes: list[str] | None = None, *, near: Path = Path()) -> Dataset:
    """Read an archive. Large images go to a scratch file on the disk of `near`."""
    with _reading(path), zipfile.ZipFile(path) as index:
        _check_size(path, index, near)
        store, arrays = _unpack_images(index, near)
        try:
            with np.load(path, allow_pickle=False) as archive:
                arrays |= {key: archive[key] for key in archive if key not in arrays}
        except ValueError as error:
            raise ValueError(
                f"{error}. Save ids as a string array: pickles are never loaded"
            ) from None
        return dataset_of_arrays(arrays, classes, store)


def image_prefixes(path: Path) -> dict[str, str]:
    """Return what stands before `images` in each array of images, with that array's split."""
    known = {"": "", **{f"{name}_": SPLIT_NAMES[name] for name in NPZ_SPLITS}}
    with _reading(path), zipfile.ZipFile(path) as index:
        return {p: split for p, split in known.items() if f"{p}images.npy" in index.namelist()}


def stream_npz(path: Path, prefix: str) -> Iterator[tuple[Names, Images]]:
    """Yield one array's images with their ids, a few at a time. No label is read."""
    key, ids_key = f"{prefix}images", f"{prefix}ids"
    with _reading(path), zipfile.ZipFile(path) as index:
        images = _Rows(path, index, key)
        count, step = images.shape[0], max(1, CHUNK_BYTES // max(1, math.prod(images.shape[1:])))
        ids = _Rows(path, index, ids_key) if f"{ids_key}.npy" in index.namelist() else None
        if ids and (ids.shape[0], math.prod(ids.shape)) != (count, count):
            raise ValueError(f"{ids_key} needs one string or integer for each of {count} images")
        for start in range(0, count, step):
            pixels = _checked_images(key, images.take(rows := min(step, count - start)))
            given = {ids_key: ids.take(rows)} if ids else {}
            yield _names(given, prefix, "ids", rows, start), pixels


class _Rows:
    """Reads an array of an open archive from its first row on."""

    def __init__(self, path: Path, index: zipfile.ZipFile, key: str) -> None:
        self._key, self._file, npy = key, index.open(f"{key}.npy"), np.lib.format
        is_first = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        self.shape, is_fortran, self._dtype = read_header(self._file)
        if self._dtype.hasobject or not self.shape:
            raise ValueError(f"{key} is no plain array of rows; pickles are never loaded")
        if is_fortran:  # its rows are not stored one after another
            _check_size(path, index, path)
            self._file = io.BytesIO(npy.read_array(index.open(f"{key}.npy")).tobytes())

    def take(self, rows: int) -> NDArray[Any]:
        size = rows * math.prod(self.shape[1:]) * self._dtype.itemsize
        if size > ALWAYS_ALLOWED_BYTES:
            raise ValueError(f"{self._key} has shape {self.shape}, whose rows are too large")
        if len(content := self._file.read(size)) < size:
            raise EOFError(f"{self._key} ends early")
        return np.frombuffer(content, self._dtype).reshape(rows, *self.shape[1:])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"Cannot read {path}; is it truncated, or no .npz? ({error})") from None
    except ValueError as error:
        raise BadInput(f"Cannot use {path}: {error}.") from None


def _check_size(path: Path, index: zipfile.ZipFile, near: Path) -> None:
    """Refuse an archive by the size that its index states, with nothing unpacked."""
    unpacked = sum(member.file_size for member in index.infolist())
    folder = next(path for path in (near.resolve(), *near.resolve().parents) if path.is_dir())
    room = min(HIGHEST_COMPRESSION * path.stat().st_size, shutil.disk_usage(folder).free)
    if unpacked > (limit := max(ALWAYS_ALLOWED_BYTES, room)):
        raise BadInput(
            f"{path} is too large: it unpacks to {unpacked / 1e9:,.1f} GB, and its limit is "
            f"{limit / 1e9:,.1f} GB: {HIGHEST_COMPRESSION} times its size, and the free disk."
        )


def _unpack_images(
    index: zipfile.ZipFile, near: Path
) -> tuple[Images | None, dict[str, NDArray[Any]]]:
    """Stream all splits' images into one array, and return it with each split's part of it.

    Loading the splits and then joining them would need twice the memory. Arrays of an unusual
    kind are left to NumPy.
    """
    with ExitStack() as stack:
        members, shapes = {}, {}
        for key in (f"{split}_images" for split in NPZ_SPLITS):
            if f"{key}.npy" in index.namelist():
                members[key] = member = stack.enter_context(index.open(f"{key}.npy"))
                if np.lib.format.read_magic(member) != (1, 0):
                    return None, {}
                shapes[key], is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
                if is_fortran or dtype != np.uint8 or len(shapes[key]) < 3:
                    return None, {}
                if math.prod(shapes[key]) > index.getinfo(f"{key}.npy").file_size:
                    raise EOFError(f"{key} ends early")
        if len(sides := {shape[1:] for shape in shapes.values()}) != 1:
            return None, {}
        counts = [shape[0] for shape in shapes.values()]
        whole = (sum(counts), *sides.pop())
        is_small = math.prod(whole) <= ALWAYS_ALLOWED_BYTES
        store = np.empty(whole, np.uint8) if is_small else scratch(whole, near)
        parts = dict(zip(members, np.split(store, np.cumsum(counts)[:-1]), strict=True))
        for key, part in parts.items():
            for start in range(0, part.size, CHUNK_BYTES):
                chunk = part.reshape(-1)[start : start + CHUNK_BYTES]
                if len(content := members[key].read(len(chunk))) < len(chunk):
                    raise EOFError(f"{key} ends early")
                chunk[:] = np.frombuffer(content, np.uint8)
    return store, parts


def dataset_of_arrays(
    arrays: Arrays, classes: list[str] | None, store: Images | None = None
) -> Dataset:
    """Make a data set of arrays. `store`, if given, has the splits' images already joined."""
    keys = {name: {f"{name}_images", f"{name}_labels"} for name in NPZ_SPLITS}
    splits = [name for name, own in keys.items() if own & arrays.keys()] or ["train"]
    images, labels = zip(*(_split(arrays, name) for name in splits), strict=True)
    if len({part.shape[1:] for part in images}) > 1:
        raise ValueError("its splits have images of different shapes")
    count = max(int(part.max()) for part in labels) + 1
    if count > (most := len(classes) if classes else MAX_CLASSES):
        raise ValueError(f"its labels give {count} classes, and it may have {most}")

    sizes = {name: len(part) for name, part in zip(splits, labels, strict=True)}
    ids, patients, clients = (
        np.concatenate([_names(arrays, f"{name}_", kind, size) for name, size in sizes.items()])
        for kind in ("ids", "patients", "clients")
    )
    _, first, repeats = np.unique(
        list(map(name_key, ids.tolist())), return_index=True, return_counts=True
    )
    if repeats.max() > 1:
        raise ValueError(f"it has the id of row {first[repeats.argmax()]} more than once")
    patients, clients = (np.array(one_spelling(names.tolist())) for names in (patients, clients))
    joined = np.concatenate(images) if store is None else store.reshape(-1, *images[0].shape[1:])
    dataset = Dataset(
        classes or [str(label) for label in range(count)],
        Records(joined, np.concatenate(labels), patient_numbers(patients)),
        np.repeat([SPLIT_NAMES[name] for name in sizes], list(sizes.values())),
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
    overlapping = np.unique(dataset.patients[seen]).tolist()
    return replace(dataset[~seen], notes=[note], overlapping_patients=overlapping)


def _split(arrays: Arrays, name: str) -> tuple[Images, Integers]:
    for key in (f"{name}_images", f"{name}_labels"):
        if key not in arrays:
            raise ValueError(f"it has no {key}")
    images = _checked_images(f"{name}_images", arrays[f"{name}_images"])
    labels = arrays[f"{name}_labels"]
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = (np.count_nonzero(labels, axis=1) == 1) & (labels == 1).any(axis=1)
        if not is_one_hot.all():
            raise ValueError(
                f"{name}_labels is multi-label, as row {is_one_hot.argmin()} is not one-hot; "
                "each image needs exactly one class"
            )
        labels = labels.argmax(axis=1)
    if labels.size != len(images):
        raise ValueError(f"it has {len(images)} {name}_images and {labels.size} {name}_labels")
    if labels.dtype.kind not in "biuf" or not np.all((labels >= 0) & (labels % 1 == 0)):
        raise ValueError(f"{name}_labels must be whole numbers from 0")
    return images, labels.astype(np.int64).ravel()


def _checked_images(key: str, images: NDArray[Any]) -> Images:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        raise ValueError(
            f"{key} has images of shape {images.shape[1:]}; only 2D images with 1 or 3 channels, "
            "channels last, are supported, not 3D volumes"
        )
    if images.dtype != np.uint8:
        raise ValueError(f"{key} is {images.dtype}, not uint8 pixels from 0 to 255")
    if images.shape[1] != images.shape[2] or not images.size:
        raise ValueError(f"{key} has images of shape {images.shape[1:]}; it needs square images")
    return images


def _names(arrays: Arrays, prefix: str, kind: str, count: int, start: int = 0) -> Names:
    """Return the names of `count` rows, the first of which is row `start` of its split."""
    key = prefix + kind
    if key not in arrays:
        if kind != "ids":
            return np.full(count, "")
        folder = "" if prefix == "train_" else prefix.replace("_", "/")
        return np.strings.add(folder, np.arange(start, start + count).astype(str))
    values = arrays[key].ravel()
    if values.dtype.kind not in "iuUS" or len(values) != count:
        raise ValueError(f"{key} needs one string or integer for each of {count} images")
    text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    names = np.array([canonical(name) for name in text.tolist()])
    blank = np.isin(np.strings.lower(names), list(BLANKS))
    if blank.any():
        raise ValueError(f"{key} is empty, or NA, in row {start + blank.argmax()}")
    if kind == "clients" and values.dtype.kind in "iu":
        return np.strings.add("client-", names)
    return names
