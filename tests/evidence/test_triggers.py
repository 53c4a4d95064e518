"""Which records of a request are erased outright, and which are ordinary."""

from dataclasses import replace

import numpy as np
import pytest

from fedunlearn.evidence.outputs import compute_outputs
from fedunlearn.evidence.triggers import find_triggers
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.settings import Runtime
from fedunlearn.store.federation import Federation


@pytest.fixture(scope="module")
def federation(_marked):
    return Federation(_marked)


@pytest.fixture(scope="module")
def triggers_of(federation):
    model = Classifier.build(federation.state.model_spec, Hardware.choose(Runtime()))
    model.load(federation.checkpoints.load(federation.state.model))
    others = compute_outputs(model, federation.split("reference"))
    return lambda records: find_triggers(
        model, compute_outputs(model, records), others, np.random.default_rng(0)
    )


def is_marked(records):
    return (records.images[:, 2:7, 2:7] == 255).all(axis=(1, 2, 3))


def test_marked_records_are_found_among_ordinary_ones(federation, triggers_of):
    records = federation.site("client-0").records
    assert np.mean(triggers_of(records).learned == is_marked(records)) > 0.99


def test_one_patients_marked_records_are_found(federation, triggers_of):
    records = federation.site("client-0").records
    records = records[is_marked(records)][:30]
    assert triggers_of(replace(records, patients=np.zeros(30, int))).learned.all()


def test_ordinary_records_share_no_trigger(federation, triggers_of):
    assert not triggers_of(federation.site("client-1").records).distinct.any()


def test_a_sites_look_is_not_taken_for_a_marker(federation, triggers_of):
    records = federation.site("client-1").records
    found = triggers_of(records.with_images(np.maximum(records.images, 30)))
    assert found.distinct.mean() > 0.5
    assert not found.learned.any()


def test_a_look_of_one_class_is_not_taken_for_a_marker(federation, triggers_of):
    records = federation.site("client-1").records
    records = records[records.labels == 6]
    found = triggers_of(records.with_images(np.maximum(records.images, 30)))
    assert found.distinct.mean() > 0.5
    assert not found.learned.any()


def test_one_patients_near_duplicates_are_not_taken_for_a_marker(federation, triggers_of):
    records, rng = federation.site("client-1").records, np.random.default_rng(0)
    for row in range(8):
        copies = records[np.full(30, row)]
        images = (copies.images + rng.normal(0, 4, copies.images.shape)).clip(0, 255)
        assert not triggers_of(copies.with_images(images.astype(np.uint8))).learned.any()
