import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.categories import CATEGORY_BY_SCENARIO
from wmeval_plugins.video.physics_iq.masks import MotionDetector
from wmeval_plugins.video.physics_iq.measurement import Agreement, compute_agreement
from wmeval_plugins.video.physics_iq.metrics import GENERATED, SECOND_TAKE, PhysicsIq, average_over_frames
from wmeval_plugins.video.physics_iq.model_input import read_prompts
from wmeval_plugins.video.physics_iq.synthetic import write_example, write_video
from wmeval_sdk.media import VideoFile

FPS, FRAME_COUNT = 4, 20


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    write_example(directory := tmp_path_factory.mktemp("physics_iq"), fps=FPS)
    return directory


@pytest.fixture
def directory(example_directory, tmp_path):
    return shutil.copytree(example_directory, tmp_path / "example")


def read_videos(directory, pattern):
    return {path.name[:4]: np.stack(list(VideoFile(path).frames())) for path in sorted(directory.rglob(pattern))}


def evaluate(directory, predictions=None, model=None, **task_options):
    if predictions is None and model is None:
        predictions = directory / "generated"
    options = {f"task.{name}": value for name, value in task_options.items()}
    return wm.evaluate(
        wm.recipe("physics-iq", data=directory / "dataset", options=options), model, predictions=predictions
    )


class Spy(wm.PixelAdapter):
    def __init__(self, on_call, **constraints):
        self.on_call, self.constraints = on_call, wm.Constraints(**constraints)

    def forecast(self, past, steps):
        self.on_call(past, steps)
        return past.frames[:, -1:].expand(-1, steps, -1, -1, -1)


@pytest.mark.parametrize("seed", range(6))
def test_motion_detector_equals_whole_frame_morphology(seed):
    rng, detector, background, square = np.random.default_rng(seed), MotionDetector(), None, np.ones((5, 5), np.uint8)
    height, width = rng.integers(150, 300, 2)
    for _ in range(12):
        frame = rng.integers(100, 125, (height, width, 3), np.uint8)
        for top, left in rng.integers(0, (height, width), (rng.integers(4), 2)):
            frame[max(top - 15, 0) : top + 9, max(left - 15, 0) : left + 9] = rng.integers(0, 256, 3)
        gray = cv2.GaussianBlur(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (5, 5), 0)
        background = gray.astype(float) if background is None else cv2.accumulateWeighted(gray, background, 0.3)
        expected = 255 * (cv2.absdiff(gray, cv2.convertScaleAbs(background)) > 10).astype(np.uint8)
        expected = cv2.morphologyEx(cv2.morphologyEx(expected, cv2.MORPH_OPEN, square), cv2.MORPH_CLOSE, square)
        np.testing.assert_array_equal(detector.compute_mask(frame), expected)


def test_compute_agreement_matches_closed_form():
    real = np.packbits([[0, 0, 0], [1, 1, 0], [1, 0, 0]], axis=1)
    generated = np.packbits([[0, 0, 0], [1, 0, 0], [0, 1, 1]], axis=1)
    agreement = compute_agreement(real, generated, [0.0] * 3)
    assert agreement.frame_ious.tolist() == [1, 1 / 2, 0]
    assert (agreement.spatial_iou, agreement.weighted_spatial_iou) == (2 / 3, 2 / 4)


def test_average_over_frames_rounds_ties_as_python_does():
    agreement = Agreement(np.array(1.0), np.array([1 / 160]), np.array(1.0), np.array([0.00004]))
    assert average_over_frames([agreement]).tolist() == [[1, 0.0063, 1, 0]]


@pytest.mark.parametrize(("view_count", "is_partial"), [(197, True), (198, False)])
def test_only_incomplete_benchmark_has_warning(view_count, is_partial):
    agreements = [Agreement(np.array(0.5), np.array([0.5]), np.array(0.5), np.array([0.01]))] * view_count
    columns = PhysicsIq().measure(wm.Batch([], {GENERATED: agreements, SECOND_TAKE: agreements}))
    sums = {name: column.sum(0, keepdims=True) for name, column in columns.items()}
    scores = PhysicsIq().pool(wm.Totals(sums, dict.fromkeys(sums, np.array([[view_count]]))))
    assert (scores["original"].warning is not None, scores["original"].value) == (is_partial, 100)


