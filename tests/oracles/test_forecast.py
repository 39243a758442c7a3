"""The complete protocol on real video with the real DINOv2 ViT-B."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.forecasting.depth import mask_out_of_range

HORIZONS = ("present", "short", "mid")


def run_segmentation(wmeval, shared, data, model):
    head = shared / "oracles/forecast/head.safetensors"
    document = wmeval.json("run", "vspw-seg", "--data", data, "--model", model, "--head", head)
    actual = {horizon: document["scores"][f"{horizon}/miou"]["value"] for horizon in HORIZONS}
    return actual, document["coverage"]["scored"]


def test_vspw_seg_matches_reference_script(shared, wmeval, tmp_path):
    """On the first window; with WMEVAL_TEST_FULL=1, on all of them against the recorded scores."""
    source = shared / "data/camvid-mini"
    if os.environ.get("WMEVAL_TEST_FULL"):
        expected = json.loads((shared / "oracles/forecast/expected.json").read_text())
        for model in ("copy-last", "extrapolate"):
            assert run_segmentation(wmeval, shared, source, model) == (
                pytest.approx(expected[model], abs=0.1),
                expected["windows"],
            )
        return
    video = (source / "val.txt").read_text().split()[0]
    (tmp_path / "val.txt").write_text(video)
    (tmp_path / "classes.txt").symlink_to(source / "classes.txt")
    for kind in ("origin", "mask"):
        (tmp_path / "data" / video / kind).mkdir(parents=True)
        for file in sorted((source / "data" / video / kind).iterdir())[:20]:
            (tmp_path / "data" / video / kind / file.name).symlink_to(file)
    command = [
        sys.executable,
        shared / "baselines/plain_forecast.py",
        tmp_path,
        shared / "oracles/forecast/head.safetensors",
    ]
    expected = json.loads(
        subprocess.run([*command, "--model", "extrapolate"], stdout=subprocess.PIPE, check=True).stdout
    )
    actual, window_count = run_segmentation(wmeval, shared, tmp_path, "extrapolate")
    assert (actual, window_count) == (pytest.approx({h: expected[h] for h in HORIZONS}, abs=0.1), expected["windows"])


def test_trained_depth_head_beats_mean_depth_baseline(shared):
    options = {"dataset.test_list": "mini_test.txt", "dataset.train_list": "mini_train.txt"}
    fast_options = {"task.encoder.size": "small", "task.horizons": {}}
    recipe = wm.recipe("kitti-depth", data=shared / "data/kitti", options=options | fast_options)
    result = wm.evaluate(recipe, "copy-last")

    def read_depths(clips):
        frames = [(clip, index) for clip in clips for index in clip.maps if clip.crop == "none" or index >= 13]
        maps = (mask_out_of_range(clip.depth(index)) for clip, index in frames)
        return [depth[depth > 0] for depth in maps]

    mean = np.concatenate(read_depths(recipe.dataset.training_clips())).mean()
    baseline_errors = [np.sqrt(np.mean((depth - mean) ** 2)) for depth in read_depths(recipe.dataset.episodes())]
    assert result.coverage["scored"] == len(baseline_errors)
    assert result["present/rmse"].value < np.mean(baseline_errors)
