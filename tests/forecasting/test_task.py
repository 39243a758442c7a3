import json
import shutil

import attrs
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageFile
from torch.nn.functional import avg_pool2d

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting import training
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_sdk.media import videos
from wmeval_sdk.testing import check_adapter, check_metric

LETTERBOX = wm.Constraints(context=9, spacing=1, size=(160, 256), fit="letterbox")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"), [("a", 24, (48, 80)), ("b", 21, (48, 80))])


def build_recipe(root, **options):
    return wm.recipe("vspw-seg", data=root, options=layouts.SEGMENTATION_OPTIONS | options)


class TrueFuture(wm.PixelAdapter):
    privileged = True

    def __init__(self, constraints=LETTERBOX):
        self.constraints = constraints

    def forecast(self, past, steps):
        return past.future


class InputRecorder(wm.PixelAdapter):
    constraints = LETTERBOX

    def __init__(self):
        self._inputs = {}

    def forecast(self, past, steps):
        assert past.future is None
        self._inputs |= {name: (frames, steps) for name, frames in zip(past.ids, past.frames, strict=True)}
        return past.frames[:, -1:].expand(-1, steps, -1, -1, -1)


class ColourModel(wm.LatentAdapter):
    def __init__(self, gain=1.0, **constraints):
        self.constraints = wm.Constraints(patch=7, **constraints)
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def encode(self, frames):
        return avg_pool2d(frames, 7).movedim(1, -1)

    def forecast(self, past, steps):
        return self.gain * (self.encode(past.frames[:, -1]) if self.constraints.joint else past.latents[:, -1])

    def encoder_state(self):
        return "colours"


@pytest.mark.parametrize("name", ["cityscapes-seg", "vspw-seg", "kitti-depth"])
def test_letterboxed_true_future_scores_as_present(tmp_path, root, name):
    model = TrueFuture(attrs.evolve(LETTERBOX, size=(640, 1024)))
    if name == "kitti-depth":
        result, key, tolerance = (
            wm.evaluate(layouts.build_kitti_recipe(layouts.write_kitti(tmp_path)), model),
            "rmse",
            0.02,
        )
    else:
        data = root if name == "vspw-seg" else layouts.write_cityscapes(tmp_path)
        result, key, tolerance = (
            wm.evaluate(wm.recipe(name, data=data, options=layouts.SEGMENTATION_OPTIONS, limit=3), model),
            "miou",
            0.5,
        )
    for horizon in ("short", "mid"):
        assert result[f"{horizon}/{key}"].value == pytest.approx(result[f"present/{key}"].value, abs=tolerance)
    assert result.model == "true-future (privileged)"


def test_pixel_model_receives_only_planned_frames(tmp_path):
    clip = np.arange(15, dtype=np.uint8)[:, None, None, None] * np.full((28, 56, 3), 10, np.uint8) + 10
    np.save(tmp_path / "count.npy", clip)
    options = {"task.encoder": PatchColour(), "task.short_side": None, "task.window": 14, "task.spacing": 2}
    model = InputRecorder()
    wm.evaluate(wm.recipe("feature-forecast", data=tmp_path, options=options), model)
    inputs = {
        name: ((f[:, 0, 80, 128] * 25.5 - 1).round().tolist(), steps) for name, (f, steps) in model._inputs.items()
    }
    assert inputs == {
        "count/13/short": (list(range(3, 12)), 2),
        "count/13/mid": ([0, *range(8)], 6),  # before the start of a video, its first frame is repeated
        "count/14/short": (list(range(4, 13)), 2),
        "count/14/mid": (list(range(9)), 6),
    }
    frames, _ = model._inputs["count/13/short"]
    assert frames[..., :16, :].eq(0).all() and frames[..., 144:, :].eq(0).all() and frames[..., 16:144, :].gt(0).all()


def test_baselines_match_closed_forms_on_linear_fade(tmp_path):
    np.save(
        tmp_path / "fade.npy", np.arange(22, dtype=np.uint8)[:, None, None, None] * np.full((14, 21, 3), 5, np.uint8)
    )
    recipe = wm.recipe(
        "feature-forecast", data=tmp_path, options={"task.encoder": PatchColour(), "task.short_side": None}
    )
    copy_result, extrapolate_result = (wm.evaluate(recipe, model) for model in ("copy-last", "extrapolate"))
    for horizon, frames in {"short": 3, "mid": 9}.items():
        assert copy_result[f"{horizon}/feature_distance/l1"].value == pytest.approx(5 * frames / 255, abs=1e-6)
        assert extrapolate_result[f"{horizon}/feature_distance/l1"].value == pytest.approx(0, abs=1e-6)
    with pytest.raises(wm.UserError, match="space"):
        wm.compare(copy_result, wm.evaluate(recipe, ColourModel()))


