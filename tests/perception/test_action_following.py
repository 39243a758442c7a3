import av
import cv2
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.perception.drives import compute_arc, render_poses, render_turn, write_dataset
from wmeval_plugins.driving.perception import ego_motion
from wmeval_sdk import synthetic


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("drives"), {"left": 0.4})


def evaluate_clip(data, model=None, video=None, out=None, **task):
    recipe = wm.recipe("action-following", data=data, options={f"task.{key}": value for key, value in task.items()})
    return wm.evaluate(recipe, model, predictions=None if video is None else {"left": video}, out=out)


def save_video(path, frames, fps):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=fps, height=112, width=224, bit_rate=4_000_000)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            container.mux(stream.encode(frame))


def test_mirrored_turn_has_large_error(data, tmp_path, wmeval):
    scores = {}
    for rate in (0.4, -0.4):
        save_video(tmp_path / "left.mp4", render_turn(rate)[1:], 10)
        document = wmeval.json("run", "action-following", "--data", data, "--predictions", tmp_path)
        scores[rate] = {key: score["value"] for key, score in document["scores"].items()}
    correct, mirrored = scores.values()
    assert correct["path_error"] < 5
    assert correct["reference/path_error"] == mirrored["reference/path_error"] < 5
    assert mirrored["fde"] == pytest.approx(2 * compute_arc(8, 0.4, [1])[0, 1], rel=0.05)
    assert mirrored["ade"] > 20 * correct["ade"]
    assert mirrored["heading_error/yaw"] == pytest.approx(np.degrees(0.6), abs=1)


def test_frozen_video_error_equals_path_displacement(data):
    result = evaluate_clip(data, video=render_turn(0.4)[[1] * 11])
    assert result["fde"].value == pytest.approx(np.hypot(*compute_arc(8, 0.4, [1])[0, :2]), abs=0.01)
    assert result["readable_steps"].value == 100
    assert set(result.pictures[0]["panels"]) == {"first and last frame", "commanded and driven"}


def test_unreadable_video_scores_as_stationary_with_warning(data):
    result = evaluate_clip(data, video=np.zeros_like(render_turn(0.4)[1:]))
    assert (result["readable_steps"].value, round(result["path_error"].value)) == (0, 100)
    assert any("cannot be read" in warning for warning in result.warnings())


def test_missing_real_video_omits_reference_scores(tmp_path):
    result = evaluate_clip(write_dataset(tmp_path, {"left": 0.4}, has_real_video=False), video=render_turn(0.4)[1:])
    assert result["path_error"].value < 5
    assert "reference/ade" not in result


@pytest.mark.parametrize("context", [0, 2])
def test_context_frames_option_aligns_saved_video(data, context):
    assert evaluate_clip(data, video=render_turn(0.4)[2 - context :], context_frames=context)["path_error"].value < 2


@pytest.mark.parametrize("resize_mode", ["stretch", "crop", "letterbox"])
def test_aspect_ratio_mismatch_requires_resized_option(data, resize_mode):
    frames = render_turn(0.4)[1:]
    video = {
        "stretch": np.stack([cv2.resize(frame, (160, 160)) for frame in frames]),
        "crop": frames[:, :, 32:-32],
        "letterbox": np.pad(frames, [(0, 0), (24, 24), (0, 0), (0, 0)]),
    }[resize_mode]
    with pytest.raises(wm.UserError, match=r"task\.resized"):
        evaluate_clip(data, video=video)
    assert evaluate_clip(data, video=video, resized=resize_mode)["path_error"].value < 5


def test_frame_rate_mismatch_requires_fps_option(data, tmp_path):
    save_video(tmp_path / "left.mp4", render_turn(0.4)[1::2], 5)
    with pytest.raises(wm.UserError, match=r"5 fps.*task\.fps"):
        evaluate_clip(data, video=tmp_path / "left.mp4")
    assert evaluate_clip(data, video=tmp_path / "left.mp4", fps=5)["path_error"].value < 5


