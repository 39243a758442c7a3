"""Plans as planners and benchmarks save them: VAD, UniAD, GPT-Driver, nuScenes and Argoverse 2."""

import collections
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import wmeval_sdk as wm

IDS = [f"token{index}" for index in range(6)]
TIMES = np.arange(1, 7) / 2
PATHS = np.arange(4, 10)[:, None, None] * TIMES[:, None] * [0, 1]
RIGHT = np.array([1.0, 0.0])
TRUTH = {"ids": IDS, "times": TIMES, "trajectories": PATHS}


class Boxes(dict):
    """A class that the reader cannot import."""


def evaluate_pickle(path, content, protocol=pickle.DEFAULT_PROTOCOL, **options):
    path.write_bytes(pickle.dumps(content, protocol))
    options = {"dataset.frame": "y-forward"} | {f"task.{name}": value for name, value in options.items()}
    return wm.evaluate(wm.recipe("trajectory", data=TRUTH, options=options), predictions=path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("convert", [torch.tensor, np.array])
@pytest.mark.parametrize("offsets", [False, True])
def test_vad_pickle_uses_commanded_mode_and_sums_offsets(tmp_path, protocol, convert, offsets):
    modes = PATHS[:, None] + np.array([0.5, -1, 2])[:, None, None] * RIGHT
    results = {
        token: [convert(np.diff(modes, axis=2, prepend=0))[index], convert(np.eye(3)[index % 3][None, None, None])]
        for index, token in enumerate(IDS)
    }
    content = {"meta": Boxes(use_camera=True), "results": collections.defaultdict(list), "plan_results": results}
    result = evaluate_pickle(tmp_path / "results.pkl", content, protocol, offsets=offsets)
    assert result["ade"].value == pytest.approx(3.5 / 3)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_uniad_pickle_uses_planning_traj(tmp_path, is_wrapped):
    entries = [
        {"token": token, "boxes_3d": Boxes(a=1), "planning_traj_gt": [torch.tensor(path)]}
        | {"planning_traj": torch.tensor((path + RIGHT).T.copy()).float().T[None]}
        for token, path in zip(IDS, PATHS, strict=True)
    ]
    content = {"bbox_results": entries} if is_wrapped else entries
    assert evaluate_pickle(tmp_path / "results.pkl", content, 2)["ade"].value == pytest.approx(1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
def test_pickled_tensor_dtypes_are_decoded(tmp_path, dtype):
    content = {token: torch.tensor([[3, 0]] * 6, dtype=dtype) for token in IDS}
    result = evaluate_pickle(tmp_path / "plans.pkl", content, frame="y-forward", check_frame=False)
    assert result["ade"].value == pytest.approx(np.hypot(3, PATHS[..., 1]).mean())


@pytest.mark.parametrize("origin_count", [0, 1])
def test_gpt_driver_pickle_is_dict_of_arrays(tmp_path, origin_count):
    content = {token: np.pad(path + RIGHT, [(origin_count, 0), (0, 0)]) for token, path in zip(IDS, PATHS, strict=True)}
    assert evaluate_pickle(tmp_path / "plans.pkl", content, frame="y-forward")["ade"].value == pytest.approx(1)


def test_pickle_code_is_not_run(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(wm.UserError, match="not laid out as"):
        evaluate_pickle(tmp_path / "plans.pkl", {IDS[0]: DirectoryCreator()})
    assert not (tmp_path / "created").exists()


def test_vad_pickle_without_command_is_rejected(tmp_path):
    with pytest.raises(wm.UserError, match="not one-hot"):
        evaluate_pickle(tmp_path / "results.pkl", {"plan_results": {"a": [np.ones((3, 6, 2)), np.zeros(3)]}})


@pytest.mark.parametrize("convert", [np.asarray, np.log, lambda values: 10 * values - 3])
def test_nuscenes_submission_with_scores_and_unequal_mode_counts(convert):
    generator, entries, errors = np.random.default_rng(0), [], []
    for token, path, mode_count in zip(IDS, PATHS, [3, 7, 7, 1, 5, 3], strict=True):
        offsets, probabilities = generator.uniform(0, 3, mode_count), generator.dirichlet(np.ones(mode_count))
        prediction = (path + offsets[:, None, None] * RIGHT).tolist()
        entries.append({"instance": "i", "sample": token, "prediction": prediction})
        entries[-1]["probabilities"] = convert(probabilities).tolist()
        errors.append(offsets[np.argsort(-probabilities)])
    truth = TRUTH | {"ids": [f"i_{token}" for token in IDS]}
    result = wm.evaluate(wm.recipe("trajectory", data=truth), predictions=entries)
    for top in (1, 5, 10):
        assert result[f"nuscenes/min_ade_{top}"].value == pytest.approx(np.mean([row[:top].min() for row in errors]))
    assert result["ade/mean_of_modes"].value == pytest.approx(np.mean([row.mean() for row in errors]))


def evaluate_argoverse(directory, track_ids):
    """Score plans 1 m beside each of `track_ids`, in a scenario whose focal track is "5"."""
    rows = [
        {"track_id": track, "object_type": "vehicle", "focal_track_id": "5", "timestep": step, "heading": 0.0}
        | {"position_x": float(step), "position_y": float(track), "velocity_x": 10.0, "velocity_y": 0.0}
        for track in ("2", "5")
        for step in range(110)
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), directory / "scenario_a.parquet")
    rows = [
        {"scenario_id": "a", "track_id": track, "probability": 1.0}
        | {"predicted_trajectory_x": np.arange(50.0, 110), "predicted_trajectory_y": [float(track) + 1] * 60}
        for track in track_ids
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path := directory / "submission.parquet")
    return wm.evaluate(wm.recipe("trajectory", data=directory / "scenario_a.parquet"), predictions=path)


@pytest.mark.parametrize("track_ids", ["25", "52", "5"])
def test_argoverse_submission_scores_focal_track(tmp_path, track_ids):
    assert evaluate_argoverse(tmp_path, track_ids)["fde"].value == pytest.approx(1)


def test_argoverse_submission_without_focal_track_is_rejected(tmp_path):
    with pytest.raises(wm.UserError, match="tracks 2 of a, and not its focal track 5"):
        evaluate_argoverse(tmp_path, "2")