def test_each_frame_is_decoded_and_encoded_once(root, monkeypatch):
    monkeypatch.setenv("WMEVAL_FEATURE_CACHE_GB", "0")
    decoded, encoded = [], []

    class CountingModel(ColourModel):
        def encode(self, frames):
            encoded.append(len(frames))
            return super().encode(frames)

    wm.evaluate(build_recipe(root), CountingModel())  # trains the head
    encoded.clear()
    read_image = videos.read_image
    monkeypatch.setattr(videos, "read_image", lambda path: decoded.append(path) or read_image(path))
    wm.evaluate(build_recipe(root), CountingModel())
    expected_indices = [{start + index for start in range(windows) for index in range(1, 20, 3)} for windows in (5, 2)]
    assert len(decoded) == len(set(decoded)) == sum(map(len, expected_indices))
    assert sum(encoded) == 3 * len(decoded) + 4  # three sliding windows, and the probe's two frames twice


def test_cityscapes_snippet_takes_at_most_five_decodes(tmp_path, monkeypatch):
    recipe = wm.recipe("cityscapes-seg", data=layouts.write_cityscapes(tmp_path), options=layouts.SEGMENTATION_OPTIONS)
    wm.evaluate(recipe, "copy-last")  # trains the head
    decoded, load_prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda im: decoded.append(im.filename) or load_prepare(im))
    wm.evaluate(recipe, "copy-last")
    assert 3 * 4 <= sum("/val/" in str(name) for name in decoded) <= 3 * 5


class ContextMeanModel(ColourModel):
    """Extrapolates the mean of its context, which it computes with or without `Past.once`."""

    def __init__(self, uses_once, gain=1.0, **constraints):
        super().__init__(gain, **constraints)
        self.uses_once, self._context_count = uses_once, 0

    def encode_mean(self, context):
        self._context_count += len(context)
        return self.gain * (self.encode(context.mean(1)) if self.constraints.joint else context.mean(1))

    def forecast(self, past, steps):
        context = past.frames if self.constraints.joint else past.latents
        return (past.once(self.encode_mean) if self.uses_once else self.encode_mean(context)) + steps / 20


@pytest.fixture(scope="module")
def long_root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"), [("a", 33, (48, 80)), ("b", 27, (48, 80))])


@pytest.mark.parametrize("constraints", [{}, {"joint": True}, {"batch": 2}])
def test_past_once_reuses_context_across_horizons_with_equal_scores(long_root, constraints):
    memoized, reference = (ContextMeanModel(uses_once, **constraints) for uses_once in (True, False))
    assert dict(wm.evaluate(build_recipe(long_root), memoized)) == dict(wm.evaluate(build_recipe(long_root), reference))
    # Videos of 14 and 8 windows, of 3 crops each. Only the first 6 mid contexts are not an earlier short one.
    assert (reference._context_count, memoized._context_count) == (3 * 2 * (14 + 8), 3 * (14 + 6 + 8 + 6))


def test_past_once_separates_ensemble_members_and_mirrored_inputs(long_root):
    class Ensemble(ColourModel):
        def __init__(self, uses_once):
            super().__init__()
            self.models = [ContextMeanModel(uses_once, gain) for gain in (0.5, 1.5)]

        def forecast(self, past, steps):
            mirrored = attrs.evolve(past, latents=past.latents.flip(3))
            return (
                sum(model.forecast(past, steps) + model.forecast(mirrored, steps).flip(2) for model in self.models) / 4
            )

    memoized, reference = (
        dict(wm.evaluate(build_recipe(long_root), Ensemble(uses_once))) for uses_once in (True, False)
    )
    assert memoized == reference


def test_joint_model_and_task_encoders_give_equal_scores(root):
    expected = wm.evaluate(build_recipe(root), "copy-last").scalars()
    for model in (ColourModel(), ColourModel(joint=True, context=3, context_multiple=2), ColourModel(batch=2)):
        assert wm.evaluate(build_recipe(root), model).scalars() == pytest.approx(expected, abs=0.02)


