"""A model's figures on the test split. They are for people to read; no decision depends on them."""

from collections.abc import Collection, Sequence

import numpy as np

from fedunlearn.data.dataset import class_index
from fedunlearn.data.records import Integers, Mask
from fedunlearn.data.scenario import stamp
from fedunlearn.models.classifier import Classifier
from fedunlearn.receipt import Score
from fedunlearn.store.federation import Federation


def recall(labels: Integers, correct: Mask, classes: Sequence[str]) -> dict[str, float]:
    return {classes[label]: float(correct[labels == label].mean()) for label in np.unique(labels)}


def score(model: Classifier, federation: Federation, retired: Collection[int]) -> Score:
    from sklearn.metrics import f1_score, recall_score

    state, test = federation.state, federation.split("test")
    predictions, remaining = model.predict(test), ~test.having(retired)
    figures = {}
    if remaining.any():
        truth, given = test.labels[remaining], predictions[remaining]
        figures["accuracy"] = np.mean(truth == given)
        figures["balanced_accuracy"] = recall_score(
            truth, given, labels=np.unique(truth), average="macro"
        )
        figures["weighted_f1"] = f1_score(truth, given, average="weighted", zero_division=0)
    if marker := state.settings.scenario.marker:
        label = class_index(marker.label, state.classes)
        if len(others := test[test.labels != label]):
            pieces = (others[rows] for rows in others.slices(16))
            given = np.concatenate(
                [model.predict(piece.with_images(stamp(marker, piece.images))) for piece in pieces]
            )
            figures["marker_success"] = np.mean(given == label)
            figures["marked_accuracy"] = np.mean(given == others.labels)
    return Score(recall=recall(test.labels, predictions == test.labels, state.classes), **figures)
