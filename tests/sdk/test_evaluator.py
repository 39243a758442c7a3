"""What an `Evaluator` retains between calls, and saving and replaying predictions."""

import types

import attrs
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, guessing

TIMES = np.arange(-2, 7) * 0.5
SPEEDS = np.linspace(5, 15, 12)[:, None]
DRIVES = {
    "ids": list("abcdefghijkl"),
    "times": TIMES,
    "trajectories": np.stack([SPEEDS * TIMES, 0 * SPEEDS * TIMES], -1),
}
VIDEOS = {name: np.random.default_rng(ord(name)).integers(256, size=(6, 24, 32, 3), dtype=np.uint8) for name in "abc"}


class NoisyGenerator(wm.PixelAdapter):
    constraints = wm.Constraints(context=2, size=(16, 16), fit="letterbox")

    def __init__(self, dtype=torch.float32):
        self.dtype, self._call_count, self._gain = dtype, 0, 1.0

    def forecast(self, past, steps):
        self._call_count += 1
        if "b" in past.ids:
            raise wm.Refusal("guardrail")
        frames = self._gain * torch.rand(len(past.ids), steps, 3, 16, 16, device=past.frames.device)
        return (255 * frames).to(self.dtype) if self.dtype == torch.uint8 else frames.to(self.dtype)


class TwoModePlanner(wm.PlannerAdapter):
    def plan(self, observation, times):
        poses = np.random.normal(size=(len(observation.ids), 2, len(times), 2)) + observation.ego[:, None, -1:, :2]
        return wm.Plans(poses, np.tile([0.25, 0.75], (len(poses), 1)))


def make_video_recipe(*metrics, **settings):
    return wm.recipe("video-quality", data=VIDEOS, metrics=metrics, options={"task.context_frames": 2}, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_saved_frames_are_rescored_exactly_without_model(tmp_path, dtype):
    model = NoisyGenerator(dtype)
    expected = wm.evaluate(make_video_recipe("psnr", "ssim"), model)
    saved = wm.evaluate(make_video_recipe("psnr"), model, out=tmp_path, save_predictions=True)
    call_count = model._call_count
    replayed = wm.evaluate(make_video_recipe("psnr", "ssim"), predictions=tmp_path)
    assert replayed.scalars() == expected.scalars() and saved["psnr"] == expected["psnr"]
    assert (replayed.model, replayed.coverage, model._call_count) == ("noisy-generator", expected.coverage, call_count)


@pytest.mark.parametrize("model", [TwoModePlanner(), "log-replay"])
def test_saved_plans_are_rescored_exactly(tmp_path, model):
    recipe = wm.recipe("trajectory", data=DRIVES)
    saved = wm.evaluate(recipe.with_metrics(["ade"]), model, out=tmp_path, save_predictions=True)
    expected, replayed = wm.evaluate(recipe, model), wm.evaluate(recipe, predictions=saved)
    assert (replayed.scalars(), replayed.model) == (expected.scalars(), expected.model)


@pytest.mark.parametrize("change", [{"seed": 1}, {"data": {name: video[::-1] for name, video in VIDEOS.items()}}])
def test_replay_rejects_other_input(tmp_path, change):
    wm.evaluate(make_video_recipe("psnr"), NoisyGenerator(), out=tmp_path, save_predictions=True)
    with pytest.raises(wm.UserError, match="has no prediction for a with this input"):
        wm.evaluate(wm.recipe(make_video_recipe("psnr"), **change), predictions=tmp_path)


def test_finished_run_saves_predictions_on_request_and_rejected_model_does_not_replace_them(tmp_path):
    recipe, model = make_video_recipe("psnr"), NoisyGenerator()
    expected = wm.evaluate(recipe, model, out=tmp_path).scalars()
    with pytest.raises(wm.UserError, match="save_predictions=True"):
        wm.evaluate(recipe, predictions=tmp_path)
    wm.evaluate(recipe, model, out=tmp_path, save_predictions=True)
    model._gain = 0.1
    with pytest.raises(wm.UserError, match="another run"):
        wm.evaluate(recipe, model, out=tmp_path, save_predictions=True)
    assert wm.evaluate(recipe, predictions=tmp_path).scalars() == expected


def test_save_predictions_rejects_unsupported_use(tmp_path):
    with pytest.raises(wm.UserError, match="needs a run directory"):
        wm.evaluate(make_video_recipe("psnr"), NoisyGenerator(), save_predictions=True)
    with pytest.raises(wm.UserError, match="guesser is neither"):
        wm.evaluate(guessing(), Guesser(), out=tmp_path, save_predictions=True)


@pytest.mark.parametrize(("module", "load_count"), [("wmeval_plugins.fake", 1), (__name__, 2)])
def test_evaluator_retains_only_built_in_extractors(module, load_count):
    loads = []

    @attrs.frozen
    class Double(wm.Extractor):
        __module__ = module

        def load(self, runtime):
            loads.append(self)
            return lambda value: 2 * value

    class Doubled(wm.Metric):
        needs = (wm.Extracted("guess", Double()),)

        def measure(self, batch):
            return batch[self.needs[0]]

    evaluator = wm.Evaluator(guessing().with_metrics([Doubled()]))
    first, second = (evaluator.evaluate(Guesser(scale=scale))["doubled"].value for scale in (1.0, 3.0))
    assert (second, len(loads)) == (pytest.approx(3 * first), load_count)


def test_memory_cache_keeps_hits_under_repeated_scans_and_evicts_unused_entries():
    cache = wm.MemoryCache(max_bytes=30)

    def scan(keys):
        cache.begin_run()
        hits = []
        for key in keys:
            hits += [key] if cache.get(key) else []
            cache.put(key, key, 10)
        return "".join(hits)

    assert [scan(keys) for keys in ("abcde", "abcde", "vwxyz", "vwxyz", "abc")] == ["", "abc", "", "vwx", ""]


def test_subset_seed_fixes_samples_while_seed_varies_model():
    def evaluate(**settings):
        rows = wm.evaluate(wm.recipe(guessing(), limit=7, **settings), Guesser(noise=1.0)).rows()
        return [row["sample"] for row in rows], [row["error"] for row in rows]

    first, second = evaluate(seed=3), evaluate(seed=4, subset_seed=3)
    assert first[0] == second[0] != evaluate(seed=4)[0] and first[1] != second[1]


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("BoundaryIoU", "boundary_iou"),
        ("IoUByClass", "iou_by_class"),
        ("TemporalMIoU", "temporal_miou"),
        ("MeanPSNR", "mean_psnr"),
    ],
)
def test_name_is_derived_from_class_name(class_name, expected):
    assert type(class_name, (wm.Metric,), {})().name == expected


@attrs.frozen
class Offset(wm.Metric):
    amount: float = 0.0

    needs = ("guess",)

    def configure(self, dataset, task):
        return attrs.evolve(self)

    def measure(self, batch):
        return batch["guess"] + self.amount


def test_two_configurations_of_one_metric_coexist_under_aliases(tmp_path):
    plugin = types.ModuleType("offsets")
    plugin.wmeval_metrics = wm.hookimpl(lambda: {"offset": Offset})
    wm.add_plugin(plugin)
    metrics = [wm.metric("offset", name="low"), wm.metric("offset", name="high", amount=1.0)]
    wm.recipe("guessing", metrics=metrics).save(tmp_path / "recipe.toml")
    wm.evaluate(wm.recipe(tmp_path / "recipe.toml", options={"high.amount": 5.0}), "guesser", out=tmp_path / "run")
    assert wm.load(tmp_path / "run").by("parity")["odd"].scalars() == {"low": 0, "high": 5}
