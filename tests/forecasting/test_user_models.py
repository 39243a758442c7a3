"""User-defined encoders and adapters: edits that no digest covers, reused buffers, and declared conditions."""

import attrs
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import avg_pool2d

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting import training

CONFIG = {}


@pytest.fixture(autouse=True)
def _reset_config():
    CONFIG.update(channels=[0, 1, 2], noise=0.0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"), [("a", 27, (48, 80))])


def encode_patches(frames):
    latents = avg_pool2d(frames[:, CONFIG["channels"]], 7).movedim(1, -1)
    return latents + CONFIG["noise"] * torch.from_numpy(np.random.default_rng().normal(size=latents.shape)).to(latents)


class PatchEncoder(wm.Encoder):
    patch = 7

    def load(self, runtime):
        return lambda frames: encode_patches(frames)


class EncodingAdapter(wm.LatentAdapter):
    constraints = wm.Constraints(patch=7)

    def encode(self, frames):
        return encode_patches(frames)

    def forecast(self, past, steps):
        return past.latents[:, -1]


def evaluate(root, model="copy-last", out=None, **options):
    options = layouts.SEGMENTATION_OPTIONS | {"task.encoder": PatchEncoder()} | options
    return wm.evaluate(wm.recipe("vspw-seg", data=root, options=options), model, out=out)


@pytest.mark.parametrize("model", ["copy-last", EncodingAdapter()])
def test_cached_head_is_retrained_after_an_edit_of_the_encoder(root, empty_cache, model):
    expected = evaluate(root, model)["present/miou"].value
    CONFIG["channels"] = [2, 0, 1]  # a permutation, which a new head undoes
    assert evaluate(root, model)["present/miou"].value == pytest.approx(expected, abs=0.05)


def test_training_progress_is_discarded_after_an_edit_of_the_encoder(root, empty_cache, monkeypatch):
    monkeypatch.setattr(training, "_CROPS_PER_ROUND", 4)
    options = {"task.training": training.Training(steps=12, crops=12, batch=2)}
    first_steps, take_steps = [], training.Trainer._take_steps

    def interrupt_second_round(self, *arguments):
        first_steps.append(arguments[-1].start)
        if len(first_steps) == 2:
            raise KeyboardInterrupt
        take_steps(self, *arguments)

    monkeypatch.setattr(training.Trainer, "_take_steps", interrupt_second_round)
    with pytest.raises(KeyboardInterrupt):
        evaluate(root, **options)
    CONFIG["channels"] = [2, 0, 1]
    evaluate(root, **options)
    assert first_steps == [0, 4, 0, 4, 8]


@pytest.mark.parametrize("noise", [1e-4, 2e-2])
def test_nondeterministic_encoder_reuses_its_head(root, empty_cache, monkeypatch, noise):
    CONFIG["noise"] = noise
    expected = evaluate(root).provenance["setup"]["head"]
    monkeypatch.setattr(training.Trainer, "train", pytest.fail)
    assert evaluate(root).provenance["setup"]["head"] == expected


def test_head_file_is_rejected_after_an_edit_of_the_encoder(root, tmp_path):
    expected = dict(evaluate(root, out=tmp_path / "run"))
    (head,) = (tmp_path / "run").glob("head-*")
    assert dict(evaluate(root, **{"task.head": head})) == expected
    without_probe = {key: value for key, value in safetensors.torch.load_file(head).items() if "probe" not in key}
    safetensors.torch.save_file(without_probe, tmp_path / "old.safetensors")
    assert dict(evaluate(root, **{"task.head": tmp_path / "old.safetensors"})) == expected
    CONFIG["channels"] = [0, 2, 1]
    with pytest.raises(wm.UserError, match="trained on other features"):
        evaluate(root, **{"task.head": head})


def test_feature_runs_are_compared_only_if_their_probes_match(root):
    recipe = wm.recipe("feature-forecast", data=root, options={"task.encoder": PatchEncoder(), "task.short_side": None})
    baseline = wm.evaluate(recipe, "copy-last")
    CONFIG["noise"] = 1e-5
    comparison = wm.compare(wm.evaluate(recipe, "copy-last"), baseline)
    assert comparison["short/feature_distance/l1"].value == pytest.approx(0, abs=1e-5)
    assert "probe" not in str(comparison)
    CONFIG["channels"] = [0, 0, 0]
    with pytest.raises(wm.UserError, match="space_probe"):
        wm.compare(wm.evaluate(recipe, "copy-last"), baseline)


def test_unwritable_cache_gives_the_same_scores(root, tmp_path, monkeypatch):
    expected = dict(evaluate(root))
    (tmp_path / "file").touch()
    monkeypatch.setenv("WMEVAL_CACHE", str(tmp_path / "file"))
    assert dict(evaluate(root)) == expected


class BufferReuser:
    """Returns one buffer for each output shape and overwrites its input, in the methods named in `unsafe`."""

    def __init__(self, unsafe=(), **constraints):
        self.unsafe, self._buffers = unsafe, {}
        self.constraints = wm.Constraints(patch=7, batch=1, **constraints)

    def return_output(self, method, source, output):
        if method not in self.unsafe:
            return output.clone()
        buffer = self._buffers.setdefault((method, output.shape), output.clone()).copy_(output)
        source.zero_()
        return buffer


class LatentReuser(BufferReuser, wm.LatentAdapter):
    def encode(self, frames):
        return self.return_output("encode", frames, encode_patches(frames))

    def features(self, latents):
        return self.return_output("features", latents, 2 * latents)

    def summarize(self, context):
        return self.return_output("once", context, context[:, -1])

    def forecast(self, past, steps):
        return self.return_output("forecast", past.latents, past.once(self.summarize))


class PixelReuser(BufferReuser, wm.PixelAdapter):
    def forecast(self, past, steps):
        return self.return_output("forecast", past.frames, past.frames[:, -1:].expand(-1, steps, -1, -1, -1))


@pytest.mark.parametrize(
    ("adapter", "method"),
    [*((LatentReuser, method) for method in ("encode", "features", "once", "forecast")), (PixelReuser, "forecast")],
)
def test_adapter_that_reuses_buffers_and_edits_inputs_scores_the_same(root, adapter, method):
    assert dict(evaluate(root, adapter((method,)))) == dict(evaluate(root, adapter()))


def test_encoder_that_reuses_its_buffer_and_edits_its_input_scores_the_same(root):
    class ReusingEncoder(PatchEncoder):
        def load(self, runtime):
            reuser = BufferReuser(("encode",))
            return lambda frames: reuser.return_output("encode", frames, encode_patches(frames))

    assert dict(evaluate(root, **{"task.encoder": ReusingEncoder()})) == dict(evaluate(root))


@pytest.mark.parametrize("adapter", [LatentReuser, PixelReuser])
def test_declared_condition_missing_from_the_data_is_rejected_before_loading(root, adapter):
    class ConditionedAdapter(adapter):
        def load(self, runtime):
            pytest.fail("The model was loaded.")

    with pytest.raises(wm.UserError, match="condition 'actions'"):
        evaluate(root, ConditionedAdapter(conditions=("actions",)))


def test_declared_condition_is_read_from_the_tags(tmp_path):
    received = set()

    class ConditionedAdapter(EncodingAdapter):
        constraints = attrs.evolve(EncodingAdapter.constraints, conditions=("city",))

        def forecast(self, past, steps):
            received.update(zip((name.partition("_")[0] for name in past.ids), past.conditions["city"], strict=True))
            return super().forecast(past, steps)

    wm.evaluate(
        wm.recipe("cityscapes-seg", data=layouts.write_cityscapes(tmp_path), options=layouts.SEGMENTATION_OPTIONS),
        ConditionedAdapter(),
    )
    assert received == {("bonn", "bonn"), ("mainz", "mainz")}
