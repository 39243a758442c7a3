"""The three recipes, with planners and with saved predictions."""

import json

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving import planning
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.motion import from_frame
from wmeval_sdk import testing
from wmeval_sdk.scenes import Kind, Scene, Tracks

IDS = [f"s{n}" for n in range(8)]
TIMES = np.arange(-1, 7) / 2
SPEEDS = np.arange(5.0, 13)
STARTS = np.stack([500 + 40 * SPEEDS, 4e6 - SPEEDS, SPEEDS], 1)[:, None]
DRIVEN = np.stack([SPEEDS[:, None] * TIMES, np.zeros((8, 8))], -1)
GROUND_TRUTH = {"ids": IDS, "times": TIMES, "trajectories": from_frame(DRIVEN, STARTS)}
# Straight on at the right speed, drifting left by 1 m/s.
PLANNED = DRIVEN[:, 2:] + TIMES[2:, None] * [0, 1]
ON_MAP = from_frame(PLANNED, STARTS)


def score_predictions(predictions, ground_truth=GROUND_TRUTH, **task):
    options = {f"task.{name}": value for name, value in task.items()}
    return wm.evaluate(wm.recipe("trajectory", data=ground_truth, options=options), predictions=predictions)


def make_columns(trajectories, ids=IDS, **columns):
    return {"ids": ids, "trajectories": trajectories, **columns}


def assert_drifts(result):
    assert (result["ade"].value, result["fde"].value) == pytest.approx((1.75, 3))
    assert result["heading_error"].value == pytest.approx(np.degrees(np.arctan(1 / SPEEDS)).mean())


@pytest.mark.parametrize(
    ("predictions", "task"),
    [
        (make_columns(ON_MAP), {}),
        (dict(zip(IDS, ON_MAP, strict=True)), {}),
        (make_columns(PLANNED), {"frame": "x-forward"}),
        (make_columns(PLANNED[..., ::-1] * [-1, 1]), {"frame": "y-forward"}),
        (make_columns(np.diff(PLANNED, axis=1, prepend=0)), {"frame": "x-forward", "offsets": True}),
        (make_columns(np.diff(ON_MAP, axis=1, prepend=STARTS[..., :2])), {"offsets": True}),
        (make_columns(ON_MAP[:, 1::2], times=[1, 2, 3]), {}),
        (make_columns(ON_MAP[:, 1::2]), {"prediction_interval": 1}),
        (make_columns(2 * PLANNED, interval=1), {"frame": "x-forward"}),
    ],
)
def test_conventions_give_same_scores_and_leave_input_unchanged(predictions, task):
    before = {key: np.copy(value) for key, value in (predictions | {"truth": GROUND_TRUTH["trajectories"]}).items()}
    assert_drifts(score_predictions(predictions, **task))
    np.testing.assert_equal(predictions | {"truth": GROUND_TRUTH["trajectories"]}, before)


def test_file_formats_give_same_scores(tmp_path, wmeval):
    modes, probabilities = np.stack([ON_MAP + 1, ON_MAP], 1), [0.25, 0.75]
    np.savez(tmp_path / "truth.npz", **GROUND_TRUTH)
    np.savez(tmp_path / "plans.npz", **make_columns(modes, probabilities=[probabilities] * 8))
    entries = {
        name: {"trajectory": entry.tolist(), "probabilities": probabilities}
        for name, entry in zip(IDS, modes, strict=True)
    }
    (tmp_path / "keyed.json").write_text(json.dumps(entries))
    (tmp_path / "list.JSON").write_text(json.dumps([{"id": name, **entry} for name, entry in entries.items()]))
    rows = [(IDS[n], k, TIMES[2 + t], *modes[n, k, t], probabilities[k]) for n, k, t in np.ndindex(modes.shape[:3])]
    csv_text = "Plans\n\nID;Mode;Time (s);X;Y;Probability\n" + "\n".join(";".join(map(str, row)) for row in rows[::-1])
    (tmp_path / "plans.csv").write_text(csv_text.replace(".", ","))
    for name in ("plans.npz", "keyed.json", "list.JSON", "plans.csv"):
        scores = wmeval.json("run", "trajectory", "--data", tmp_path / "truth.npz", "--predictions", tmp_path / name)[
            "scores"
        ]
        assert scores["ade"]["value"] == pytest.approx(1.75), name
        assert scores["argoverse/brier_min_fde_6"]["value"] is not None


def with_nan(array):
    modified = array.copy()
    modified[3, 2, 0] = np.nan
    return modified


