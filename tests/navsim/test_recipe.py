import io
import json
import lzma
import os
import pickle
import shutil

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.navsim.files import dump_pickle, make_trajectory, write_cache, write_submission
from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim import cache, scene_cache, unpickler
from wmeval_plugins.driving.navsim.cache import read_scene
from wmeval_plugins.driving.navsim.dataset import LoadedScenes
from wmeval_plugins.driving.navsim.score import EC, score_plans
from wmeval_plugins.driving.navsim.submissions import read_submission
from wmeval_plugins.driving.navsim.synthetic import made_up_plans, made_up_scene
from wmeval_plugins.driving.navsim.task import Navsim

TIMES = np.arange(1, 9) * 0.5
# Token order differs from time order, and frame 3 of the first log is not a sample.
SCENES = [
    attrs.evolve(made_up_scene(seed, frame=frame), id=token)
    for token, seed, frame in zip("dbcafeg", [1, 1, 1, 1, 1, 4, 4], [0, 1, 2, 4, 5, 0, 1], strict=True)
]
PREVIOUS_TOKENS = {"b": "d", "c": "b", "f": "a", "g": "e"}
PLANS = {scene.id: made_up_plans(scene, 1, 5)[0] if scene.id in "cf" else scene.human for scene in SCENES}


def compute_expected(tokens=PLANS, plans=PLANS, column="score"):
    """Return the mean that `score_plans` gives, as an approximate value."""
    scenes, values = {scene.id: scene for scene in SCENES}, []
    for token in tokens:
        previous = (
            (scenes[PREVIOUS_TOKENS[token]], plans[PREVIOUS_TOKENS[token]])
            if PREVIOUS_TOKENS.get(token) in plans
            else None
        )
        values.append(score_plans(scenes[token], plans[token][None], previous=previous)[column].item())
    return pytest.approx(100 * np.nanmean(values), abs=1e-5)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("navsim") / "metric_cache", SCENES)


@pytest.fixture
def cache_copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "metric_cache")


def evaluate(data, predictions=None, model=None, **settings):
    recipe = wm.recipe("navsim", data=data).with_options({f"task.{key}": value for key, value in settings.items()})
    return wm.evaluate(recipe, model, predictions=predictions)


@pytest.mark.parametrize("version", [1, 2])
def test_read_scene_round_trips_scores(version, tmp_path):
    scene = made_up_scene(1, version=version)
    (path,) = write_cache(tmp_path, [scene]).rglob("*.pkl")
    read, plans = read_scene(path), made_up_plans(scene, 40)
    assert (read.id, read.version, read.time_us) == (scene.id, version, scene.time_us)
    for name, values in score_plans(scene, plans).items():
        np.testing.assert_allclose(score_plans(read, plans)[name], values, atol=1e-7)


def test_submission_v1_0_scores_like_later_formats(data, tmp_path):
    entries = {token: make_trajectory(poses, 0.5) for token, poses in PLANS.items()}
    (tmp_path / "old.pkl").write_bytes(dump_pickle({"predictions": entries}, 4))
    expected_score = evaluate(data, write_submission(tmp_path / "new.pkl", PLANS))["epdms"].value
    assert evaluate(data, tmp_path / "old.pkl")["epdms"].value == expected_score


def test_cli_scores_submission(wmeval, data, tmp_path):
    submission = write_submission(tmp_path / "submission.pkl", PLANS)
    scores = wmeval.json("run", "navsim", "--data", data, "--predictions", submission)["scores"]
    assert scores["epdms"]["value"] == compute_expected()
    assert (scores[f"epdms/{EC}"]["value"], scores[f"epdms/{EC}"]["n"]) == (
        compute_expected(column=EC),
        len(PREVIOUS_TOKENS),
    )
    assert 0 < scores[f"epdms/{EC}"]["value"] < 100
    assert not any(key.startswith("pdms") for key in scores)


