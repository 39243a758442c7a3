import json

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.navsim.reference_implementation import ReferenceScorer
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.motion import to_frame
from wmeval_plugins.driving.navsim import recorded
from wmeval_plugins.driving.navsim.score import DAC, DDC, EC, EP, HC, LK, NC, TLC, TTC, score_plans
from wmeval_plugins.driving.navsim.synthetic import made_up_plans
from wmeval_plugins.driving.navsim.task import Navsim
from wmeval_sdk.scenes import Kind, Lane, Light, LightState, RoadMap, Scene, StopLine, Tracks

TIMES = np.arange(1, 9) * 0.5


def make_lane(id, first, last, y, **options):
    """Return a lane 4 m wide along x, in the negative direction if `first` exceeds `last`."""
    side = 2 * np.sign(last - first)
    left, right = (np.array([[first, y + offset], [last, y + offset]], float) for offset in (side, -side))
    return Lane(id=id, left=left, right=right, **options)


def make_street(*positions, lanes=(), seconds=4, size=(4.0, 1.8), y=0.0, **road):
    """Return a scene with an ego at 10 m/s along x, a parallel lane, an oncoming lane, and stationary vehicles."""
    times = np.arange(round(seconds * 10) + 1) / 10
    states = [np.column_stack([10 * times, np.full((len(times), 3), [y, 0, 10])])]
    states += [np.full((len(times), 4), [*position, 0, 0]) for position in positions]
    tracks = Tracks(
        ids=("ego", *map(str, range(len(positions)))),
        kinds=np.full(len(states), Kind.VEHICLE),
        sizes=np.array([size] + [(4.0, 2.0)] * len(positions)),
        times=times,
        states=np.array(states),
    )
    lanes = lanes or [
        make_lane("ego", -50, 200, 0),
        make_lane("next", -50, 200, 4),
        make_lane("oncoming", 200, -50, -4),
    ]
    return Scene(id="street", tracks=tracks, ego="ego", map=RoadMap(lanes={lane.id: lane for lane in lanes}, **road))


def evaluate(data, predictions=None, model=None, **options):
    return wm.evaluate(wm.recipe("navsim", data=data, options=options), model, predictions=predictions)


def score_plan(scene, speed=10.0, left=0.0, **options):
    """Score a plan that shifts laterally by `left` metres in its first 2 s."""
    plan = np.column_stack([speed * TIMES, left * np.sin(np.minimum(TIMES, 2) * np.pi / 4) ** 2])
    scores = evaluate(scene, {"street/ego/0": plan}, **options).scalars()
    return {key.removeprefix("scene_pdm").strip("/") or "score": value for key, value in scores.items()}


def read_scenes(data):
    for episode in Scenes(root=data).episodes():
        for drive in recorded.list_ego_sequences(episode):
            yield from recorded.read_recorded_scenes(drive) if isinstance(drive, list) else ()


def test_log_replay_scores_100_under_scene_pdm():
    result = evaluate([bend(seconds=6)], model="log-replay", **{"scene_pdm.human_filter": False})
    names = ["scene_pdm", *(f"scene_pdm/{name}" for name in (NC, DAC, DDC, TLC, EP, TTC, LK, HC, EC))]
    assert result.scalars() == pytest.approx(dict.fromkeys(names, 100))
    assert (result["scene_pdm"].n, result[f"scene_pdm/{EC}"].n) == (5, 4)
    assert result.coverage["notes"] == {recorded.CAVEAT: 5}


@pytest.mark.parametrize("dataset", ["navsim-cache", "scenes"])
@pytest.mark.parametrize("metric", ["pdms", "epdms"])
def test_canonical_metrics_reject_recorded_scenes(dataset, metric):
    recipe = wm.Recipe(dataset=wm.dataset(dataset, root=[bend()]), task="navsim", metrics=[metric])
    with pytest.raises(wm.UserError, match=r"no plan of PDM-Closed\. Use scene_pdm"):
        wm.evaluate(recipe, "log-replay")


def test_progress_is_relative_to_recording_even_if_at_fault():
    half = score_plan(make_street(), speed=5)[EP]
    assert 50 < half < 70  # the controller needs time to halve the speed
    assert score_plan(make_street((38, 0)), speed=5)[EP] == pytest.approx(half)
    assert score_plan(make_street(), speed=12)[EP] == 100