def test_short_video_requires_horizon_option(data):
    with pytest.raises(wm.UserError, match=r"has 6 frames.*task\.horizon"):
        evaluate_clip(data, video=render_turn(0.4)[1:7])
    assert evaluate_clip(data, video=render_turn(0.4)[1:7], horizon=0.5)["path_error"].value < 5


def test_long_video_requires_explicit_option(data):
    with pytest.raises(wm.UserError, match=r"has 12 frames.*takes 11.*task\.context_frames.*task\.horizon"):
        evaluate_clip(data, video=render_turn(0.4))
    extended = render_turn(0.4)[[*range(1, 12), 11]]
    assert evaluate_clip(data, video=extended, horizon=1)["path_error"].value < 5


def test_problems_of_all_saved_videos_are_reported_together(tmp_path):
    write_dataset(tmp_path, dict.fromkeys(["missing", "short", "square"], 0.4), has_real_video=False)
    videos = {"short": render_turn(0.4)[:3], "square": render_turn(0.4)[1:, :, :112]}
    with pytest.raises(wm.UserError, match=r"(?s)3 problems.*named missing.*short has 3 frames.*square is 112x112"):
        wm.evaluate(wm.recipe("action-following", data=tmp_path), predictions=videos)


def test_real_video_rate_must_match_clips_table(tmp_path):
    (write_dataset(tmp_path, {"left": 0.4}, has_real_video=False) / "videos").mkdir()
    save_video(tmp_path / "videos" / "left.mp4", render_turn(0.4), 30)
    with pytest.raises(wm.UserError, match=r"fps is 10.*stored at 30.*dataset\.ignore_video_fps"):
        list(wm.dataset("commanded-drives", root=tmp_path).episodes())
    (log,) = wm.dataset("commanded-drives", root=tmp_path, ignore_video_fps=True).episodes()
    assert log.clips[0].fps == 10


def test_missing_condition_is_rejected_before_the_model_loads(data):
    class NeedsDepth(wm.PixelAdapter):
        constraints = wm.Constraints(conditions=("actions", "depth"))

        def load(self, runtime):
            raise AssertionError

    with pytest.raises(wm.UserError, match="condition 'depth', which the data lacks for left"):
        evaluate_clip(data, NeedsDepth())


def test_reference_path_is_recomputed_after_extractor_configuration_changes(data, empty_cache):
    configuration = {}

    class Configured(wm.Extractor):
        def load(self, runtime):
            return lambda frames, camera: compute_arc(configuration["speed"], 0.4, np.arange(len(list(frames))) / 10)

    for configuration["speed"], expected in [(8, 0), (4, np.hypot(*compute_arc(4, 0.4, [1])[0, :2]))]:
        result = evaluate_clip(data, video=render_turn(0.4)[1:], ego_motion=Configured())
        assert result["reference/fde"].value == pytest.approx(expected, abs=1e-9)


def test_extractor_cannot_modify_the_callers_frames(data):
    class Erasing(wm.Extractor):
        def load(self, runtime):
            return lambda frames, camera: np.array([frame.fill(0) or [0, 0, 0] for frame in frames])

    video = render_turn(0.4)[1:].copy()
    evaluate_clip(data, video=video, ego_motion=Erasing())
    np.testing.assert_array_equal(video, render_turn(0.4)[1:])


def test_missing_video_error_names_clip(data):
    with pytest.raises(wm.UserError, match="no video named left"):
        wm.evaluate(wm.recipe("action-following", data=data), predictions={"other": render_turn(0.4)})


def test_resume_rejects_changed_predictions(data, tmp_path):
    evaluate_clip(data, video=render_turn(0.4)[1:], out=tmp_path / "run", horizon=0.5)
    with pytest.raises(wm.UserError, match="predictions"):
        evaluate_clip(data, video=render_turn(-0.4)[1:], out=tmp_path / "run", horizon=0.5)


def test_reference_path_is_cached(data, empty_cache, monkeypatch):
    calls, read_path = [], ego_motion.read_path
    monkeypatch.setattr(ego_motion, "read_path", lambda *arguments: calls.append(1) or read_path(*arguments))
    first, second = (evaluate_clip(data, video=render_turn(0.4)[1:], horizon=0.5) for _ in range(2))
    assert (len(calls), first.scalars()) == (3, second.scalars())


