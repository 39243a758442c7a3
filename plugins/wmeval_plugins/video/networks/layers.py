"""Layers common to Inception and I3D: convolutions with folded batch norm, and TensorFlow's resize."""

from pathlib import Path

import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_sdk.storage import load_tensors, strip_wrapper_prefixes


class Convolutions:
    """A checkpoint's convolutions by name, each as the weight and bias that give its output after batch norm."""

    def __init__(self, path: Path, suffix: str, epsilon: float, device: torch.device) -> None:
        self.path, self.suffix, self.epsilon, self.device = path, suffix, epsilon, device
        state = load_tensors(path)
        self.state = strip_wrapper_prefixes(state) if isinstance(state, dict) else {}
        self.folded: dict[str, tuple[Tensor, Tensor]] = {}

    def get_tensor(self, key: str) -> Tensor:
        """Return the checkpoint's tensor `key`, as float32 on the device."""
        if key not in self.state:
            raise wm.UserError(f"{self.path} is not a checkpoint of this network: {key} is missing. Check the file.")
        device_tensor: Tensor = self.state[key].to(self.device, torch.float32)
        self.state[key] = device_tensor  # cache it: each transfer synchronizes the device
        return device_tensor

    def __getitem__(self, name: str) -> tuple[Tensor, Tensor]:
        if name not in self.folded:
            weight = self.get_tensor(f"{name}.{self.suffix}.weight")
            keys = ("weight", "bias", "running_mean", "running_var")
            gain, bias, mean, variance = (self.get_tensor(f"{name}.bn.{key}") for key in keys)
            gain = gain / (variance + self.epsilon).sqrt()
            weight = weight * gain.view(-1, *[1] * (weight.ndim - 1))
            self.folded[name] = weight.movedim(1, -1).contiguous().movedim(-1, 1), bias - mean * gain
        return self.folded[name]


def resize_like_tensorflow(frames: Tensor, side: int) -> Tensor:
    """Resize floats (..., H, W) to a square as TensorFlow 1 does: bilinear, aligned at the first pixel."""
    for axis in (-1, -2):
        length = frames.shape[axis]
        positions = torch.arange(side, device=frames.device) * (length / side)
        lower_indices = positions.long()
        weights = (positions - lower_indices).view(-1, *[1] * (-1 - axis))
        upper_indices = (lower_indices + 1).clamp(max=length - 1)
        frames = frames.index_select(axis, lower_indices).lerp(frames.index_select(axis, upper_indices), weights)
    return frames
