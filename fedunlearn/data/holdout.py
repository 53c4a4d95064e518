"""Draws the splits that a data set lacks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedunlearn.data.dataset import Dataset
from fedunlearn.data.records import Integers, Records
from fedunlearn.randomness import stream
from fedunlearn.settings import Source

REFERENCE_SIZE = 512
NO_REFERENCE = (
    "There is no reference set, so a request cannot be compared with unseen images, and most "
    "verdicts will be inconclusive. Images that every client may see can be marked with the split "
    '"reference", or drawn with --set holdout.reference=0.04.'
)


def hold_out(dataset: Dataset, shares: Mapping[str, float], *, of: str = "train") -> Dataset:
    """Move these shares of one split to others. They belong to the data: no seed moves them."""
    wanted = {name: share for name, share in shares.items() if share and name not in dataset.splits}
    rows, names = np.flatnonzero(dataset.splits == of), np.array([of, *wanted])
    splits = dataset.splits.astype("U10")
    splits[rows] = names[
        _assign(dataset.records[rows], [1 - sum(wanted.values()), *wanted.values()])
    ]
    return replace(dataset, splits=splits)


def for_the_server(dataset: Dataset, source: Source) -> Dataset:
    """Split a deployed server's images for checks. Without a validation split, all are used."""
    if "validation" not in dataset.splits:
        splits = np.where(dataset.splits == "train", "validation", dataset.splits)
        dataset = replace(dataset, splits=splits)
    # Here the reference set really leaves the machine, so only a published set gives one unasked.
    dataset, reference = replace(dataset, public=source.is_published), source.holdout.reference
    return hold_out(dataset, {"reference": reference, "test": (1 - reference) / 2}, of="validation")


def with_reference(dataset: Dataset, seed: int) -> Dataset:
    """Split a public set's reference off its validation data. A user's own is never taken."""
    is_given = "reference" in dataset.splits
    if not (is_given or dataset.public):
        return replace(dataset, notes=[*dataset.notes, NO_REFERENCE])
    source = dataset.splits == ("reference" if is_given else "validation")
    # Parts of the reference set are taken from its front, so its order must be random.
    rows = np.flatnonzero(source)[stream(seed, "reference").permutation(source.sum())]
    splits = dataset.splits.astype("U10")
    splits[rows[: min(REFERENCE_SIZE, len(rows) // 2)]] = "reference"
    return replace(dataset, splits=splits)[np.r_[np.flatnonzero(~source), rows]]


def _assign(records: Records, shares: list[float]) -> Integers:
    """Go through the patients class by class, and give each to the part that is furthest behind."""
    _, first, patient_of, sizes = np.unique(
        records.patients, return_index=True, return_inverse=True, return_counts=True
    )
    lots = stream(0, "holdout").random(len(sizes))
    owed, part_of = [0.0] * len(shares), np.empty(len(sizes), np.int64)
    for patient in np.lexsort([lots, records.labels[first]]).tolist():
        # The part is chosen before the patient's size counts, or large ones would all train.
        part_of[patient] = part = owed.index(max(owed))
        size = int(sizes[patient])
        owed = [debt + share * size for debt, share in zip(owed, shares, strict=True)]
        owed[part] -= size
    return part_of[patient_of]
