"""Video prediction on the LeRobot oracles, and the uniform SSIM against scikit-image."""

import json

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.prediction.test_task import MeanColour

CODE_ROW_COUNT, SQUARE_SIDE = 8, 12


class MoveSquare(wm.PixelAdapter):
    """Moves the red square by the actions, which it applies `delay` steps late."""

    constraints = wm.Constraints(conditions=("actions", "context_actions", "context_states", "camera"))

    def __init__(self, delay=0):
        self.delay = delay

    def forecast(self, past, steps):
        conditions, videos = past.conditions, past.frames[:, -1:].repeat(1, steps, 1, 1, 1)
        actions = torch.cat([conditions["context_actions"], conditions["actions"]], 1)[:, 1 - self.delay :][:, :steps]
        corners = conditions["context_states"][:, -1:] + torch.nn.functional.pad(actions.cumsum(1), (0, 0, 1, 0))
        for video, path, camera in zip(videos, corners.round().int().tolist(), conditions["camera"], strict=True):
            lefts = [video.shape[-1] - SQUARE_SIDE - x if camera.endswith("wrist") else x for x, _ in path]
            boxes = [np.s_[:, y : y + SQUARE_SIDE, x : x + SQUARE_SIDE] for x, (_, y) in zip(lefts, path, strict=True)]
            square, background = video[0][boxes[0]].clone(), video[0, :, CODE_ROW_COUNT:].flatten(1).median(1).values
            for frame, box in zip(video, boxes[1:], strict=True):
                frame[boxes[0]] = background[:, None, None]
                frame[box] = square[:, : frame[box].shape[1], : frame[box].shape[2]]
        return videos


def list_datasets(shared):
    return [path.with_suffix("") for path in sorted((shared / "oracles" / "lerobot").glob("*.npz"))]


def test_model_that_follows_actions_beats_copy_last_and_delayed_actions(shared):
    datasets = list_datasets(shared)
    assert datasets
    for dataset in datasets:
        options = {"task.context_frames": 2, "task.frames": 6}
        recipe = wm.recipe("video-prediction", data=dataset, metrics=["psnr", "delta_psnr"], options=options)
        exact, delayed, copy = (wm.evaluate(recipe, model) for model in (MoveSquare(), MoveSquare(1), "copy-last"))
        for prefix in ("", "top/", "wrist/"):
            assert exact[f"{prefix}psnr"].value > max(delayed[f"{prefix}psnr"].value, copy[f"{prefix}psnr"].value)
            assert exact[f"{prefix}delta_psnr"].value > max(delayed[f"{prefix}delta_psnr"].value, 0)
            assert copy[f"{prefix}delta_psnr"].value == 0
        assert exact["psnr"].value == pytest.approx((exact["top/psnr"].value + exact["wrist/psnr"].value) / 2)
        assert exact["psnr"].episodes == len(np.unique(np.load(f"{dataset}.npz")["episode_index"]))


def test_camera_scores_equal_those_of_a_run_on_that_camera(shared):
    metrics = ["ssim", wm.metric("frechet_distance", extractor=MeanColour())]
    recipe = wm.recipe("video-prediction", data=list_datasets(shared)[0], metrics=metrics)
    both, wrist = (wm.evaluate(r, "copy-last") for r in (recipe, recipe.with_options({"dataset.cameras": ["wrist"]})))
    assert both["wrist/ssim"].value == wrist["ssim"].value
    assert both["frechet_distance/mean-colour/wrist"].value == wrist["frechet_distance/mean-colour"].value


def test_video_quality_resamples_episodes_and_passes_actions(shared):
    dataset, options = list_datasets(shared)[0], {"task.context_frames": 2, "task.frames": 6}
    recipe = wm.recipe("video-quality", data=dataset, metrics=["psnr"], options=options)
    score = wm.evaluate(recipe, MoveSquare())["psnr"]
    prediction = wm.recipe(
        "video-prediction", data=dataset, metrics=["psnr"], options=options | {"task.clip_stride": 99}
    )
    assert score == wm.evaluate(prediction, MoveSquare())["psnr"] and score.n == 2 * score.episodes


def test_uniform_ssim_matches_scikit_image(shared):
    frames = np.load(shared / "oracles" / "video" / "clip.npz")["frames"]
    expected = json.loads((shared / "oracles" / "video" / "frame_pairs.json").read_text())["ssim_skimage_default"]
    options = {"task.generated_context_frames": 0}
    recipe = wm.recipe("video-quality", data={"a": frames[:-1]}, metrics=["ssim_uniform"], options=options)
    result = wm.evaluate(recipe, predictions={"a": frames[1:]})
    assert [result[f"ssim_uniform/frame_{t}"].value for t in range(1, len(frames))] == pytest.approx(expected, abs=1e-5)
