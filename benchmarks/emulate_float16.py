"""Measure how far float16 autocast moves each network's scores, on a CPU: `python -m benchmarks.emulate_float16 DATA`.

The operands and the result of each convolution and product are rounded to float16, and summed in float32, as on a GPU.
DATA is the directory of the test data.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import wmeval_sdk as wm
from wmeval_sdk.media import find_videos
from wmeval_sdk.synthetic import render_probe_frames

ROUNDED_OPERATIONS = {"conv2d", "conv3d", "linear", "matmul", "scaled_dot_product_attention"}


def round_to_float16(value):
    return value.half().float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


class Float16Emulation(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ROUNDED_OPERATIONS:
            return function(*args, **kwargs or {})
        return round_to_float16(function(*map(round_to_float16, args), **kwargs or {}))


def emulate_guard(runtime, name, network, prepare_probe):
    def run_network(*inputs):
        with Float16Emulation():
            return network(*inputs)

    probe = prepare_probe(torch.from_numpy(render_probe_frames(16)).movedim(-1, 1))
    outputs = (
        [output] if isinstance(output, torch.Tensor) else output for output in (network(probe), run_network(probe))
    )
    error = max(float((actual - expected).norm() / expected.norm()) for expected, actual in zip(*outputs, strict=True))
    print(f"  probe of {name}: {error:.2%}")
    return run_network


def evaluate_uncached(recipe, model):
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict("os.environ", WMEVAL_CACHE=cache):
        return wm.evaluate(recipe, model, device="cpu", precision="float32", progress=False)


def compare_precisions(recipe, model):
    expected = evaluate_uncached(recipe, model)
    with mock.patch.object(wm.Runtime, "guard_float16", emulate_guard):
        actual = evaluate_uncached(recipe, model)
    for key, score in expected.items():
        if score.value and not score.series and score.better != "neither":
            change = actual[key].value - score.value
            print(f"  {key}: {score.value:.5g}, {change:+.2g} ({change / score.value:+.3%})", flush=True)


def build_cases(root):
    videos = find_videos(root / "data/davis-mini/JPEGImages/480p")
    clips = {name: np.stack(list(video.frames(range(16))))[:, ::4, ::4] for name, video in videos.items()}
    checkpoint = root / "data/weights/i3d_pretrained_400.pt"
    metrics = {
        "i3d": wm.metric("fvd", checkpoint=checkpoint),
        "inception": wm.metric("frechet_distance", extractor="inception-imagenet"),
        "vgg": wm.metric("lpips"),
    }
    cases = {name: (wm.recipe("video-quality", data=clips, metrics=[m]), "blurred") for name, m in metrics.items()}
    head = root / "oracles/forecast/head.safetensors"
    cases["dinov2"] = wm.recipe("vspw-seg", data=root / "data/camvid-mini", head=head, limit=1), "copy-last"
    return cases


if __name__ == "__main__":
    for name, case in build_cases(Path(sys.argv[1])).items():
        if name in sys.argv[2:] or len(sys.argv) == 2:
            print(name, flush=True)
            compare_precisions(*case)
