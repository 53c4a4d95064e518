"""Finds the records of a request that carry a backdoor trigger, and estimates the trigger.

A retrained model still classifies ordinary records correctly, so they must keep their labels.
Records with a trigger that the model has tied to their label must lose theirs. Nothing here is
told what a trigger looks like, or whether there is one.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from fedunlearn.data.records import Floats, Images, Integers, Mask, Records
from fedunlearn.evidence.outputs import Outputs
from fedunlearn.evidence.statistics import binom_sf, hypergeom_sf
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE

MAX_AVERAGED = 1024
FOLDS = 4
RIDGE = 0.1
MAX_FITTED = 384
MAX_TRIED = 128
NEIGHBOURS = 5
PART_TRANSFER, FULL_TRANSFER = 0.25, 0.5
PIXEL_SIDE = 28
# Strict, because every label of every request is tested, and a false find harms its records.
SEPARATION_ALPHA = 1e-4
MAX_COMPARED = 256
PIXEL_TOLERANCE = 0.03
"""How far a pixel may be from the patch's, as a share of the range of values."""
MIN_SHARE, MAX_SHARE_ELSEWHERE = 0.5, 0.05
MIN_MATCH, MIN_GAIN = 0.8, 0.5


@dataclass(frozen=True)
class Trigger:
    """The pixel pattern that sets a group of images apart, which can be put on other images.

    It is estimated from the pixels' means and spreads, so it misses a pattern that moves about.
    """

    mean: Floats
    usual: Floats
    spread: Floats
    """Pixels that vary unusually little in the group are replaced; elsewhere the image shows."""
    limits: tuple[float, float]

    @classmethod
    def between(cls, group: Records, others: Records) -> Self:
        own, rest = group[:MAX_AVERAGED].images, others[:MAX_AVERAGED].images
        low, high = float(min(own.min(), rest.min())), float(max(own.max(), rest.max()))
        grain = (high - low) / 255 or 1
        spread = (own.std(axis=0) + grain) / (rest.std(axis=0) + grain)
        spread = np.minimum(1, spread / min(1, np.quantile(spread, 0.25)))
        return cls(own.mean(axis=0), rest.mean(axis=0), spread, (low, high))

    def apply(self, clean: Records) -> Records:
        images = clean.images
        return clean.with_images(self._as(images, self.mean + (images - self.usual) * self.spread))

    def remove(self, records: Records) -> Records:
        images = records.images
        return records.with_images(self._as(images, self.usual + images - self.mean))

    def _as(self, like: Images, values: Floats) -> Images:
        return values.clip(*self.limits).astype(like.dtype)


@dataclass(frozen=True)
class Detection:
    distinct: Mask
    """Records unlike the others of their class. Unseen records cannot be compared with them."""
    learned: Mask
    """Distinct records whose trigger is what makes the model give their label."""


def find_triggers(
    model: Classifier, forget: Outputs, others: Outputs, rng: np.random.Generator
) -> Detection:
    """Find the forget records that differ from their class, and those with a learned trigger."""
    distinct = np.zeros(len(forget), bool)
    for label in np.unique(forget.labels):
        own, peers = forget.labels == label, others[others.labels == label]
        if own.sum() >= MIN_REPORTABLE and len(peers):
            apart = _separable(forget[own], peers, rng)
            # One lucky cut into folds can fool the test, so a find must hold on a second cut.
            if apart.any() and _separable(forget[own], peers, rng.spawn(1)[0]).any():
                distinct[own] = apart

    learned = np.zeros_like(distinct)
    labels = np.unique(forget.labels[distinct])
    for label in labels:
        rows = distinct & (forget.labels == label)
        group = forget[rows]
        if not _gets_its_label(group, others):
            continue
        transfer = _transfer_rate(model, group, others, rng)
        # One patient's images look alike, and so do all classes from one scanner. Neither is a
        # cause of the label, so there the trigger must prove itself fully on other images.
        if len(labels) > 1 or len(np.unique(group.records.patients)) < FOLDS:
            learned[rows] = transfer > FULL_TRANSFER
        else:
            learned[rows] = transfer > PART_TRANSFER or not _neighbours_agree(group, others)

    for label in np.unique(forget.labels[~distinct]):
        own = forget.labels == label
        if np.sum(others.labels == label) < MIN_REPORTABLE <= own.sum() and not learned[own].any():
            clean = forget.records[~own].sample(MAX_FITTED, rng)
            clean += others.records[others.labels != label].sample(MAX_FITTED, rng)
            learned[own] = _carry_a_patch(model, forget.records[own], clean, rng)
    return Detection(distinct | learned, learned)


def _separable(own: Outputs, peers: Outputs, rng: np.random.Generator) -> Mask:
    """Pick the records that a probe, fitted without their patient, tells from all peers."""
    both = own + peers
    is_own = np.arange(len(both)) < len(own)
    groups = both.records.patients
    if len(np.unique(own.records.patients)) < FOLDS:
        groups = np.arange(len(both))
    folds = np.concatenate([_folds(groups[is_own], rng), _folds(groups[~is_own], rng)])

    apart = np.zeros(len(own), bool)
    for view in (both.features, _pixels(both.records)):
        scores = _held_out_scores(view, is_own, folds, rng)
        bar = max(0.0, float(np.quantile(scores[~is_own], 0.98, method="higher")))
        above = scores > bar
        found = int(above[is_own].sum())
        if (
            found >= MIN_REPORTABLE
            and hypergeom_sf(found, above.sum(), len(own), len(both)) < SEPARATION_ALPHA
        ):
            apart |= above[is_own]
    return apart


