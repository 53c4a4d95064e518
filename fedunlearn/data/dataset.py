"""A data set as it comes from its source, before it is dealt to clients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.records import Records
from fedunlearn.errors import unknown

Names = NDArray[np.str_]


@dataclass(frozen=True)
class Dataset:
    """Three splits. `ids`, `patients` and `clients` name each training record, where known."""

    classes: list[str]
    train: Records
    validation: Records
    test: Records
    ids: Names
    patients: Names | None = None
    clients: Names | None = None

    @property
    def image_size(self) -> int:
        return int(self.train.images.shape[1])


def class_index(label: str, classes: Sequence[str]) -> int:
    """Find a class by its name, or else by its number."""
    if label in classes:
        return classes.index(label)
    if label.isdecimal() and int(label) < len(classes):
        return int(label)
    raise unknown("class", label, classes)


def client_name(name: str, clients: Sequence[str]) -> str:
    """Find a client by its name; `3` also finds `client-3`."""
    for spelling in (name, f"client-{name}"):
        if spelling in clients:
            return spelling
    raise unknown("client", name, clients)
