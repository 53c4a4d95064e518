"""A closed-form head on frozen features: the sums that a site sends, and the head that they give.

Training from sums is Fed3R's (Fanì et al., 2024), and deletion from them is Quan, Wu and Montana's
(2026). Departures: the sums are integers, each covers a fresh draw of the patients, and the ridge
penalty is on the scatter within the classes. That spans the directions of ridge regression, and
gives logits to which a class prior can be added.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg
from scipy.special import log_softmax

from fedunlearn.data.records import FEATURE_SCALE, Floats, Integers, Records, one_hot
from fedunlearn.models.weights import Weights
from fedunlearn.request import MIN_PATIENTS, MIN_REPORTABLE

PENALTIES = (0.3, 1, 0.1, 3, 0.03, 0.01)
"""In units of a feature's variance. Without validation data the first is taken."""
SHARPNESS = (1e-3, 10.0)
CLOSED = -1e4
"""The logit of a class that no sum holds, or that is retired."""
ROWS_A_PRODUCT = 2048
MAX_NORM_RATIO = 10


@dataclass(frozen=True)
class Sums:
    """With f an image's features and a final 1, and y its label as one-hot: Σ f f' and Σ f y'."""

    gram: Integers
    """Only the upper triangle, so it is symmetric by construction."""
    by_class: Integers

    @classmethod
    def zero(cls, features: int, classes: int) -> Self:
        size = features + 1
        return cls(np.zeros(size * (size + 1) // 2, np.int64), np.zeros((size, classes), np.int64))

    @classmethod
    def of(cls, records: Records, classes: int) -> Self:
        """Add the records up. Each product is exact in float64, so no order or machine matters."""
        total = cls.zero(records[:0].features.shape[1] - 1, classes)
        for start in range(0, len(records), ROWS_A_PRODUCT):
            piece = records[start : start + ROWS_A_PRODUCT]
            f = piece.features.astype(float)
            gram, by_class = (f.T @ f)[_upper(f.shape[1])], f.T @ one_hot(piece.labels, classes)
            total += cls(gram.astype(np.int64), by_class.astype(np.int64))
        return total

    def __add__(self, other: Self) -> Self:
        return type(self)(self.gram + other.gram, self.by_class + other.by_class)

    @property
    def arrays(self) -> Weights:
        return {"gram": self.gram, "by_class": self.by_class}

    @property
    def counts(self) -> Integers:
        return self.by_class[-1, :]

    def square(self) -> Floats:
        square = np.empty((size := len(self.by_class), size))
        square[_upper(size)] = square.T[_upper(size)] = self.gram
        return square


def _upper(size: int) -> np.ndarray:
    return ~np.tri(size, k=-1, dtype=bool)


def draw(records: Records, share: float, rng: np.random.Generator) -> Records:
    """Return the records of one upload. Who has left since the last one hides among the undrawn."""
    patients, patient_of = np.unique(records.patients, return_inverse=True)
    if len(patients) < MIN_PATIENTS:
        return records[:0]
    drawn = records[(rng.random(len(patients)) < share)[patient_of]]
    return drawn[np.bincount(drawn.labels)[drawn.labels] >= MIN_REPORTABLE]


def problem_of(sums: Sums, count: int, classes: int, usual: Records) -> str | None:
    """Say why no `count` records have these sums. `usual` are images of the server's own."""
    blank = Sums.zero(usual[:0].features.shape[1] - 1, classes).arrays
    if any((a.shape, a.dtype) != (blank[n].shape, blank[n].dtype) for n, a in sums.arrays.items()):
        return "its sums are misshapen"
    square, by_class, counts = sums.square(), sums.by_class.astype(float), sums.counts
    if square[-1, -1] != count or counts.min() < 0 or (by_class.sum(axis=1) != square[-1]).any():
        return "its sums do not agree with its counts"
    squares = np.square(usual.features, dtype=float).sum(axis=1)
    if square.trace() > count * MAX_NORM_RATIO**2 * (squares.mean() if len(usual) else np.inf):
        return "its sums are too large for its number of records"
    # Less each class's mean, what remains is a sum of squares too.
    square -= (by_class / np.maximum(counts, 1)) @ by_class.T
    square[np.diag_indices_from(square)] += 1 + 1e-9 * np.abs(square.diagonal())
    if by_class[:, counts == 0].any() or linalg.lapack.dpotrf(square.T, overwrite_a=True)[1]:
        return "its sums are not those of any images"
    return None


class Scatter:
    """The classes' means and the scatter within them, of features standardised by the sums."""

    def __init__(self, sums: Sums) -> None:
        square, self.counts = sums.square(), sums.counts
        square /= square[-1, -1]
        self.mean = square[-1, :-1]
        # One step of the fixed point is added, for a feature that never varies.
        self.spread = np.sqrt(np.maximum(0, square.diagonal()[:-1] - self.mean**2)) + 1
        means = sums.by_class[:-1] / np.maximum(self.counts, 1)
        self.within = square[:-1, :-1] - (means * self.priors) @ means.T
        self.within /= self.spread
        self.within /= self.spread[:, None]
        self.means = (means - self.mean[:, None]) / self.spread[:, None]

    @cached_property
    def priors(self) -> Floats:
        priors: Floats = self.counts / self.counts.sum()
        return priors

    def factor(self, penalty: float) -> Floats:
        """Return the lower Cholesky factor of the penalised scatter."""
        penalised = self.within.T.copy("F")
        penalised[np.diag_indices_from(penalised)] += penalty
        factor: Floats = linalg.cholesky(penalised, True, overwrite_a=True, check_finite=False)
        return factor

    def discriminant(self, penalty: float) -> Floats:
        """Return the matrix that takes features with their final 1 to each class's evidence."""
        directions = linalg.cho_solve((self.factor(penalty), True), self.means, check_finite=False)
        slopes = directions / self.spread[:, None]
        return np.vstack([slopes, -self.mean @ slopes - (directions * self.means).sum(axis=0) / 2])


@dataclass(frozen=True)
class Head:
    weights: Weights
    """The last layer's `weight` and `bias`."""
    penalty: float | None = None
    prior_weight: float | None = None
    temperature: float | None = None


def solve(sums: Sums, validation: Records, retired: Collection[int], balance: float) -> Head:
    """Solve for the head. Every setting is chosen again, so nothing of an earlier one is left.

    In that choice, every image counts alike with a `balance` of 0, and every class with 1.
    """
    matrix = np.zeros(sums.by_class.shape)
    matrix[-1] = CLOSED
    if not (live := [c for c in np.flatnonzero(sums.counts).tolist() if c not in retired]):
        return Head(_as_layer(np.zeros_like(matrix)))
    scatter, known = Scatter(sums), validation[validation.having(live)]
    features, labels = known.features.astype(float), np.searchsorted(live, known.labels)
    log_priors = np.log(scatter.priors[live])
    fair = np.bincount(labels)[labels] ** -float(balance)

    fits = []
    for penalty in PENALTIES:
        discriminant = scatter.discriminant(penalty)[:, live]
        evidence = features @ discriminant
        terms = np.stack([evidence, np.broadcast_to(log_priors, evidence.shape)])
        loss, (sharpness, prior_weight) = _fit(terms, labels, fair, [SHARPNESS, (0, 1)])
        discriminant *= sharpness
        discriminant[-1] += prior_weight * log_priors
        fits.append((loss, penalty, prior_weight, discriminant))
    _, penalty, prior_weight, best = min(fits, key=lambda fit: fit[0])
    _, (sharpness,) = _fit((features @ best)[None], labels, np.ones(len(labels)), [SHARPNESS])
    matrix[:, live] = sharpness * best
    return Head(_as_layer(matrix), penalty, float(prior_weight), float(1 / sharpness))


def _fit(
    terms: Floats, labels: Integers, weights: Floats, bounds: list[tuple[float, float]]
) -> tuple[float, Floats]:
    """Find the mix of `terms` with the least log loss. Targets are smoothed as Platt's are."""
    from scipy import optimize  # it is slow to load, and FedAvg's server imports this module too

    classes = terms.shape[2]
    targets = (len(labels) * one_hot(labels, classes) + 1) / (len(labels) + classes)
    weights = weights[:, None] / weights.sum()

    def loss_and_gradient(mix: Floats) -> tuple[float, Floats]:
        logs = log_softmax(np.tensordot(mix, terms, 1), axis=1)
        errors = weights * (np.exp(logs) - targets)
        return -float((weights * targets * logs).sum()), (terms * errors).sum(axis=(1, 2))

    found = optimize.minimize(loss_and_gradient, [0.5] * len(bounds), jac=True, bounds=bounds)
    return found.fun, found.x


def _as_layer(matrix: Floats) -> Weights:
    weight = np.ascontiguousarray(FEATURE_SCALE * matrix[:-1].T, np.float32)
    return {"weight": weight, "bias": matrix[-1].astype(np.float32)}
