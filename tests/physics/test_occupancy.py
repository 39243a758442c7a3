import numpy as np
import pytest

from tests.physics.scenes import make_car
from tests.physics.test_collisions import evaluate_collisions, get_merging_cars
from wmeval_plugins.video.physics.detections import Detections
from wmeval_plugins.video.physics.occupancy import build_motions, iterate_swept_overlaps, track_cuboids


def build_detections(frames):
    return Detections.from_frames([{"cuboids": np.reshape(cuboids, (-1, 7))} for cuboids in frames])


def make_oncoming_cars(lateral_offset=0):
    """Return 8 frames of two cars at 5 m a frame, whose centres meet half way between frames 3 and 4."""
    return [[make_car(0, 5 * frame - 17.5), make_car(lateral_offset, 17.5 - 5 * frame)] for frame in range(8)]


def get_scores(result):
    return [result[f"collision_rate{key}"].value for key in ("", "/occupancy", "/pass_throughs")]


def test_pass_through_between_frames_is_violation(tmp_path):
    result = evaluate_collisions(tmp_path, make_oncoming_cars(0.38))
    assert get_scores(result) == [0, 12.5, 1]
    (record,) = result.records
    assert (record["event"], record["first_frame"], record["last_frame"]) == ("pass_through", 3, 4)
    assert record["overlap"] == pytest.approx(1 - 0.38 / 1.9)


def test_adjacent_lanes_and_excused_classes_are_not_violations(tmp_path):
    assert get_scores(evaluate_collisions(tmp_path, make_oncoming_cars(2))) == [0, 0, 0]
    assert get_scores(evaluate_collisions(tmp_path, make_oncoming_cars(), excused=("object+object",))) == [0, 0, 0]


def test_observed_collision_is_not_pass_through(tmp_path):
    assert get_scores(evaluate_collisions(tmp_path, list(map(get_merging_cars, range(10))))) == [70, 70, 0]


def test_same_position_at_different_times_is_not_violation(tmp_path):
    frames = [[make_car(0, 10 * frame), make_car(0, 10 * frame + 35)] for frame in range(8)]
    assert get_scores(evaluate_collisions(tmp_path, frames)) == [0, 0, 0]


def test_pass_through_during_missed_detection_is_violation(tmp_path):
    frames = [[make_car(0, 0)] + [make_car(0, 4 * frame - 16)] * (frame != 4) for frame in range(9)]
    result = evaluate_collisions(tmp_path, frames)
    assert get_scores(result) == pytest.approx([0, 100 * 2 / 9, 1])
    assert [(record["first_frame"], record["last_frame"]) for record in result.records] == [(3, 5)]


def test_unconfirmed_jump_is_not_linked():
    frames = [[make_car(0, -5)]] + [[make_car(0, 5)]] * 3
    assert track_cuboids(build_detections(frames)).tolist() == [0, 1, 1, 1]


def test_flipped_yaw_does_not_rotate_box():
    frames = [[make_car(0, 0, yaw=np.pi * frame), make_car(0, 2, yaw=0)] for frame in range(3)]
    detections = build_detections(frames)
    motions = build_motions(detections, track_cuboids(detections))
    assert len(motions.frames) == 4
    assert not any(len(pairs) for pairs, _, _ in iterate_swept_overlaps(motions, "smaller"))


@pytest.mark.parametrize("seed", range(5))
def test_tracker_recovers_identities_of_shuffled_traffic(seed):
    random = np.random.default_rng(seed)
    speeds, lanes = random.uniform(-8, 8, 6), 30 * np.arange(6)
    identities = random.permuted(np.tile(np.arange(6), (12, 1)), axis=1)
    frames = [
        [make_car(lanes[index], speeds[index] * frame + random.normal(0, 0.1)) for index in indices]
        for frame, indices in enumerate(identities)
    ]
    assert (identities[0][track_cuboids(build_detections(frames))] == identities.ravel()).all()
