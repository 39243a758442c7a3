"""Observations exclude the future, scores are independent of the batch, and no obstacle is dropped."""

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving.examples import bend


def test_derived_yaw_does_not_leak_future_turn():
    times = np.arange(9) / 2

    def observe_ego(lateral_speed):
        path = np.stack([10 * times, lateral_speed * np.maximum(times - 0.5, 0)], -1)
        data = {"ids": ["ego"], "kinds": ["vehicle"], "sizes": [[4, 2]], "times": times, "states": [path]}
        observed = []

        class RecordingPlanner(wm.PlannerAdapter):
            def plan(self, observation, times):
                observed.append(observation.ego[0])
                return np.repeat(observation.ego[:, -1:, :2], len(times), 1)

        wm.evaluate(wm.recipe("trajectory", data=data, metrics=["ade"]), RecordingPlanner())
        return observed[0]

    np.testing.assert_array_equal(observe_ego(5), observe_ego(-5))


def test_parked_vehicle_without_yaw_collides():
    scene = bend(seconds=3)
    states = scene.tracks.states.copy()
    states[1] = [*states[0, 10, :2], np.nan, np.nan]
    scene = attrs.evolve(scene, tracks=attrs.evolve(scene.tracks, states=states))
    assert wm.evaluate(wm.recipe("nuscenes-planning", data=scene), "log-replay")["exact/collision_3s"].value == 100
    assert np.isnan(states[1, :, 2]).all()


def test_scene_with_list_fields_raises():
    scene = bend()
    scene = attrs.evolve(scene, tracks=attrs.evolve(scene.tracks, sizes=scene.tracks.sizes.tolist()))
    with pytest.raises(wm.UserError, match="NumPy"):
        wm.evaluate(wm.recipe("trajectory", data=scene), "log-replay")


def test_tracks_with_different_timestamps_raise(tmp_path):
    rows = [f"ego,{step / 10},{step},0,0,4,2" for step in range(41)]
    rows += [f"other,{step * 0.7:.1f},20,0,0,4,2" for step in range(6)]
    (tmp_path / "scene.csv").write_text("\n".join(["track,t,x,y,yaw,length,width", *rows]))
    with pytest.raises(wm.UserError, match=r"other.*same times"):
        wm.evaluate(wm.recipe("nuscenes-planning", data=tmp_path / "scene.csv"), "log-replay")


def test_vad_raises_if_agents_are_missing_at_time_0():
    path = np.stack([np.zeros(6), np.arange(1, 7) * 4.0], -1)
    parked = np.tile([4, 12, np.pi / 2, 4, 2], (1, 1, 6, 1))
    data = {"ids": ["a"], "trajectories": [path], "agents": parked, "agent_kinds": [["vehicle"]]}
    plans = {"a": np.add(path, [4, 0])}
    with pytest.raises(wm.UserError, match="time 0"):
        wm.evaluate(wm.recipe("nuscenes-planning", data=data), predictions=plans)
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=data, metrics=["stp3"]), predictions=plans)
    assert result["stp3/collision_3s"].value > 0


@pytest.mark.parametrize("key", ["expert_similarity", "heading_error/yaw"])
def test_sample_score_is_independent_of_batch(key):
    times = np.arange(17) / 2
    moving, stationary = np.outer(times, [5, 0]), np.zeros((17, 2))
    moving[0] = np.nan

    def score_first_sample(paths):
        data = {"ids": list(paths), "trajectories": list(paths.values()), "times": times}
        recipe = wm.recipe("long-horizon-planning", data=data, metrics=[key.partition("/")[0]])
        return next(iter(wm.evaluate(recipe, "log-replay").rows()))[key]

    single = score_first_sample({"a": moving})
    assert single is not None
    assert score_first_sample({"a": moving, "b": stationary}) == pytest.approx(single)


@pytest.mark.parametrize("output", [{"x": 1}, [[[0, 0]], []], "left"])
def test_non_array_planner_output_raises(output):
    class Invalid(wm.PlannerAdapter):
        def plan(self, observation, times):
            return output

    with pytest.raises(wm.UserError, match=r"The planner invalid returned"):
        wm.evaluate(wm.recipe("trajectory", data=bend()), Invalid())


def test_offsets_before_time_0_do_not_shift_plan():
    times = np.arange(-2, 7) / 2
    data = {"ids": ["a"], "trajectories": [np.outer(times, [4, 0])], "times": times}
    recipe = wm.recipe("trajectory", data=data, options={"task.offsets": True})
    assert wm.evaluate(recipe, predictions=data | {"trajectories": [[[2, 0]] * len(times)]})["ade"].value == 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (bend(), {"dataset.split": "val"}, "chooses from nuScenes"),
        (bend(), {"task.horizon": 50}, r"nothing to score in Scene\(id='bend', ego='ego'\)"),
        (np.zeros((3, 4, 2)), {}, "is a ndarray"),
        ({"ids": ["a", "b"], "trajectories": np.ones((2, 4, 2)), "interval": 1, "logs": 3}, {}, "2 ids and 1 logs"),
    ],
)
def test_invalid_data_raises(data, options, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(wm.recipe("trajectory", data=data, options=options), "log-replay")