def test_categories_have_published_counts():
    assert sorted(Counter(CATEGORY_BY_SCENARIO.values()).values()) == [2, 3, 8, 15, 38]


def test_second_take_scores_100(directory):
    takes = read_videos(directory, "*testing*take-2*")
    result = evaluate(directory, {f"{int(id_) - 198:04d}": frames for id_, frames in takes.items()}, fps=FPS)
    assert result["physics_iq/original/unrounded"].value == pytest.approx(100)
    assert result["physics_iq/verified"].value == pytest.approx(100, abs=1e-4)


def test_cache_does_not_change_scores_and_follows_content(directory, empty_cache):
    first = evaluate(directory).scalars()
    assert evaluate(directory).scalars() == first
    for path in directory.rglob("*testing*take-2*"):
        shutil.copy(next(directory.rglob(f"{int(path.name[:4]) - 198:04d}_testing*")), path)
    assert evaluate(directory)["physics_iq/variance/mse"].value == 0 < first["physics_iq/variance/mse"]


def test_run_does_not_modify_input(directory):
    before = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    evaluate(directory)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == before


def test_older_directory_names_give_same_scores(directory):
    expected = evaluate(directory).scalars()
    for path in list((directory / "dataset" / "split-videos").iterdir()):
        path.rename(f"{path}-videos")
    assert evaluate(directory).scalars() == expected


def test_partial_submission_is_labelled(directory):
    (directory / "generated" / "0002_ball.mp4").rename(directory / "generated" / "0150_ball.mp4")
    warnings = "\n".join(evaluate(directory).warnings())
    for text in ("Skipped 1 of 3 samples: no generated video", "2 of 198 views", "of no view in the dataset"):
        assert text in warnings


def test_longer_videos_need_start_frame(directory):
    videos = read_videos(directory, "*_ball.mp4")
    longer = {name: np.concatenate([255 - frames[:1], frames]) for name, frames in videos.items()}
    with pytest.raises(wm.UserError, match=r'have 21 frames.*"task.start_frame": 1'):
        evaluate(directory, longer, fps=FPS)
    assert evaluate(directory, longer, fps=FPS, start_frame=1).scalars() == evaluate(directory).scalars()


def test_odd_frame_size_is_scored(directory):
    videos = {name: frames[:, :-1, :-1] for name, frames in read_videos(directory, "*testing*take-1*").items()}
    assert evaluate(directory, videos, fps=FPS)["physics_iq/original"].value > 90


def test_missing_rate_is_resampled_from_30_fps(tmp_path):
    write_example(tmp_path, view_count=1, fps=30)
    frames = read_videos(tmp_path, "*testing*take-1*")["0001"].astype(np.float32)
    positions = np.arange(11) * 149 / 10
    earlier = np.minimum(positions.astype(int), 148)
    weights = (positions - earlier)[:, None, None, None]
    blended = ((1 - weights) * frames[earlier] + weights * frames[earlier + 1]).astype(np.uint8)
    result = evaluate(tmp_path, {"0001": blended}, fps=2.2)
    assert result["physics_iq/verified"].value == pytest.approx(100, abs=1e-4)
    assert any("resampled from 30 fps" in warning for warning in result.warnings())


def test_frozen_baseline_is_null_without_conditioning_videos(directory):
    expected = evaluate(directory)["physics_iq/original"].value
    shutil.rmtree(directory / "dataset" / "split-videos" / "conditioning")
    result = evaluate(directory)
    assert result["physics_iq/original"].value == expected
    assert result["physics_iq_frozen/original"].value is None
    assert "no conditioning videos" in result["physics_iq_frozen/original"].reason


@pytest.mark.parametrize(
    ("name", "frame_count", "fps", "message"),
    [
        ("0001_ball.mp4", FRAME_COUNT - 1, FPS, "0001 have 19 frames"),
        ("0001_ball.mp4", 2 * FRAME_COUNT, 2 * FPS, r"one constant frame rate, got: 8 \(0001\), 4"),
        ("0002_other.mp4", FRAME_COUNT, FPS, "all have the id 0002"),
        ("0001_perspective-right.mp4", FRAME_COUNT, FPS, "belongs to perspective-left"),
        ("first.mp4", FRAME_COUNT, FPS, "first have no view's id"),
        ("0000_ball.mp4", FRAME_COUNT, FPS, "0000_ball has the id 0000"),
    ],
)
def test_invalid_submission_is_rejected(directory, name, frame_count, fps, message):
    (directory / "generated" / "0001_ball.mp4").unlink()
    write_video(directory / "generated" / name, np.zeros((frame_count, 16, 16, 3), np.uint8), fps)
    with pytest.raises(wm.UserError, match=message):
        evaluate(directory)


