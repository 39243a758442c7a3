import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls
from tests.adapters.tiny_pipelines import build_ltx, build_wan

ARGUMENTS = {"num_inference_steps": 2, "max_sequence_length": 8}
TINY = {"size": (32, 64), "clip_frames": 17, "arguments": ARGUMENTS}
VIDEOS = {"a": np.random.default_rng(0).integers(256, size=(4, 32, 64, 3), dtype=np.uint8)}


class CustomPipeline(diffusers.LTXImageToVideoPipeline):
    """A subclass may return any frames, so its alignment is unknown."""


@pytest.fixture(autouse=True)
def _skip_prompt_cleaning(monkeypatch):
    """The prompts are ASCII, so Wan does not need ftfy."""
    for pipeline_class in (diffusers.WanImageToVideoPipeline, diffusers.WanVideoToVideoPipeline):
        monkeypatch.setattr(sys.modules[pipeline_class.__module__], "basic_clean", str)


def call_directly(pipeline, **arguments):
    generator = torch.Generator().manual_seed(5)
    arguments |= {"prompt": "left", "height": 32, "width": 64, "output_type": "pt"}
    return pipeline(generator=generator, **arguments, **ARGUMENTS).frames


def make_context(frame_count):
    frames = calls.generate_noise(1, frame_count, 3, 32, 64)
    images = [Image.fromarray((frame * 255).round().byte().movedim(0, -1).numpy()) for frame in frames[0]]
    return calls.build_past(frames, seed=5, prompt=["left"]), images


def evaluate(pipeline, out=None, **options):
    recipe = wm.recipe("video-quality", data=VIDEOS, metrics=["psnr"])
    return wm.evaluate(recipe, wm.adapter("diffusers", pipeline=pipeline, **TINY | options), out=out)


@pytest.mark.parametrize("build_pipeline", [build_wan, build_ltx])
def test_image_to_video_drops_conditioning_frame(build_pipeline):
    pipeline, (past, images) = build_pipeline(), make_context(1)
    clip = call_directly(pipeline, image=images[0], num_frames=17)
    adapter = calls.load_adapter("diffusers", pipeline=pipeline, **TINY)
    assert adapter.constraints.max_steps == 16
    assert_close(adapter.forecast(past, 3), clip[:, 1:4])
    for other in (calls.build_past(past.frames, prompt=["left"]), calls.build_past(past.frames, seed=5)):
        assert not torch.equal(adapter.forecast(other, 3), clip[:, 1:4])


def test_video_continuation_drops_all_context_frames():
    pipeline, (past, images) = build_ltx(diffusers.LTXConditionPipeline), make_context(9)
    condition = diffusers.pipelines.ltx.pipeline_ltx_condition.LTXVideoCondition(video=images, frame_index=0)
    clip = call_directly(pipeline, conditions=[condition], num_frames=17)
    assert_close(calls.load_adapter("diffusers", pipeline=pipeline, context=9, **TINY).forecast(past, 3), clip[:, 9:12])
    with pytest.raises(wm.UserError, match=r"8k \+ 1"):
        wm.adapter("diffusers", pipeline=pipeline, context=4, **TINY)


def test_editing_pipeline_requires_padded_context():
    pipeline, (past, images) = build_wan(diffusers.WanVideoToVideoPipeline), make_context(2)
    with pytest.raises(wm.UserError, match="pad_context"):
        wm.adapter("diffusers", pipeline=pipeline, context=2, **TINY)
    clip = call_directly(pipeline, video=images + images[-1:] * 15)
    adapter = calls.load_adapter("diffusers", pipeline=pipeline, context=2, pad_context=True, **TINY)
    assert_close(adapter.forecast(past, 3), clip[:, 2:5])


@pytest.mark.parametrize("repeats_context", [True, False])
def test_unknown_class_requires_repeats_context(repeats_context):
    pipeline, (past, images) = build_ltx(CustomPipeline), make_context(1)
    with pytest.raises(wm.UserError, match="repeats_context=True"):
        wm.adapter("diffusers", pipeline=pipeline, **TINY)
    adapter = calls.load_adapter("diffusers", pipeline=pipeline, repeats_context=repeats_context, **TINY)
    clip = call_directly(pipeline, image=images[0], num_frames=17)
    assert_close(adapter.forecast(past, adapter.constraints.max_steps), clip[:, int(repeats_context) :])


@pytest.mark.parametrize("build_pipeline", [build_wan, build_ltx])
def test_live_pipeline_resumes_until_it_changes(tmp_path, build_pipeline):
    pipeline = build_pipeline()
    expected = dict(evaluate(pipeline, tmp_path))
    assert dict(evaluate(pipeline, tmp_path)) == dict(evaluate(build_pipeline(), tmp_path)) == expected
    assert pipeline.transformer.training
    assert not pipeline._progress_bar_config
    pipeline.scheduler.register_to_config(num_train_timesteps=500)
    retrained = build_pipeline()
    next(retrained.transformer.parameters()).data += 1
    for changed in (pipeline, retrained):
        with pytest.raises(wm.UserError, match="Pipeline sha256"):
            evaluate(changed, tmp_path)


def test_directory_and_hub_id_match_live_pipeline(tmp_path, monkeypatch):
    build_ltx(diffusers.LTXPipeline).save_pretrained(tmp_path)
    downloads, load_config = [], diffusers.DiffusionPipeline.load_config

    def download(repository, revision, **options):
        downloads.append((repository, revision))
        return tmp_path

    monkeypatch.setattr(diffusers.DiffusionPipeline, "download", download)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "load_config", lambda *_, **options: load_config(tmp_path))
    with pytest.raises(wm.UserError, match="pipeline_class"):
        evaluate("lab/model")
    assert not downloads
    expected = evaluate(build_ltx()).scalars()
    for source in (tmp_path, "lab/model@v2"):
        result = evaluate(source, pipeline_class="LTXImageToVideoPipeline")
        assert result.scalars() == pytest.approx(expected)
        assert "diffusion_pytorch_model.safetensors" in result.provenance["weights"]
    assert set(downloads) == {("lab/model", "v2")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats_context": False}, "repeats its context"),
        ({"context": 9}, "no argument video"),
        ({"arguments": {"guidance": 2}}, "guidance_scale"),
        ({"arguments": {"generator": None}}, "adapter controls"),
        ({"dtype": "bfloat16"}, "loaded pipeline"),
        ({"clip_frames": 12}, r"shape \(9, 32, 64, 3\)"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(wm.UserError, match=message):
        evaluate(build_ltx(), **options)
