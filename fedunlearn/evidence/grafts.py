"""What sets a group of images apart from others, in a form that can be put on any image."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedunlearn.data.records import Floats, Images, Records

MAX_AVERAGED = 1024


@dataclass(frozen=True)
class Graft:
    """It is estimated from the pixels' means and spreads, so it misses a trait that moves about."""

    mean: Floats
    usual: Floats
    spread: Floats
    """Pixels that vary unusually little in the group are replaced; elsewhere a host shows."""
    limits: tuple[float, float]

    @classmethod
    def between(cls, group: Records, others: Records) -> Self:
        own, rest = group[:MAX_AVERAGED].images, others[:MAX_AVERAGED].images
        low, high = float(min(own.min(), rest.min())), float(max(own.max(), rest.max()))
        grain = (high - low) / 255 or 1
        spread = (own.std(axis=0) + grain) / (rest.std(axis=0) + grain)
        spread = np.minimum(1, spread / min(1, np.quantile(spread, 0.25)))
        return cls(own.mean(axis=0), rest.mean(axis=0), spread, (low, high))

    def onto(self, hosts: Records) -> Records:
        images = hosts.images
        return hosts.with_images(self._as(images, self.mean + (images - self.usual) * self.spread))

    def lifted_from(self, records: Records) -> Records:
        images = records.images
        return records.with_images(self._as(images, self.usual + images - self.mean))

    def _as(self, like: Images, values: Floats) -> Images:
        return values.clip(*self.limits).astype(like.dtype)
