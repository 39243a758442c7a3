"""Boxes, collisions, frames, derivatives and DTW, against shapely, SciPy and closed forms."""

import subprocess
import sys

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from wmeval_plugins.driving import motion
from wmeval_plugins.driving.planning.behaviour import compute_kinematic_embedding
from wmeval_plugins.driving.planning.collisions import exact_collisions, raster_collisions
from wmeval_plugins.driving.planning.displacement import argoverse_scores, displacement_errors, nuscenes_scores
from wmeval_plugins.driving.planning.warping import dtw
from wmeval_sdk import scenes

NAN = np.nan
TIMES = np.arange(61) / 10
seeds = st.integers(0, 2**32 - 1)


def make_polygons(pose, size):
    return shapely.polygons(scenes.box_corners(pose, size))


def make_circular_path(speed, radius, times=TIMES):
    angle = speed / radius * times
    return np.stack([radius * np.sin(angle), radius * (1 - np.cos(angle))], -1)


def make_straight_path(distance):
    return np.stack([distance, 0 * distance], -1)


def test_box_corners_run_counterclockwise_from_front_left():
    corners = scenes.box_corners(np.array([10, 20, np.pi / 2]), np.array([4, 2]))
    assert_allclose(corners, [[9, 22], [9, 18], [11, 18], [11, 22]])


@given(seeds)
def test_box_functions_match_shapely(seed):
    random = np.random.default_rng(seed)
    a, b = random.uniform(-4, 4, (6, 1, 3)), random.uniform(-4, 4, (7, 3))
    a_size, b_size = random.uniform(0.1, 6, (6, 1, 2)), random.uniform(0.1, 6, (7, 2))
    first, second, pair = make_polygons(a, a_size), make_polygons(b, b_size), (a, a_size, b, b_size)
    intersection_area = shapely.area(shapely.intersection(first, second))
    assert_array_equal(scenes.boxes_overlap(*pair), shapely.intersects(first, second))
    assert_allclose(scenes.box_distance(*pair), shapely.distance(first, second), atol=1e-9)
    assert_allclose(scenes.iou_bev(*pair), intersection_area / shapely.area(shapely.union(first, second)), atol=1e-9)


def test_tensor_inputs_match_array_inputs():
    import torch

    arrays = [np.random.default_rng(seed).uniform(0.5, 5, (50, 3 - seed % 2)) for seed in range(4)]
    arrays[0][0] = NAN
    tensors = list(map(torch.from_numpy, arrays))
    assert_array_equal(scenes.boxes_overlap(*tensors).numpy(), scenes.boxes_overlap(*arrays))
    assert_allclose(scenes.box_corners(*tensors[:2]).numpy(), scenes.box_corners(*arrays[:2]))
    assert not scenes.boxes_overlap(*arrays)[0]
    assert_allclose(displacement_errors(torch.ones(1, 1, 1, 2, requires_grad=True), torch.zeros(1, 1, 2)), 2**0.5)


