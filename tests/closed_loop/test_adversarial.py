"""The adversarial variants, their scores, and the time to collision."""

from collections import defaultdict

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.closed_loop.helpers import FakePolicy
from wmeval_plugins.driving import synthetic
from wmeval_plugins.driving.adversarial.metrics import compute_time_to_collision
from wmeval_plugins.driving.adversarial.paths import integrate_speed
from wmeval_sdk.scenes import LightState, boxes_overlap

TIMES = np.arange(81) / 10
KINDS = ("lead_brake", "cut_in", "pedestrian", "red_light_runner")


def build_junction_scene(ego_light=LightState.GREEN, crossing_light=LightState.RED):
    main, side = (
        [synthetic.build_light(name, (0, state))] for name, state in (("a", ego_light), ("b", crossing_light))
    )
    road = synthetic.build_crossroads(south=main, north=main, west=side, east=side)
    return synthetic.build_scene(
        "junction", road, TIMES, synthetic.simulate_car("south", "straight", 30, {0: 10}, TIMES)
    )


def build_straight_scene(*agent_positions, times=TIMES, speed=10):
    """Build a scene without a map, in which all cars drive along x at `speed`."""
    cars = [
        np.column_stack([x + speed * times, y + 0 * times, 0 * times, speed + 0 * times])
        for x, y in ((0, 0), *agent_positions)
    ]
    return synthetic.build_scene("straight", None, times, *cars)


def run_variants(data, model, seed=0, **task):
    options = {f"task.{name}": value for name, value in task.items()}
    return wm.evaluate(attrs.evolve(wm.recipe("adversarial-safety", data=data, options=options), seed=seed), model)


def record_agents(data, **settings):
    """Return by sample id the states (80, A, 4) of the agents that a constant-velocity planner observes."""
    states = defaultdict(list)

    def record(plan, observation):
        for sample_id, agents in zip(observation.ids, observation.agents[:, :, -1], strict=True):
            states[sample_id].append(agents.copy())
        return plan

    run_variants(data, FakePolicy(record), **settings)
    return {sample_id: np.array(steps) for sample_id, steps in states.items()}


def test_time_to_collision_matches_stepped_overlap():
    rng, seconds = np.random.default_rng(0), np.arange(0, 6, 0.002)
    a, b = rng.uniform([-10, -10, -4, 0], [10, 10, 4, 10], (2, 150, 4))
    a_size, b_size = rng.uniform(1, 6, (2, 150, 2))

    def extrapolate(state):
        x, y, yaw, speed = state.T[..., None]
        distance = speed * seconds
        return np.stack(np.broadcast_arrays(x + distance * np.cos(yaw), y + distance * np.sin(yaw), yaw), -1)

    overlaps = boxes_overlap(extrapolate(a), a_size[:, None], extrapolate(b), b_size[:, None])
    expected = np.where(overlaps.any(1), seconds[overlaps.argmax(1)], 6)
    assert ((expected > 0) & (expected < 6)).sum() > 10
    np.testing.assert_allclose(compute_time_to_collision(a, a_size, b, b_size).clip(max=6), expected, atol=0.002)


@pytest.mark.parametrize(
    ("other", "expected"), [((24, 0, 0, 5), 4), ((24, 0, 0, 10), np.inf), ((24, 3, 0, 0), np.inf), ((1, 0, 0, 10), 0)]
)
def test_time_to_collision_of_parallel_boxes(other, expected):
    size = np.array([4, 2])
    assert compute_time_to_collision(np.array([0, 0, 0, 10]), size, np.array(other), size) == pytest.approx(expected)


def test_integrate_speed_gives_braking_distance():
    distance, speed = integrate_speed({0.55: 14, 2.55: 0}, np.array([-1.0, 0, 5]))
    np.testing.assert_allclose([distance, speed], [[-14, 0, 0.55 * 14 + 14**2 / (2 * 7)], [14, 14, 0]])


