"""The few formulas that stand in for libraries which are slow to import."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from fedunlearn.evidence.metrics import classification_metrics
from fedunlearn.evidence.statistics import binom_sf, critical_value, hypergeom_sf


@given(st.integers(0, 60), st.integers(-2, 60), st.floats(0.01, 0.99))
def test_the_binomial_tail(trials, hits, probability):
    hits = min(hits, trials)
    assert binom_sf(hits, trials, probability) == pytest.approx(
        stats.binom.sf(hits - 1, trials, probability)
    )


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0, 1), st.floats(0, 1))
def test_fishers_tail(wanted, others, share, luck):
    drawn = round(share * (wanted + others))
    hits = round(luck * min(drawn, wanted))
    expected = stats.hypergeom.sf(hits - 1, wanted + others, wanted, drawn)
    assert hypergeom_sf(hits, drawn, wanted, wanted + others) == pytest.approx(expected)


def test_interval_widths():
    assert critical_value(0.01) == pytest.approx(stats.norm.isf(0.005))
    assert critical_value(0.01, 9) == pytest.approx(stats.t.isf(0.005, 9))


@given(st.integers(0, 999), st.integers(1, 60), st.sets(st.integers(0, 4), max_size=3))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_classification_metrics_are_scikit_learns_without_the_absent_classes(seed, count, absent):
    rng = np.random.default_rng(seed)
    labels, probabilities = rng.integers(5, size=count), rng.dirichlet([1] * 6, count).round(1)
    found = classification_metrics(labels, probabilities, absent)
    rows = ~np.isin(labels, list(absent))
    if not rows.any():
        assert (found.scalars, found.recall) == ({}, {})
        return
    labels, probabilities, classes = labels[rows], probabilities[rows], np.unique(labels[rows])
    predictions = probabilities.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions),
        "weighted_f1": metrics.f1_score(labels, predictions, average="weighted", zero_division=0),
        "majority_share": max(np.mean(labels == label) for label in classes),
    }
    if len(classes) > 1:
        aucs = [metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in classes]
        expected["auc"] = np.mean(aucs)
    recalls = metrics.recall_score(labels, predictions, labels=classes, average=None)
    assert found.scalars == pytest.approx(expected)
    assert found.recall == pytest.approx(dict(zip(classes, recalls, strict=True)))
