"""A model's inputs reveal nothing of the future, and neither they nor its outputs are shared with the scoring."""

import contextlib
import pickle
import warnings

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.rules.cases import GREEN, RED, YELLOW, build_road_with_light, build_scene, simulate_car
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.observed_maps import get_observed_map
from wmeval_plugins.driving.rules.rule import Rule, Verdicts
from wmeval_sdk import lanes
from wmeval_sdk.arrays import copy_arrays
from wmeval_sdk.scenes import Light, RoadMap, Scene, Tracks

TIMES = np.arange(21) / 2
NOW_STEP = 5
ARRAY_FIELDS = ("now", "times", "ego", "ego_size", "agents", "agent_sizes", "agent_kinds")


class Planner(wm.PlannerAdapter):
    """Constant velocity, after which it calls `_callback(observation, times)`."""

    def __init__(self):
        super().__init__()

    def plan(self, observation, times):
        plan = wm.adapter("constant-velocity").plan(observation, times)
        self._callback(observation, times)
        return plan


def make_planner(callback):
    planner = Planner()
    planner._callback = callback
    return planner


def make_scene(past_seed, future_seed):
    """Tracks without yaws that stand, move, appear and vanish at random, and a light. The ego drives straight."""
    past, future = np.random.default_rng(past_seed), np.random.default_rng(future_seed)

    def draw_steps(random, step_count):
        steps = random.normal(0, 2, (6, step_count, 2)) * (random.random((6, 1, 1)) < 0.5)
        return steps, random.random((6, step_count)) < random.choice([0, 0, 0.3, 1], (6, 1))

    steps, is_absent = (
        np.concatenate(parts, 1)
        for parts in zip(draw_steps(past, NOW_STEP + 1), draw_steps(future, 20 - NOW_STEP), strict=True)
    )
    positions = np.where(is_absent[..., None], np.nan, steps.cumsum(1) + past.uniform(30, 60, (6, 1, 2)))
    newcomers = future.uniform(30, 60, (future.integers(4), 21, 2))
    newcomers[:, : NOW_STEP + 1] = np.nan
    ego = np.stack([-190 + 10 * TIMES, np.full(21, -1.75)], -1)
    positions = np.concatenate([newcomers, [ego], positions])
    tracks = Tracks(
        ids=(*(f"new{index}" for index in range(len(newcomers))), "ego", *"abcdef"),
        kinds=np.r_[np.full(len(newcomers), 2), 0, past.integers(3, size=6)],
        sizes=np.concatenate([future.uniform(1, 4, (len(newcomers), 2)), past.uniform(1, 4, (7, 2))]),
        times=TIMES,
        states=np.concatenate([positions, np.full_like(positions, np.nan)], -1),
    )
    return Scene(
        id="random",
        tracks=tracks,
        ego="ego",
        map=build_road_with_light((0, GREEN), (1, YELLOW), (future.uniform(3, 6), RED)),
    )


def record_observation(recipe_name, case):
    """Return the values that a planner observes of `case` at `NOW_STEP`."""
    recorded = []

    def record(observation, times):
        for row in np.flatnonzero(np.isclose(observation.now, TIMES[NOW_STEP])):
            is_used = ~np.isnan(observation.agent_sizes[row, :, 0])
            assert len(observation.ids) > 1 or is_used.all()
            values = {name: getattr(observation, name)[row] for name in ("ego", "ego_size")}
            values |= {name: getattr(observation, name)[row, is_used] for name in ARRAY_FIELDS[-3:]}
            light = observation.maps[row].lights["main"]
            recorded.append(values | {"slots": is_used.nonzero(), "light": (light.times, light.states)})

    planner = make_planner(record)
    if recipe_name == "closed-loop":
        options = {"task.policy": planner, "task.interval": 0.5, "task.stride": 20}
        wm.evaluate(wm.recipe(recipe_name, data=case, metrics=["success"], options=options), "kinematic")
    else:
        metrics = ["ade"] if recipe_name == "trajectory" else None
        wm.evaluate(wm.recipe(recipe_name, data=case, metrics=metrics), planner)
    return recorded[0]


@pytest.mark.parametrize(
    ("recipe_name", "seed"),
    [*((name, seed) for name in ("trajectory", "closed-loop") for seed in range(6)), ("navsim", 0)],
)
def test_observation_is_independent_of_future(recipe_name, seed):
    first, second = (record_observation(recipe_name, make_scene(seed, 100 + 2 * seed + edit)) for edit in (0, 1))
    assert len(first["agents"])
    np.testing.assert_equal(first, second)


