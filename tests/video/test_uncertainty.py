"""Simulated sets of videos, whose frames share a scene and so are far from independent."""

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.video.distances import frechet_distance
from wmeval_plugins.video.uncertainty import estimate_floor


class FeatureSimulator:
    def __init__(self, feature_count, frame_count):
        self.random, self.frame_count = np.random.default_rng(0), frame_count
        self.mix = (
            self.random.normal(size=(feature_count, feature_count)) / np.arange(1, feature_count + 1)[:, None] ** 0.6
        )

    def sample_scenes(self, count):
        return self.random.normal(size=(count, 1, len(self.mix)))

    def sample_videos(self, scenes, shift=0.0):
        noise = self.random.normal(size=(len(scenes), self.frame_count, len(self.mix)))
        return np.maximum((scenes + noise / 2) @ self.mix + shift, 0)


def summarize_features(metric, generated, real, paired=False):
    episodes = np.concatenate([np.arange(len(generated)), np.arange(len(real)) + (0 if paired else len(generated))])
    features = wm.Ragged(np.concatenate([*generated, *real]), np.array([len(v) for v in (*generated, *real)]))
    parts = np.repeat(["", "reference"], [len(generated), len(real)])
    return next(iter(metric.summarize(wm.Rows({"features": features}, episodes, episodes, parts)).values()))


@pytest.mark.parametrize("name", ["fid", "kernel_distance"])
@pytest.mark.parametrize(
    ("feature_count", "frame_count", "video_counts", "shift", "paired"),
    [
        (64, 4, (10, 10), 0, False),
        (64, 1, (30, 30), 1, False),
        (64, 2, (12, 40), 0.3, False),
        (8, 4, (60, 60), 0.5, False),
        (8, 4, (60, 60), 0.2, True),
    ],
)
def test_interval_covers_expected_score(monkeypatch, name, feature_count, frame_count, video_counts, shift, paired):
    monkeypatch.setattr("wmeval_plugins.video.set_metrics.estimate_floor", lambda *_: None)  # slow, and not under test
    simulator, metric, scores = FeatureSimulator(feature_count, frame_count), wm.metric(name), []
    for _ in range(200):
        generated, real = map(simulator.sample_scenes, video_counts)
        scores.append(
            summarize_features(
                metric,
                simulator.sample_videos(real if paired else generated, shift),
                simulator.sample_videos(real),
                paired,
            )
        )
    values, (low, high) = np.array([score.value for score in scores]), np.array([s.interval for s in scores]).T
    assert np.mean((low <= values.mean()) & (values.mean() <= high)) >= 0.91  # 95%, less the error of 200 trials
    assert np.mean(high - low) < 2.6 * 3.92 * values.std()
    if name == "kernel_distance" and not shift:
        assert abs(values.mean()) < 3 * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize(
    ("feature_count", "frame_count", "video_counts"), [(64, 1, (30, 30)), (64, 2, (12, 40)), (16, 4, (80, 80))]
)
def test_floor_estimates_distance_of_independent_real_set(feature_count, frame_count, video_counts):
    simulator = FeatureSimulator(feature_count, frame_count)

    def sample_sets():
        return [simulator.sample_videos(simulator.sample_scenes(count)) for count in video_counts]

    expected = np.mean([frechet_distance(*map(np.concatenate, sample_sets())) for _ in range(100)])
    floors = [estimate_floor(list(sample_sets()[1]), [frame_count] * video_counts[0]) for _ in range(20)]
    assert np.mean(floors) == pytest.approx(expected, rel=0.15)


def test_small_sets_have_no_interval_or_floor():
    simulator = FeatureSimulator(8, 4)
    generated, real = (
        simulator.sample_videos(simulator.sample_scenes(9)),
        simulator.sample_videos(simulator.sample_scenes(5)),
    )
    score = summarize_features(wm.metric("fid"), generated, real)
    assert score.value == frechet_distance(np.concatenate(generated), np.concatenate(real))
    assert score.interval is None and "10 videos" in score.reason
    assert estimate_floor(list(real), [4] * 9) is None
    assert estimate_floor([np.ones((4, 8))] * 12, [4] * 12) == 0