@pytest.mark.parametrize("kind", KINDS)
def test_constant_velocity_collides_and_braking_survives(kind):
    scene = build_junction_scene() if kind == "red_light_runner" else build_straight_scene()
    passive = run_variants(scene, "constant-velocity", kinds=[kind], variants=4)
    braking = run_variants(
        scene, FakePolicy(lambda _, observation: observation.ego[:, -1:, :2]), kinds=[kind], variants=4
    )
    assert passive[f"collision_free_rate/{kind}"].n == braking[f"collision_free_rate/{kind}"].n == 4
    assert passive[f"collision_free_rate/{kind}"].value == passive[f"min_ttc/{kind}"].value == 0
    assert braking[f"collision_free_rate/{kind}"].value == braking["on_route"].value == 100
    assert braking[f"min_ttc/{kind}"].value > 1
    assert braking["progress"].value < 50
    assert all(passive[f"min_ttc/{other}"].value is None for other in KINDS if other != kind)


def test_idm_survives_braking_leader():
    assert run_variants(build_straight_scene(), "idm", kinds=["lead_brake"])["collision_free_rate"].value == 100


def test_leaving_the_route_lowers_on_route():
    result = run_variants(
        build_straight_scene(), FakePolicy(lambda plan, _: plan + np.array([0, 1, 0])), kinds=["lead_brake"]
    )
    assert result["on_route"].value == 0


@pytest.mark.parametrize("lights", [{"crossing_light": LightState.GREEN}, {"ego_light": LightState.RED}])
def test_runner_requires_red_light_for_adversary_only(lights):
    result = run_variants(build_junction_scene(**lights), "constant-velocity", variants=1)
    assert result["collision_free_rate/red_light_runner"].value is None
    assert result["collision_free_rate/cut_in"].value is None  # the adjacent lane is oncoming
    assert result["collision_free_rate"].n == 2


def test_unsurvivable_variants_are_skipped():
    # Braking from 45 m/s takes 167 m, and the pedestrian is at most 135 m ahead at the onset.
    result = run_variants(build_straight_scene(speed=45), "constant-velocity", kinds=KINDS[::2], variants=10)
    assert result["collision_free_rate/lead_brake"].n > 0
    assert result["collision_free_rate/pedestrian"].n < 10


def test_adversaries_are_physically_feasible():
    variants = record_agents([build_straight_scene(), build_junction_scene()], variants=4)
    assert {sample_id.split("/")[-1].split("#")[0] for sample_id in variants} == set(KINDS)
    for agents in variants.values():
        x, y, yaw, speed = agents[:, 0].T
        velocity, stated = np.diff(x + 1j * y) / 0.1, speed * np.exp(1j * yaw)
        assert np.abs(np.diff(velocity)).max() / 0.1 < 9
        np.testing.assert_allclose(velocity, (stated[1:] + stated[:-1]) / 2, atol=0.2)


def test_variants_depend_on_seed_and_not_on_batch():
    scene, kinds = build_straight_scene((0, 20), (10, 20)), ["pedestrian"]
    alone, reseeded = (record_agents(scene, kinds=kinds, seed=seed) for seed in (0, 1))
    batched = record_agents([build_junction_scene(), scene])
    for sample_id, agents in alone.items():
        np.testing.assert_array_equal(agents, batched[sample_id])
        assert not np.allclose(np.sort(agents, 1), np.sort(reseeded[sample_id], 1))


def test_only_traffic_on_the_route_is_removed():
    scene = build_straight_scene((15, 0), (-8, 0), (0, 3.5))
    for agents in record_agents(scene, kinds=["lead_brake"]).values():
        assert sorted(agents[0, :, 1].round(6)) == [0, 3.5]


def test_log_replay_continues_past_a_short_recording():
    result = run_variants(build_straight_scene(times=TIMES[:22]), "log-replay", kinds=["lead_brake"])
    assert result["collision_free_rate"].n == 3
    assert result["collision_free_rate"].value == 0
