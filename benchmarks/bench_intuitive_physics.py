"""`intuitive-physics` with V-JEPA's random weights, against a loop over windows and context lengths.

One rendered pair, with IntPhys's window and context lengths. Its videos differ from the middle frame on, so they have
no window in common in the small case, and two of eleven in the large one. The loop's loading is not timed.
"""

import numpy as np
lazy import torch

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case, select_device
lazy from tests.adapters import random_models
lazy from tests.adapters.reference_implementation import VJepa
lazy from tests.intuitive_physics.reference_implementation import compute_curves, measure_vjepa
lazy from wmeval_plugins.forecasting.intuitive_physics.rendering import render_vanishing_pair

CONTEXT_LENGTHS = (2, 4, 6, 8, 10)


@case
def surprise(large, scratch):
    # The encoder and the predictor have ViT-L's ratios of width and depth.
    width, heads, side, frame_count = (512, 8, 112, 36) if large else (256, 4, 96, 20)
    content = random_models.build_vjepa(
        grid=(8, side // 16, side // 16), width=width, depth=12, predictor_width=width * 3 // 8, predictor_depth=6
    )
    path, device = random_models.save_checkpoint(content, scratch / "model.pth.tar"), select_device()
    pair, model = render_vanishing_pair(0, frame_count, 288), VJepa(torch.load(path, device), heads)
    recipe = wm.recipe("intuitive-physics", data={"ball": pair})

    def run_wmeval():
        (row,) = wm.evaluate(recipe, wm.adapter("vjepa", checkpoint=path, heads=heads), progress=False).rows()
        return np.array([[row[f"surprise/{label}/{length}"] for length in CONTEXT_LENGTHS] for label in pair])

    def run_reference():
        return np.array([compute_curves(measure_vjepa, model, video, side, device=device) for video in pair.values()])

    return BenchmarkCase(
        input=f"V-JEPA {width} wide, {side}x{side}, a pair of {frame_count} frames", run_wmeval=run_wmeval,
        peer=run_reference, peer_name="reference loop", target="2x", atol=1e-5, repeat_count=1 if large else 2,
    )  # fmt: skip
