"""A data set as it comes from its source, before it is dealt to clients."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.records import Integers, Mask, Records
from fedunlearn.errors import unknown

Names = NDArray[np.str_]


@dataclass(frozen=True)
class Dataset:
    """All records, each with its split and its names. A name that is not known is empty."""

    classes: list[str]
    records: Records
    splits: Names
    """`train`, `validation`, `test` or `reference`."""
    ids: Names
    patients: Names
    clients: Names
    public: bool = False
    """Anyone may see its images, so a reference set can be split off its validation data."""
    notes: list[str] = field(default_factory=list)
    bits: int | None = None
    """The scale of its 16-bit files, if it has any."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Integers | Mask) -> Self:
        columns = ("records", "splits", "ids", "patients", "clients")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def part(self, split: str) -> Self:
        return self[self.splits == split]

    @property
    def image_size(self) -> int:
        return self.records.image_shape[0]


def patient_numbers(patients: Names) -> Integers:
    """Number the patients. A record that names none has one of its own."""
    numbers = np.unique(patients, return_inverse=True)[1]
    return np.where(patients == "", numbers.max(initial=0) + 1 + np.arange(len(patients)), numbers)


def canonical(name: str) -> str:
    """An accented letter can be stored in two ways, which must not be two names."""
    return unicodedata.normalize("NFC", name).strip()


def natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name


def class_index(label: str, classes: Sequence[str]) -> int:
    """Find a class by its name, or else by its number."""
    label = canonical(label)
    if label in classes:
        return classes.index(label)
    # Among classes named 1, 2 and 3, "0" is a mistake, not the first of them.
    if label.isdecimal() and int(label) < len(classes) and not any(map(str.isdecimal, classes)):
        return int(label)
    raise unknown("class", label, classes)


def client_name(name: str, clients: Sequence[str]) -> str:
    """Find a client by its name; `3` also finds `client-3`."""
    for spelling in (canonical(name), f"client-{name}"):
        if spelling in clients:
            return spelling
    raise unknown("client", name, clients)