@pytest.mark.parametrize(
    ("predictions", "task", "cause"),
    [
        (make_columns(ON_MAP[:1], IDS[:1]), {}, "lacks 7 of the 8 samples: s1, s2, s3, s4, s5 and 2 more"),
        (make_columns(ON_MAP, list("abcdefgh")), {}, "Its ids look like 'a'"),
        (make_columns(with_nan(ON_MAP)), {}, "NaN, infinity or a missing step for s3"),
        (make_columns(ON_MAP, [*IDS[:7], "s2"]), {}, "duplicate ids: s2"),
        (make_columns(ON_MAP[:7]), {}, "8 ids and 7 trajectories"),
        (make_columns(ON_MAP.swapaxes(1, 2)), {}, r"has the shape \(2, 6\)"),
        (make_columns([*ON_MAP[:7], ON_MAP[7, :5]]), {}, r"but not s7 \(5, 2\)"),
        (make_columns(ON_MAP[:, :4]), {}, "have 4 steps, and the task asks for 6"),
        (make_columns(ON_MAP[:, :4], interval=0.5), {}, "end at 2 s, short of the horizon of 3 s"),
        (make_columns(ON_MAP, probabilities=np.full((8, 1), 1.5)), {}, "not from 0 to 1"),
        (make_columns(ON_MAP, probabilities=np.ones((8, 2))), {}, "Give one a mode"),
        (make_columns(PLANNED), {}, "s0 starts .* m from the ego, which suggests a wrong coordinate frame"),
        (make_columns(ON_MAP), {"frame": "x-forward"}, "task.frame"),
        (make_columns(PLANNED), {"frame": "y-forward"}, "drive sideways.*task.frame.*x-forward"),
        (make_columns(np.diff(PLANNED, axis=1, prepend=0)), {"frame": "x-forward"}, "task.offsets.*True"),
        (make_columns(PLANNED), {"frame": "x-forward", "offsets": True}, "task.offsets.*False"),
        (make_columns(ON_MAP), {"horizon": 4}, "true trajectories end at 3 s"),
        (make_columns(ON_MAP), {"horizon": 2.2}, "no multiple of 0.5 s"),
        ({"trajectories": ON_MAP}, {}, "lacks 'ids'"),
    ],
)
def test_invalid_predictions_raise(predictions, task, cause):
    with pytest.raises(wm.UserError, match=cause):
        score_predictions(predictions, **task)


