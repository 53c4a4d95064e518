"""Finds a marker where there is no other image of the class to hold the records against.

That is so when a client withdraws from a federation without a reference set. It sees less than
`traits` does: only a marker that is opaque, keeps its place, and is on most records of its label.
"""

import numpy as np

from fedunlearn.data.records import Floats, Mask, Records
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE

MAX_LOOKED_AT = 256
TOLERANCE = 0.03
"""How far a pixel may be from the stamp's, as a share of the range of values."""
MOST, HARDLY_ANY = 0.5, 0.05
MATCH = 0.8


def stamped(model: Classifier, own: Records, hosts: Records, rng: np.random.Generator) -> Mask:
    """Pick the records of one label that carry pixels which bring that label to other classes."""
    found, label = np.zeros(len(own), bool), own.labels[0]
    hosts = hosts.sample(MAX_LOOKED_AT, rng)
    if len(hosts) < MIN_REPORTABLE:
        return found
    sample, others = own.sample(MAX_LOOKED_AT, rng).images, hosts.images
    stamp, tolerance = np.median(sample, axis=0), TOLERANCE * float(np.ptp(others))

    def has(images: np.ndarray) -> Floats:
        return np.asarray(np.abs(images - stamp).max(axis=-1) <= tolerance, np.float32)

    place = (has(sample).mean(axis=0) >= MOST) & (has(others).mean(axis=0) <= HARDLY_ANY)
    if not place.any():
        return found
    grafted = hosts.with_images(np.where(place[..., None], stamp, others).astype(others.dtype))
    if np.mean(model.predict(grafted) == label) - np.mean(model.predict(hosts) == label) > MOST:
        for rows in own.slices():
            found[rows] = has(own[rows].images)[:, place].mean(axis=1) >= MATCH
    return found
