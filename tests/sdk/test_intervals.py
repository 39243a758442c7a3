import math

import numpy as np
import pytest
import scipy.stats

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, error
from wmeval_plugins.forecasting.metrics import mean_iou
from wmeval_sdk.results import intervals
from wmeval_sdk.results.scores import score_rows


@wm.mean_metric(better="neither")
def level(truth):
    return truth


def compute_score(metric, values):
    """Score values (episodes, samples) with the engine's reduction only."""
    episodes = np.repeat(np.arange(len(values)), values.shape[1])
    rows = wm.Rows({"": values.ravel()}, np.arange(values.size), episodes, np.full(values.size, ""))
    return score_rows({"m": metric}, {"m": rows}, len(values))[0]["m"]


@pytest.mark.parametrize("episodes", [10, 40])
def test_interval_has_nominal_coverage_with_correlated_samples(episodes):
    random, trial_count, metric = np.random.default_rng(episodes), 800, level()
    scores = [
        compute_score(metric, random.normal(size=(episodes, 1)) + 0.2 * random.normal(size=(episodes, 8)))
        for _ in range(trial_count)
    ]
    covered = np.mean([score.low <= 0 <= score.high for score in scores])
    assert abs(covered - 0.95) < 3 * math.sqrt(0.95 * 0.05 / trial_count)


def test_interval_matches_normal_approximation_for_many_episodes():
    values = np.random.default_rng(0).normal(size=(5 * intervals.MAX_BLOCK_COUNT, 1))
    actual = compute_score(level(), values)
    assert (actual.high - actual.low) / 2 == pytest.approx(1.96 * values.std() / math.sqrt(len(values)), rel=0.1)


@pytest.mark.parametrize("episodes", [10, 30, 500])
def test_tail_probability_matches_student_t(episodes):
    t = scipy.stats.t.ppf(0.975, episodes - 1) * math.sqrt(episodes / (episodes - 1))
    assert intervals._compute_tail_probability(episodes) == pytest.approx(scipy.stats.norm.sf(t), rel=0.01)


def test_interval_is_null_for_few_episodes_or_zero_variance():
    small_sample = compute_score(level(), np.random.default_rng(0).normal(size=(9, 100)))
    assert (small_sample.low, small_sample.reason) == (None, "an interval needs 10 episodes, and this score has 9")
    assert compute_score(level(), np.zeros((50, 2))).low is None


def test_non_additive_metric_with_resample_matches_additive_interval():
    class SlowMean(wm.Metric):
        resample = True

        def summarize(self, rows):
            return {"": rows[""].mean()}

    values = np.random.default_rng(0).normal(size=(12, 3))
    slow, fast = compute_score(SlowMean(), values), compute_score(level(), values)
    assert (slow.low, slow.high) == pytest.approx((fast.low, fast.high))


def test_paired_interval_has_nominal_coverage_and_is_narrower():
    covered, trial_count = 0, 120
    for draw in range(trial_count):
        recipe = wm.Recipe(
            dataset=Numbers(episodes_count=15, draw=draw), task=Guessing(unit=99), metrics=[error], seed=draw
        )
        noisy, other = (wm.evaluate(recipe, Guesser(noise=noise)) for noise in (0.05, -0.05))
        change = wm.compare(noisy, other)["error"]
        covered += change.low <= 0 <= change.high
        assert change.high - change.low < (noisy["error"].high - noisy["error"].low) / 3
    assert covered / trial_count > 0.95 - 3 * math.sqrt(0.95 * 0.05 / trial_count)


def assert_coverage(bounds, true_value, min_reported_fraction):
    reported = [pair for pair in bounds if isinstance(pair, tuple) and None not in pair]
    assert len(reported) >= min_reported_fraction * len(bounds)
    assert np.mean([low <= true_value <= high for low, high in reported]) >= 0.92


def draw_rare_events(random, size, rate):
    return (random.random(size) < rate) * random.exponential(size=size)