def test_recipes_do_not_import_torch():
    code = (
        "import sys, wmeval_sdk as wm; from wmeval_plugins.driving.examples import bend\n"
        "for name in 'trajectory', 'nuscenes-planning', 'long-horizon-planning':\n"
        "    wm.evaluate(wm.recipe(name, data=bend()), 'constant-velocity')\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(seeds)
def test_exact_collisions_agree_with_shapely(seed):
    random = np.random.default_rng(seed)
    ego, poses, sizes = (
        random.uniform(-9, 9, (4, 3, 3)),
        random.uniform(-9, 9, (4, 5, 3, 3)),
        random.uniform(1, 9, (4, 5, 2)),
    )
    expected = shapely.intersects(
        make_polygons(ego, np.array([4, 2]))[:, None], make_polygons(poses, sizes[:, :, None])
    )
    is_absent = random.random(expected.shape) < 0.3
    poses[is_absent] = NAN
    assert_array_equal(exact_collisions(ego, [4, 2], poses, sizes), (expected & ~is_absent).any(1))


def test_raster_dilates_boxes_and_clamps_far_waypoints():
    def collides(waypoint, centre):
        return raster_collisions([[waypoint]], [[[[*centre, np.pi / 2]]]], [[[4, 2]]], "uniad")[0, 0]

    # The ego's last column is 101. A box at x = 1.7 starts at round(101.4), and one at 1.8 at round(101.6).
    assert collides([0, 10], [1.7, 10])
    assert not collides([0, 10], [1.8, 10])
    assert collides([0, 80], [0, 49])


@given(seeds)
def test_from_frame_inverts_to_frame(seed):
    poses, origin = np.random.default_rng(seed).uniform(-3, 3, (2, 5, 4))
    assert_allclose(motion.from_frame(motion.to_frame(poses, origin), origin), poses, atol=1e-12)


def test_to_frame_has_x_forward_and_y_left():
    assert_allclose(motion.to_frame(np.array([0.0, 3, np.pi]), np.array([1, 1, np.pi / 2])), [2, 1, np.pi / 2])


def test_resampling_neither_extrapolates_nor_bridges_gaps():
    path = np.array([[0, 0, 3.0], [2, 4, -3.0], [NAN] * 3, [6, 0, 0]])
    resampled = motion.resample(path, np.arange(4.0), np.array([-0.1, 0, 0.5, 1 + 1e-9, 1.5, 3, 3.1]))
    assert_allclose(resampled[:, 1], [NAN, 0, 2, 4, NAN, 0, NAN])
    assert resampled[2, 2] == pytest.approx(np.pi)


def test_derived_state_is_independent_of_later_steps():
    path = make_circular_path(10, 30)
    states = motion.to_states(path, TIMES)
    assert_array_equal(states[:20], motion.to_states(path[:20], TIMES[:20]))
    assert np.isnan(states[0, 2:]).all()
    assert_allclose(states[1:, 3], 10, rtol=1e-3)
    assert_allclose(motion.to_states(np.array([[0, 0, 0], [-1, 0, 0]]), np.array([0, 0.5]))[1, 3], -2)


def test_derived_yaw_persists_at_low_speed_and_through_gaps():
    paths = np.array([[[0, 0], [0, 1], [0, 0.9], [NAN, NAN], [5, 5], [4, 5]], [[0, 0]] * 6])
    states = motion.to_states(paths, np.arange(6.0))
    assert_allclose(states[0, :, 2], [NAN, np.pi / 2, np.pi / 2, NAN, np.pi / 2, np.pi])
    assert_allclose(states[0, :, 3], [NAN, 1, 0.1, NAN, NAN, 1])
    assert np.isnan(states[1, :, 2]).all()  # no yaw carries over from the previous path


def test_with_yaw_follows_travel_and_persists_through_stop():
    path = np.array([[0, 0], [0, 1], [0, 2], [0.01, 2], [0, 2], [0.02, 2.01]])
    assert_allclose(motion.infer_yaw(path, np.arange(6) / 2)[:, 2], np.pi / 2, atol=0.02)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives_are_savitzky_golay(order):
    from scipy.signal import savgol_filter

    values = np.random.default_rng(0).normal(size=(3, len(TIMES)))
    expected = savgol_filter(values, 15, 3, deriv=order, delta=0.1)
    assert_allclose(motion.compute_derivative(values, TIMES, order), expected, atol=1e-8)


def test_derivatives_of_a_cubic_are_exact_at_uneven_times_and_around_gaps():
    times = np.sort(np.random.default_rng(0).uniform(0, 5, 30))
    values = np.tile(4e6 + times**3, (3, 1))
    values[1, 10:13] = values[2, 2:] = NAN
    expected = np.where(np.isnan(values), NAN, 6 * times)
    expected[2] = NAN
    assert_allclose(motion.compute_derivative(values, times, 2), expected, atol=1e-5)


def test_kinematics_of_a_circle():
    signals = motion.compute_kinematics(make_circular_path(10, 12), TIMES)  # turns past pi
    expected = {"speed": 10, "lateral_acceleration": 100 / 12, "jerk": 1000 / 144, "yaw_rate": 10 / 12}
    for name, value in expected.items():
        assert_allclose(getattr(signals, name)[8:-8], value, rtol=0.04, err_msg=name)
    for name in ("longitudinal_acceleration", "longitudinal_jerk", "magnitude_jerk", "yaw_acceleration"):
        assert_allclose(getattr(signals, name)[16:-16], 0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (make_straight_path(2.3 / 2 * TIMES**2), (1, 1, 1)),
        (make_straight_path(2.9 / 2 * TIMES**2), (1, 1, 0)),
        (make_straight_path(30 * TIMES - 3.5 / 2 * TIMES**2), (0, 1, 1)),
        (make_circular_path(20, 100), (0, 0, 1)),
        (make_straight_path(10 * TIMES + 0.2 * np.sin(3.4 * TIMES)), (0, 0, 0)),
    ],
)
def test_comfort_under_each_set_of_bounds(path, expected):
    assert tuple(motion.comfortable(path, TIMES, bounds) for bounds in motion.COMFORT_BOUNDS) == expected