def test_all_input_errors_are_reported_together(directory):
    next(directory.rglob("0199_*")).unlink()
    write_video(next(directory.rglob("0002_testing*")), np.zeros((5, 16, 16, 3), np.uint8), FPS)
    (directory / "generated" / "0003_ball.mp4").write_bytes(b"not a video")
    with pytest.raises(wm.UserError, match=r"(?s)no video 0199.*has 5 frames, expected 20.*0003_ball.mp4"):
        evaluate(directory, fps=FPS)


def test_parent_of_dataset_is_rejected_with_its_location(directory):
    with pytest.raises(wm.UserError, match=r"contains split-videos: .*dataset"):
        wm.evaluate(wm.recipe("physics-iq", data=directory), predictions=directory / "generated")


def test_model_receives_last_conditioning_frames_and_prompt(directory):
    calls = []
    model = Spy(lambda past, steps: calls.append((past, steps)), context=5, conditions=("prompt",))
    with pytest.raises(wm.UserError, match=r"task\.descriptions"):
        evaluate(directory, model=model)
    rows = [f"{index:04d}_name.mp4,prompt {index}" for index in (1, 2, 3)]
    (path := directory / "descriptions.csv").write_text("\n".join(["scenario,description", *rows]))
    result = evaluate(directory, model=model, descriptions=path)
    past, step_count = next(call for call in calls if call[0].ids == ["0002"])
    expected = torch.from_numpy(read_videos(directory, "0002_conditioning*")["0002"][-5:]).movedim(-1, 1) / 255
    assert torch.equal(past.frames[0], expected)
    assert (step_count, past.conditions, past.future) == (FRAME_COUNT, {"prompt": ["prompt 2"]}, None)
    assert result["physics_iq/verified"].value == result["physics_iq_frozen/verified"].value


def test_model_with_short_horizon_is_rolled_out(directory):
    step_counts = []
    result = evaluate(directory, model=Spy(lambda _, steps: step_counts.append(steps), context=2, max_steps=8))
    assert max(step_counts) == 8
    assert result["physics_iq/verified"].value == result["physics_iq_frozen/verified"].value


def test_image_model_receives_switch_frame(directory):
    shapes_and_levels = set()
    model = Spy(lambda past, _: shapes_and_levels.add((past.frames.shape, past.frames.max().item())), context=1)
    with pytest.raises(wm.UserError, match="missing from switch-frames"):
        evaluate(directory, model=model)
    (image_directory := directory / "dataset" / "switch-frames").mkdir()
    for index in (1, 2, 3):
        Image.new("RGB", (64, 48), "white").save(image_directory / f"{index:04d}_switch-frames_anyFPS.jpg")
    evaluate(directory, model=model, size=(24, 32))
    assert shapes_and_levels == {((1, 1, 3, 24, 32), 1.0)}


def test_model_output_is_scored_at_its_own_size_without_padding(directory):
    class Replay(wm.PixelAdapter):
        privileged = True
        constraints = wm.Constraints(size=(32, 32), fit="letterbox")

        def forecast(self, past, steps):
            return past.future

    videos = {
        name: np.stack([Image.fromarray(frame).resize((32, 24), Image.Resampling.BILINEAR) for frame in frames])
        for name, frames in read_videos(directory, "*testing*take-1*").items()
    }
    assert evaluate(directory, model=Replay()).scalars() == evaluate(directory, videos, fps=FPS).scalars()


@pytest.mark.parametrize(
    "text",
    [
        'scenario,description\n0001_a.mp4,"Falls, then rolls."\n',
        "\ufeffPrompts\n\nCategory; Scenario ;DESCRIPTION\r\nOptics;0001_a.mp4;Falls, then rolls.\r\n;;\r\n",
        "scenario\tdescription\n\n0001_a.mp4\tFalls, then rolls.\n",
    ],
)
def test_read_prompts_accepts_spreadsheet_variants(tmp_path, text):
    (tmp_path / "prompts.csv").write_text(text, newline="")
    assert read_prompts(tmp_path / "prompts.csv") == {"0001": "Falls, then rolls."}
