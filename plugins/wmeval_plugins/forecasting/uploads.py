"""Copies to the device from pinned memory, so that the host prepares the next batch while the device computes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wmeval_sdk.arrays import Array


def upload_arrays(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """Stack `arrays` of one shape and dtype into a new tensor on `device`."""
    dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
    buffer = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=buffer.numpy())
    return buffer.to(device, non_blocking=device.type == "cuda")


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the host's `tensor` on `device`. On a CPU, it is not copied."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