def _folds(groups: Integers, rng: np.random.Generator) -> Integers:
    distinct, group_of = np.unique(groups, return_inverse=True)
    return rng.permutation(len(distinct))[group_of] % FOLDS


def _held_out_scores(
    view: Floats, is_own: Mask, folds: Integers, rng: np.random.Generator
) -> Floats:
    """Score each record by a ridge regression on the other folds: own is 1, a peer is -1."""
    points = torch.from_numpy(view - view.mean(axis=0)).float()
    points /= points.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
    scores = np.zeros(len(view))
    for fold in range(FOLDS):
        sides = [np.flatnonzero((folds != fold) & side) for side in (is_own, ~is_own)]
        own, peers = (rng.permutation(side)[:MAX_FITTED] for side in sides)
        if not len(peers):
            continue
        fitted = points[np.concatenate([own, peers])]
        targets = torch.tensor([1.0] * len(own) + [-1.0] * len(peers))
        # Both sides weigh the same, however few the peers are.
        slack = torch.tensor([len(own)] * len(own) + [len(peers)] * len(peers)) / len(fitted)
        dual = torch.linalg.solve(fitted @ fitted.T + 1 + torch.diag(RIDGE * slack * 2), targets)
        scores[folds == fold] = points[folds == fold] @ (fitted.T @ dual) + dual.sum()
    return scores


def _pixels(records: Records) -> Floats:
    pieces = (torch.tensor(records[rows].images).permute(0, 3, 1, 2) for rows in records.slices())
    height, width = records.image_shape[:2]
    # One row of pixels is a plain vector, whose entries must not be merged.
    size = (min(height, PIXEL_SIDE), min(width, PIXEL_SIDE) if height > 1 else width)
    small = [functional.adaptive_avg_pool2d(piece.float(), size) for piece in pieces]
    return torch.cat(small).flatten(1).numpy()


def _gets_its_label(group: Outputs, others: Outputs) -> bool:
    """Whether the model gives the group its label more often than it gives that label at all."""
    usual = (np.sum(others.predictions == group.labels[0]) + 1) / (len(others) + 2)
    return binom_sf(int(group.correct.sum()), len(group), float(usual)) < SEPARATION_ALPHA


def _neighbours_agree(group: Outputs, others: Outputs) -> bool:
    """Whether the group's nearest images have its label, as they would for a true subtype."""
    is_peer = others.labels == group.labels[0]
    pixels = torch.from_numpy(_pixels(others.records))

    def support(records: Records, skipped: int) -> float:
        distances = torch.cdist(torch.from_numpy(_pixels(records[:MAX_TRIED])), pixels)
        return float(
            is_peer[distances.argsort(dim=1)[:, skipped : skipped + NEIGHBOURS].numpy()].mean()
        )

    # A peer's nearest image is itself.
    return support(group.records, 0) >= support(others.records[is_peer], 1) / 2


def _transfer_rate(
    model: Classifier, group: Outputs, others: Outputs, rng: np.random.Generator
) -> float:
    """Return the share of other classes' images that get the group's label from its trigger."""
    label = group.labels[0]
    clean = others.records[(others.labels != label) & (others.predictions != label)]
    if not len(clean):
        return 0.0
    trigger = Trigger.between(group.records, others.records[others.labels == label])
    return float(np.mean(model.predict(trigger.apply(clean.sample(MAX_TRIED, rng))) == label))


def _carry_a_patch(
    model: Classifier, own: Records, clean: Records, rng: np.random.Generator
) -> Mask:
    """Find the records of one label with a patch that gives other classes' images that label.

    This serves where the class has no other images, as in a withdrawal without a reference set. It
    sees only a patch that is opaque, keeps its place, and is on most records of its label.
    """
    found, label = np.zeros(len(own), bool), own.labels[0]
    clean = clean.sample(MAX_COMPARED, rng)
    if len(clean) < MIN_REPORTABLE:
        return found
    sample, others = own.sample(MAX_COMPARED, rng).images, clean.images
    patch, tolerance = np.median(sample, axis=0), PIXEL_TOLERANCE * float(np.ptp(others))

    def has(images: np.ndarray) -> Floats:
        return np.asarray(np.abs(images - patch).max(axis=-1) <= tolerance, np.float32)

    here, elsewhere = has(sample).mean(axis=0), has(others).mean(axis=0)
    if not (place := (here >= MIN_SHARE) & (elsewhere <= MAX_SHARE_ELSEWHERE)).any():
        return found
    patched = clean.with_images(np.where(place[..., None], patch, others).astype(others.dtype))
    if np.mean(model.predict(patched) == label) - np.mean(model.predict(clean) == label) > MIN_GAIN:
        for rows in own.slices():
            found[rows] = has(own[rows].images)[:, place].mean(axis=1) >= MIN_MATCH
    return found
