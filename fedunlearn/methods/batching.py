"""The two ways to mix an epoch's forget and retained rows into batches."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fedunlearn.configuration import Section
from fedunlearn.data.records import Integers
from fedunlearn.models.training import batches

Batch = tuple[Integers, Integers]
"""Rows of the forget set, and retained rows."""


class Beta(Section):
    """The share of forget records in a batch. It starts anew each epoch."""

    first: float = Field(0.9, gt=0, le=1)
    step: float = Field(0.1, ge=0, le=1)
    last: float = Field(0.3, gt=0, le=1)
    every: int = Field(1, ge=1)

    def at(self, batch: int) -> float:
        return max(min(self.first, self.last), self.first - self.step * (batch // self.every))


def shuffled_batches(
    forget: int, retain: Integers, size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    for rows in batches(forget + len(retain), size, rng):
        yield rows[rows < forget], retain[rows[rows >= forget] - forget]


def smart_batches(
    forget: int, retain: Integers, size: int, beta: Beta, rng: np.random.Generator
) -> Iterator[Batch]:
    """Smart Batch Construction (thesis, Section 3.2.1): each forget row once, the most come first.

    Retained rows that are left fill the later batches. If they run out first, they are used again.
    """
    waiting, kept, served = rng.permutation(forget), rng.permutation(retain), 0
    for number in itertools.count():
        share = max(1, math.floor(round(size * beta.at(number), 9)))
        unwanted, waiting = waiting[:share], waiting[share:]
        count = size - len(unwanted)
        if len(unwanted) < share:  # the last of them: go on only as far as the retained rows do
            count = min(count, max(len(kept) - served, len(unwanted) * (size - share) // share))
        if not len(unwanted) and count <= 0:
            return
        yield unwanted, kept.take(np.arange(served, served + count), mode="wrap")
        served += count
