import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.closed_loop.helpers import (
    BLOCKED_SCENE,
    FREE_ROAD_SCENE,
    FakePolicy,
    build_long_scene,
    run_closed_loop,
)
from tests.rules.cases import (
    GREEN,
    RED,
    STOP_SIGN_ROAD,
    TIMES,
    UNCONTROLLED_ROAD,
    YELLOW,
    build_merge_scene,
    build_road_with_light,
    build_scene,
    simulate_car,
    transform_scene,
)
from wmeval_plugins.driving import synthetic
from wmeval_sdk.testing import check_adapter, check_dataset, check_metric


def test_closed_loop_free_road_succeeds():
    scores = run_closed_loop(FREE_ROAD_SCENE).scalars()
    assert [scores[key] for key in ("success", "collision_free", "progress", "comfort", "overall")] == [100] * 5
    assert scores["drift"] == scores["drift/final"] == 0


def test_collision_ends_rollout_and_is_recorded():
    result = run_closed_loop(BLOCKED_SCENE)
    assert (result["success"].value, result["collision_free"].value, result["collision_free/log"].value) == (0, 0, 0)
    assert result["progress"].value == pytest.approx(100 * 36 / 64)
    (record,) = result.records
    assert (record["rule"], record["other"], record["time"]) == ("collision", "1", pytest.approx(3.56))


def test_progress_is_measured_along_route():
    speeding_up = build_scene(UNCONTROLLED_ROAD, simulate_car(before=150, speeds={0: 5, 8: 21}))
    result = run_closed_loop(speeding_up)
    assert result["success"].value == 0
    assert result["progress"].value == pytest.approx(100 * 5 * 8 / (5 * 6.4 + 6.4**2), abs=0.01)


def test_progress_circling_policy_scores_low():
    def steer_left(plan, observation):
        x, y, yaw, _ = observation.ego[:, -1].T
        return np.stack([x + 7 * np.cos(yaw + 1), y + 7 * np.sin(yaw + 1)], axis=-1)[:, None]

    result = run_closed_loop(FREE_ROAD_SCENE, policy=FakePolicy(steer_left))
    assert result["progress"].value < 15
    assert result["comfort"].value == result["off_road/compliance"].value == 0


def test_success_detects_goal_between_steps():
    slowing = build_scene(UNCONTROLLED_ROAD, simulate_car(before=180, speeds={0: 30, 8: 5}))
    assert run_closed_loop(slowing, interval=0.5)["success"].value == 100


def test_collision_after_arrival_is_ignored():
    slowing = build_scene(
        UNCONTROLLED_ROAD, simulate_car(before=150, speeds={0: 10, 8: 0}), simulate_car(before=100, speeds=0)
    )
    assert run_closed_loop(slowing)["collision_free"].value == 100


def test_collision_between_steps_is_detected():
    crossing = build_scene(
        UNCONTROLLED_ROAD, simulate_car(before=33.5, speeds=20), simulate_car("south", before=78, speeds=40)
    )
    assert run_closed_loop(crossing, interval=0.5)["collision_free"].value == 0


def test_collision_requires_simultaneous_overlap():
    assert run_closed_loop(build_merge_scene(1.5))["collision_free"].value == 100


def test_collision_with_agent_without_yaw_is_detected():
    states = BLOCKED_SCENE.tracks.states.copy()
    states[1, :, 2:] = np.nan
    assert (
        run_closed_loop(attrs.evolve(BLOCKED_SCENE, tracks=attrs.evolve(BLOCKED_SCENE.tracks, states=states)))[
            "collision_free"
        ].value
        == 0
    )


def test_reactive_traffic_brakes_behind_ego():
    followed = build_scene(build_road_with_light((0, RED)), simulate_car(before=40), simulate_car(before=60))
    replayed, reactive = (run_closed_loop(followed, world, "idm") for world in ("kinematic", "kinematic-idm"))
    assert replayed["collision_free"].value == 0
    assert (reactive["collision_free"].value, reactive["collision_free/log"].value) == (100, 0)