def test_observation_has_no_slot_for_later_agent():
    times = np.arange(-1, 7) / 2
    agents = np.tile([20.0, 5, 0, 4, 2], (1, 2, 8, 1))
    agents[0, 0, :3] = np.nan
    data = {"ids": ["a"], "times": times, "trajectories": [np.outer(times, [5, 0])]}
    data |= {"agents": agents, "agent_kinds": [["cyclist", "pedestrian"]]}
    kinds = []
    planner = make_planner(lambda observation, times: kinds.append(observation.agent_kinds.tolist()))
    wm.evaluate(wm.recipe("trajectory", data=data, metrics=["ade"]), planner)
    assert kinds[0] == [[1]]


@pytest.mark.parametrize("now", [0, 1, 2, 6.5, 10, 11, 1e6 + 7])
def test_observed_light_cycle_has_only_current_state(now):
    light = Light(id="a", times=np.array([2.0, 6]), states=np.array([GREEN, RED]), period=10.0)
    observed = get_observed_map(RoadMap(lights={"a": light}), now).lights["a"]
    states = lanes.Signals([[light], [observed]]).get_states(np.array([0, 1, 1]), np.array([now, now, now + 5]))
    assert len(set(states)) == 1


def test_privileged_inputs_are_listed():
    class Commanded(Planner):
        takes_command = True

    def list_inputs(recipe_name, model, **options):
        return list(wm.task(recipe_name, **options).list_privileged_inputs(wm.adapter(model)))

    assert list_inputs("trajectory", "constant-velocity") == []
    assert list_inputs("trajectory", Commanded()) == ["command"]
    assert list_inputs("traffic-rules", "idm") == ["light schedule"]
    assert list_inputs("navsim", "constant-velocity") == ["route"]
    assert list_inputs("closed-loop", "kinematic", policy="constant-velocity") == ["route", "command"]


def overwrite(observation, *arrays):
    """Zero every array that is reachable, by torch, which ignores NumPy's read-only flag."""
    import torch

    arrays = [*arrays, *(getattr(observation, name) for name in ARRAY_FIELDS), *observation.routes]
    for road in observation.maps:
        arrays += [*road.drivable, *(line.ends for line in road.stop_lines)]
        arrays += [bound for lane in road.lanes.values() for bound in (lane.left, lane.right)]
        arrays += [values for light in road.lights.values() for values in (light.times, light.states)]
    with warnings.catch_warnings(action="ignore"):
        for array in arrays:
            if array is not None:
                torch.from_numpy(array).zero_()
    for items in (observation.ids, observation.routes, observation.commands, observation.seeds):
        items.clear()


def make_violating_scene():
    return build_scene(
        build_road_with_light((0, RED)),
        simulate_car(before=60, speeds={0: 18, 8: 30}),
        simulate_car(before=-60, speeds=0),
    )


@pytest.mark.parametrize("recipe_name", ["traffic-rules", "nuscenes-planning", "navsim"])
def test_planner_overwriting_inputs_has_same_scores(recipe_name):
    expected, actual = (
        wm.evaluate(wm.recipe(recipe_name, data=make_violating_scene()), model).scalars()
        for model in ("constant-velocity", make_planner(overwrite))
    )
    assert actual == expected


def test_policy_and_world_overwriting_inputs_have_same_scores():
    class World(wm.WorldAdapter):
        def step(self, state, action, observation):
            state[:] = action.applied_to(state)  # the same buffer at every step
            overwrite(observation, action.acceleration, action.steering, action.wheelbase)
            return state

    expected, actual = (
        wm.evaluate(wm.recipe("closed-loop", data=make_violating_scene(), options={"task.policy": policy}), world)
        for policy, world in (("constant-velocity", "kinematic"), (make_planner(overwrite), World()))
    )
    assert actual.scalars() == expected.scalars()
    assert expected["red_light/violations"].value == 1


def test_road_map_rejects_writes_and_is_not_copied():
    road = pickle.loads(pickle.dumps(build_road_with_light((0, RED))))
    assert copy_arrays(road) is road
    for array in (road.lanes["west-in"].left, road.lights["main"].times, road.stop_lines[0].ends, road.drivable[0]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(TypeError):
        del road.lanes["west-in"]


def test_rule_cannot_modify_input_of_other_rules():
    class Overwriting(Rule):
        def judge(self, drives):
            arrays = (drives.states, drives.centres, drives.located[0], drives.network.limits, drives.crossings.step)
            for array in (*arrays, drives.scenes[0].tracks.states):
                with contextlib.suppress(ValueError):
                    array[:] = 0
            return Verdicts(0)

    recipe = wm.recipe("traffic-rules", data=make_violating_scene(), metrics=["speed_limit", "red_light"])
    expected = wm.evaluate(recipe, "log-replay").scalars()
    actual = wm.evaluate(attrs.evolve(recipe, metrics=[Overwriting(), *recipe.metrics]), "log-replay").scalars()
    assert {key: actual[key] for key in expected} == expected


def test_input_scene_stays_writable():
    case = bend(seconds=4)
    wm.evaluate(wm.recipe("trajectory", data=case, metrics=["ade"]), "log-replay")
    assert case.tracks.states.flags.writeable
