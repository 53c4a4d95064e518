"""The few formulas that stand in for libraries which are slow to import."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score

from fedunlearn.evidence.statistics import binom_sf, critical_value, hypergeom_sf
from fedunlearn.federation.evaluation import weighted_f1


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


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=1))
def test_weighted_f1(pairs):
    truth, predicted = np.array(pairs).T
    expected = f1_score(truth, predicted, average="weighted", zero_division=0)
    assert weighted_f1(truth, predicted) == pytest.approx(expected)