def test_comfort_tolerates_noise_and_requires_four_points():
    noisy = make_straight_path(10 * TIMES) + np.random.default_rng(0).normal(0, 0.01, (len(TIMES), 2))
    assert np.abs(np.diff(noisy, 3, axis=0)).max() / 0.1**3 > 50
    assert motion.comfortable(noisy, TIMES) == 1
    assert np.isnan(motion.comfortable(noisy[:3], TIMES[:3]))


def test_kinematic_cosine_matches_closed_form():
    a, b, stationary = compute_kinematic_embedding(
        np.stack([make_straight_path(speed * TIMES) for speed in (10, 12, 0)]), TIMES
    )
    assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) == pytest.approx((np.exp(-0.5) + 2) / 3, abs=1e-6)
    assert np.linalg.norm(stationary) > 1


def compute_reference_dtw(a, b, window):
    n, m = len(a), len(b)
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i, j in np.ndindex(n, m):
        if -window - max(0, n - m) <= j - i <= window + max(0, m - n):
            table[i + 1, j + 1] = ((a[i] - b[j]) ** 2).sum() + min(table[i, j], table[i, j + 1], table[i + 1, j])
    return table[n, m] / max(n, m)


@pytest.mark.parametrize("window", [0, 1, 3, 20])
@given(seeds, st.integers(1, 12), st.integers(1, 12))
def test_dtw_matches_recurrence(window, seed, n, m):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(3, n, 2)), random.normal(size=(3, m, 2))
    assert_allclose(dtw(a, b, window=window), [compute_reference_dtw(*pair, window) for pair in zip(a, b, strict=True)])
    assert dtw(a[:1], a[:1], window=window) == 0


def test_dtw_drops_missing_steps():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 6, 2))
    b[1, 2], b[2] = NAN, NAN
    assert_allclose(
        dtw(a, b), [compute_reference_dtw(a[0], b[0], 10), compute_reference_dtw(a[1], np.delete(b[1], 2, 0), 10), NAN]
    )


def test_argoverse_and_nuscenes_select_different_modes():
    errors = np.array([[[0, 0, 3.0], [4, 4, 2.0], [0, 0, 0]]])
    probabilities = [[0.5, 0.4, 0.1]]
    argoverse, nuscenes = argoverse_scores(errors, probabilities, top=2), nuscenes_scores(errors, probabilities, top=2)
    assert_allclose(list(argoverse.values()), [[10 / 3], [2], [0], [10 / 3 + 0.36], [2.36]])
    assert_allclose(list(nuscenes.values()), [[1], [2], [1]])
    assert nuscenes_scores(errors, top=1)["min_fde"] == argoverse_scores(errors, [[0.3] * 3], top=1)["min_fde"] == 3
    assert nuscenes_scores(errors, [[0.3] * 3], top=1)["min_fde"] == 0