def test_fixed_size_model_uses_same_label_grid_and_is_comparable(root):
    fixed, sliding = (
        wm.evaluate(build_recipe(root), ColourModel(size=(70, 140))),
        wm.evaluate(build_recipe(root), "copy-last"),
    )
    labelled = [
        [row["miou/counts"][1].tolist() for row in run.rows() if row["part"] == "mid"] for run in (fixed, sliding)
    ]
    assert labelled[0] == labelled[1]
    assert fixed["present/miou"].value == pytest.approx(sliding["present/miou"].value, abs=10)
    assert "fit: stretch to 70x140" in str(wm.compare(fixed, sliding))
    with pytest.raises(wm.UserError, match="label_grid"):
        wm.compare(fixed, wm.evaluate(build_recipe(root, **{"task.label_grid": "native"}), "copy-last"))


def test_nan_forecast_error_names_sample(root):
    with pytest.raises(wm.UserError, match="NaN or infinity for a/138/short"):
        wm.evaluate(build_recipe(root), ColourModel(gain=float("nan")))


def list_cached_heads(cache):
    return sorted(cache.rglob("heads/*.safetensors"))


def test_head_cache_key_covers_encoder_data_and_settings(root, tmp_path, empty_cache):
    for gain in (1.0, 0.5):
        wm.evaluate(build_recipe(root), ColourModel(gain))
    moved = shutil.copytree(root, tmp_path / "moved")
    wm.evaluate(build_recipe(moved), ColourModel())
    assert len(list_cached_heads(empty_cache)) == 1
    Image.new("L", (80, 48), 1).save(moved / "data/t/mask/00000100.png")
    wm.evaluate(build_recipe(moved), ColourModel())
    wm.evaluate(build_recipe(root, **{"task.training.steps": 5}), ColourModel())
    wm.evaluate(build_recipe(root), "copy-last")
    assert len(list_cached_heads(empty_cache)) == 4


def test_interrupted_training_resumes_to_the_same_head(root, empty_cache, monkeypatch):
    monkeypatch.setattr(training, "_CROPS_PER_ROUND", 4)
    recipe = build_recipe(root, **{"task.training": training.Training(steps=12, crops=12, batch=2, augment=True)})
    expected = wm.evaluate(recipe, "copy-last").provenance["setup"]["head"]
    list_cached_heads(empty_cache)[0].unlink()
    rounds, take_steps = [], training.Trainer._take_steps

    def interrupt_third_round(self, *arguments):
        rounds.append(arguments[-1].start)
        if len(rounds) == 3:
            raise KeyboardInterrupt
        take_steps(self, *arguments)

    monkeypatch.setattr(training.Trainer, "_take_steps", interrupt_third_round)
    with pytest.raises(KeyboardInterrupt):
        wm.evaluate(recipe, "copy-last")
    assert wm.evaluate(recipe, "copy-last").provenance["setup"]["head"] == expected
    assert rounds == [0, 4, 8, 8]


def test_training_schedule_depends_on_frame_count():
    assert training.Training().build_schedule(2975) == training.TrainingSchedule(40_000, 640_000, 16, 1e-3, True)
    assert training.Training().build_schedule(367).crop_count == 122


def test_head_file_is_reused_if_compatible_and_otherwise_rejected(root, tmp_path, empty_cache):
    trained = wm.evaluate(build_recipe(root), "copy-last")
    (file,) = list_cached_heads(empty_cache)
    assert dict(wm.evaluate(build_recipe(root, **{"task.head": file}), "copy-last")) == dict(trained)
    with pytest.raises(wm.UserError, match="head for the encoder patch-colour, not colour-model"):
        wm.evaluate(build_recipe(root, **{"task.head": file}), ColourModel())
    tensors = safetensors.torch.load_file(file)
    changes = {
        "head for 3 classes, and the data has 5": {k: v[:3] if "linear" in k else v for k, v in tensors.items()},
        "reads 2 features": {k: v if k == "linear.bias" else v[..., :2].contiguous() for k, v in tensors.items()},
        "is not a head": {"weight": tensors["linear.weight"]},
    }
    for message, changed in changes.items():
        safetensors.torch.save_file(changed, tmp_path / "other.safetensors")
        with pytest.raises(wm.UserError, match=message):
            wm.evaluate(build_recipe(root, **{"task.head": tmp_path / "other.safetensors"}), "copy-last")


@pytest.fixture
def export(root, tmp_path, wmeval):
    constraints = [f"--set=model.{option}" for option in ("context=9", "spacing=1", "size=160,256", "fit=letterbox")]
    wmeval("export", "vspw-seg", "--data", root, "--limit", 2, "--out", tmp_path / "export", *constraints)
    return tmp_path / "export", json.loads((tmp_path / "export/manifest.json").read_text())