def test_invalid_files_raise(tmp_path):
    np.savez(tmp_path / "pickled.npz", ids=np.array([{}], object), trajectories=ON_MAP[:1])
    texts = {
        "twice.json": '{"a": [[0, 0]], "a": [[1, 1]]}',
        "cut.json": '{"a": [[0, 0',
        "words.json": '{"a": [["left", 0]]}',
        "twice.csv": "id,t,x,y\na,1,0,0\na,1,1,1\n",
        "gap.csv": "id,t,x,y\na,1,0,0\na,2,1,1\nb,1,0,0\n",
        "empty.npz": "",
        "plans.txt": "",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    causes = ["duplicate ids: a", "not valid JSON", "not laid out", "line 3: a duplicate row", "missing step for b"]
    causes += ["not an npz", "Save it as .npz", "plain arrays", "is not a file"]
    for name, cause in zip([*texts, "pickled.npz", "absent.npz"], causes, strict=True):
        with pytest.raises(wm.UserError, match=f"{name}.*{cause}"):
            score_predictions(tmp_path / name)


def test_partial_and_check_frame_options_relax_validation():
    result = score_predictions(make_columns(ON_MAP[:3], IDS[:3]), partial=True)
    assert (result["fde"].n, result["fde"].value) == (3, pytest.approx(3))
    assert score_predictions(make_columns(GROUND_TRUTH["trajectories"][:, 2:] + [30, 40]), check_frame=False)[
        "ade"
    ].value == pytest.approx(50)


def test_missing_steps_are_masked():
    ground_truth = GROUND_TRUTH["trajectories"].copy()
    ground_truth[0, -2:], ground_truth[1, 2:] = np.nan, np.nan
    result = score_predictions(make_columns(ON_MAP), GROUND_TRUTH | {"trajectories": ground_truth})
    assert (result["ade"].n, result["ade"].value) == (7, pytest.approx((1.25 + 6 * 1.75) / 7))
    assert (result["fde"].n, result["fde"].value) == (6, pytest.approx(3))
    assert result["ade/distance_at_3s"].value == pytest.approx(3)


def test_ground_truth_without_start_requires_map_frame():
    ground_truth = make_columns(GROUND_TRUTH["trajectories"][:, 2:], interval=0.5)
    assert_drifts(score_predictions(make_columns(ON_MAP), ground_truth))
    with pytest.raises(wm.UserError, match="wrong coordinate frame"):
        score_predictions(make_columns(PLANNED), ground_truth)
    with pytest.raises(wm.UserError, match="pose at time 0 is unknown"):
        score_predictions(make_columns(PLANNED), ground_truth, frame="x-forward")
    with pytest.raises(wm.UserError, match="no position at time 0"):
        wm.evaluate(wm.recipe("trajectory", data=ground_truth), "constant-velocity")
    with pytest.raises(wm.UserError, match="starts far from the origin"):
        wm.evaluate(wm.recipe("nuscenes-planning", data=ground_truth), predictions=make_columns(PLANNED))


def test_run_directory_rejects_changed_predictions(tmp_path):
    recipe = wm.recipe("trajectory", data=GROUND_TRUTH, metrics=["fde"])
    wm.evaluate(recipe, predictions=make_columns(ON_MAP), out=tmp_path)
    assert wm.evaluate(recipe, predictions=make_columns(ON_MAP), out=tmp_path)["fde"].value == pytest.approx(3)
    with pytest.raises(wm.UserError, match="predictions"):
        wm.evaluate(recipe, predictions=make_columns(ON_MAP + 0.1), out=tmp_path)


def test_constant_velocity_on_curve_matches_closed_form():
    result = wm.evaluate(wm.recipe("long-horizon-planning", data=bend()), "constant-velocity")
    angle = 64 / 80
    assert result["fde"].n == 3
    assert result["fde"].value == pytest.approx(np.hypot(64 - 80 * np.sin(angle), 80 - 80 * np.cos(angle)))
    assert result["comfort_rate"].value == 100
    assert result["expert_similarity"].value == pytest.approx((2 + np.exp(-(0.8**2) / 2)) / 3, abs=1e-3)


def test_custom_behaviour_encoder_is_used():
    class EndPoint(wm.Extractor):
        def load(self, runtime):
            return lambda paths, times: paths[:, -1]

    recipe = wm.recipe("long-horizon-planning", data=bend(), options={"task.encoder": EndPoint()})
    assert wm.evaluate(recipe, "constant-velocity")["expert_similarity"].value == pytest.approx(np.cos(0.4))


class CallbackPlanner(wm.PlannerAdapter):
    def __init__(self, plan_function):
        self._plan_function = plan_function

    def options(self):
        return {}

    def plan(self, observation, times):
        return self._plan_function(observation, times)


def test_planner_observes_only_history():
    scene, observations = bend(seconds=3), []
    scene.tracks.states[2, :1] = np.nan  # the pedestrian appears after time 0

    def plan_function(observation, times):
        observations.append(observation)
        return wm.adapter("constant-velocity").plan(observation, times)

    wm.evaluate(wm.recipe("trajectory", data=scene), CallbackPlanner(plan_function))
    (observation,) = observations
    assert (observation.future, list(observation.commands), observation.times[-1]) == (None, [None], 0)
    assert observation.agents.shape == (1, 1, 21, 4)
    assert np.isnan(observation.ego[0, :-1]).all()
    assert list(observation.maps[0].lanes) == ["lane"]

    commanded = CallbackPlanner(plan_function)
    commanded.takes_command = True
    wm.evaluate(wm.recipe("trajectory", data=scene), commanded)
    assert list(observations[-1].commands) == ["left"]


@pytest.mark.parametrize(
    ("plan_function", "cause"),
    [
        (lambda observation, times: np.full((len(observation.ids), len(times), 2), np.nan), "NaN.* for bend/ego/0"),
        (lambda observation, times: np.zeros((len(observation.ids), 4, 2)), r"returned the shape \(1, 4, 2\)"),
        (
            lambda observation, times: np.zeros((len(observation.ids), len(times), 2)),
            "bend/ego/10 starts 8.0 m from the ego",
        ),
    ],
)
def test_invalid_planner_output_raises(plan_function, cause):
    with pytest.raises(wm.UserError, match=cause):
        wm.evaluate(wm.recipe("trajectory", data=bend(seconds=5)), CallbackPlanner(plan_function))


def make_passing_scene(kind, *, first_step=0):
    """The ego drives up the y axis at 8 m/s. An agent is stationary 4 m left of its position at 1 s."""
    times = np.arange(7) / 2
    states = np.zeros((2, 7, 4))
    states[0, :, 1], states[0, :, 2:], states[1] = 8 * times, (np.pi / 2, 8), (-4, 8, 0, 0)
    states[1, :first_step] = np.nan
    sizes = np.array([[4.0, 2], [1, 1]])
    tracks = Tracks(ids=("ego", "thing"), kinds=np.array([Kind.VEHICLE, kind]), sizes=sizes, times=times, states=states)
    return Scene(id="passing", tracks=tracks, ego="ego")


SWERVE = {"passing/ego/0": [[-2, 4], [-4, 8], [-2, 13], [0, 17], [0, 21], [0, 25]]}
PROTOCOLS = ("exact", "uniad", "stp3", "vad", "sparsedrive")


@pytest.mark.parametrize(
    ("scene", "detecting_protocols"),
    [
        (make_passing_scene(Kind.VEHICLE), PROTOCOLS),
        (make_passing_scene(Kind.PEDESTRIAN), ("exact", "stp3", "vad", "sparsedrive")),
        (make_passing_scene(Kind.STATIC), ("exact", "sparsedrive")),
        (make_passing_scene(Kind.CYCLIST, first_step=1), ("exact", "uniad", "stp3", "sparsedrive")),
    ],
)
def test_protocols_select_obstacles_and_averaging(scene, detecting_protocols):
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=scene), predictions=SWERVE)
    rates = {"exact": [100, 100, 100], "uniad": [100, 0, 0]}
    for name in PROTOCOLS:
        expected = rates.get(name, [50, 25, 100 / 6]) if name in detecting_protocols else [0, 0, 0]
        assert [result[f"{name}/collision_{s}s"].value for s in (1, 2, 3)] == pytest.approx(expected), name
        assert result[f"{name}/l2_1s"].value == pytest.approx(4 if name in rates else 3)
        assert result[f"{name}/gt_collision_avg"].value == 0


