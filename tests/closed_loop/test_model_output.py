"""Decoding and validation of what a policy and a world model return."""

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.closed_loop.helpers import BLOCKED_SCENE, FREE_ROAD_SCENE, FakePolicy, FakeWorld, run_closed_loop
from tests.rules.cases import (
    TIMES,
    UNCONTROLLED_ROAD,
    build_scene,
    simulate_car,
    transform_scene,
)
from wmeval_plugins.driving import synthetic


class LatentWorld(wm.WorldAdapter):
    """Has an encoded state, offsets the agents by 50 m, and drifts left by 0.01 m at each step."""

    def start(self, observation):
        return {"code": 2 * observation.ego[:, -1], "others": observation.agents[:, :, -1] + [0, 50, 0, 0]}

    def step(self, state, action, observation):
        return state | {"code": 2 * (action.applied_to(state["code"] / 2) + np.array([0, 0.01, 0, 0]))}

    def decode(self, state):
        return wm.Traffic(state["code"] / 2, state["others"])


def test_latent_world_is_compared_with_log_and_bicycle():
    result = run_closed_loop(BLOCKED_SCENE, LatentWorld())
    assert (result["collision_free"].value, result["collision_free/log"].value) == (100, 0)
    assert result["drift/final"].value == pytest.approx(0.63, abs=0.011)
    assert result["drift"].value == pytest.approx(0.32, abs=0.006)


def test_world_returning_only_initial_agents_is_accepted():
    late = simulate_car(before=110, speeds=0)
    late[:10] = np.nan
    result = run_closed_loop(
        build_scene(UNCONTROLLED_ROAD, simulate_car(before=150), late, simulate_car("south")), LatentWorld()
    )
    assert [record["other"] for record in result.records if record["rule"] == "collision"] == ["1"]


@pytest.mark.parametrize("faulty_model", ["policy", "world"])
def test_float32_output_is_rejected_only_at_large_coordinates(faulty_model):
    rounded = {
        faulty_model: (FakePolicy if faulty_model == "policy" else FakeWorld)(lambda value, _: value.astype(np.float32))
    }
    assert run_closed_loop(FREE_ROAD_SCENE, **rounded)["comfort"].value == 100
    with pytest.raises(wm.UserError, match=f"the {faulty_model}.*float32.*float64"):
        run_closed_loop(transform_scene(FREE_ROAD_SCENE, 1, 664_400 + 3_997_600j), **rounded)


def inject_at_step_7(fault):
    """Return a transform that applies `fault` at step 7 of the scene `second`."""

    def transform(value, observation):
        is_faulty = [
            name.startswith("second") and abs(now - 0.7) < 0.01
            for name, now in zip(observation.ids, observation.now, strict=True)
        ]
        return fault(value, np.array(is_faulty)) if any(is_faulty) else value

    return transform


def set_nan(value, is_faulty):
    value[is_faulty] = np.nan
    return value


TWO_SCENES = [attrs.evolve(FREE_ROAD_SCENE, id="first"), attrs.evolve(FREE_ROAD_SCENE, id="second")]


@pytest.mark.parametrize("faulty_model", ["policy", "world"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (set_nan, "NaN"),
        (lambda value, is_faulty: value[..., :1], "shape"),
        (lambda value, is_faulty: 1 / 0, "ZeroDivisionError.*test_model_output.py"),
    ],
)
def test_model_failure_names_model_scenario_and_step(faulty_model, fault, cause):
    broken = {faulty_model: (FakePolicy if faulty_model == "policy" else FakeWorld)(inject_at_step_7(fault))}
    with pytest.raises(wm.UserError, match=f"second/ego/0.*step 7, the {faulty_model}.*{cause}"):
        run_closed_loop(TWO_SCENES, **broken)
    result = run_closed_loop(TWO_SCENES, allow_failures=0.5, metrics=["success", "collision_free"], **broken)
    assert (result["success"].n, result["collision_free"].n) == (1, 1)
    assert list(result.coverage["failed"]) == ["second/ego/0"]


def test_world_nan_agent_raises():
    class NanAgentWorld(LatentWorld):
        def decode(self, state):
            return wm.Traffic(state["code"] / 2, state["others"] * np.nan)

    with pytest.raises(wm.UserError, match=r"step 0.*agents as NaN"):
        run_closed_loop(BLOCKED_SCENE, NanAgentWorld())


def test_latent_world_without_decode_raises():
    class UndecodedWorld(LatentWorld):
        decode = wm.WorldAdapter.decode

    with pytest.raises(wm.UserError, match="Implement `decode`"):
        run_closed_loop(FREE_ROAD_SCENE, UndecodedWorld())


def test_nan_after_rollout_end_is_ignored():
    short = synthetic.build_scene("second", UNCONTROLLED_ROAD, TIMES[:31], simulate_car(before=150)[:31])

    def set_nan_after_end(value, observation):
        return set_nan(
            value, np.array([name.startswith("second") for name in observation.ids]) & (observation.now > 3.5)
        )

    assert (
        run_closed_loop([TWO_SCENES[0], short], FakeWorld(set_nan_after_end), FakePolicy(set_nan_after_end))[
            "success"
        ].value
        == 100
    )


def test_policy_plan_in_ego_frame_raises():
    with pytest.raises(wm.UserError, match="coordinate frame"):
        run_closed_loop(
            FREE_ROAD_SCENE, policy=FakePolicy(lambda plan, observation: plan - observation.ego[:, -1:, :3])
        )