def save_predictions(output_directory, manifest, with_context=False):
    """Repeat the last context frame, saved as arrays for one horizon and as images for the other."""
    for item in manifest["forecasts"]:
        context = [np.asarray(Image.open(output_directory / file)) for file in item["context"]]
        frames = context * with_context + context[-1:] * 12
        if item["id"].endswith("short"):
            (output_directory / item["prediction"]).parent.mkdir(parents=True, exist_ok=True)
            np.save(output_directory / f"{item['prediction']}.npy", frames)
        else:
            for index, frame in enumerate(frames):
                layouts.save_image(output_directory / item["prediction"] / f"{index}.png", frame)


def test_exported_contexts_score_as_the_live_model_does(root, export):
    output_directory, manifest = export
    recipe = attrs.evolve(build_recipe(root), limit=2)
    with pytest.raises(wm.UserError, match=f"missing 4 of 4 predictions: {manifest['forecasts'][0]['id']}"):
        wm.evaluate(recipe, predictions=output_directory)
    save_predictions(output_directory, manifest)
    assert dict(wm.evaluate(recipe, predictions=output_directory / "predictions")) == dict(
        wm.evaluate(recipe, InputRecorder())
    )
    (output_directory / "manifest.json").unlink()
    with pytest.raises(wm.UserError, match="its target frame is ambiguous"):
        wm.evaluate(recipe, predictions=output_directory / "predictions")


def test_predictions_that_include_context_require_skip_frames(root, export):
    output_directory, manifest = export
    recipe = attrs.evolve(build_recipe(root), limit=2)
    save_predictions(output_directory, manifest, with_context=True)
    with pytest.raises(wm.UserError, match="appears to start with its context"):
        wm.evaluate(recipe, predictions=output_directory)
    (output_directory / "manifest.json").write_text(json.dumps(manifest | {"skip_frames": 9}))
    assert dict(wm.evaluate(recipe, predictions=output_directory)) == dict(wm.evaluate(recipe, InputRecorder()))


def test_plan_lists_protocol_frames_and_windows(wmeval):
    horizons = wmeval.json("plan", "cityscapes-seg", "--model", "external")["horizons"]
    assert [(h["context"], h["target"]) for h in horizons.values()][1:] == [([7, 10, 13, 16], 19), ([1, 4, 7, 10], 19)]
    horizons = wmeval.json("plan", "kitti-depth", "--model", "external")["horizons"]
    assert [(h["context"], h["target"]) for h in horizons.values()][1:] == [([5, 7, 9, 11], 13), ([1, 3, 5, 7], 13)]
    assert wmeval.json("plan", "vspw-seg", "--model", "copy-last")["encoder"]["window_columns"] == [0, 300, 348]


@pytest.mark.parametrize("name", ["miou", "rmse", "abs_rel", "delta1", "feature_distance", "copy-last", "extrapolate"])
def test_builtin_parts_pass_contract_checks(name):
    (check_adapter if name in ("copy-last", "extrapolate") else check_metric)(name)


def test_resumed_run_uses_stored_head_after_cache_deletion(root, tmp_path, empty_cache, monkeypatch):
    with torch.inference_mode():  # as in a training framework's validation step
        first = wm.evaluate(build_recipe(root), "copy-last", out=tmp_path / "run")
    shutil.rmtree(empty_cache)
    monkeypatch.setattr(training.Trainer, "train", pytest.fail)
    assert dict(wm.evaluate(build_recipe(root), "copy-last", out=tmp_path / "run")) == dict(first)
    (head,) = first.directory.glob("head-*.safetensors")
    assert dict(wm.evaluate(build_recipe(root, **{"task.head": head}), "copy-last")) == dict(first)


def test_half_precision_is_recorded_and_cached_separately(root, empty_cache, monkeypatch):
    class AutocastModel(ColourModel):
        def load(self, runtime):
            self._runtime = runtime

        def encode(self, frames):
            with self._runtime.autocast():
                return super().encode(frames) @ torch.eye(3)

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    runs = [
        wm.evaluate(build_recipe(root), AutocastModel(), device="cpu", precision=precision)
        for precision in ("auto", "float32")
    ]
    assert [run.provenance["precision"] for run in runs] == ["bfloat16", "float32"] and len(
        list_cached_heads(empty_cache)
    ) == 2


def test_encoder_out_of_memory_halves_batch_size(root, empty_cache):
    class MemoryLimitedModel(ColourModel):
        def encode(self, frames):
            if len(frames) > 2:
                raise torch.OutOfMemoryError
            return super().encode(frames)

    assert wm.evaluate(build_recipe(root), MemoryLimitedModel()).scalars() == pytest.approx(
        wm.evaluate(build_recipe(root), ColourModel()).scalars()
    )