def test_v1_cache_reports_only_pdms(wmeval, tmp_path):
    scenes = [made_up_scene(seed, version=1) for seed in range(3)]
    plans = {scene.id: made_up_plans(scene, 1)[0].astype(np.float32) for scene in scenes}
    data, submission = (
        write_cache(tmp_path / "cache", scenes),
        write_submission(tmp_path / "s.pkl", plans, key="predictions"),
    )
    mean = np.mean([score_plans(scene, plans[scene.id][None])["score"].item() for scene in scenes])
    assert evaluate(data, submission)["pdms"].value == pytest.approx(100 * mean)
    run = "run", "navsim", "--data", data, "--model"
    assert "is a metric cache of NAVSIM v1. Use pdms" in wmeval.error(*run, "constant-velocity", "--metrics", "epdms")
    assert "does not contain the recorded trajectory" in wmeval.error(*run, "log-replay")


def test_extended_comfort_spans_work_units(data, monkeypatch):
    monkeypatch.setattr(Navsim, "get_work_unit_size", lambda self, model: (1, 1))
    result = evaluate(data, PLANS)
    assert (result["epdms"].value, result[f"epdms/{EC}"].n) == (compute_expected(), len(PREVIOUS_TOKENS))


def test_extended_comfort_uses_sample_outside_limit(data):
    single_scores = [compute_expected(token) for token in PLANS]
    results = [
        wm.evaluate(attrs.evolve(wm.recipe("navsim", data=data), limit=1, seed=seed), predictions=PLANS)
        for seed in range(6)
    ]
    assert all(result["epdms"].value in single_scores for result in results)
    assert any(result[f"epdms/{EC}"].n for result in results)


def test_missing_predictions_raise_unless_partial(data):
    subset = {token: plan for token, plan in PLANS.items() if token not in "bg"}
    with pytest.raises(wm.UserError, match="lacks 2 of the 7 samples: b, g"):
        evaluate(data, subset)
    result = evaluate(data, subset | {"other": PLANS["a"]}, partial=True)
    assert (result["epdms"].value, result[f"epdms/{EC}"].n) == (compute_expected(subset, subset), 1)
    assert result.coverage["skipped"] == {"no prediction": 2}
    assert list(result.coverage["notes"].values()) == [1]


def test_generic_formats_and_conventions_give_same_score(data, tmp_path):
    poses = np.array(list(PLANS.values()))
    np.savez(tmp_path / "plans.npz", ids=list(PLANS), trajectories=poses)
    (tmp_path / "plans.json").write_text(json.dumps({token: plan.tolist() for token, plan in PLANS.items()}))
    rows = [f"{id};{t};{x};{y};{yaw}" for id, plan in PLANS.items() for t, (x, y, yaw) in zip(TIMES, plan, strict=True)]
    (tmp_path / "plans.csv").write_text("\n".join(["My plans", "Token;T;X;Y;Heading", *rows]).replace(".", ","))
    for name in ("plans.npz", "plans.json", "plans.csv"):
        assert evaluate(data, tmp_path / name)["epdms"].value == compute_expected()

    offsets = poses.copy()
    offsets[:, 1:, :2] = np.diff(poses[..., :2], axis=1)
    conventions = [
        (from_frame(poses, np.array([0, 0, np.pi / 2])), {"frame": "y-forward"}, "drive sideways"),
        (from_frame(poses, np.array([scene.start for scene in SCENES])[:, None]), {"frame": "map"}, "frame"),
        (offsets, {"offsets": True}, "look like offsets"),
    ]
    for converted, settings, message in conventions:
        columns = {"ids": list(PLANS), "trajectories": converted}
        assert evaluate(data, columns, **settings)["epdms"].value == compute_expected()
        with pytest.raises(wm.UserError, match=message):
            evaluate(data, columns)


def test_most_likely_mode_is_scored(data):
    modes = np.array([[np.zeros((8, 3)), plan] for plan in PLANS.values()])
    columns = {"ids": list(PLANS), "trajectories": modes, "probabilities": np.tile([0.4, 0.6], (len(modes), 1))}
    assert evaluate(data, columns)["epdms"].value == compute_expected()


def test_plans_without_heading_use_travel_direction_and_warn(data):
    straight = {token: np.column_stack([plan[:, 0], np.zeros((8, 2))]) for token, plan in PLANS.items()}
    result = evaluate(data, {token: plan[:, :2] for token, plan in straight.items()})
    assert result["epdms"].value == compute_expected(plans=straight)
    assert any("no heading" in warning for warning in result.warnings())


