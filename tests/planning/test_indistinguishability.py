"""The classifier two-sample test."""

from statistics import NormalDist

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving import synthetic
from wmeval_plugins.driving.planning.indistinguishability import compute_features, run_two_sample_test

NAME = "expert_indistinguishability"


def evaluate_planner(model, scene_count=10):
    scenes = synthetic.build_demo_scenes(5 * scene_count)[1::5]  # the turns, whose speed always changes
    return wm.evaluate(wm.recipe("trajectory", data=scenes, metrics=[NAME]), model)


def test_recordings_are_indistinguishable_from_themselves():
    result = evaluate_planner("log-replay")
    assert (result[NAME].value, result[f"{NAME}/p_value"].value) == (50, 1)


def test_constant_velocity_is_distinguishable():
    result = evaluate_planner("constant-velocity")
    assert result[NAME].value > 90
    assert result[f"{NAME}/p_value"].value < 0.01


def test_single_log_is_undefined():
    score = evaluate_planner("constant-velocity", 1)[NAME]
    assert score.value is None
    assert "at least 2 logs" in score.reason


def test_features_of_constant_acceleration():
    times = np.arange(7) / 2
    path = (4 * times + times**2)[:, None] * [0.6, 0.8] + [5e5, 4e6]
    speeds = 4 + 2 * times[1:]
    expected = [[7.5, 2, 0], [speeds.std().round(2), 0, 0], [5, 2, 0], [10, 2, 0], [5, 2, 0], [10, 2, 0]]
    np.testing.assert_allclose(compute_features(path, times), np.ravel(expected))
    path[0] = np.nan
    np.testing.assert_allclose(compute_features(path, times), np.ravel(expected))


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_accuracy_approaches_bayes_accuracy_of_shifted_gaussians(shift):
    features = np.random.default_rng(0).normal(size=(2, 3000, 3))
    features[0, :, 0] += shift
    accuracy, _ = run_two_sample_test(features, np.arange(3000) // 100, 5)
    assert accuracy == pytest.approx(NormalDist().cdf(shift / 2), abs=0.02)


def test_difference_in_spread_is_detected():
    features = np.random.default_rng(0).normal(size=(2, 500, 1)) * np.array([1, 5])[:, None, None]
    assert run_two_sample_test(features, np.arange(500) // 25, 5)[0] > 0.75


def test_false_positive_rate_with_correlated_samples():
    # All samples of a log are equal, so a split by sample would classify them from memory.
    rng, logs = np.random.default_rng(0), np.arange(60) // 5
    outcomes = np.array([run_two_sample_test(rng.normal(size=(2, 12, 4))[:, logs], logs, 5) for _ in range(100)])
    assert outcomes[:, 0].mean() == pytest.approx(0.5, abs=0.04)
    assert (outcomes[:, 1] <= 0.05).mean() <= 0.1
