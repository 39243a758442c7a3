"""Surprise as a loop over windows and context lengths, on the reference networks of the adapters' tests."""

import numpy as np
import torch
from torch.nn import functional

from tests.adapters import calls
from tests.adapters.reference_implementation import apply_linear, normalize


def measure_vjepa(model, window, context_length):
    state, tubelet_count = model.predictor, context_length // 2
    target = model.encode(model.target, window)
    context = apply_linear(state, "predictor_embed", model.encode(model.online, window[:context_length]))
    masks = state["mask_tokens.0"].expand(len(target) - tubelet_count, *context.shape[1:])
    hidden = model.transform(state, "predictor_", torch.cat([context, masks]))[tubelet_count:]
    predicted = apply_linear(state, "predictor_proj", hidden)
    return (predicted - functional.layer_norm(target, target.shape[-1:])[tubelet_count:]).abs().mean().item()


def measure_vjepa2(model, window, context_length):
    target, context = (
        model.model.encoder(normalize(frames)[None]).last_hidden_state for frames in (window, window[:context_length])
    )
    indices, token_count = torch.arange(target.shape[1])[None], context.shape[1]
    predicted = model.model.predictor(context, [indices[:, :token_count]], [indices[:, token_count:]]).last_hidden_state
    return (predicted - functional.layer_norm(target, target.shape[-1:])[:, token_count:]).abs().mean().item()


@torch.no_grad()
def compute_curves(measure, model, video, resolution, *, window=16, context_lengths=(2, 4, 6, 8, 10), device="cpu"):
    """Return the surprise (context lengths, windows) of the uint8 `video` (T, H, W, 3)."""
    frames = functional.interpolate(calls.to_frames(video).to(device), resolution, mode="bilinear")
    starts = range(0, len(frames) - window + 1, 2)
    with torch.device(device):
        return np.array(
            [[measure(model, frames[i : i + window], length) for i in starts] for length in context_lengths]
        )
