"""Each adapter under the forecasting tasks."""

import sys

import attrs
import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from tests.adapters import calls, cosmos_stub, random_models, tiny_pipelines
from wmeval_plugins.forecasting.examples import SHORT_TRAINING, PatchColour
from wmeval_sdk.testing import check_adapter

MODELS = ["dino-foresight", "vjepa", "vjepa2", "cosmos", "cosmos-predict"]
RECIPES = ["cityscapes-seg", "vspw-seg", "kitti-depth", "feature-forecast"]


@pytest.fixture(scope="module")
def tiny_options(tmp_path_factory):
    """The options that load a tiny checkpoint, by adapter name."""
    directory = tmp_path_factory.mktemp("models")
    random_models.build_vjepa2().save_pretrained(directory / "vjepa2")
    with pytest.MonkeyPatch.context() as patch:
        tiny_pipelines.install_guardrail(patch)
        yield {
            "dino-foresight": {
                "checkpoint": random_models.save_checkpoint(
                    random_models.build_dino_foresight(), directory / "model.ckpt"
                ),
                "size": (28, 56),
            },
            "vjepa": {
                "checkpoint": random_models.save_checkpoint(random_models.build_vjepa(), directory / "model.pth.tar"),
                "heads": 2,
            },
            "vjepa2": {"checkpoint": directory / "vjepa2"},
            "cosmos": {"python": sys.executable, "repository": cosmos_stub.install_package(directory / "cosmos")},
            "cosmos-predict": {
                "checkpoint": tiny_pipelines.save_pipeline("2-2B", directory / "pipeline"),
                "size": (32, 48),
                "clip_frames": 17,
                "inference_steps": 2,
            },
        }


@pytest.fixture
def plan(wmeval, monkeypatch):
    def fetch(weights):
        raise AssertionError(f"{weights.name} was fetched")

    monkeypatch.setattr(wm.Weights, "fetch", fetch)
    return lambda recipe, model: wmeval.json("plan", recipe, "--model", model)


@pytest.mark.parametrize(
    ("recipe", "short", "mid", "content", "padding", "encoded"),
    [
        ("cityscapes-seg", (8, 16, 3), (2, 10, 9), [512, 1024], [64, 64], [448, 896]),
        ("vspw-seg", (8, 16, 3), (2, 10, 9), [576, 1024], [32, 32], [448, 796]),
        ("kitti-depth", (3, 11, 2), (-1, 7, 6), [296, 1024], [172, 172], [352, 1216]),
    ],
)
def test_cosmos_plan_matches_specification(plan, recipe, short, mid, content, padding, encoded):
    planned = plan(recipe, "cosmos")
    for name, (first, last, generated) in {"short": short, "mid": mid}.items():
        horizon = planned["horizons"][name]
        assert (horizon["context"], horizon["generated_frame"]) == (list(range(first, last + 1)), generated)
    pad = {"top": padding[0], "bottom": padding[1], "left": 0, "right": 0}
    assert planned["model_input"] == {"resize": content, "pad": pad, "size": [640, 1024]}
    assert planned["encoder"]["frame"] == encoded


@pytest.mark.parametrize(
    ("model", "recipe", "tokens", "windows"),
    [
        ("dino-foresight", "cityscapes-seg", [32, 64], [0]),
        ("dino-foresight", "vspw-seg", [32, 64], [0]),
        ("dino-foresight", "kitti-depth", [26, 87], [0]),
        *((model, "cityscapes-seg", [28, 28], [0, 300, 448]) for model in ("vjepa", "vjepa2")),
        *((model, "vspw-seg", [28, 28], [0, 300, 348]) for model in ("vjepa", "vjepa2")),
        *((model, "kitti-depth", [22, 76], [0]) for model in ("vjepa", "vjepa2")),
    ],
)
def test_latent_model_plan_matches_specification(plan, model, recipe, tokens, windows):
    planned = plan(recipe, model)
    contexts = [[5, 7, 9, 11], [1, 3, 5, 7]] if recipe == "kitti-depth" else [[7, 10, 13, 16], [1, 4, 7, 10]]
    horizons = [planned["horizons"][name] for name in ("short", "mid")]
    assert [(horizon["context"], horizon["steps"]) for horizon in horizons] == list(zip(contexts, (1, 3), strict=True))
    assert (planned["encoder"]["tokens"], planned["encoder"]["window_columns"]) == (tokens, windows)


@pytest.mark.parametrize("model", MODELS)
def test_plan_supports_every_model_and_recipe(plan, model):
    assert [plan(recipe, model)["horizons"]["mid"]["context"][-1] for recipe in RECIPES] == [10, 10, 7, 10]


@pytest.mark.parametrize("model", ["dino-foresight", "vjepa", "vjepa2"])
def test_latent_adapter_passes_conformance_check(tiny_options, model):
    check_adapter(wm.adapter(model, **tiny_options[model]))