@pytest.mark.parametrize("protocol", [4, 5])
def test_submission_at_10_hz_over_8_s_is_resampled(data, tmp_path, protocol):
    def upsample(plan):
        columns = [np.interp(np.arange(1, 81) / 10, np.r_[0, TIMES], np.r_[0, column]) for column in plan.T]
        return np.array(columns).T  # in Fortran's order

    plans = {np.str_(token): upsample(plan) for token, plan in PLANS.items()}
    path = write_submission(tmp_path / "submission.pkl", plans, interval=0.1, protocol=protocol)
    assert evaluate(data, path)["epdms"].value == compute_expected()


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"c": np.full((8, 3), np.nan)}, {}, "submission.pkl: NaN.* for c"),
        ({"c": np.zeros((6, 3))}, {}, r"but not c \(6, 3\)"),
        ({"c": PLANS["c"] + [500, 0, 0]}, {}, "plan for c starts 50.* wrong coordinate frame"),
        ({"c": np.array([["a"] * 3] * 8)}, {}, "where numbers are expected"),
        ({}, {"interval": 0.25}, "end at 2 s"),
        ({}, {"seeds": 2}, "2 seeds"),
        ({}, {"key": "plans"}, "no dict or list under 'predictions'"),
    ],
)
def test_invalid_submission_raises(data, tmp_path, changed, options, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate(data, write_submission(tmp_path / "submission.pkl", PLANS | changed, **options))


def test_unlisted_class_is_rejected_without_execution(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "submission.pkl").write_bytes(pickle.dumps({"predictions": [CreatesDirectory()]}))
    (tmp_path / "metric_cache.pkl").write_bytes(lzma.compress(pickle.dumps(CreatesDirectory())))
    for read, name in ((read_submission, "submission.pkl"), (read_scene, "metric_cache.pkl")):
        with pytest.raises(wm.UserError, match=r"references \w+\.mkdir"):
            read(tmp_path / name)
    assert not (tmp_path / "created").exists()


def test_cache_is_found_from_parent_without_metadata(cache_copy):
    shutil.rmtree(cache_copy / "metadata")
    assert evaluate(cache_copy.parent, PLANS)["epdms"].value == compute_expected()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "missing 1 of the 7 files"),
        (lambda path: path.write_bytes(b""), "c/metric_cache.pkl is not a file of a NAVSIM"),
        (lambda path: path.write_bytes(b"version https://git-lfs"), "c/metric_cache.pkl is not a file of a NAVSIM"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2000]), "c/metric_cache.pkl is not a file of a NAVSIM"),
        (lambda path: path.write_bytes(lzma.compress(pickle.dumps([1]))), "contains no MetricCache"),
    ],
)
def test_corrupt_cache_raises(cache_copy, corrupt, message):
    corrupt(*cache_copy.glob("*/*/c/*.pkl"))
    with pytest.raises(wm.UserError, match=message):
        evaluate(cache_copy, PLANS)


def test_wrong_directory_mixed_versions_and_oversized_file_raise(cache_copy, tmp_path, monkeypatch):
    with pytest.raises(wm.UserError, match=r"Point data=\S+ at NAVSIM's metric cache"):
        evaluate(cache_copy / "metadata", PLANS)
    shutil.rmtree(cache_copy / "metadata")
    write_cache(cache_copy, [made_up_scene(9, version=1)])
    shutil.rmtree(cache_copy / "metadata")
    with pytest.raises(wm.UserError, match=r"is of NAVSIM v1 and .* of v2"):
        evaluate(cache_copy, PLANS)
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 22)
    (tmp_path / "large.pkl").write_bytes(lzma.compress(bytes(1 << 23), preset=0))
    with pytest.raises(wm.UserError, match="more than 4 MiB"):
        read_scene(tmp_path / "large.pkl")