def test_reactive_traffic_stops_at_red_light():
    crossing = build_scene(
        synthetic.build_crossroads(south=[synthetic.build_light("a", (0, RED))]),
        simulate_car(before=30),
        simulate_car("south", before=34),
    )
    assert [run_closed_loop(crossing, world)["collision_free"].value for world in ("kinematic", "kinematic-idm")] == [
        0,
        100,
    ]


def test_idm_policy_stops_behind_obstacle():
    result = run_closed_loop(BLOCKED_SCENE, policy="idm")
    assert result["collision_free"].value == 100
    assert result["progress"].value == pytest.approx(100 * (35.5 - 2) / 64, abs=1)


@pytest.mark.parametrize("turn", ["left", "straight", "right"])
@pytest.mark.parametrize(
    ("rule", "road"),
    [("red_light", build_road_with_light((0, YELLOW), (2, RED), (9, GREEN))), ("stop_sign", STOP_SIGN_ROAD)],
    ids=["light", "sign"],
)
def test_idm_policy_stops_at_line_then_proceeds(rule, road, turn):
    result = run_closed_loop(build_long_scene(road, ("west", turn, 40, {0: 10, 6: 2, 20: 3})), policy="idm", horizon=20)
    assert result[f"{rule}/occasions"].value == 1
    assert (result["success"].value, result["overall"].value) == (100, 100)


def test_idm_policy_yields_to_priority_traffic():
    road = synthetic.build_crossroads(west="yield", south="priority")
    case = build_long_scene(road, ("west", "straight", 30, {0: 8, 20: 1}), ("south", "straight", 60, {0: 10}))
    assert [
        run_closed_loop(case, policy=policy, horizon=20)["right_of_way/violations"].value
        for policy in ("constant-velocity", "idm")
    ] == [
        1,
        0,
    ]


def test_route_follows_recorded_lane_change():
    states = simulate_car(before=150)
    states[:, 1] += np.interp(TIMES, [2, 5], [0, 3.5])
    assert [
        run_closed_loop(build_scene(UNCONTROLLED_ROAD, states), policy=policy)["success"].value
        for policy in ("constant-velocity", "idm")
    ] == [0, 100]


def test_route_without_map_uses_recording_and_warns():
    result = run_closed_loop(
        attrs.evolve(build_scene(UNCONTROLLED_ROAD, simulate_car(turn="left", before=10, speeds=5)), map=None),
        policy="idm",
    )
    assert (result["success"].value, result["overall"].value) == (100, None)
    assert any("route is the recorded path" in warning for warning in result.warnings())


def test_log_replay_policy_succeeds_and_is_labelled_privileged():
    result = run_closed_loop(
        build_scene(UNCONTROLLED_ROAD, simulate_car(turn="right", before=20, speeds={0: 9, 4: 4, 8: 8})),
        policy="log-replay",
    )
    assert (result["success"].value, result["overall"].value) == (100, 100)
    assert "privileged" in result.model


def test_observation_omits_agent_before_it_appears():
    late = BLOCKED_SCENE.tracks.states.copy()
    late[1, :20] = np.nan
    observed = set()
    policy = FakePolicy(
        lambda plan, observation: (
            observed.add((observation.now[0] > 1.95, observation.future, observation.agents.shape[1])) or plan
        )
    )
    result = run_closed_loop(
        attrs.evolve(BLOCKED_SCENE, tracks=attrs.evolve(BLOCKED_SCENE.tracks, states=late)), policy=policy
    )
    assert observed == {(False, None, 0), (True, None, 1)}
    assert result["collision_free"].value == 0


def test_observation_mutation_does_not_change_scores():
    def overwrite_observation(plan, observation):
        observation.ego[:] = observation.agents[:] = 0
        return plan

    assert (
        run_closed_loop(BLOCKED_SCENE, policy=FakePolicy(overwrite_observation)).scalars()
        == run_closed_loop(BLOCKED_SCENE).scalars()
    )


