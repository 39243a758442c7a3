"""The named conventions of PSNR, SSIM and LPIPS."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from scipy.ndimage import uniform_filter

import wmeval_sdk as wm
from wmeval_plugins.video import pixels
from wmeval_plugins.video.networks import alexnet

RANDOM = np.random.default_rng(0)
REAL = RANDOM.integers(256, size=(3, 12, 16, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
GENERATED = np.clip(REAL + RANDOM.normal(0, 30, REAL.shape), 0, 255).astype(np.uint8)


def evaluate_pair(*metrics):
    return wm.evaluate(wm.recipe("video-quality", data={"a": REAL}, metrics=metrics), predictions={"a": GENERATED})


def compute_uniform_ssim(x, y):
    mean_x, mean_y, xx, yy, xy = (uniform_filter(plane, 7) for plane in (x, y, x * x, y * y, x * y))
    variances, covariance = (xx - mean_x**2 + yy - mean_y**2) * 49 / 48, (xy - mean_x * mean_y) * 49 / 48
    luminance = (2 * mean_x * mean_y + 2.55**2) / (mean_x**2 + mean_y**2 + 2.55**2)
    return (luminance * (2 * covariance + 7.65**2) / (variances + 7.65**2))[3:-3, 3:-3].mean()


def test_greyscale_psnr_and_uniform_ssim_match_formulas():
    result = evaluate_pair("psnr_grey", "ssim_grey_uniform")
    x, y = (np.array([Image.fromarray(frame).convert("L") for frame in video], float) for video in (REAL, GENERATED))
    # Pillow and OpenCV round a few pixels of BT.601 luma differently.
    assert result["psnr_grey"].value == pytest.approx(
        np.mean(10 * np.log10(255**2 / ((x - y) ** 2).mean((1, 2)))), abs=2e-3
    )
    assert result["ssim_grey_uniform"].value == pytest.approx(
        np.mean(list(map(compute_uniform_ssim, x, y, strict=True))), abs=2e-5
    )


def test_ssim_rejects_unknown_window():
    with pytest.raises(wm.UserError, match="gaussian, uniform"):
        pixels.ssim(REAL, REAL, window="box")


def test_alexnet_lpips_matches_torchvision_layers_under_random_weights(tmp_path, monkeypatch):
    torch.manual_seed(0)
    with torch.device("meta"):
        features = torchvision.models.alexnet().features
    state = {key: torch.randn(value.shape) / 20 for key, value in features.state_dict().items()}
    features.load_state_dict(state, assign=True)
    torch.save({f"features.{key}": value for key, value in state.items()}, checkpoint := tmp_path / "alexnet.pth")
    with pytest.raises(wm.UserError, match="SHA-256"):
        evaluate_pair(wm.metric("lpips_alex", checkpoint=checkpoint))
    monkeypatch.setattr(alexnet, "_SHA256", hashlib.sha256(checkpoint.read_bytes()).hexdigest())
    channels = load_file(Path(alexnet.__file__).with_name("lpips_alex_channels.safetensors"))
    images = (np.concatenate([REAL, GENERATED]) / 127.5 - 1 - [-0.030, -0.088, -0.188]) / [0.458, 0.448, 0.450]
    expected = 0
    for layer, end in enumerate((2, 5, 8, 10, 12)):
        real, generated = torch.nn.functional.normalize(
            features[:end](torch.tensor(images).float().movedim(-1, 1))
        ).split(3)
        expected += ((real - generated).square().movedim(1, -1) @ channels[f"layer{layer}"]).mean().item()
    result = evaluate_pair(wm.metric("lpips_alex", checkpoint=checkpoint))
    assert result["lpips_alex"].value == pytest.approx(expected, rel=1e-4)