@pytest.mark.parametrize("version", [1, 2])
def test_scene_cache_round_trips_and_tracks_file_content(version, tmp_path, empty_cache, monkeypatch):
    scenes = [made_up_scene(seed, version=version, agent_count=seed) for seed in (0, 1, 4, 12)]
    scenes[-1] = attrs.evolve(scenes[-1], unseen=frozenset(["agent3"]))
    assert version == 1 or any(scene.red_lanes for scene in scenes)
    data = write_cache(tmp_path / "data", scenes)
    first = evaluate(data, model="constant-velocity", remember=True).scalars()
    paths = sorted(data.rglob("*.pkl"))
    with monkeypatch.context() as patch:
        patch.delattr(cache, "decompress_file")
        assert evaluate(data, model="constant-velocity", remember=True).scalars() == first
        cached_scenes = [scene_cache.start_cached_read(path, path.parent.name)() for path in paths]
    for path, scene in zip(paths, cached_scenes, strict=True):
        np.testing.assert_equal(attrs.asdict(scene), attrs.asdict(read_scene(path)))
    shutil.copy(paths[0], paths[1])
    np.testing.assert_array_equal(scene_cache.start_cached_read(paths[1], "")().start, cached_scenes[0].start)


def test_synthetic_scenes_are_skipped(tmp_path):
    result = evaluate(write_cache(tmp_path, SCENES[:3], synthetic="b"), model="constant-velocity")
    assert (result.coverage["scored"], result[f"epdms/{EC}"].value) == (2, None)
    assert "two-stage" in next(iter(result.coverage["skipped"]))


def test_baselines_match_score_plans(data):
    constant_velocity = {scene.id: np.column_stack([scene.start[3] * TIMES, np.zeros((8, 2))]) for scene in SCENES}
    assert evaluate(data, model="constant-velocity")["epdms"].value == compute_expected(plans=constant_velocity)
    assert evaluate(data, model="log-replay")["epdms"].value == compute_expected(plans={s.id: s.human for s in SCENES})


def test_planner_observes_only_history(tmp_path):
    class RecordingPlanner(wm.PlannerAdapter):
        def plan(self, observation, times):
            observations.append(observation)
            return wm.adapter("constant-velocity").plan(observation, times)[..., :2]

    observations, scene = [], attrs.evolve(SCENES[0], unseen=frozenset(["agent0"]))
    evaluate(write_cache(tmp_path, [scene]), model=RecordingPlanner())
    (observation,) = observations
    assert observation.future is None and observation.times.tolist() == [-1.5, -1, -0.5, 0]
    np.testing.assert_allclose(observation.agents[0, :, -1, :2], scene.agents.states[1:, 0, :2])
    np.testing.assert_allclose(np.hypot(*(observation.ego[0, :, :2] - scene.past[:, :2]).T), 1.461)


def test_planner_output_in_ego_frame_raises():
    class EgoFramePlanner(wm.PlannerAdapter):
        def plan(self, observation, times):
            return np.zeros((len(observation.ids), len(times), 3))

    with pytest.raises(wm.UserError, match="wrong coordinate frame"):
        wm.evaluate(attrs.evolve(wm.recipe("navsim"), dataset=LoadedScenes(scenes=SCENES)), EgoFramePlanner())


def test_run_directory_rejects_changed_predictions(data, tmp_path):
    recipe = wm.recipe("navsim", data=data)
    assert wm.evaluate(recipe, predictions=PLANS, out=tmp_path)["epdms"] == wm.load(tmp_path)["epdms"]
    with pytest.raises(wm.UserError, match="predictions"):
        wm.evaluate(recipe, predictions=PLANS | {"a": PLANS["a"] / 2}, out=tmp_path)


def test_task_examples_score_every_sample(tmp_path):
    for example, name in zip(Navsim.examples(tmp_path), ("epdms", "pdms", "scene_pdm"), strict=True):
        result = wm.evaluate(wm.Recipe(dataset=example.dataset, task=example.task, metrics=[name]), example.model)
        assert result[name].n == result.coverage["listed"] >= 4


@pytest.mark.parametrize("values", [[], [1, 2.5], [np.float64(1), np.float64(2.5)], [np.float32(1), np.int64(2), 3.5]])
def test_decode_scalars_accepts_mixed_dtypes(values):
    assert unpickler.decode_scalars(unpickler.load_pickle(io.BytesIO(pickle.dumps(values)))).tolist() == values
