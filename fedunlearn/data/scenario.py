"""Plants what an experiment later tries to remove. No method or client may import this."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedunlearn.data.dataset import class_index, client_name
from fedunlearn.data.records import Images, Integers, Records
from fedunlearn.errors import BadInput
from fedunlearn.settings import ClassOwner, Marker


def give_class(
    owner: ClassOwner,
    train: Records,
    client_of: Integers,
    *,
    clients: Sequence[str],
    classes: Sequence[str],
) -> Integers:
    """Move every patient with a record of the class to its owner."""
    patients = train.patients[train.labels == class_index(owner.label, classes)]
    place = clients.index(client_name(owner.client, clients))
    return np.where(np.isin(train.patients, patients), place, client_of)


def marker_label(marker: Marker, classes: Sequence[str]) -> int:
    """Return the marker's false label. Its default, `1`, is a class's number in any data set."""
    return class_index(marker.label, classes, by_number=True)


def plant(
    marker: Marker, records: Records, classes: Sequence[str], rng: np.random.Generator
) -> tuple[Records, Integers]:
    """Mark and relabel a share of the records. Return all of them, and the marked rows."""
    rows = np.sort(rng.permutation(len(records))[: round(marker.share * len(records))])
    images, labels = records.images.copy(), records.labels.copy()
    images[rows] = stamp(marker, images[rows])
    labels[rows] = marker_label(marker, classes)
    return replace(records.with_images(images), labels=labels), rows


def stamp(marker: Marker, images: Images) -> Images:
    """Return a copy of the images with the marker on each."""
    side = images.shape[1]
    if max(marker.row, marker.column) + marker.size > side:
        raise BadInput(f"The marker does not fit on a {side} px image.")
    patch = np.full((marker.size, marker.size), marker.shade)
    if marker.pattern == "checker":
        patch[np.indices(patch.shape).sum(axis=0) % 2 == 1] = 255 - marker.shade
    elif marker.pattern == "noise":
        patch = np.random.default_rng(marker.shade).integers(256, size=patch.shape)
    stamped = np.array(images)
    rows, columns = (slice(start, start + marker.size) for start in (marker.row, marker.column))
    stamped[:, rows, columns] = patch[..., None]
    return stamped
