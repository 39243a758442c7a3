"""Columns, keys, units and dtypes that could be misread: each is used correctly, or named in an error."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import long_recordings
from wmeval_sdk.errors import use_flag_names

IDS = [f"s{index}" for index in range(12)]
TIMES = np.arange(-2, 7) / 2
PATHS = np.linspace(5, 15, len(IDS))[:, None, None] * TIMES[:, None] * [1, 0]
TRUTH = {"ids": IDS, "times": TIMES, "trajectories": PATHS}
FUTURE, FUTURE_TIMES = PATHS[:, 3:], TIMES[3:]
LEFT = np.array([0.0, 1.0])
MODES = np.stack([FUTURE + 3 * LEFT, FUTURE + 0.1 * LEFT], 1)
PROBABILITIES = np.tile([0.1, 0.9], (len(IDS), 1))


def evaluate(predictions, data=TRUTH, metrics=("ade",), **options):
    return wm.evaluate(wm.recipe("trajectory", data=data, metrics=list(metrics), **options), predictions=predictions)


def create_plans(trajectories=FUTURE, **columns):
    return {"ids": IDS, "trajectories": trajectories, **columns}


def write_csv(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def write_steps(path, header, times, values):
    rows = [
        (name, time, *step)
        for name, steps in zip(IDS, values, strict=True)
        for time, step in zip(times, steps, strict=True)
    ]
    return write_csv(path, header, rows)


@pytest.mark.parametrize("key", ["probability", "probs", "Scores", "confidences", "pred_scores", "log_probs"])
def test_probability_alias_selects_mode(key):
    values = np.log(PROBABILITIES) if key == "log_probs" else PROBABILITIES
    result = evaluate(create_plans(MODES, **{key: values}), metrics=["argoverse"])
    assert result["argoverse/min_ade_1"].value == pytest.approx(0.1)
    assert result["argoverse/brier_min_fde_6"].value == pytest.approx(0.1 + 0.1**2)


@pytest.mark.parametrize("scores", [[1.0, 1.0], [0.0, 0.0], [0.7, 0.9]])
def test_unnormalized_scores_rank_modes_without_brier_score(scores):
    result = evaluate(create_plans(MODES, probabilities=[scores] * len(IDS)), metrics=["ade", "argoverse"])
    assert result["ade"].value == pytest.approx(0.1 if scores[1] > scores[0] else 3)
    assert result["argoverse/brier_min_fde_6"].value is None


@pytest.mark.parametrize(
    ("key", "content"),
    [("mode_weights", "probability"), ("fps", "time"), ("refined_traj", "prediction"), ("padding", "mask")],
)
def test_unread_key_is_named(key, content):
    with pytest.raises(wm.UserError, match=f"'{key}' is not read, and could be the {content}"):
        evaluate(create_plans(MODES, **{key: PROBABILITIES}))
    entries = {name: {"trajectory": modes, key: 1} for name, modes in zip(IDS, MODES, strict=True)}
    with pytest.raises(wm.UserError, match=f"'{key}' is not read"):
        evaluate(entries)


def test_key_that_cannot_change_score_is_ignored():
    extras = {"remarks": IDS, "gt_trajectories": FUTURE, "scores": np.full(12, 7.0), "timestamp": np.arange(12)}
    assert evaluate(create_plans(FUTURE + LEFT, model="m", inference_time=0.2, **extras))["ade"].value == 1


@pytest.mark.parametrize("header", ["x,y,pred_x,pred_y", "gt_x,gt_y,x,y", "X True,Y True,xPred,yPred"])
def test_table_with_truth_and_prediction_gives_each_role_its_columns(tmp_path, header):
    path = write_steps(tmp_path / "both.csv", f"id,t,{header}", TIMES, np.concatenate([PATHS, PATHS + 2 * LEFT], -1))
    assert evaluate(path, data=path)["ade"].value == pytest.approx(2)


def test_problems_are_reported_together():
    poses = FUTURE[:10, :4].copy()
    poses[3, 0] = np.nan
    with pytest.raises(wm.UserError, match=r"(?s)3 problems.*NaN.*s3.*lacks 2.*4 steps"):
        evaluate({"ids": IDS[:10], "trajectories": poses})


def test_remedy_is_formatted_for_its_caller():
    plans = {"ids": IDS[:3], "trajectories": FUTURE[:3]}
    with pytest.raises(wm.UserError, match=r'options=\{"task.partial": True\}'):
        evaluate(plans)
    with use_flag_names(), pytest.raises(wm.UserError, match=r"--set task\.partial=true"):
        evaluate(plans)


@pytest.mark.parametrize(
    ("header", "times", "scale"),
    [
        ("t (ms),x,y", 1000 * FUTURE_TIMES, 1),
        ("time_us,x_cm,y_cm", 1e6 * FUTURE_TIMES, 100),
        ("t,x [ft],y [ft]", FUTURE_TIMES, 1 / 0.3048),
        ("step,x,y", range(6), 1),
        ("t (steps),x,y", range(1, 7), 1),
        ("timestep,x,y", range(50, 56), 1),
    ],
)
def test_unit_in_header_is_converted(tmp_path, header, times, scale):
    path = write_steps(tmp_path / "plans.csv", f"id,{header}", times, scale * (FUTURE + LEFT))
    assert evaluate(path)["ade"].value == pytest.approx(1)


@pytest.mark.parametrize(
    ("plans", "message"),
    [
        (create_plans(times=np.arange(1, 7)), "step indices"),
        (create_plans(FUTURE * 0.95 + LEFT, times=np.arange(6)), "step indices"),
        (create_plans(times=1000 * FUTURE_TIMES), "first step is at 500 s"),
        (create_plans(times=1.7e9 + FUTURE_TIMES), "beyond the horizon"),
        (create_plans(PATHS[:, 2:8]), "position at time 0"),
        (create_plans(FUTURE / 0.3048), "look like feet"),
        (create_plans(np.concatenate([FUTURE, np.full((12, 6, 1), 360.0)], -1)), "yaw reaches 360"),
        (create_plans(FUTURE + 1j), "real numbers"),
        (create_plans(FUTURE + 1e200), "coordinate is above"),
        (create_plans(valid=np.tile(FUTURE_TIMES < 3, (12, 1))), "marks 12 steps as missing"),
    ],
)
def test_plans_that_contradict_data_are_rejected(plans, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate(plans)


@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        (create_plans(2 * FUTURE, t=np.arange(1, 7)), 0),
        (create_plans(PATHS[:, 2:]), 0),
        (create_plans(0 * FUTURE), 17.5),
        (create_plans(FUTURE / 2), 8.75),
    ],
)
def test_coarse_slow_or_standing_plans_are_scored(plans, expected):
    assert evaluate(plans)["ade"].value == pytest.approx(expected)


def test_check_frame_overrides_timing_check():
    result = evaluate(create_plans(times=np.arange(1, 7)), options={"task.check_frame": False})
    assert result["ade"].value == pytest.approx(8.75)


IS_RECORDED = np.tile(TIMES <= 2, (len(IDS), 1))
PADDED = PATHS * IS_RECORDED[..., None]


@pytest.mark.parametrize(
    "columns",
    [
        {"trajectories": PADDED, "mask": IS_RECORDED},
        {"trajectories": PADDED, "mask": ~IS_RECORDED},
        {"trajectories": PADDED, "gt_masks": np.stack([IS_RECORDED] * 2, -1)},
        {"trajectories": np.where(IS_RECORDED[..., None], PATHS, -1), "valid": IS_RECORDED.astype(int)},
        {"trajectories": np.ma.masked_array(PADDED, np.stack([~IS_RECORDED] * 2, -1))},
    ],
)
def test_masked_truth_steps_are_not_scored(columns):
    assert evaluate(create_plans(FUTURE + LEFT), TRUTH | columns)["ade"].value == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"mask": IS_RECORDED}, "recorded steps or the missing ones"),
        ({"trajectories": PATHS / 74000 + [11.57, 48.14]}, "longitude and latitude"),
        ({"trajectories": PATHS * 100}, "typical speed is 1000"),
        ({"times": 1000 * TIMES}, "500 apart"),
    ],
)
def test_ambiguous_truth_is_rejected(columns, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate(create_plans(), TRUTH | columns)


@pytest.mark.parametrize(("origin", "dtype"), [((691000, 5334000), "float32"), ((1200, 1600), "float16")])
@pytest.mark.parametrize("convert", [np.asarray, np.float64, np.ndarray.tolist])
def test_low_precision_plans_are_rejected(origin, dtype, convert):
    paths = PATHS[..., :1] * [0.6, 0.8] + origin
    with pytest.raises(wm.UserError, match=f"rounded to {dtype}"):
        evaluate(create_plans(convert(paths[:, 3:].astype(dtype))), TRUTH | {"trajectories": paths})


def test_float32_plans_on_small_map_and_round_numbers_are_scored():
    paths = PATHS + np.array([3000, 4000])
    result = evaluate(create_plans(np.float32(paths[:, 3:])), TRUTH | {"trajectories": paths})
    assert result["ade"].value == pytest.approx(0, abs=1e-3)
    paths = np.arange(5, 17)[:, None, None] * TIMES[:, None] + [691000, 5334000]
    assert evaluate(create_plans(paths[:, 3:] + LEFT), TRUTH | {"trajectories": paths})["ade"].value == 1


@pytest.mark.parametrize(
    ("columns", "options", "episode_count", "is_dependent"),
    [
        ({}, {}, 12, True),
        ({}, {"independent": True}, 12, False),
        ({"logs": np.arange(12) // 3}, {}, 4, False),
        ({"scene": IDS, "log_name": np.arange(12) // 6}, {}, 2, False),
        ({"scene_tokens": np.arange(12) // 4}, {}, 3, False),
    ],
)
def test_samples_without_log_explain_dependence(columns, options, episode_count, is_dependent):
    episodes = list(wm.dataset("scenes", root=TRUTH | columns, **options).episodes())
    assert len(episodes) == episode_count
    assert {"dataset.independent" in (episode.explain_dependence() or "") for episode in episodes} == {is_dependent}


def test_truth_times_that_contradict_dataset_interval_are_rejected():
    with pytest.raises(wm.UserError, match="If they are step indices, name them `step`"):
        evaluate(create_plans(), TRUTH | {"times": 2 * TIMES}, options={"dataset.interval": 0.5})
    truth = {"ids": IDS, "step": 2 * TIMES, "trajectories": PATHS}
    assert evaluate(create_plans(FUTURE + LEFT), truth, options={"dataset.interval": 0.5})["ade"].value == 1


def write_scene(path, header="t,x,y,yaw,speed,length,width", scales=1):
    rows = [
        (name, *np.multiply([time, x, 8 * time, np.pi / 2, 8, 4.5, 1.9], scales))
        for time in np.arange(8) / 2
        for name, x in (("ego", 0), ("car", 2.6))
    ]
    return write_csv(path, f"track,{header}", rows)


def read_scene(path, **options):
    (episode,) = wm.dataset("scenes", root=path, **options).episodes()
    return episode.scene()


@pytest.mark.parametrize(
    ("header", "scales", "message"),
    [
        ("t_ms,x,y,yaw,speed,length,width", [1000, 1, 1, 1, 1, 1, 1], "500 apart"),
        ("step,x,y,yaw,speed,length,width", [2, 1, 1, 1, 1, 1, 1], "speed is 2 times"),
        ("t,x,y,Heading (°),speed,length,width", [1, 1, 1, 180 / np.pi, 1, 1, 1], "yaw reaches 90"),
        ("t,x,y,yaw,speed_km_h,length,width", [1, 1, 1, 1, 3.6, 1, 1], "speed is 3.6 times"),
        ("t,x,y,yaw,speed,length (ft),width (ft)", [1, 1, 1, 1, 1, 1 / 0.3048, 1 / 0.3048], "6.23 m wide"),
    ],
)
def test_scene_units_are_converted_if_named_and_else_rejected(tmp_path, header, scales, message):
    expected = read_scene(write_scene(tmp_path / "a.csv")).tracks
    actual = read_scene(write_scene(tmp_path / "b.csv", header, scales), interval=0.5).tracks
    for name in ("times", "states", "sizes"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name))
    with pytest.raises(wm.UserError, match=message):
        read_scene(write_scene(tmp_path / "c.csv", scales=scales))


def test_scene_track_has_first_size_and_masked_rows_are_absent(tmp_path):
    rows = [("a", "car", time, 5 * time, 0, 4 + time, 2, int(time < 2)) for time in range(3)]
    tracks = read_scene(write_csv(tmp_path / "a.csv", "track,type,t,x,y,length,width,valid", rows)).tracks
    assert_array_equal(tracks.sizes, [[4, 2]])
    assert_array_equal(tracks.states[0, :, 0], [0, 5, np.nan])


def test_scene_directory_reports_every_bad_link(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_scene(data / "a.csv")
    for name, target in {"b.csv": "a.csv", "city": "../unmounted", "up": ".."}.items():
        (data / name).symlink_to(target)
    with pytest.raises(wm.UserError, match=r"(?s)3 problems.*count twice.*does not exist.*loops"):
        read_scene(data)


@pytest.mark.parametrize("has_yaw", [True, False])
def test_sparse_recording_scores_as_dense_scene(tmp_path, monkeypatch, has_yaw):
    rows = [
        (f"c{track}", (12 * track + step) / 2, step**2 / 2, 2.1 * (track % 2), 0 if has_yaw else "", 4.5, 1.9)
        for track in range(20)
        for step in range(18)
    ]
    recipe = wm.recipe("nuscenes-planning", data=write_csv(tmp_path / "a.csv", "track,t,x,y,yaw,length,width", rows))
    expected = wm.evaluate(recipe, "constant-velocity")
    monkeypatch.setattr(long_recordings, "_MIN_SPARSE_STATES", 0)
    (episode,) = recipe.dataset.episodes()
    assert isinstance(episode, long_recordings.LongRecording)
    actual = wm.evaluate(recipe, "constant-velocity")
    np.testing.assert_equal(list(actual.rows()), list(expected.rows()))
    assert actual.scores == expected.scores
    monkeypatch.setattr(long_recordings, "MAX_DENSE_STATES", 0)
    with pytest.raises(wm.UserError, match="Split the recording with a `scene` column"):
        episode.scene()


def test_oversized_npz_header_and_deep_json_are_rejected(tmp_path):
    np.savez(tmp_path / "plans.npz", **create_plans())
    with zipfile.ZipFile(tmp_path / "plans.npz", "a") as archive, archive.open("maps.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (1 << 40,)})
    with pytest.raises(wm.UserError, match="which is the limit"):
        evaluate(tmp_path / "plans.npz")
    (tmp_path / "plans.json").write_text(json.dumps({"s0": None}).replace("null", "[" * 200_000 + "]" * 200_000))
    with pytest.raises(wm.UserError, match="too deeply"):
        evaluate(tmp_path / "plans.json")


def evaluate_signals(directory, header, rows):
    labels = write_csv(directory / "labels.csv", "id,signal", [(index, "red") for index in range(len(rows))])
    path = write_csv(directory / "readings.csv", header, [(index, *row) for index, row in enumerate(rows)])
    return wm.evaluate(wm.recipe("signal-recognition", data=labels), predictions=path)["signal_accuracy"].value


@pytest.mark.parametrize("names", ["label,pred", "signal,predicted_signal", "label,prediction", "gt,label"])
def test_signal_prediction_column_takes_precedence(tmp_path, names):
    assert evaluate_signals(tmp_path, f"id,{names}", [("red", "red"), *[("red", "green")] * 3]) == 25


@pytest.mark.parametrize(("name", "cell"), [("guess", "green"), ("pred_class", "2")])
def test_unread_signal_column_is_named(tmp_path, name, cell):
    with pytest.raises(wm.UserError, match=f"'{name}' is not read, and could be the prediction"):
        evaluate_signals(tmp_path, f"id,label,{name}", [("red", cell)])


def test_mask_column_of_labels_is_named_unless_listed_as_tag(tmp_path):
    path = write_csv(tmp_path / "labels.csv", "id,signal,valid", [(1, "red", 0)])
    with pytest.raises(wm.UserError, match="'valid' could be a mask"):
        wm.dataset("signals", root=path).episodes()
    (episode,) = wm.dataset("signals", root=path, tags=("valid",)).episodes()
    assert episode.tags == {"valid": "0"}


@pytest.mark.parametrize(
    ("header", "options", "is_dependent"),
    [("note", {}, True), ("note", {"independent": True}, False), ("log", {}, False), ("recording", {}, False)],
)
def test_lights_without_log_explain_dependence(tmp_path, header, options, is_dependent):
    path = write_csv(tmp_path / "labels.csv", f"id,signal,{header}", [(1, "red", "a")])
    (episode,) = wm.dataset("signals", root=path, **options).episodes()
    assert (episode.explain_dependence() is not None) == is_dependent