@pytest.mark.parametrize("model", [*MODELS, "copy-last", "extrapolate", "frozen", "shuffled", "flickering", "blurred"])
def test_forecast_neither_modifies_inputs_nor_reuses_outputs(tiny_options, model, request):
    adapter = calls.load_adapter(model, **tiny_options.get(model, {}))
    request.addfinalizer(adapter.close)
    shape = (1, adapter.constraints.context or 4, 3, *(adapter.constraints.size or (32, 32)))
    snapshots = []

    def record(tensor):
        snapshots.append((tensor, tensor.clone()))
        return tensor

    for seed in range(2):
        frames = record(calls.generate_noise(*shape, seed=seed))
        if isinstance(adapter, wm.PixelAdapter) or adapter.constraints.joint:
            past = attrs.evolve(calls.build_past(frames), future=frames)
        else:
            past = calls.build_past(latents=record(adapter.encode(frames[0])[None]) if model in MODELS else frames)
        prediction = record(adapter.forecast(past, 2))
        if isinstance(adapter, wm.LatentAdapter):
            record(adapter.features(prediction))
    assert all(torch.equal(tensor, snapshot) for tensor, snapshot in snapshots)


def build_street_recipe(task, metric, drives=1, **options):
    dataset = wm.dataset("synthetic-street", drives=drives, training_drives=2, size=(56, 84))
    task = wm.task(task, encoder=PatchColour(), short_side=None, training=SHORT_TRAINING, **options)
    return wm.Recipe(dataset=dataset, task=task, metrics=[metric])


@pytest.mark.parametrize("model", [model for model in MODELS if model != "cosmos"])
@pytest.mark.parametrize(
    ("task", "metric", "options"), [("segmentation", "miou", {"crop": 56, "stride": 28}), ("depth", "rmse", {})]
)
def test_dense_tasks_score_every_horizon(tiny_options, model, task, metric, options):
    result = wm.evaluate(build_street_recipe(task, metric, **options), wm.adapter(model, **tiny_options[model]))
    scores = [result[f"{horizon}/{metric}"].value for horizon in ("present", "short", "mid")]
    assert all(0 <= score < 100 for score in scores)
    assert scores[0] != scores[1]


def test_cosmos_static_video_matches_copy_last_and_counts_refusal(tmp_path):
    recipe = build_street_recipe("depth", "rmse", drives=2)
    cosmos_stub.install_package(tmp_path, script=["load", "generate", "generate", *["block"] * 9])
    result = wm.evaluate(recipe, wm.adapter("cosmos", python=sys.executable, repository=tmp_path))
    assert result.coverage["skipped"] == {"refused by the model: Cosmos's guardrail blocked the video": 1}
    assert len(cosmos_stub.read_calls(tmp_path)) == 4  # a video takes minutes, so none is generated twice
    baseline = wm.evaluate(build_street_recipe("depth", "rmse"), "copy-last")
    for horizon in ("present", "short", "mid"):
        assert result[f"{horizon}/rmse"].value == pytest.approx(baseline[f"{horizon}/rmse"].value, rel=0.02)


@pytest.mark.parametrize("model", MODELS)
def test_forecast_is_independent_of_future_frames(tiny_options, model, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(20, 42, 70, 3), dtype=np.uint8)
    for name, changed_from in {"original": 20, "after-10": 11, "after-16": 17}.items():
        (tmp_path / name).mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame if index < changed_from else frame // 4).save(tmp_path / name / f"{index}.png")

    class Forecast(wm.Metric):
        needs = ("predicted_features",)

        def measure(self, batch):
            for sample, features in zip(batch.samples, batch["predicted_features"], strict=True):
                forecasts[sample.episode.id, batch.part] = features.cpu().clone()
            return {"size": batch["predicted_features"].abs().flatten(1).mean(1)}

    class SameSeed(type(wm.adapter(model))):
        def forecast(self, past, steps):
            return super().forecast(attrs.evolve(past, seeds=[0] * len(past.seeds)), steps)

    forecasts = {}
    task = wm.task("features", encoder=PatchColour(), short_side=None)
    recipe = wm.Recipe(dataset=wm.dataset("footage", root=tmp_path), task=task, metrics=[Forecast()])
    wm.evaluate(recipe, SameSeed(**tiny_options[model]))
    np.testing.assert_allclose(forecasts["after-10", "mid"], forecasts["original", "mid"], atol=1e-5)
    np.testing.assert_allclose(forecasts["after-16", "short"], forecasts["original", "short"], atol=1e-5)
    assert not np.allclose(forecasts["after-10", "short"], forecasts["original", "short"], atol=1e-3)


@pytest.mark.parametrize("model", ["dino-foresight", "vjepa", "vjepa2"])
def test_copy_last_option_repeats_last_context_frame(tiny_options, model, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(20, 42, 70, 3), dtype=np.uint8)
    frames[19] = frames[16]
    np.save(tmp_path / "video.npy", frames)
    recipe = wm.recipe("feature-forecast", data=tmp_path, options={"task.short_side": None})
    result = wm.evaluate(recipe, wm.adapter(model, copy_last=True, **tiny_options[model]))
    assert result["short/feature_distance/cosine"].value < 1e-5
    assert result["mid/feature_distance/cosine"].value > 1e-2
