"""Finds the data set that the `dataset` setting names."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.folders import list_folder
from fedunlearn.data.holdout import hold_out
from fedunlearn.data.listing import dataset_from
from fedunlearn.data.manifest import list_manifest
from fedunlearn.data.npz import dataset_of_arrays, read_npz
from fedunlearn.data.thesis import BENCHMARKS
from fedunlearn.errors import BadInput, unknown
from fedunlearn.settings import Source

DEFAULT_SIZE = 28
MEDMNIST_SIZES = (28, 64, 128, 224)
DIGITS_HELD_OUT = 300


def load_dataset(source: Source, *, near: Path = Path()) -> Dataset:
    """Return a data set with all three splits. Those that the user's own lacks are drawn."""
    dataset = read_dataset(source, near=near)
    if source.is_path:
        dataset = hold_out(dataset, dict(source.holdout))
    check_usable(dataset, source)
    return dataset


def read_dataset(source: Source, *, near: Path) -> Dataset:
    """Image files are decoded to a scratch file on the disk of `near`."""
    with contextlib.redirect_stdout(sys.stderr):  # where downloads report their progress
        dataset = _own(source, near) if source.is_path else _named(source, near)
    if source.image_size not in (None, dataset.image_size):
        raise BadInput(
            f"{source.dataset} has {dataset.image_size} px images, not {source.image_size}; "
            "only image files are resized."
        )
    return dataset


def check_usable(dataset: Dataset, source: Source, *, needs_train: bool = True) -> None:
    if len(dataset.classes) < 2:
        raise BadInput(f'{source.dataset} has only the class "{dataset.classes[0]}"; it needs two.')
    for split, least in {"train": int(needs_train), "validation": 2, "test": 1}.items():
        if (count := len(dataset.part(split))) < least:
            raise BadInput(
                f"{source.dataset} has {count} {split} images; it needs at least {least}."
            )


def _own(source: Source, near: Path) -> Dataset:
    path = Path(source.dataset)
    if not path.exists():
        raise BadInput(f"There is no file or folder {path}.")
    if path.is_dir():
        listing = list_folder(path)
    elif path.suffix.lower() == ".npz":
        return read_npz(path)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        listing = list_manifest(path, source)
    else:
        raise BadInput(f"{path} is no folder, .csv or .npz; unpack it, or save it as CSV.")
    return dataset_from(listing, source, near=near)


def _named(source: Source, near: Path) -> Dataset:
    name, folder = source.dataset.lower(), Path(source.data_dir).expanduser()
    if name == "digits":
        return _digits(source.image_size or DEFAULT_SIZE)
    if name in BENCHMARKS:
        return replace(BENCHMARKS[name].build(folder, source, near), public=True)
    return _medmnist(name, source.image_size or DEFAULT_SIZE, folder)


def _digits(size: int) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = (digits.images * (255 / 16)).round().astype(np.uint8)
    large = [Image.fromarray(i).resize((size, size), Image.Resampling.BILINEAR) for i in small]
    # The split is part of the data set, as MedMNIST's is, so the run's seed does not move it.
    order = np.random.default_rng(0).permutation(len(small))
    parts = np.split(order, [DIGITS_HELD_OUT, 2 * DIGITS_HELD_OUT])
    arrays: dict[str, np.ndarray] = {}
    for split, rows in zip(("test", "val", "train"), parts, strict=True):
        arrays |= {f"{split}_images": np.array(large)[rows], f"{split}_labels": digits.target[rows]}
    return dataset_of_arrays(arrays, [str(name) for name in digits.target_names])


def _medmnist(name: str, size: int, folder: Path) -> Dataset:
    import medmnist

    if name not in medmnist.INFO:
        raise unknown("data set", name, ["digits", *BENCHMARKS, *medmnist.INFO])
    info = medmnist.INFO[name]
    if name.endswith("3d"):
        raise BadInput(f"{name} is a 3D set; only 2D images are supported.")
    if "multi-label" in info["task"]:
        raise BadInput(f"{name} is a multi-label set; each image needs exactly one class.")
    if size not in MEDMNIST_SIZES:
        raise unknown("MedMNIST image-size", str(size), map(str, MEDMNIST_SIZES))

    suffix = "" if size == DEFAULT_SIZE else f"_{size}"
    path = folder / f"{name}{suffix}.npz"
    if not path.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            getattr(medmnist, info["python_class"])("val", download=True, root=folder, size=size)
        except (RuntimeError, OSError):
            path.unlink(missing_ok=True)  # or the next run would take half a file for the set
            raise BadInput(
                f"Could not download {name}. Fetch {info[f'url{suffix}']} and save it as {path}."
            ) from None
    return read_npz(path, list(info["label"].values()))
