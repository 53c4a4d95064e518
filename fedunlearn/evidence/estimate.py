"""A figure about a forget set, in a form that compares two models record by record."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedunlearn.data.records import Floats, Integers
from fedunlearn.evidence.chance import errors_wide
from fedunlearn.findings import ALPHA
from fedunlearn.request import MIN_REPORTABLE


@dataclass(frozen=True)
class Estimate:
    value: float
    patients: Floats
    """What each patient adds to the error. One patient's records are alike, so they count once."""
    unseen: Floats = field(default_factory=lambda: np.zeros(0))
    """What each unseen record adds, for a figure that is measured against them."""

    @classmethod
    def mean_of(cls, values: Floats, patients: Integers) -> Self:
        _, groups = np.unique(patients, return_inverse=True)
        if groups.max() + 1 < MIN_REPORTABLE:
            groups = np.arange(len(values))
        value = float(values.mean())
        return cls(value, np.bincount(groups, values - value) / len(values))

    def __sub__(self, other: Self) -> Self:
        parts = self.patients - other.patients, self.unseen - other.unseen
        return type(self)(self.value - other.value, *parts)

    @property
    def reach(self) -> float:
        """Half the width of the two-sided interval at `ALPHA`."""
        count = len(self.patients)
        own = errors_wide(ALPHA, count - 1) ** 2 * np.sum(self.patients**2) * count / (count - 1)
        return float(np.sqrt(own + errors_wide(ALPHA) ** 2 * np.sum(self.unseen**2)))
