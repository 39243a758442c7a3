import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from tests.intuitive_physics.helpers import score_curves
from wmeval_plugins.forecasting.intuitive_physics.metrics import compute_absolute_accuracy, compute_auroc
from wmeval_sdk.testing import check_metric

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=20).map(np.array)


def build_curves(rows):
    """Return curves of one window for each row of surprises at the context lengths 2 and 4."""
    return [
        {"2": np.array([a]), "4": np.array([b]), "minimum": np.array([min(a, b)])} for a, b in np.array(rows, float)
    ]


@given(SCORES, SCORES)
def test_auroc_equals_mann_whitney_statistic(possible, impossible):
    statistic = mannwhitneyu(impossible, possible, method="exact").statistic
    assert compute_auroc(possible, impossible) == pytest.approx(statistic / len(possible) / len(impossible))


def test_absolute_accuracy_needs_ten_pairs():
    assert compute_absolute_accuracy(np.arange(10), np.arange(10) + 5) == 100 * (9 + 5) / 20
    assert np.isnan(compute_absolute_accuracy(np.arange(9), np.arange(9) + 5))


def test_relative_accuracy_separates_fixed_pooled_and_selected():
    impossible = build_curves([(2, 0), (2, 0), (2, 2), (1, 2)])
    result = score_curves("relative_accuracy", build_curves([(1, 1)] * 4), impossible, ["a", "a", "a", "b"])
    expected = {
        "": 100 / 6, "/property/a": 100 / 3, "/property/b": 0, "/pooled": 25, "/selected_on_test": 100,
        "/context/2": 50, "/context/4": 200 / 3,
    }  # fmt: skip
    assert {key: result[f"relative_accuracy{key}"].value for key in expected} == pytest.approx(expected)
    assert result.by("property")["a"]["relative_accuracy"].value == pytest.approx(100 / 3)


@pytest.mark.parametrize("metric", ["relative_accuracy", "absolute_accuracy", "surprise_auroc"])
def test_scores_have_intervals_overall_and_by_property(metric):
    surprises = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 60, 2))
    result = score_curves(metric, *map(build_curves, surprises), ["a", "b"] * 30)
    for key in (metric, f"{metric}/property/a", f"{metric}/context/2"):
        assert result[key].low < result[key].value < result[key].high
    assert result[metric].value == pytest.approx(np.mean([result[f"{metric}/property/{name}"].value for name in "ab"]))


@pytest.mark.parametrize("metric", ["relative_accuracy", "surprise_auroc", "surprise"])
def test_metric_passes_contract_check(metric):
    check_metric(metric)
