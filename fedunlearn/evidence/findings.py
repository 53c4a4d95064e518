"""What the requester reports: aggregates about its forget set, and the verdict that they give."""

from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

from fedunlearn.documents import Document

LEVEL = 0.01
Verdict = Literal["not-forgotten", "over-forgotten", "forgotten", "inconclusive", "exact"]
RANKING: tuple[Verdict, ...] = ("not-forgotten", "over-forgotten", "forgotten", "inconclusive")
REFUSED = RANKING[:2]
T = TypeVar("T")


class Interval(Document):
    value: float
    low: float
    high: float


class Change(Document, Generic[T]):
    before: T
    after: T
    refreshed: T
    """After the candidate's BatchNorm statistics were estimated anew."""


class Erasure(Document):
    """Records whose label must go. `label_rate` is the share of them that get it."""

    records: int
    label_rate: Change[float]
    with_original_head: float
    """The candidate's label rate once the original model's last layer is put back."""


class Ordinary(Document):
    """Records that must come to look like unseen ones."""

    records: int
    accuracy: Change[float]
    unseen_accuracy: Change[float]
    membership_auc: Change[Interval] | None


class Finding(Document):
    verdict: Verdict
    reason: str


class Findings(Document):
    """A part is `None` if the request has no such records, or too few for figures to leave."""

    conclusions: list[Finding]
    accuracy: Change[float] | None = None
    of_class: Erasure | None = None
    of_trait: Erasure | None = None
    ordinary: Ordinary | None = None


def overall(conclusions: Iterable[Finding]) -> Verdict:
    """One part that failed fails the request."""
    return min((c.verdict for c in conclusions), key=RANKING.index, default="inconclusive")