def test_collision_uses_recorded_ego_size():
    def collides(width):
        return score_plan(make_street((20, 2), size=(4, width)), **{"scene_pdm.human_filter": False})[NC] == 0

    assert [collides(1.9), collides(2.1)] == [False, True]


def test_sub_scores_in_parallel_lane_oncoming_lane_and_off_road():
    assert [score_plan(make_street(), left=4)[name] for name in (DAC, DDC, LK)] == [100, 100, 0]
    assert [score_plan(make_street(), left=-4)[name] for name in (DAC, DDC)] == [100, 0]
    assert score_plan(make_street(), left=6)[DAC] == 0


def test_gap_between_lanes_and_map_boundary_are_not_penalized():
    unfiltered = {"scene_pdm.human_filter": False}
    with_gap = score_plan(
        make_street(lanes=[make_lane("a", -50, 200, -2.02), make_lane("b", -50, 200, 2.02)]), **unfiltered
    )
    assert (with_gap[DAC], with_gap[DDC]) == (100, 100)
    assert score_plan(make_street(lanes=[make_lane("short", -50, 20, 0)]), **unfiltered)["score"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("red_for", "red_from", "expected"), [("straight", 1, 0), ("straight", 3.8, 100), ("left", 1, 100)]
)
def test_light_applies_only_while_red_for_route(red_for, red_from, expected):
    """The left turn begins with a straight piece, which lies over the route."""
    turning = np.linspace(0, np.pi / 2, 8)[:, None]
    left, right = ([30, 10] + radius * np.hstack([np.sin(turning), -np.cos(turning)]) for radius in (8, 12))
    lanes = [
        make_lane("in", -50, 20, 0, successors=("to the left", "through")),
        make_lane("to the left", 20, 30, 0, successors=("left",), in_intersection=True, turn="left"),
        Lane(id="left", left=left, right=right, in_intersection=True, turn="left"),
        make_lane("through", 20, 30, 0, successors=("out",), in_intersection=True, turn="straight"),
        make_lane("out", 30, 200, 0),
    ]
    states = np.array([LightState.GREEN, LightState.RED])
    light = Light(id="light", times=np.array([0, red_from]), states=states, directions=(red_for,))
    stop = StopLine(lane="in", ends=np.array([[20.0, 2], [20, -2]]), lights=("light",))
    scene = make_street(lanes=lanes, lights={"light": light}, stop_lines=(stop,))
    assert score_plan(scene, **{"scene_pdm.human_filter": False})[TLC] == expected


def test_start_state_depends_only_on_history():
    scene = make_street(seconds=6)
    times, ego = scene.tracks.times, scene.tracks.states[0]
    ego[:, 0], ego[:, 3] = 10 * times + times**2 / 2, 10 + times
    first, second, *_, last = read_scenes(scene)
    np.testing.assert_allclose(first.past[:, [0, 3, 5]], [[-1.461, 10, 0]])
    np.testing.assert_allclose(second.start[[3, 5]], [10.5, 1])
    np.testing.assert_allclose(last.past[:, [3, 5]], [[10.5, 1], [11, 1], [11.5, 1], [12, 1]])
    np.testing.assert_allclose(last.human[:, 0], 12 * TIMES + TIMES**2 / 2)


def test_unscorable_samples_are_skipped_and_counted():
    gap = attrs.evolve(make_street(seconds=9), id="gap")
    gap.tracks.states[0, 5] = np.nan
    unscorable = {"short": make_street(seconds=3), "field": make_street(y=30), "wrong way": make_street(y=-4)}
    result = evaluate(
        [gap, *(attrs.evolve(scene, id=id) for id, scene in unscorable.items())], model="constant-velocity"
    )
    assert result.coverage["scored"] == 10
    assert result.coverage["skipped"] == {
        "the ego is recorded for less than the horizon": 1,
        "the ego's recording has a gap within the horizon": 1,
        "no route: the ego starts in no lane that leads the way it drives": 2,
    }


def test_data_without_lanes_raises(tmp_path):
    for road in (None, RoadMap()):
        with pytest.raises(wm.UserError, match="street has no map of lanes"):
            evaluate(attrs.evolve(make_street(), map=road), model="log-replay")
    with pytest.raises(wm.UserError, match=r"contains nothing to score.*metric cache.*or at scenes"):
        evaluate(tmp_path, model="log-replay")


