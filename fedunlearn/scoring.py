"""A model's figures on the test split. They are for people to read; no decision depends on them."""

from collections.abc import Sequence

import numpy as np

from fedunlearn.data.dataset import class_index
from fedunlearn.data.records import Integers, Mask
from fedunlearn.data.scenario import stamp
from fedunlearn.models.classifier import Classifier
from fedunlearn.store.events import Scored
from fedunlearn.store.federation import Federation


def recall(labels: Integers, correct: Mask, classes: Sequence[str]) -> dict[str, float]:
    return {classes[label]: float(correct[labels == label].mean()) for label in np.unique(labels)}


def score(model: Classifier, federation: Federation, sha256: str) -> Scored:
    state, test = federation.state, federation.split("test")
    correct = model.predict(test.images) == test.labels
    success = None
    if marker := state.settings.scenario.marker:
        label = class_index(marker.label, state.classes)
        if len(others := test.images[test.labels != label]):
            success = float(np.mean(model.predict(stamp(marker, others)) == label))
    remaining = correct[~test.having(state.retired)]
    return Scored(
        model=sha256,
        accuracy=float(remaining.mean()) if len(remaining) else None,
        recall=recall(test.labels, correct, state.classes),
        marker_success=success,
    )
