"""The latent adapters with random weights, through `feature-forecast`, against a reference loop over the samples.

The video has 45 frames, the median in VSPW, and so 26 windows. Both compute in float32. The reference does the same
work for every window, so at the published sizes it runs the first two, and its loading is not timed.
"""

import numpy as np
lazy import torch
lazy from transformers import VJEPA2Model

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case, select_device
lazy from tests.adapters import calls, random_models, reference_implementation

WINDOW_COUNT = 26
HORIZONS = {"short": 1, "mid": 3}


def build_case(description, adapter, load_reference, scratch, *, size, large):
    video, device = scratch / "videos" / "noise.npy", select_device()
    video.parent.mkdir()
    np.save(video, np.random.default_rng(0).integers(256, size=(19 + WINDOW_COUNT, *size, 3), dtype=np.uint8))
    recipe = wm.recipe("feature-forecast", data=video.parent, options={"task.short_side": None})
    model, reference_window_count = load_reference(device), 2 if large and device == "cpu" else WINDOW_COUNT

    def run_wmeval():
        rows = wm.evaluate(recipe, adapter, progress=False).rows()
        return np.reshape([row["feature_distance/cosine"] for row in rows], (WINDOW_COUNT, -1))

    @torch.no_grad()
    def run_reference():
        frames, distances = calls.to_frames(np.load(video)).to(device), []
        with torch.device(device):
            for target in range(19, 19 + reference_window_count):
                present = model.extract_features(frames[target])
                for steps in HORIZONS.values():
                    last = target - 3 * steps
                    forecast = model.forecast(frames[last - 9 : last + 1 : 3], steps)
                    distances.append(1 - torch.cosine_similarity(forecast, present, dim=-1).mean().item())
        return np.reshape(distances, (reference_window_count, -1))

    return BenchmarkCase(
        input=f"{description}, {size[0]}x{size[1]}, {WINDOW_COUNT} windows", run_wmeval=run_wmeval,
        peer=run_reference, peer_name="reference loop",
        peer_scale=WINDOW_COUNT / reference_window_count, target="3x", rtol=1e-4, repeat_count=1,
    )  # fmt: skip


@case
def dino_foresight(large, scratch):
    # At 448x896 each step takes a CPU most of a minute, so it runs the published low-resolution size.
    size = ((224, 448) if select_device() == "cpu" else (448, 896)) if large else (112, 224)
    shapes = (
        {"backbone": 768, "components": 1152, "width": 1152, "depth": 12, "heads": 8}
        if large
        else {"backbone": 192, "components": 96, "width": 96, "depth": 4}
    )
    content = random_models.build_dino_foresight(layers=(2, 5, 8, 11), grid=(size[0] // 14, size[1] // 14), **shapes)
    path = random_models.save_checkpoint(content, scratch / "model.ckpt")
    return build_case(
        "the published model" if large else "a small model",
        wm.adapter("dino-foresight", checkpoint=path, size=size),
        lambda device: reference_implementation.DinoForesight(torch.load(path, device, weights_only=False)),
        scratch, size=size, large=large,
    )  # fmt: skip


@case
def vjepa(large, scratch):
    shapes = (
        {"width": 1024, "depth": 24, "predictor_width": 384, "predictor_depth": 12}
        if large
        else {"width": 192, "depth": 6, "predictor_width": 96, "predictor_depth": 3}
    )
    heads = 16 if large else 3
    path = random_models.save_checkpoint(
        random_models.build_vjepa(grid=(8, 14, 14), **shapes), scratch / "model.pth.tar"
    )
    return build_case(
        "ViT-L" if large else "a small model",
        wm.adapter("vjepa", checkpoint=path, heads=heads),
        lambda device: reference_implementation.VJepa(torch.load(path, device), heads),
        scratch, size=(224, 224), large=large,
    )  # fmt: skip


@case
def vjepa2(large, scratch):
    width, depth, heads, predictor_width, layers, predictor_head_count = (
        (1024, 24, 16, 384, 12, 12) if large else (192, 6, 3, 96, 3, 3)
    )
    random_models.build_vjepa2(
        crop_size=256, hidden_size=width, num_hidden_layers=depth, num_attention_heads=heads,
        pred_hidden_size=predictor_width, pred_num_hidden_layers=layers, pred_num_attention_heads=predictor_head_count,
    ).save_pretrained(directory := scratch / "model")  # fmt: skip
    return build_case(
        "ViT-L" if large else "a small model",
        wm.adapter("vjepa2", checkpoint=directory),
        lambda device: reference_implementation.VJepa2(VJEPA2Model.from_pretrained(directory).to(device)),
        scratch, size=(256, 256), large=large,
    )  # fmt: skip