def test_only_exact_counts_collision_shared_with_ground_truth():
    scene = make_passing_scene(Kind.VEHICLE)
    scene.tracks.states[1, :, 0] = 0
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=scene), "log-replay")
    assert [result[f"{name}/collision_1s"].value for name in PROTOCOLS] == [100, 0, 0, 0, 0]
    assert [result[f"{name}/gt_collision_1s"].value for name in PROTOCOLS] == [100, 100, 50, 50, 50]


def test_collision_metrics_require_agents():
    with pytest.raises(wm.UserError, match="no `agents`"):
        wm.evaluate(wm.recipe("nuscenes-planning", data=GROUND_TRUTH), "log-replay")


@pytest.mark.parametrize("name", ["trajectory", "nuscenes-planning", "long-horizon-planning"])
def test_scores_are_invariant_to_scene_pose_and_recipe_round_trip(name, tmp_path):
    scene = bend()
    moved = attrs.evolve(scene.tracks, states=from_frame(scene.tracks.states, np.array([6e5, 4e6, 2.0])))
    wm.recipe(name).save(tmp_path / "recipe.toml")
    original = wm.evaluate(wm.recipe(name, data=scene), "constant-velocity")
    translated = wm.evaluate(
        wm.recipe(tmp_path / "recipe.toml", data=attrs.evolve(scene, tracks=moved)), "constant-velocity"
    )
    for key, entry in original.scores.items():
        assert translated[key].value == pytest.approx(entry.value, abs=1e-4), key


def test_exported_observations_suffice_to_predict(tmp_path, wmeval):
    np.savez(tmp_path / "truth.npz", **GROUND_TRUTH)
    wmeval(
        "export",
        "trajectory",
        "--data",
        tmp_path / "truth.npz",
        "--model",
        "constant-velocity",
        "--out",
        tmp_path / "out",
    )
    exported = np.load(tmp_path / "out/observations-0000.npz")
    step = (exported["ego"][:, -1:, :2] - exported["ego"][:, -2:-1, :2]) / np.diff(exported["history"])[-1]
    plans = make_columns(exported["ego"][:, -1:, :2] + step * exported["times"][:, None], exported["ids"])
    assert score_predictions(plans)["fde"].value == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", list(planning.wmeval_metrics()))
def test_metric_passes_plugin_checks(name):
    testing.check_metric(name)


def test_baselines_and_dataset_pass_plugin_checks():
    for name in ("constant-velocity", "log-replay"):
        testing.check_adapter(name)
    for root in (bend(), GROUND_TRUTH):
        testing.check_dataset(wm.dataset("scenes", root=root))
