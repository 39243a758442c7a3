"""Running a network in float16, where a probe on the actual device shows that it agrees with float32."""

from collections.abc import Callable
from typing import Any

lazy import torch

MAX_RELATIVE_ERROR = 0.01
"""The largest L2 error of a probe output. The built-in networks have under half of it, and their scores stay within
0.1 point of mIoU and 0.5% otherwise."""


def _list_tensors(output: Any) -> list[torch.Tensor]:
    return [output] if isinstance(output, torch.Tensor) else list(output)


def run_in_float16(network: Callable[..., Any], device_type: str, *inputs: Any) -> Any:
    """Call `network` under float16 autocast, and return its tensor, or list of tensors, as float32."""
    with torch.autocast(device_type, torch.float16):
        output = network(*inputs)
    return output.float() if isinstance(output, torch.Tensor) else [tensor.float() for tensor in output]


def measure_float16_error(network: Callable[..., Any], device_type: str, *inputs: Any) -> float:
    """Return the largest relative L2 error among the outputs of `network` in float16. It is NaN after an overflow."""
    pairs = zip(
        _list_tensors(network(*inputs)), _list_tensors(run_in_float16(network, device_type, *inputs)), strict=True
    )
    return float(torch.stack([(actual - expected).norm() / expected.norm() for expected, actual in pairs]).max())


def are_finite(output: Any) -> bool:
    """Return whether a tensor, or a list of tensors, has neither NaN nor infinity."""
    return bool(torch.stack([tensor.sum() for tensor in _list_tensors(output)]).isfinite().all())
