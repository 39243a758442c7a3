"""Helpers that call an adapter as the forecasting task does."""

import numpy as np
import torch

import wmeval_sdk as wm


def load_adapter(name, **options):
    adapter = wm.adapter(name, **options)
    adapter.load(wm.Runtime("cpu"))
    return adapter


def assert_matches_oracle(actual, expected):
    """Assert equality within the tolerance of the adapters' oracles."""
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def generate_noise(*shape, seed=0):
    """Return random frames in [0, 1] that are exactly representable in 8 bits."""
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)) / 255


def to_frames(array):
    """Convert uint8 (..., H, W, 3) to (..., 3, H, W) in [0, 1]."""
    return torch.from_numpy(array).movedim(-1, -3) / 255


def build_past(frames=None, latents=None, seed=0, **conditions):
    batch_size = len(latents if frames is None else frames)
    return wm.Past(
        ids=[str(index) for index in range(batch_size)], seeds=[seed] * batch_size,
        frames=frames, latents=latents, conditions=conditions,
    )  # fmt: skip


def extract_features(adapter, frames):
    return adapter.features(adapter.encode(frames))


def forecast_features(adapter, clips, steps):
    """Return the features that a latent adapter predicts after `clips` (B, T, 3, H, W)."""
    if adapter.constraints.joint:
        return adapter.features(adapter.forecast(build_past(clips), steps))
    latents = adapter.encode(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
    return adapter.features(adapter.forecast(build_past(latents=latents), steps))


# For each recipe: its real data directory, its main score, and options that shorten the run.
REAL_DATA = {
    "vspw-seg": ("camvid-mini", "miou", ["task.short_side=96", "task.crop=96", "task.stride=64"]),
    "kitti-depth": (
        "kitti",
        "rmse",
        ["dataset.test_list=mini_test.txt", "dataset.train_list=mini_train.txt", "task.short_side=96"],
    ),
}


def check_run(wmeval, shared, recipe, model, options):
    """Run a checkpoint through the command line, from training a head to a score for each horizon."""
    data, metric, settings = REAL_DATA[recipe]
    settings = [*settings, "task.training.steps=20", "task.training.crops=4", "task.training.learning_rate=0.1"]
    settings += [f"model.{name}={value}" for name, value in options.items()]
    flags = [word for setting in settings for word in ("--set", setting)]
    document = wmeval.json("run", recipe, "--data", shared / "data" / data, "--model", model, "--limit", 2, *flags)
    scores = [document["scores"][f"{horizon}/{metric}"] for horizon in ("present", "short", "mid")]
    assert [(0 < score["value"] < 100, score["n"]) for score in scores] == [(True, 2)] * 3
    assert scores[0]["value"] != scores[1]["value"]
    assert options["checkpoint"].name in document["provenance"]["weights"]
