"""Finds the data set that the `dataset` setting names."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.npz import read_npz
from fedunlearn.data.records import Records
from fedunlearn.errors import BadInput, unknown
from fedunlearn.settings import Settings

DEFAULT_SIZE = 28
MEDMNIST_SIZES = (28, 64, 128, 224)
DIGITS_HELD_OUT = 300


def is_file(dataset: str) -> bool:
    return dataset.lower().endswith(".npz")


def load_dataset(settings: Settings) -> Dataset:
    size = settings.image_size or DEFAULT_SIZE
    if settings.dataset.lower() == "digits":
        return _digits(size)
    if not is_file(settings.dataset):
        return _medmnist(settings.dataset.lower(), size, Path(settings.data_dir).expanduser())
    path = Path(settings.dataset)
    if not path.is_file():
        raise BadInput(f"There is no file {path}.")
    dataset = read_npz(path)
    if settings.image_size not in (None, dataset.image_size):
        raise BadInput(f"{path} has {dataset.image_size} px images; leave image-size out.")
    return dataset


def _digits(size: int) -> Dataset:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = (digits.images * (255 / 16)).round().astype(np.uint8)
    large = [Image.fromarray(i).resize((size, size), Image.Resampling.BILINEAR) for i in small]
    # The split is part of the data set, as MedMNIST's is, so the run's seed does not move it.
    order = np.random.default_rng(0).permutation(len(small))
    test, validation, train = (
        Records.unrelated(np.array(large)[rows, ..., None], digits.target[rows])
        for rows in np.split(order, [DIGITS_HELD_OUT, 2 * DIGITS_HELD_OUT])
    )
    classes = [str(name) for name in digits.target_names]
    return Dataset(classes, train, validation, test, ids=np.arange(len(train)).astype(str))


def _medmnist(name: str, size: int, folder: Path) -> Dataset:
    import medmnist

    if name not in medmnist.INFO:
        raise unknown("data set", name, ["digits", *medmnist.INFO, "FILE.npz"])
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
            with contextlib.redirect_stdout(sys.stderr):
                getattr(medmnist, info["python_class"])(
                    "val", download=True, root=folder, size=size
                )
        except (RuntimeError, OSError):
            path.unlink(missing_ok=True)  # or the next run would take half a file for the set
            raise BadInput(
                f"Could not download {name}. Fetch {info[f'url{suffix}']} and save it as {path}."
            ) from None
    return read_npz(path, list(info["label"].values()))
