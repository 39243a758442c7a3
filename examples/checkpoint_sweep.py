"""Score every checkpoint of a predictor, and compare each with a baseline.

The predictors work on the recipe's encoder, so one head is trained for all of them. Each run has a run directory, so
running this script again after an interruption resumes it.
"""

from pathlib import Path

import safetensors.torch
import torch

import wmeval_sdk as wm


class Blend(wm.LatentAdapter):
    """A learned mix of the last two frames' features."""

    constraints = wm.Constraints(context=2)

    def __init__(self, checkpoint: Path):
        self.checkpoint = checkpoint

    def load(self, runtime):
        self.mix = torch.nn.Linear(2, 1, bias=False)
        self.mix.load_state_dict(safetensors.torch.load_file(wm.Weights(self.checkpoint).fetch()))

    def forecast(self, past, steps):
        return self.mix(past.latents.movedim(1, -1))[..., 0]


# Synthetic checkpoints, instead of those of a training run.
Path("checkpoints").mkdir(exist_ok=True)
for step, first_weight in [(1000, 0.8), (2000, 0.3)]:
    safetensors.torch.save_file(
        {"weight": torch.tensor([[first_weight, 1 - first_weight]])}, f"checkpoints/step-{step}.safetensors"
    )

recipe = wm.recipe("demo-seg", options={"task.horizons": {"short": 1}})
runs = [wm.evaluate(recipe, Blend(file), out=f"runs/{file.stem}") for file in sorted(Path("checkpoints").iterdir())]
baseline = wm.evaluate(recipe, "copy-last", out="runs/copy-last")
print(wm.compare(*runs, baseline, scores=["short/miou"]))
