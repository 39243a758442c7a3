"""Files of every released format. Never regenerate them: add a new sample beside them for a new format."""

from pathlib import Path

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.fake_plugins import Numbers
from wmeval_plugins.forecasting.heads import read_head

FORMAT_SAMPLES = Path(__file__).parents[1] / "formats"


def test_format_1_run_directory_loads_completely(tmp_path):
    run, ground_truth = (
        wm.load(FORMAT_SAMPLES / "run-1"),
        np.array([episode.values for episode in Numbers().episodes()]),
    )
    assert run["error"].value == pytest.approx(0.5 * np.abs(ground_truth).mean())
    assert [row["error"] for row in run.rows()] == pytest.approx(0.5 * np.abs(ground_truth).ravel())
    assert run.by("parity")["odd"]["error"].value == pytest.approx(0.5 * np.abs(ground_truth[1::2]).mean())
    assert wm.compare(run, wm.load(FORMAT_SAMPLES / "run-1"))["error"].high == 0
    assert len(run.pictures) == 4
    assert "guesser" in wm.report(run, out=tmp_path / "report.html").read_text()


def test_format_1_recipe_loads():
    recipe = wm.recipe(FORMAT_SAMPLES / "recipe-1.toml")
    assert (recipe.dataset.root, recipe.task.stride, recipe.task.encoder.size) == (Path("/data/VSPW"), 200, "small")
    assert (recipe.limit, recipe.metrics[0].rule, recipe.task.training.steps) == (50, "union", 10)


def test_format_1_head_loads():
    expected = {"task": "depth", "encoder": "patch-colour", "classes": "[]", "encoder_signature": ""}
    head = read_head(FORMAT_SAMPLES / "head-1.safetensors", expected, 1, torch.device("cpu"))
    # Its norm doubles, adds 1 and has mean 0.5 and variance 4; its weights are 1, 2, 3 and its bias is 10.
    assert head(torch.tensor([1.5, 0.5, 2.5])).item() == pytest.approx(2 + 2 + 9 + 10, abs=1e-4)
