import functools

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls, tiny_pipelines
from wmeval_adapters.pipeline_loading import select_dtype

TINY = {"size": (32, 48), "clip_frames": 17, "inference_steps": 2}


@pytest.fixture(scope="module")
def get_pipeline_directory(tmp_path_factory):
    return functools.cache(lambda variant: tiny_pipelines.save_pipeline(variant, tmp_path_factory.mktemp("pipeline")))


@pytest.fixture
def load(get_pipeline_directory, monkeypatch):
    tiny_pipelines.install_guardrail(monkeypatch)

    def load(variant="2-2B", **options):
        return calls.load_adapter(
            "cosmos-predict", **{"variant": variant, "checkpoint": get_pipeline_directory(variant)} | TINY | options
        )

    return load


@pytest.mark.parametrize(("variant", "context"), [("1.0-7B", 9), ("2-2B", 5), ("2.5-2B", 5)])
def test_forecast_matches_direct_pipeline_call(load, get_pipeline_directory, variant, context):
    adapter = load(variant)
    assert (adapter.constraints.context, adapter.constraints.max_steps) == (context, 17 - context)
    frames = calls.generate_noise(1, context, 3, 32, 48)
    images = [Image.fromarray((frame * 255).round().byte().permute(1, 2, 0).numpy()) for frame in frames[0]]
    clip = tiny_pipelines.CLASSES[variant].from_pretrained(get_pipeline_directory(variant))(
        video=images, prompt="left", height=32, width=48, num_frames=17, num_inference_steps=2,
        generator=torch.Generator().manual_seed(5), output_type="np",
    ).frames  # fmt: skip
    clip = torch.from_numpy(clip).movedim(-1, 2)
    forecast = adapter.forecast(calls.build_past(frames, seed=5, prompt=["left"]), 3)
    assert_close(forecast, clip[:, context : context + 3], atol=1.01 / 255, rtol=0)  # the guardrail works in 8 bits
    assert (forecast - clip[:, context - 1 : context + 2]).abs().max() > 4 / 255


def test_forecast_depends_on_seed_prompt_and_context(load):
    adapter, frames = load("2.5-2B", prompt="left"), calls.generate_noise(1, 5, 3, 32, 48)
    first = adapter.forecast(calls.build_past(frames), 2)
    assert torch.equal(adapter.forecast(calls.build_past(frames, prompt=["left"]), 2), first)
    for other in (
        calls.build_past(frames, seed=1),
        calls.build_past(frames, prompt=["right"]),
        calls.build_past(frames * 0),
    ):
        assert not torch.equal(adapter.forecast(other, 2), first)


def test_offload_preserves_forecast_and_bfloat16_returns_float32(load):
    past = calls.build_past(calls.generate_noise(1, 5, 3, 32, 48))
    assert torch.equal(load(offload=True).forecast(past, 1), load().forecast(past, 1))
    half_adapter = load(dtype="bfloat16")
    assert (half_adapter._pipeline.transformer.dtype, half_adapter.forecast(past, 1).dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_predict_2_5_accepts_single_context_frame(load):
    assert load("2.5-2B", context=1).forecast(calls.build_past(calls.generate_noise(1, 1, 3, 32, 48)), 16).shape == (
        1,
        16,
        3,
        32,
        48,
    )


@pytest.mark.parametrize("variant", tiny_pipelines.CLASSES)
def test_guardrail_block_raises_refusal(load, variant):
    adapter = load(variant)
    frames = calls.generate_noise(1, adapter.constraints.context, 3, 32, 48)
    with pytest.raises(wm.Refusal, match="prompt"):
        adapter.forecast(calls.build_past(frames, prompt=["unsafe"]), 1)
    adapter._pipeline.safety_checker.blocks_videos = True
    with pytest.raises(wm.Refusal, match="video"):
        adapter.forecast(calls.build_past(frames), 1)


def test_load_rejects_blocked_prompt_and_invalid_checkpoint(load, get_pipeline_directory, tmp_path):
    with pytest.raises(wm.UserError, match=r"prompt=TEXT"):
        load(prompt="unsafe")
    with pytest.raises(wm.UserError, match=r"contains a CosmosVideoToWorldPipeline.*variant=VARIANT"):
        load(checkpoint=get_pipeline_directory("1.0-7B"))
    with pytest.raises(wm.UserError, match=r"no model_index\.json"):
        load(checkpoint=tmp_path)


def test_missing_guardrail_error_names_package(get_pipeline_directory):
    with pytest.raises(wm.Unavailable, match="pip install cosmos_guardrail"):
        calls.load_adapter("cosmos-predict", checkpoint=get_pipeline_directory("2-2B"))
    with pytest.raises(wm.Unavailable, match="pip install cosmos_guardrail"):
        wm.adapter("cosmos-predict").required_weights()[0].fetch()


def test_fetch_command_downloads_the_guardrail(wmeval, get_pipeline_directory, monkeypatch):
    def raise_gated(checker):
        raise OSError("You are trying to access a gated repo.")

    tiny_pipelines.install_guardrail(monkeypatch)
    arguments = "fetch", "video-quality", "--metrics", "psnr", "--model", "cosmos-predict"
    arguments += "--set", f"model.checkpoint={get_pipeline_directory('2-2B')}"
    assert "cosmos_guardrail" in wmeval(*arguments).out
    monkeypatch.setattr(tiny_pipelines.Guardrail, "__init__", raise_gated)
    assert "HF_TOKEN" in wmeval.error(*arguments)


@pytest.mark.parametrize(
    ("options", "device", "capability", "expected"),
    [
        ({}, "cuda", (8, 0), torch.bfloat16),
        ({}, "cuda", (7, 0), torch.float32),
        ({}, "cpu", None, torch.float32),
        ({"dtype": "float32"}, "cuda", (9, 0), torch.float32),
    ],
)
def test_dtype_defaults_to_bfloat16_on_a_capable_gpu(monkeypatch, options, device, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert select_dtype(wm.adapter("cosmos-predict", **options).dtype, torch.device(device)) == expected


def test_published_pipeline_downloads_only_on_fetch(get_pipeline_directory, monkeypatch):
    downloads = []

    def download(repository, **options):
        downloads.append((repository, options["revision"]))
        return get_pipeline_directory("2.5-2B")

    monkeypatch.setattr(diffusers.DiffusionPipeline, "download", download)
    _, weights = wm.adapter("cosmos-predict", variant="2.5-2B").required_weights()
    assert not downloads
    assert weights.fetch() == get_pipeline_directory("2.5-2B")
    assert downloads == [("nvidia/Cosmos-Predict2.5-2B", "diffusers/base/post-trained")]


@pytest.mark.parametrize(
    "options",
    [
        {"context": 4},
        {"variant": "1.0-7B", "context": 5},
        {"clip_frames": 5},
        {"clip_frames": 20},
        {"size": (700, 1280)},
        {"variant": "2.5-2B", "context": 9},
        {"variant": "2.5-2B", "fps": 10},
    ],
)
def test_unsupported_lengths_and_sizes_are_rejected(options):
    with pytest.raises(wm.UserError, match="Bad option"):
        wm.adapter("cosmos-predict", **options)