def test_extended_comfort_is_per_ego_and_spans_work_units(monkeypatch):
    scene = attrs.evolve(bend(seconds=9), ego=None)
    scene.tracks.states[0, 46:], scene.tracks.states[1, :10] = np.nan, np.nan  # the second starts 0.5 s after
    single_unit = evaluate(scene, model="constant-velocity")
    assert (single_unit["scene_pdm"].n, single_unit[f"scene_pdm/{EC}"].n) == (11, 9)
    monkeypatch.setattr(Navsim, "get_work_unit_size", lambda self, model: (1, 1))
    assert evaluate(scene, model="constant-velocity").scalars() == pytest.approx(single_unit.scalars())


def test_planner_observes_map_route_and_only_history():
    class RecordingPlanner(wm.PlannerAdapter):
        def plan(self, observation, times):
            observations.append(observation)
            return wm.adapter("constant-velocity").plan(observation, times)

    observations, scene = [], bend(seconds=6)
    evaluate(scene, model=RecordingPlanner())
    (observation,) = observations
    assert observation.future is None and list(observation.maps[0].lanes) == ["lane"]
    np.testing.assert_allclose(observation.agents[-1], scene.tracks.states[1:, 5:21:5])
    np.testing.assert_allclose(observation.routes[0][:-1], scene.map.lanes["lane"].centerline)


def test_exported_samples_score_with_box_centre_plans(wmeval, tmp_path):
    tracks = bend(seconds=6).tracks
    road = bend(seconds=6).map.lanes["lane"]
    scene = {
        "id": "bend",
        "times": tracks.times.tolist(),
        "tracks": [{"id": "ego", "kind": "vehicle", "size": [4.5, 1.9], "states": tracks.states[0].tolist()}],
        "map": {"lanes": [{"id": "lane", "left": road.left.tolist(), "right": road.right.tolist()}]},
    }
    (data := tmp_path / "bend.json").write_text(json.dumps(scene))
    wmeval("export", "navsim", "--data", data, "--model", "constant-velocity", "--out", tmp_path / "out")
    exported = np.load(tmp_path / "out" / "observations-0000.npz")
    start = exported["ego"][:, -1:]
    steps = np.round((exported["now"][:, None] + exported["times"]) * 10).astype(int)
    plans = tracks.states[0, steps, :3]
    for frame, poses in (("map", plans), ("x-forward", to_frame(plans, start))):
        np.savez(tmp_path / "plans.npz", ids=exported["ids"], trajectories=poses)
        run = "run", "navsim", "--data", data, "--predictions", tmp_path / "plans.npz", "--set", f"task.frame={frame}"
        assert [score["value"] for score in wmeval.json(*run)["scores"].values()] == pytest.approx([100] * 10)


def test_real_scenes_match_reference_scorer(shared):
    data, zero_scores = shared / "data/driving", set()
    scenes = [*read_scenes(data / "commonroad"), *read_scenes(data / "av2-noncommercial")]
    for seed, scene in enumerate(scenes[::9]):
        plans, scorer = np.concatenate([scene.human[None], made_up_plans(scene, 2, seed)]), ReferenceScorer(scene)
        scores = score_plans(scene, plans, human_filter=False)
        for row, plan in enumerate(plans):
            expected = scorer(plan, human_filter=False)
            assert {name: scores[name][row].item() for name in expected} == pytest.approx(
                {name: float(value) for name, value in expected.items()}, abs=1e-6
            )
            zero_scores |= {name for name, value in expected.items() if not value}
    assert zero_scores >= {NC, DAC, DDC, TLC, TTC, LK, HC}


def test_baselines_on_real_scenes_are_ordered(wmeval, shared):
    def run(directory, model, *options):
        output = wmeval.json("run", "navsim", "--data", shared / "data/driving" / directory, "--model", model, *options)
        return {key: score["value"] for key, score in output["scores"].items()}

    for directory in ("commonroad", "av2-noncommercial"):
        assert run(directory, "log-replay")["scene_pdm"] > 90 > run(directory, "constant-velocity")["scene_pdm"]
    # The Argoverse 2 recordings pass these sub-scores without the human filter.
    unfiltered = run("av2-noncommercial", "log-replay", "--set", "scene_pdm.human_filter=false")
    assert [unfiltered[f"scene_pdm/{name}"] for name in (NC, DAC, DDC, LK)] == [100] * 4
    tables = shared / "data/driving/nuscenes-format"
    assert "has no map of lanes" in wmeval.error("run", "navsim", "--data", tables, "--model", "log-replay")
