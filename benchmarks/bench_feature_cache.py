"""Several forecasting runs on the same data, which share their ground-truth features."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
lazy import safetensors.torch
lazy import torch
lazy from torch.nn.functional import interpolate

import wmeval_sdk as wm
from benchmarks.bench_forecasting import (
    HORIZONS,
    _disable_disk_cache,
    _load_reference_encoder,
    _select_encoder,
    _write_cityscapes,
    _write_random_head,
    _write_vspw,
)
from benchmarks.harness import BenchmarkCase, case, run_cli


def _build_repeated_run_case(large, scratch, run_twice, description):
    """Time a second run of `extrapolate` against one with no cache, on camvid-mini if it is there."""
    source, window_count = Path(os.environ.get("WMEVAL_TEST_DATA", "../shared")), 47 if large else 6
    if (source / "data/camvid-mini").exists():
        head, size, video = source / "oracles/forecast/head.safetensors", "base", "0016E5_15hz_a"
        (scratch / "val.txt").write_text(video)
        shutil.copy(source / "data/camvid-mini/classes.txt", scratch)
        for kind in ("origin", "mask"):
            (scratch / "data" / video / kind).mkdir(parents=True)
            for file in sorted((source / "data/camvid-mini/data" / video / kind).iterdir())[: 19 + window_count]:
                shutil.copy(file, scratch / "data" / video / kind)
    else:
        _write_vspw(scratch, {"val": {0: range(19 + window_count)}}, (480, 640))
        head, size = _write_random_head(scratch / "head.safetensors", 124), _select_encoder()[0]
    run_cached, run_uncached = run_twice(head, size)
    return BenchmarkCase(
        input=f"{window_count} windows, {description}",
        run_wmeval=run_cached,
        peer=run_uncached,
        peer_name="no cache",
        target="5x",
        repeat_count=1,
    )


@case
def evaluator_second_call(large, scratch):
    def run_twice(head, size):
        recipe = wm.recipe("vspw-seg", data=scratch, head=head, options={"task.encoder.size": size})

        @_disable_disk_cache()
        def run(evaluator):
            result = evaluator.evaluate("extrapolate")
            return [result[f"{horizon}/miou"].value for horizon in HORIZONS]

        run(evaluator := wm.Evaluator(recipe, progress=False))
        return lambda: run(evaluator), lambda: run(wm.Evaluator(recipe, progress=False))

    return _build_repeated_run_case(large, scratch, run_twice, "Python")


@case
def second_checkpoint(large, scratch):
    def run_twice(head, size):
        def run():
            options = ("--model", "extrapolate", "--head", head, f"--set=task.encoder.size={size}")
            scores = run_cli("run", "vspw-seg", "--data", scratch, *options)
            return [scores[f"{horizon}/miou"] for horizon in HORIZONS]

        run()
        return run, _disable_disk_cache()(run)

    return _build_repeated_run_case(large, scratch, run_twice, "command line")


class Damped(wm.LatentAdapter):
    """Adds a multiple of the context's mean change to the last of its four frames."""

    def __init__(self, gain):
        self.gain = gain

    def forecast(self, past, steps):
        return past.latents[:, -1] + self.gain * steps * (past.latents[:, -1] - past.latents[:, 0]) / 3


@case
def cityscapes_suite(large, scratch):
    """Three checkpoints that read four frames. The reference loop runs for each, and encodes each horizon's context."""
    snippet_count, side, gains = *((4, 448) if large else (1, 224)), (0.1, 0.5, 1.0)
    ids, get_frame_path, get_mask_path = _write_cityscapes(scratch, snippet_count, range(1, 20, 3))
    head, stride = _write_random_head(scratch / "head.safetensors", 19), 300 * side // 448
    size, _, device, _ = _select_encoder()

    @_disable_disk_cache()
    def run_wmeval():
        options = {"task.encoder.size": size, "task.short_side": side, "task.crop": side, "task.stride": stride}
        recipe = wm.recipe("cityscapes-seg", data=scratch, head=head, options=options)
        suite = wm.evaluate_suite([recipe], {f"gain {gain}": Damped(gain) for gain in gains}, progress=False)
        runs = suite.benchmarks[0].runs
        return [runs[f"gain {gain}"][f"{horizon}/miou"].value for gain in gains for horizon in HORIZONS]

    def score_checkpoint(gain):
        compute_features, weights = _load_reference_encoder(), safetensors.torch.load_file(head, device=device)
        starts, confusions = (0, stride, side), np.zeros((3, 19, 19))

        def encode_frame(snippet, number):
            image = np.array(Image.open(get_frame_path(snippet, number)).resize((2 * side, side), Image.BILINEAR))
            return compute_features([image[:, x : x + side] for x in starts])

        for snippet in range(snippet_count):
            mask = Image.open(get_mask_path(snippet)).resize((2 * side, side), Image.NEAREST)
            ground_truth, forecasts = np.searchsorted(ids, np.array(mask)), [encode_frame(snippet, 19)]
            for step_count, numbers in ((1, (7, 10, 13, 16)), (3, (1, 4, 7, 10))):
                context = [encode_frame(snippet, number) for number in numbers]
                forecasts.append(context[-1] + gain * step_count * (context[-1] - context[0]) / 3)
            for confusion, features in zip(confusions, forecasts, strict=True):
                logits = torch.conv2d(features, weights["linear.weight"][..., None, None], weights["linear.bias"])
                total = torch.zeros(19, side, 2 * side, device=device)
                for x, window in zip(starts, interpolate(logits, side, mode="bilinear"), strict=True):
                    total[..., x : x + side] += window
                cells = ground_truth * 19 + total.argmax(0).cpu().numpy()
                confusion += np.bincount(cells.ravel(), minlength=361).reshape(19, 19)
        correct = confusions.diagonal(axis1=1, axis2=2)
        unions = confusions.sum(1) + confusions.sum(2) - correct
        return list(100 * np.mean(correct / np.maximum(unions, 1), axis=1, where=unions > 0))

    return BenchmarkCase(
        input=f"3 models, {snippet_count} snippets at {side}x{2 * side}, Python",
        run_wmeval=run_wmeval,
        peer=lambda: [score for gain in gains for score in score_checkpoint(gain)],
        peer_name="reference loop",
        target="3x",
        atol=0.1,
        repeat_count=1,
    )
