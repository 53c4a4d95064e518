"""What the requester reports: aggregates about its forget set, and the verdict that they give."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

from fedunlearn.documents import Document

LEVEL = 0.01
Verdict = Literal["not-forgotten", "over-forgotten", "forgotten", "inconclusive", "exact"]
RANKING: tuple[Verdict, ...] = ("not-forgotten", "over-forgotten", "forgotten", "inconclusive")
REFUSED = RANKING[:2]
Outcome = Literal["passed", "failed", "overshot", "unclear", "blind"]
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
    with_original_head: float | None
    """The candidate's label rate with the original model's last layer, if that still fits."""


class Ordinary(Document):
    """Records that must come to look like unseen ones."""

    records: int
    accuracy: Change[float]
    unseen_accuracy: Change[float]
    membership_auc: Change[Interval] | None


class Finding(Document):
    verdict: Verdict
    reason: str
    doubt: bool = False
    """An open question that keeps the whole request from being called forgotten."""


class Losses(Document):
    """Histograms, as shares of each set. `edges` are powers of ten; the outer bins are open."""

    edges: list[float]
    forget_before: list[float]
    forget_after: list[float]
    unseen_before: list[float]
    unseen_after: list[float]


class Findings(Document):
    """A part is `None` if the request has no such records, or too few for figures to leave."""

    conclusions: list[Finding]
    accuracy: Change[float] | None = None
    losses: Losses | None = None
    of_class: Erasure | None = None
    of_trait: Erasure | None = None
    ordinary: Ordinary | None = None


class Test(Document):
    """One figure of an audit, for each model, and how the candidate's is to be read."""

    name: str
    outcome: Outcome
    figures: dict[str, float]


class AuditFindings(Document):
    conclusions: list[Finding]
    tests: dict[str, list[Test]]
    """By the part of the request that they are about."""
    metrics: dict[str, dict[str, float]]


class Attention(Document):
    """A model's answer for each of a few test images, and its Grad-CAM map, from 0 to 100."""

    images: str
    """Their digest."""
    predictions: list[int]
    maps: list[list[list[int]]]


def overall(conclusions: Sequence[Finding]) -> Verdict:
    """One part that failed fails the request."""
    given = {conclusion.verdict for conclusion in conclusions}
    if any(conclusion.doubt for conclusion in conclusions):
        given.discard("forgotten")
    return next((verdict for verdict in RANKING if verdict in given), "inconclusive")