def add_noise(plan, observation):
    return plan + np.array([np.random.default_rng(seed).normal(0, 0.5, 3) for seed in observation.seeds])[:, None]


def test_rollouts_depend_on_seed_and_not_on_batch():
    scenes = [
        attrs.evolve(
            build_scene(UNCONTROLLED_ROAD, simulate_car(before=150, speeds={0: 5, 8: 15 + index})), id=str(index)
        )
        for index in range(2)
    ]

    def list_progress(data, **options):
        return [
            row["progress"]
            for row in run_closed_loop(data, "kinematic-idm", FakePolicy(add_noise), rollouts=2, **options).rows()
        ]

    batched = list_progress(scenes)
    assert len(set(batched)) == 4
    assert list_progress(scenes[1:]) == batched[2:]
    assert list_progress(scenes, seed=1) != batched


def test_scores_invariant_to_rigid_transform():
    scenes = synthetic.build_demo_scenes(5)
    original, transformed = (
        run_closed_loop(
            [transform_scene(demo_scene, *frame) for demo_scene in scenes], "kinematic-idm", "idm", stride=20
        ).scalars()
        for frame in ((0, 0), (2.1, 587_000.3 + 4_477_000.7j))
    )
    assert transformed == pytest.approx(original, abs=1e-3)


def test_scenario_without_goal_is_skipped_and_counted():
    parked = attrs.evolve(BLOCKED_SCENE, ego=None)
    assert run_closed_loop(parked).coverage["skipped"] == {
        "the recorded vehicle hardly moves, so it has no goal to reach": 1
    }


def test_swapped_policy_and_world_raise(wmeval):
    assert "takes a WorldAdapter" in wmeval.error("run", "demo-closed-loop", "--model", "idm")
    swapped = wmeval.error("run", "demo-closed-loop", "--model", "kinematic", "--set", "task.policy=kinematic")
    assert "goes in --model" in swapped


def test_demo_reports_confidence_interval(wmeval):
    success = wmeval.json("run", "demo-closed-loop", "--model", "kinematic")["scores"]["success"]
    assert success["low"] < success["value"] < success["high"]


def test_learned_dynamics_example_training_reduces_drift():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/learned_dynamics.py"))
    scenes = synthetic.build_demo_scenes(10)
    trained, untrained = (
        run_closed_loop(
            scenes[5:], example["LearnedDynamics"](example["train"](scenes[:5], steps)), "idm", ["drift"], stride=20
        )
        for steps in (400, 1)
    )
    assert trained["drift"].value < 1 < 5 < untrained["drift"].value


@pytest.mark.parametrize(
    ("check", "name"),
    [
        *((check_metric, name) for name in ("success", "collision_free", "progress", "comfort", "drift")),
        *((check_adapter, name) for name in ("kinematic", "kinematic-idm", "idm")),
        (check_dataset, "crossroads"),
    ],
)
def test_closed_loop_parts_pass_contract_check(check, name):
    check(name)


def test_reactive_traffic_without_lanes_raises():
    with pytest.raises(wm.UserError, match=r"no lanes.*model='kinematic'"):
        run_closed_loop(attrs.evolve(BLOCKED_SCENE, map=None), "kinematic-idm")


def test_simulated_traffic_is_continuous_at_rollout_end():
    class LongestStep(wm.Metric):
        needs = ("drives",)

        def measure(self, batch):
            tracks = [drive_scene.tracks.states[..., :2] for drive_scene in batch["drives"].scenes]
            return np.array([np.nanmax(np.linalg.norm(np.diff(states, axis=1), axis=-1)) for states in tracks])

    result = run_closed_loop(
        build_scene(UNCONTROLLED_ROAD, simulate_car(before=150), simulate_car(before=40, speeds=0)),
        "kinematic-idm",
        metrics=[LongestStep()],
    )
    assert 0 < result["longest_step"].value < 0.1 * synthetic.SPEED_LIMIT