class Simulator(wm.PixelAdapter):
    """Renders the commanded poses, letterboxed."""

    constraints = wm.Constraints(
        context=1, spacing=2, size=(128, 160), fit="letterbox", conditions=("actions", "command", "prompt")
    )

    def forecast(self, past, steps):
        assert (past.frames.shape, past.future, steps) == ((1, 1, 3, 128, 160), None, 5)
        assert (past.conditions["command"], past.conditions["prompt"]) == (["straight"], ["a street"])
        frames = render_poses(past.conditions["actions"][0].numpy(), synthetic.Camera((80, 160), 130 * 160 / 224))
        return torch.from_numpy(np.pad(frames, [(0, 0), (24, 24), (0, 0), (0, 0)])).movedim(-1, 1)[None]


def test_model_receives_conditions_and_letterboxed_frames(data):
    assert evaluate_clip(data, Simulator())["path_error"].value < 5


def test_privileged_model_receives_future(data):
    class Replay(wm.PixelAdapter):
        privileged = True

        def forecast(self, past, steps):
            assert not past.conditions
            return past.future

    result = evaluate_clip(data, Replay())
    assert result["ade"].value == result["reference/ade"].value


@pytest.mark.parametrize(
    ("constraints", "message"), [({"context": 3}, "reads frames -1 to 1"), ({"max_steps": 5}, r'"task\.horizon": 0\.5')]
)
def test_incompatible_constraints_are_rejected(data, constraints, message):
    model = type("Model", (wm.PixelAdapter,), {"constraints": wm.Constraints(**constraints)})
    with pytest.raises(wm.UserError, match=message):
        evaluate_clip(data, model)


def test_custom_extractor_is_used_and_validated(data):
    class ConstantSpeed(wm.Extractor):
        def __init__(self, speed):
            self.speed = speed

        def load(self, runtime):
            return lambda frames, camera: compute_arc(self.speed, 0.4, np.arange(len(list(frames))) / 10)

    assert evaluate_clip(data, video=render_turn(0.4)[1:], ego_motion=ConstantSpeed(8))["ade"].value == pytest.approx(
        0, abs=1e-9
    )
    with pytest.raises(wm.UserError, match="constant-speed must return a finite"):
        evaluate_clip(data, video=render_turn(0.4)[1:], ego_motion=ConstantSpeed(np.nan))


def read_clips(directory, paths):
    (write_dataset(directory, {"left": 0.4}, has_real_video=False) / "paths.csv").write_text(paths)
    return [clip for log in wm.dataset("commanded-drives", root=directory).episodes() for clip in log.clips]


def test_map_path_is_converted_to_vehicle_frame(tmp_path):
    north = np.pi / 2
    (clip,) = read_clips(tmp_path, f"Clip;Time;X;Y;Yaw\nleft;1;499999;4000008;\nleft;0;500000;4000000;{north}")
    np.testing.assert_allclose(clip.path, [[8, 1, np.nan]])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("left,0,30,40\nleft,1,38,40", "does not start at the vehicle"),
        ("left,1,500000,4000000", "does not start at the vehicle"),
        ("left,1,8,0\nleft,1,9,0", "line 3: left has this time twice"),
        ("left,1,nan,0", "not a finite number"),
        ("left,0.5,0.1,4", "moves sideways"),
        ("left,0,0,0", "no time above 0"),
        ("left,1,8,0\nLeft,2,16,0", "line 3: clips.csv has no clip 'Left'"),
    ],
)
def test_invalid_path_is_rejected(tmp_path, rows, message):
    with pytest.raises(wm.UserError, match=message):
        read_clips(tmp_path, f"clip,time,x,y\n{rows}")


