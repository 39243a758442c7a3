"""Evaluate a network periodically during its training.

`evaluate` restores the network's training mode and the random state afterwards. In a distributed job, call it
on every rank: they share the samples, and all get the result.
"""

import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_sdk.geometry import as_floats
from wmeval_sdk.synthetic import Camera, Drive


class NextFrame(wm.PixelAdapter):
    constraints = wm.Constraints(context=2, spacing=1)

    def __init__(self, network):
        self.network = network

    def forecast(self, past, steps):
        frames = list(past.frames.unbind(1))
        for _ in range(steps):
            frames.append(self.network(torch.cat(frames[-2:], dim=1)).clamp(0, 1))
        return torch.stack(frames[2:], dim=1)


def render_clip(seed):
    return np.stack([Drive(seed, Camera((48, 80), focal=48)).view(frame).frame for frame in range(4)])


torch.manual_seed(0)
training_clips = as_floats(torch.from_numpy(np.stack([render_clip(seed) for seed in range(8)])))
recipe = wm.recipe(
    "video-quality", data={f"drive-{seed}": render_clip(seed) for seed in range(100, 110)}, metrics=["psnr"]
)
network = torch.nn.Conv2d(6, 3, 3, padding=1, padding_mode="replicate")
optimizer = torch.optim.Adam(network.parameters(), 0.02)

evaluator = wm.Evaluator(recipe, progress=False)

for step in range(1, 151):
    loss = torch.nn.functional.mse_loss(network(training_clips[:, :2].flatten(1, 2)), training_clips[:, 2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        result = evaluator.evaluate(NextFrame(network))
        print(step, result.scalars("val/")["val/psnr"])  # or pass all the scalars to a logger
