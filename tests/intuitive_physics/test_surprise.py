import attrs
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.adapters import random_models
from tests.adapters.reference_implementation import VJepa2
from tests.intuitive_physics.reference_implementation import compute_curves, measure_vjepa2
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_plugins.forecasting.intuitive_physics.rendering import render_vanishing_pair

PAIR = render_vanishing_pair(0, frame_count=12, side=28)


def evaluate_pair(model, pair=PAIR, **options):
    options = {f"task.{name}": value for name, value in {"encoder": PatchColour(), "resolution": 28, **options}.items()}
    return wm.evaluate(wm.recipe("intuitive-physics", data={"ball": pair}, options=options), model, progress=False)


def get_curve(result, label, setting="minimum"):
    return result.rows()[0][f"surprise/{label}/{setting}"]


def compute_patch_colours(video):
    return video.reshape(len(video), 4, 7, 4, 7, 3).mean((2, 4)) / 255


@pytest.mark.parametrize("frame_step", [1, 2])
def test_extrapolate_surprise_is_second_difference(frame_step):
    result = evaluate_pair("extrapolate", frame_step=frame_step)
    for label, video in PAIR.items():
        expected = np.abs(np.diff(compute_patch_colours(video[::frame_step]), 2, axis=0)).mean((1, 2, 3))
        np.testing.assert_allclose(get_curve(result, label, 2), expected, atol=1e-6)
    assert "forecast/relative_accuracy" in result


class MeanFrame(wm.PixelAdapter):
    def forecast(self, past, steps):
        return past.frames.mean(1, keepdim=True).expand(-1, steps, -1, -1, -1)


def test_pixel_model_has_aligned_curve_for_each_context_length():
    result, colours = evaluate_pair(MeanFrame(), context_lengths=(3, 1)), compute_patch_colours(PAIR["impossible"])
    expected = [
        [np.abs(colours[t - length : t].mean(0) - colours[t]).mean() for t in range(3, 12)] for length in (1, 3)
    ]
    for setting, curve in zip((1, 3, "minimum"), [*expected, np.min(expected, axis=0)], strict=True):
        np.testing.assert_allclose(get_curve(result, "impossible", setting), curve, atol=1e-6)


class ConsecutiveFrames(wm.LatentAdapter):
    constraints = wm.Constraints(context=2, spacing=1, max_steps=3)

    def forecast(self, past, steps):
        return past.latents[:, 1] + steps * (past.latents[:, 1] - past.latents[:, 0])


def test_declared_spacing_reads_unsampled_frames():
    colours = compute_patch_colours(PAIR["possible"])
    expected = [np.abs(4 * colours[t - 3] - 3 * colours[t - 4] - colours[t]).mean() for t in (6, 9)]
    result = evaluate_pair(ConsecutiveFrames(), frame_step=3)
    np.testing.assert_allclose(get_curve(result, "possible"), expected, atol=1e-6)
    with pytest.raises(wm.UserError, match="cannot forecast 4 frames ahead"):
        evaluate_pair(ConsecutiveFrames(), frame_step=4)


def test_privileged_model_receives_each_videos_future():
    result = evaluate_pair("frozen", context_lengths=(2,))
    assert (result["forecast/surprise/possible"].value, result["forecast/surprise/impossible"].value) == (0, 0)


def test_shared_frames_are_encoded_and_forecast_once():
    counts = {"encode": 0, "forecast": 0}

    class Noisy(wm.LatentAdapter):
        constraints = wm.Constraints(patch=7)

        def encode(self, frames):
            counts["encode"] += len(frames)
            return torch.nn.functional.avg_pool2d(frames, 7).movedim(1, -1)

        def forecast(self, past, steps):
            counts["forecast"] += len(past.ids)
            return past.latents[:, -1] + torch.rand_like(past.latents[:, -1])

    video = np.random.default_rng(0).integers(256, size=(40, 28, 28, 3), dtype=np.uint8)
    pair = {"possible": video, "impossible": np.concatenate([video[:30], 255 - video[30:]])}
    result = evaluate_pair(Noisy(), pair, context_lengths=(2, 4))
    assert counts == {"encode": 40 + 10, "forecast": 2 * (36 + 9)}
    is_equal = get_curve(result, "possible") == get_curve(result, "impossible")
    assert is_equal.tolist() == [True] * 26 + [False] * 10


def test_vjepa2_matches_loop_over_transformers(tmp_path):
    model = random_models.build_vjepa2()
    model.save_pretrained(tmp_path)
    adapter, settings = wm.adapter("vjepa2", checkpoint=tmp_path), {"window": 8, "context_lengths": (2, 6)}
    result = evaluate_pair(adapter, resolution=None, **settings)
    for label, video in PAIR.items():
        expected = compute_curves(measure_vjepa2, VJepa2(model.eval()), video, 48, **settings)
        np.testing.assert_allclose([get_curve(result, label, length) for length in (2, 6)], expected, atol=1e-5)
    assert {key.partition("/")[0] for key in result} == {"masked"}
    assert "forecast/relative_accuracy" in evaluate_pair(adapter, protocol="forecast", **settings)
    assert "forecast/relative_accuracy" in evaluate_pair(attrs.evolve(adapter, copy_last=True), **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"context_lengths": (3,)}, "multiples of 2"), ({"window": 10}, "must be less than the window")],
)
def test_invalid_window_is_rejected_before_loading(options, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate_pair("vjepa", **options)


@pytest.mark.parametrize(
    ("output", "message"), [(lambda n: torch.zeros(n), "shape"), (lambda n: torch.full((n, 1), torch.nan), "NaN")]
)
def test_invalid_adapter_output_is_rejected(output, message):
    class Broken(wm.SurpriseAdapter):
        def measure_surprise(self, windows):
            return output(len(windows.frames))

    with pytest.raises(wm.UserError, match=message):
        evaluate_pair(Broken(), window=4, context_lengths=(2,))