@pytest.mark.parametrize(
    ("header", "scale", "message"),
    [
        ("yaw", 180 / np.pi, "in degrees"),
        ("yaw", -1, "positive to the right"),
        ("ego_heading", 1, "'ego_heading' is not read"),
        ("is_valid", 0, "could mark rows to omit"),
    ],
)
def test_ambiguous_path_column_is_rejected(tmp_path, header, scale, message):
    rows = [
        f"left,{t},{x},{y},{scale * yaw}" for t, (x, y, yaw) in zip((1, 2), compute_arc(8, 0.4, (1, 2)), strict=True)
    ]
    with pytest.raises(wm.UserError, match=message):
        read_clips(tmp_path, "\n".join([f"clip,time,x,y,{header}", *rows]))


@pytest.mark.parametrize(("speed", "yaw_rate"), [(8, 0.4), (-3, 0.3), (5, -1.5), (0, 0)])
def test_path_with_consistent_yaw_is_accepted(tmp_path, speed, yaw_rate):
    poses = compute_arc(speed, yaw_rate, (1, 2, 3))
    rows = [f"left,{time},{x},{y},{yaw}" for time, (x, y, yaw) in enumerate(poses, 1)]
    (clip,) = read_clips(tmp_path, "\n".join(["clip,time,x,y,theta", *rows]))
    np.testing.assert_allclose(clip.path, poses)


def test_units_in_headers_are_converted(tmp_path):
    (tmp_path / "clips.csv").write_text(
        "clip,image_width (px),image_height,fx (px),fy,cx,cy,camera_height (cm),fps (Hz),pitch (deg),start_frame\n"
        "left,224,112,130,130,111.5,55.5,150,10,3,4"
    )
    (tmp_path / "paths.csv").write_text("clip,time (ms),x (ft),y_ft,yaw (deg)\nleft,500,10,1,9")
    ((clip,),) = (log.clips for log in wm.dataset("commanded-drives", root=tmp_path).episodes())
    assert (clip.camera.height, clip.camera.pitch, clip.start) == pytest.approx((1.5, np.radians(3), 4))
    np.testing.assert_allclose([*clip.times, *clip.path[0]], [0.5, 3.048, 0.3048, np.radians(9)])


def test_problems_of_both_tables_are_reported_together(tmp_path):
    (tmp_path / "clips.csv").write_text(
        "clip,image_width,image_height,fx,fy,cx,cy,camera_height,fps,start_time\n"
        "normalized,224,112,0.6,1.2,0.5,0.5,1.5,10,2\ncentimetres,224,112,130,130,111.5,55.5,150,10,2"
    )
    (tmp_path / "paths.csv").write_text("clip,time,x,y\nnormalized,0,0,0\ncentimetres,1,8,0")
    with pytest.raises(wm.UserError, match=r"(?s)4 problems.*'start_time'.*no time above 0.*its pixels.*in metres"):
        list(wm.dataset("commanded-drives", root=tmp_path).episodes())


def test_task_example_runs(tmp_path):
    (example,) = wm.task("action-following").examples(tmp_path)
    recipe = wm.Recipe(dataset=example.dataset, task=example.task, metrics=["path_error"])
    assert wm.evaluate(recipe, example.model)["path_error"].value < 15


@pytest.mark.parametrize("times", [(0.3,), (0.2, 0.4)])
def test_clips_with_different_path_times_are_scored(tmp_path, times):
    write_dataset(tmp_path, {"left": 0.4, "short": 0.4}, has_real_video=False)
    rows = [row for row in (tmp_path / "paths.csv").read_text().splitlines() if not row.startswith("short")]
    (tmp_path / "paths.csv").write_text("\n".join([*rows, *(f"short,{time},{8 * time},0,0" for time in times)]))
    frozen = render_turn(0.4)[[1] * 11]
    result = wm.evaluate(wm.recipe("action-following", data=tmp_path), predictions={"left": frozen, "short": frozen})
    assert result["ade"].value == pytest.approx((6 + 8 * np.mean(times)) / 2, abs=0.05)
    for key in (key for key in result.scalars() if key.startswith("ade/at_")):
        assert result[key].value == pytest.approx(8 * float(key.removeprefix("ade/at_")[:-1]), abs=0.1)
        assert float(key.removeprefix("ade/at_")[:-1]) in (0.5, 1, *times)
