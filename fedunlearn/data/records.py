"""Labelled images without their ids: the form in which all computation sees data."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
Integers = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Records:
    """Images (count, height, width, 1 or 3 channels), each with a label and a patient number.

    Patient numbers only say which records belong together; they identify nobody.
    """

    images: Images
    labels: Integers
    patients: Integers

    @classmethod
    def unrelated(cls, images: Images, labels: Integers) -> Self:
        """Make records that each have a patient of their own."""
        return cls(images, labels, np.arange(len(labels)))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Open saved records. Images stay on disk until they are used."""
        return cls(
            np.load(directory / "images.npy", mmap_mode="r"),
            np.load(directory / "labels.npy"),
            np.load(directory / "patients.npy"),
        )

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True)
        for name, array in vars(self).items():
            np.save(directory / f"{name}.npy", array)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Integers | Mask | slice) -> Self:
        return type(self)(self.images[rows], self.labels[rows], self.patients[rows])

    def __add__(self, other: Self) -> Self:
        """Join two sets that share no patient."""
        return type(self)(
            np.concatenate([self.images, other.images]),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.patients, other.patients + self.patients.max(initial=-1) + 1]),
        )

    @property
    def classes(self) -> list[int]:
        return sorted(set(self.labels.tolist()))

    def having(self, labels: Collection[int]) -> Mask:
        return np.isin(self.labels, list(labels))

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """Draw at most `count` records, in random order."""
        return self[rng.permutation(len(self))[:count]]
