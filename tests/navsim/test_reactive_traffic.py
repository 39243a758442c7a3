"""Reactive traffic and the two-stage weights, against closed forms."""

import numpy as np
import pytest
import shapely

import wmeval_sdk as wm
from tests.navsim.two_stage_files import write_two_stage_cache
from wmeval_plugins.driving.navsim.two_stage.maps import LaneMap, project_to_utm
from wmeval_plugins.driving.navsim.two_stage.scoring import compute_weights
from wmeval_plugins.driving.navsim.two_stage.traffic import place_vehicles, simulate_traffic

ROAD = LaneMap(
    polygons=np.array([shapely.box(0, -2, 201, 2)]),
    baselines=np.array([shapely.LineString([(x, 0) for x in range(202)])]),
    speed_limits=np.array([8.0]),
    is_connector=np.array([False]),
    intersections=np.empty(0, object),
)


def simulate(scenes, ego):
    vehicles = [np.array(states, np.float64).reshape(-1, 4) for states in scenes]
    placements = [place_vehicles(v, np.tile([4.0, 2.0], (len(v), 1)), np.array(ego[:3]), ROAD) for v in vehicles]
    return simulate_traffic(placements, np.tile(ego, (len(scenes), 41, 1)))


def test_vehicle_without_leader_follows_idm_toward_end_of_lane():
    x, speed, expected = 10.0, 3.0, []
    for _ in range(40):
        acceleration = 1 - (speed / 8) ** 4 - ((1 + 1.5 * speed + speed**2 / 8**0.5) / (200 - x - 2)) ** 2
        x, speed = x + 0.1 * speed, speed + 0.1 * acceleration
        expected.append([x, 0, 0, speed])
    (states,) = simulate([[[10, 0.5, 0.1, 3]]], ego=[0.0, 30, 0, 0])
    np.testing.assert_allclose(states[0], [[10, 0.5, 0.1, 3], *expected], atol=1e-9)


def test_vehicle_brakes_for_ego_and_only_parked_vehicles_stay_off_road():
    (states,) = simulate([[[10, 0, 0, 5], [10, 9, 0, 0], [20, 9, 0, 2]]], ego=[28.0, 0, 0, 0])
    assert states[0, -1, 0] + 2 < 28 - 5.176 / 2 and states[0, -1, 3] < 2
    assert (states[1] == [10, 9, 0, 0]).all() and np.isnan(states[2, 1:]).all()


def test_batched_scenes_equal_single_scenes():
    random = np.random.default_rng(0)
    scenes = [random.uniform([0, -3, -0.2, 0], [190, 3, 0.2, 9], (count, 4)) for count in (7, 0, 12, 1)]
    for scene, batched in zip(scenes, simulate(scenes, [90.0, 0, 0, 4]), strict=True):
        np.testing.assert_allclose(batched, simulate([scene], [90.0, 0, 0, 4])[0], atol=1e-9)


def test_weights_are_gaussian_near_plan_and_uniform_far_from_it():
    starts = np.array([[[0.0, 0], [2, 0]], [[0.4, 0], [3, 0]]])
    near = 1 / (1 + np.exp(-0.8))
    assert compute_weights(np.zeros((2, 2)), starts) == pytest.approx(np.array([[near, 0.5], [1 - near, 0.5]]))


def test_utm_projection_gives_length_of_quarter_meridian():
    assert project_to_utm(np.array([[-69.0, 89.9999]]), 32619)[0] == pytest.approx(
        [5e5, 0.9996 * (10001965.729 - 11.169)], abs=0.2
    )


@pytest.mark.parametrize("agent_count", [0, 12])
def test_recipe_multiplies_stages_of_each_original_scene(tmp_path, agent_count):
    options, plans = write_two_stage_cache(tmp_path, [2], agent_count)
    predictions = {"ids": list(plans), "trajectories": np.array(list(plans.values()))}
    scores = wm.evaluate(wm.recipe("navsim-two-stage", options=options), predictions=predictions).scalars()
    assert scores["epdms/combined"] <= min(scores["epdms/stage_one"], scores["epdms/stage_two"])
    if not agent_count:  # the plans keep their lane at a constant speed, and the reference accelerates to 10% above it
        assert 100 / 1.1 < scores["epdms/ego_progress_stage_two"] < 100
        assert scores["epdms/stage_two"] == pytest.approx((5 * scores["epdms/ego_progress_stage_two"] + 1100) / 16)
