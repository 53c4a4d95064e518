"""Each setting of a client's training does what it says."""

import numpy as np
import pytest

from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.training import flipped_and_shifted, train_locally
from fedunlearn.models.weights import parameter_vector, split_buffers
from fedunlearn.settings import Architecture, ModelSpec, Training

SPEC = ModelSpec(
    architecture=Architecture(name="tests.support.networks:small"),
    classes=10,
    image_size=28,
    seed=0,
)


def trained(records, server_round=2, **settings):
    model, rng = Classifier.build(SPEC, Hardware()), np.random.default_rng(0)
    if len(records):
        train_locally(model, records, Training(**settings), server_round=server_round, rng=rng)
    return model


@pytest.fixture
def records(digits):
    return digits.part("train").records[:400]


@pytest.mark.parametrize(("server_round", "is_frozen"), [(2, False), (3, True)])
def test_statistics_freeze_after_the_set_round(server_round, is_frozen, records):
    before, after = (
        split_buffers(trained(part, server_round, freeze_norm_after=2).weights())[1]
        for part in (records[:0], records)
    )
    assert all(np.array_equal(before[name], after[name]) for name in before) == is_frozen


def test_a_clipped_step_is_no_longer_than_the_rate_times_the_limit(records):
    one_step = {"batch_size": 400, "weight_decay": 0, "lr": 1, "clip": 0.01}
    before, after = (
        parameter_vector(trained(r, **one_step).weights()) for r in (records[:0], records)
    )
    assert np.linalg.norm(after - before) == pytest.approx(0.01, rel=1e-3)


def test_the_prior_keeps_a_skewed_client_from_favouring_its_commonest_class(records, digits):
    skewed = records[(records.labels == 0) | (np.arange(len(records)) % 8 == 0)]
    unseen = digits.part("validation").records
    plain, adjusted = (
        trained(skewed, prior=prior, epochs=2).probabilities(unseen)[:, 0].mean()
        for prior in (0, 1)
    )
    assert adjusted < 0.6 * plain


def test_adamw_learns(records):
    model = trained(records, optimizer="adamw", lr=0.003, epochs=6)
    assert np.mean(model.predict(records) == records.labels) > 0.8


@pytest.mark.parametrize(
    ("settings", "places"),
    [
        ({}, {(2, 1)}),
        ({"flips": "horizontal"}, {(2, 1), (2, 6)}),
        ({"flips": "both"}, {(2, 1), (2, 6), (5, 1), (5, 6)}),
        ({"shift": 1}, {(row, column) for row in (1, 2, 3) for column in (0, 1, 2)}),
    ],
)
def test_an_image_is_flipped_and_moved_only_as_asked(settings, places):
    images = np.zeros((200, 8, 8, 1), np.uint8)
    images[:, 2, 1] = 255
    moved = flipped_and_shifted(images, Training(**settings), np.random.default_rng(0))
    assert {(row, column) for _, row, column, _ in np.argwhere(moved).tolist()} == places
