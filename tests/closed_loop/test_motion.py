import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import wmeval_sdk as wm
from tests.rules.cases import UNCONTROLLED_ROAD, build_scene, simulate_car
from wmeval_adapters.simulation.idm import Idm
from wmeval_plugins.driving import synthetic
from wmeval_plugins.driving.closed_loop.collisions import find_first_collisions
from wmeval_plugins.driving.closed_loop.controller import compute_pursuit_action
from wmeval_sdk.scenes import box_corners


def make_action(acceleration, steering, dt):
    return wm.Action(
        acceleration=np.array([acceleration]), steering=np.array([steering]), wheelbase=np.array([2.7]), dt=dt
    )


@given(st.floats(-3, 3), st.floats(-0.5, 0.5), st.floats(4, 30))
def test_bicycle_matches_ode_solution(acceleration, steering, speed):
    slip = np.arctan(np.tan(steering) / 2)

    def compute_derivatives(_, state):
        yaw, v = state[2:]
        return v * np.cos(yaw + slip), v * np.sin(yaw + slip), v * np.sin(slip) / 1.35, acceleration

    start = np.array([3.0, -2.0, 0.4, speed])
    expected = solve_ivp(compute_derivatives, (0, 1), start, rtol=1e-10, atol=1e-10).y[:, -1]
    np.testing.assert_allclose(make_action(acceleration, steering, 1.0).applied_to(start[None])[0], expected, atol=1e-6)


def test_bicycle_braking_stops_without_reversing():
    assert make_action(-5.0, 0.0, 10.0).applied_to(np.array([[0, 0, 0, 10.0]])).tolist() == [[10, 0, 0, 0]]


@given(st.floats(-7, 3), st.floats(-0.3, 0.3), st.floats(6, 12))
def test_pursuit_action_inverts_bicycle(acceleration, steering, speed):
    ego = np.array([[3.0, -2.0, 0.4, speed]])
    actual = compute_pursuit_action(
        ego, np.array([4.5]), make_action(acceleration, steering, 1.0).applied_to(ego)[:, :2], 1.0, 0.1
    )
    assert (actual.acceleration[0], actual.steering[0]) == pytest.approx((acceleration, steering), abs=1e-9)


def test_find_first_collisions_matches_shapely():
    rng, steps = np.random.default_rng(0), np.arange(5)
    paths = (
        rng.uniform([-15, -15, -1], [15, 15, 1], (60, 4, 1, 3))
        + rng.normal(0, [4, 4, 0.2], (60, 4, 1, 3)) * steps[:, None]
    )
    sizes = rng.uniform(1, 5, (60, 4, 2))
    actual, _ = find_first_collisions(paths[:, 0], sizes[:, 0], paths[:, 1:], sizes[:, 1:], 0.5)

    substeps = np.arange(101) / 25
    boxes = shapely.polygons(
        box_corners(paths[:, :, :1] + np.diff(paths, axis=2)[:, :, :1] * substeps[:, None], sizes[:, :, None])
    )
    touching = shapely.intersects(boxes[:, :1], boxes[:, 1:])
    touching = (touching & ~touching[..., :1]).any(1)
    assert 5 < touching.any(1).sum() < 55
    np.testing.assert_allclose(actual, np.where(touching.any(1), substeps[touching.argmax(1)] / 2, np.nan))


def test_idm_maintains_equilibrium_gap():
    driver, speed = Idm(), 9.0
    gap = (driver.min_gap + speed * driver.headway) / np.sqrt(1 - (speed / synthetic.SPEED_LIMIT) ** 4)
    following = build_scene(
        UNCONTROLLED_ROAD,
        simulate_car(before=170, speeds=speed),
        simulate_car(before=170 - synthetic.CAR_SIZE[0] - gap, speeds=speed),
    )
    recipe = wm.recipe("trajectory", data=following, metrics=["fde"], options={"task.horizon": 6, "task.stride": 10})
    assert wm.evaluate(recipe, "idm")["fde"].value < 1e-6
