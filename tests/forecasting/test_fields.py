"""The fields that are computed only for a metric that needs them."""

import numpy as np
import pytest

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_sdk.media import read_image


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"))


class RepeatFrame(wm.PixelAdapter):
    def __init__(self, index=-1):
        self.index = index

    def forecast(self, past, steps):
        return past.frames[:, [self.index] * steps]


class Change(wm.Metric):
    def __init__(self, kind):
        self.needs = (f"predicted_{kind}", f"context_{kind}")

    def measure(self, batch):
        return (batch[self.needs[0]].float() - batch[self.needs[1]].float()).abs().flatten(1).mean(1)


@pytest.mark.parametrize(("kind", "task"), [("labels", "segmentation"), ("depth", "depth"), ("features", "features")])
def test_context_field_equals_forecast_of_copy_last(tmp_path, kind, task):
    (example,) = type(wm.task(task)).examples(tmp_path)
    recipe = wm.Recipe(dataset=example.dataset, task=example.task, metrics=[Change(kind)])
    for model in ("copy-last", RepeatFrame()):
        assert wm.evaluate(recipe, model).scalars() == pytest.approx({"short/change": 0, "mid/change": 0}, abs=1e-5)
    for model in ("extrapolate", RepeatFrame(0)):
        assert min(wm.evaluate(recipe, model).scalars().values()) > 1e-3


def test_context_frames_of_pixel_model_are_encoded_only_on_demand(root, monkeypatch):
    monkeypatch.setenv("WMEVAL_FEATURE_CACHE_GB", "0")
    counts, compute_latents = [], FeatureEncoder.compute_latents
    monkeypatch.setattr(
        FeatureEncoder, "compute_latents", lambda self, x, w: counts.append(len(x)) or compute_latents(self, x, w)
    )
    options = {"task.encoder": PatchColour(), "task.short_side": None}
    # For each of 3 windows: the target and 2 generated frames, and then 2 context frames.
    for metric, expected in (("feature_distance", 9), (Change("features"), 15)):
        counts.clear()
        wm.evaluate(wm.recipe("feature-forecast", data=root, metrics=[metric], options=options), RepeatFrame())
        assert sum(counts) == expected


def test_psnr_shares_a_run_with_miou(root):
    recipe = wm.recipe("vspw-seg", data=root, metrics=["miou", "psnr"], options=layouts.SEGMENTATION_OPTIONS)
    result = wm.evaluate(recipe, RepeatFrame())
    frames = np.array([read_image(path) for path in sorted((root / "data/a/origin").iterdir())], float)
    for horizon, offset in {"short": 3, "mid": 9}.items():
        errors = np.square(frames[19:] - frames[19 - offset : -offset]).mean((1, 2, 3))
        assert result[f"{horizon}/psnr"].value == pytest.approx(np.mean(10 * np.log10(255**2 / errors)))
    assert "present/miou" in result


@pytest.mark.parametrize(
    ("metric", "model", "message"),
    [("psnr", "extrapolate", "predicts features, not frames"), ("fid", RepeatFrame(), "compares sets of videos")],
)
def test_inapplicable_frame_metric_is_rejected(root, metric, model, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(wm.recipe("vspw-seg", data=root, metrics=[metric], options=layouts.SEGMENTATION_OPTIONS), model)
