"""The three benchmarks of Savelli (2024), Section 4.2, built from their sources' own layouts."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.folders import list_folder
from fedunlearn.data.holdout import hold_out
from fedunlearn.data.listing import ListedImage, Listing, dataset_from
from fedunlearn.data.manifest import ImageFinder
from fedunlearn.data.npz import dataset_of_arrays
from fedunlearn.data.tables import read_table
from fedunlearn.errors import BadInput
from fedunlearn.files import read_text
from fedunlearn.progress import Reporter
from fedunlearn.settings import Source

FACE_SIZE = 128
ATTRIBUTE = "Arched_Eyebrows"
MUFAC_COLUMNS = ("family_id", "person_id", "age_class", "image_path")


@dataclass(frozen=True)
class Benchmark:
    build: Callable[[Path, Source, Path, Reporter | None], Dataset]
    least_images: int = 1
    """An identity needs this many to be drawn for the forget set."""
    augment: bool = False


def _mucifar(folder: Path, source: Source, near: Path, report: Reporter | None) -> Dataset:
    if (folder / "train").is_dir():
        dataset = dataset_from(list_folder(folder), source, near=near, report=report)
    else:
        dataset = _cifar_through_torchvision(folder)
    return hold_out(dataset, {"validation": 0.5}, of="test")


def _cifar_through_torchvision(folder: Path) -> Dataset:
    """Its files are pickles. torchvision opens them only if they have the authors' checksums."""
    from torchvision.datasets import CIFAR100

    try:
        parts = {
            name: CIFAR100(folder, name == "train", download=True) for name in ("train", "test")
        }
    except (RuntimeError, OSError):
        raise BadInput(
            f"Could not download CIFAR-100. Save {CIFAR100.url} in {folder}, "
            "or set data-dir to a folder with train/ and test/ class folders."
        ) from None
    arrays = {f"{name}_images": part.data for name, part in parts.items()}
    arrays |= {f"{name}_labels": np.array(part.targets) for name, part in parts.items()}
    return dataset_of_arrays(arrays, parts["train"].classes)


def _muceleba(folder: Path, source: Source, near: Path, report: Reporter | None) -> Dataset:
    folder = folder / "celeba" if (folder / "celeba").is_dir() else folder
    file = folder / "list_attr_celeba.txt"
    lines, identities = _words(file), _words(folder / "identity_CelebA.txt")
    identity_of = {words[0]: "".join(words[1:]) for words in identities.values()}
    header = lines.get(2, [])
    if ATTRIBUTE not in header:
        raise BadInput(f'{file} has no column "{ATTRIBUTE}" in its second line.')
    entries = []
    for number, (name, *values) in list(lines.items())[2:]:
        value = dict(zip(header, values, strict=False)).get(ATTRIBUTE, "")
        label = {"1": "arched eyebrows", "-1": "other"}.get(value, "")
        path = folder / "img_align_celeba" / name
        entries.append(
            ListedImage(f"{file}, line {number}", path, name, label, identity_of.get(name, ""))
        )
    dataset = _faces(Listing(folder, entries), source, near, report)
    return hold_out(dataset, {"validation": 0.1, "test": 0.1})


def _words(file: Path) -> dict[int, list[str]]:
    lines = filter(None, map(str.split, read_text(file).splitlines()))
    return dict(enumerate(lines, start=1))


def _mmufac(folder: Path, source: Source, near: Path, report: Reporter | None) -> Dataset:
    entries = []
    for split in ("train", "val", "test"):
        file = folder / f"custom_{split}_dataset.csv"
        table = read_table(file, MUFAC_COLUMNS)
        missing = [name for name in MUFAC_COLUMNS if not (table and table.has(name))]
        if missing or not table:
            raise BadInput(f'{file} has no column "{missing[0]}".')
        rows = zip(table.rows, *map(table.column, MUFAC_COLUMNS), strict=True)
        finder = ImageFinder(folder / f"{split}_images")
        for number, family, person, age, name in rows:
            path = finder.find(name)[0]
            identity = f"{family}/{person}" if family and person else ""
            entries.append(
                ListedImage(f"{file}, row {number}", path, f"{split}/{name}", age, identity)
            )
    # A row that is there twice is a duplicate like any other.
    entries = list({entry.path: entry for entry in entries}.values())
    dataset = _without_duplicates(_faces(Listing(folder, entries), source, near, report))
    return hold_out(dataset, {"validation": 0.05, "test": 0.05})


def _faces(listing: Listing, source: Source, near: Path, report: Reporter | None) -> Dataset:
    size = source.image_size or FACE_SIZE
    return dataset_from(
        listing, source.model_copy(update={"image_size": size}), near=near, report=report
    )


def _without_duplicates(dataset: Dataset) -> Dataset:
    digests = [hashlib.sha256(image.tobytes()).hexdigest() for image in dataset.records.images]
    first = np.sort(np.unique(digests, return_index=True)[1])
    return replace(dataset[first], notes=[f"Removed {len(dataset) - len(first)} duplicate images."])


BENCHMARKS = {
    "mucifar-100": Benchmark(_mucifar),
    "muceleba": Benchmark(_muceleba, least_images=20, augment=True),
    "mmufac": Benchmark(_mmufac, least_images=16, augment=True),
}