@pytest.mark.parametrize(
    ("episode_count", "true_mean", "draw"),
    [
        (150, 0.03, lambda random, size: draw_rare_events(random, size, 0.03)),
        (30, -0.2, lambda random, size: -draw_rare_events(random, size, 0.2)),
        (50, 0.05, lambda random, size: random.random(size) < 0.05),
        (10, 1, lambda random, size: random.exponential(size=size)),
        (30, math.exp(0.5), lambda random, size: random.lognormal(size=size)),
        (30, 0.15, lambda random, size: draw_rare_events(random, size, 0.2) - draw_rare_events(random, size, 0.05)),
    ],
    ids=["rare", "rare-negative", "rare-binary", "exponential", "lognormal", "paired-rare"],
)
def test_interval_covers_mean_of_skewed_distribution(episode_count, true_mean, draw):
    values = draw(np.random.default_rng(0), (1000, episode_count)).astype(float)
    resampled = values @ intervals.generate_resampling_weights(episode_count).T / episode_count
    bounds = [intervals.compute_interval(*pair, episode_count) for pair in zip(values.mean(1), resampled, strict=True)]
    assert_coverage(bounds, true_mean, 0.9)


@pytest.mark.parametrize("episode_count", [10, 30])
def test_interval_covers_mean_with_unequal_episode_sizes(episode_count):
    random, bounds = np.random.default_rng(0), []
    for _ in range(400):
        episodes = np.repeat(np.arange(episode_count), np.ceil(random.lognormal(1, 1.2, episode_count)).astype(int))
        values = random.exponential(size=episode_count)[episodes]
        rows = wm.Rows({"": values}, np.arange(len(values)), episodes, np.full(len(values), ""))
        result = score_rows({"m": level()}, {"m": rows}, episode_count)[0]["m"]
        bounds.append((result.low, result.high))
    assert_coverage(bounds, 1, 1)


def draw_class_counts(random, video_count, class_count, classes_per_video, spread):
    """(videos, 3, classes) Each video has a few of many classes. False positives also occur where a class is absent."""
    frequency = 1 / np.arange(1, class_count + 1)
    frequency = np.minimum(classes_per_video * frequency / frequency.sum(), 0.9)
    recall, shape = np.linspace(0.8, 0.2, class_count), (video_count, class_count)
    labelled, confused = ((random.random(shape) < k * frequency) * random.lognormal(0, spread, shape) for k in (1, 2))
    correct = labelled * random.beta(2 * recall, 2 - 2 * recall, shape)
    return np.stack([correct, labelled, correct + confused * (1 - recall) / 3], axis=1)


@pytest.mark.parametrize("spread", [0.6, 1.2])
def test_interval_covers_miou_with_rare_classes_at_vspw_size(spread):
    random, weights = np.random.default_rng(0), intervals.generate_resampling_weights(343).astype(np.float32)
    population, bounds = draw_class_counts(random, 20_000, 124, 9, spread).astype(np.float32), []
    for counts in (random.choice(population, 343) for _ in range(100)):
        resampled = mean_iou(np.tensordot(weights, counts, 1), "labelled")
        bounds.append(intervals.compute_interval(float(mean_iou(counts.sum(0), "labelled")), resampled, 343))
    assert_coverage(bounds, mean_iou(population.sum(0, float), "labelled"), 1)


@pytest.mark.parametrize("rule", ["labelled", "union"])
def test_score_rows_covers_miou_with_classes_in_few_episodes(rule):
    random, indices, bounds = np.random.default_rng(0), np.arange(100), []
    population = draw_class_counts(random, 50_000, 19, 2, 1.2)
    metric = type("MeanIou", (wm.Metric,), {"pool": lambda _, totals: mean_iou(totals.sums[""], rule)})()
    for _ in range(300):
        rows = wm.Rows({"": random.choice(population, 100)}, indices, indices, np.full(100, ""))
        result = score_rows({"m": metric}, {"m": rows}, 100)[0]["m"]
        bounds.append((result.low, result.high))
    assert_coverage(bounds, mean_iou(population.sum(0), rule), 1)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_interval_scales_with_extreme_values(scale):
    values = np.random.default_rng(0).exponential(size=(20, 1))
    expected, actual = compute_score(level(), values), compute_score(level(), scale * values)
    assert (actual.low / scale, actual.high / scale) == pytest.approx((expected.low, expected.high))


def test_interval_is_null_if_resamples_are_undefined():
    assert "undefined on most resamples" in intervals.compute_interval(
        1.0, np.full(intervals.RESAMPLE_COUNT, np.nan), 20
    )
