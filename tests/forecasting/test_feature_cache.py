"""Reuse of ground-truth features: between the calls of an `Evaluator`, and on disk."""

import os
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting import feature_cache, feature_store, training
from wmeval_plugins.forecasting.feature_store import LIMIT_VARIABLE, FeatureStore

PROBE_CROP_COUNT = 4
FRAME_COUNT = 10
"""`extrapolate` reads the frames 7, 10, 13, 16 and 19 of each of two windows."""
encoded, hidden = [], {}


@pytest.fixture(autouse=True)
def _reset_encoder(empty_cache):
    hidden.update(transform=lambda latents: latents)


@pytest.fixture(params=["memory", "disk"])
def build_evaluate(request, monkeypatch):
    """Returns a function from a recipe to the function that evaluates a model with one of the two caches."""
    if request.param == "disk":
        return lambda recipe: lambda model: wm.evaluate(recipe, model)
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    return lambda recipe: wm.Evaluator(recipe).evaluate


class LiveModel(wm.LatentAdapter):
    constraints = wm.Constraints(patch=7, context=2)

    def __init__(self, dtype=torch.float32):
        self.network, self.dtype = torch.nn.Conv2d(3, 4, 7, stride=7), dtype

    def encode(self, frames):
        encoded.append(len(frames))
        return hidden["transform"](self.network(frames).movedim(1, -1)).to(self.dtype)

    def forecast(self, past, steps):
        return past.latents[:, -1].add_(steps * (past.latents[:, -1] - past.latents[:, 0]))


class ColourEncoder(wm.Encoder):
    patch = 7

    def load(self, runtime):
        return lambda frames: hidden["transform"](avg_pool2d(frames, 7).movedim(1, -1))


def write_video(directory, seed=0):
    np.save(directory / "video.npy", np.random.default_rng(seed).integers(256, size=(21, 28, 42, 3), dtype=np.uint8))


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "data").mkdir()
    write_video(tmp_path / "data")
    return wm.recipe("feature-forecast", data=tmp_path / "data", options={"task.short_side": None})


def evaluate_uncached(recipe, model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(LIMIT_VARIABLE, "0")
        encoded.clear()
        return wm.evaluate(recipe, model).scalars()


def count_encoded_frames(evaluate, recipe, model):
    """Return the number of real frames that a run encodes, after checking its scores against an uncached run."""
    expected = evaluate_uncached(recipe, model)
    uncached_count = sum(encoded)
    encoded.clear()
    assert evaluate(model).scalars() == pytest.approx(expected, rel=1e-6)
    return sum(encoded) - PROBE_CROP_COUNT - (uncached_count - FRAME_COUNT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_second_run_encodes_no_frame(build_evaluate, recipe, dtype):
    evaluate, model = build_evaluate(recipe), LiveModel(dtype)
    assert [count_encoded_frames(evaluate, recipe, model) for _ in range(3)] == [FRAME_COUNT, 0, 0]


@pytest.mark.parametrize("change", ["weights", "unsigned weights", "code", "data"])
def test_any_change_is_a_miss(build_evaluate, recipe, tmp_path, monkeypatch, change):
    if change == "unsigned weights":
        monkeypatch.setattr(LiveModel, "encoder_state", lambda self: "constant")
    evaluate, model = build_evaluate(recipe), LiveModel()
    evaluate(model)
    if change == "code":
        hidden["transform"] = lambda latents: latents * 1.0001
    elif change == "data":
        write_video(tmp_path / "data", seed=1)
    else:
        model.network.weight.data[0, 0, 0, 0] += 1e-4
    assert count_encoded_frames(evaluate, recipe, model) == FRAME_COUNT


@pytest.mark.parametrize("transform", [lambda x: x + 1e-6 * torch.rand_like(x), lambda x: x - x.mean()])
def test_irreproducible_encoder_is_not_cached(recipe, empty_cache, transform):
    hidden["transform"] = transform
    wm.evaluate(recipe, LiveModel())
    assert not list(empty_cache.glob("*/features/*"))


def test_fast_encoder_is_not_cached_on_disk(recipe, empty_cache, monkeypatch):
    monkeypatch.setattr(feature_cache, "_MAX_STORED_BYTES_PER_SECOND", 1)
    wm.evaluate(recipe, LiveModel())
    assert not list(empty_cache.glob("*/features/*"))


def test_damaged_entry_is_encoded_again(recipe, empty_cache):
    wm.evaluate(recipe, model := LiveModel())
    entry = next(empty_cache.glob("*/features/*"))
    entry.write_bytes(entry.read_bytes()[:-4] + bytes(4))
    assert count_encoded_frames(lambda model: wm.evaluate(recipe, model), recipe, model) == 1


def test_evaluator_retains_head_until_encoder_changes(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WMEVAL_CACHE", str(tmp_path / "file"))
    trainers, train = [], training.Trainer.train
    monkeypatch.setattr(training.Trainer, "train", lambda self, entry: trainers.append(self) or train(self, entry))
    options = layouts.SEGMENTATION_OPTIONS | {"task.encoder": ColourEncoder()}
    evaluator = wm.Evaluator(wm.recipe("vspw-seg", data=layouts.write_vspw(tmp_path), options=options))
    assert dict(evaluator.evaluate("copy-last")) == dict(evaluator.evaluate("copy-last"))
    assert len(trainers) == 1
    hidden["transform"] = lambda latents: latents.flip(-1)
    evaluator.evaluate("copy-last")
    assert len(trainers) == 2


def fill_store(store, prefix, count=20):
    for index in range(count):
        store.write({f"{prefix}{index}": np.full(100_000, index, np.uint8)})
    store.flush()


def test_store_evicts_only_entries_of_earlier_runs(empty_cache):
    fill_store(FeatureStore(1_050_000), "old")
    assert {file.stem for file in empty_cache.glob("*/features/*")} == {f"old{index}" for index in range(10)}
    for file in empty_cache.glob("*/features/*"):
        os.utime(file, (0, 0))
    store = FeatureStore(1_050_000)
    assert store.read("old3").tolist() == [3] * 100_000
    fill_store(store, "new")
    assert {file.stem for file in empty_cache.glob("*/features/*")} == {"old3", *(f"new{i}" for i in range(9))}


def test_store_takes_at_most_a_quarter_of_the_free_space(empty_cache, monkeypatch):
    def measure_size():
        return sum(file.stat().st_size for file in empty_cache.glob("*/features/*"))

    usage = shutil.disk_usage("/")
    monkeypatch.setattr(feature_store.shutil, "disk_usage", lambda _: usage._replace(free=2_000_000 - measure_size()))
    fill_store(FeatureStore(1 << 30), "key")
    assert 400_000 < measure_size() <= 500_000


@pytest.mark.parametrize("text", ["-1", "lots", "nan"])
def test_invalid_limit_is_rejected(recipe, monkeypatch, text):
    monkeypatch.setenv(LIMIT_VARIABLE, text)
    with pytest.raises(wm.UserError, match=LIMIT_VARIABLE):
        wm.evaluate(recipe, LiveModel())
