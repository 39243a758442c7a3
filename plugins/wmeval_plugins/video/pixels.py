"""Pixel-wise frame comparison. Frames are tensors (T, C, H, W) on any device, uint8 or float in [0, 1]."""

import functools
from typing import Any, Literal

import attrs
import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import wmeval_sdk as wm
from wmeval_sdk.media import prefetch


@attrs.frozen(eq=False)
class _Window:
    """SSIM's separable window (side, 1), and the factor that its variances are multiplied by."""

    kernel: Any
    variance_scale: float

    @property
    def radius(self) -> int:
        return len(self.kernel) // 2


_GAUSSIAN = _Window(cv2.getGaussianKernel(11, 1.5, cv2.CV_32F), 1)
_WINDOWS = {"gaussian": _GAUSSIAN, "uniform": _Window(np.full((7, 1), 1 / 7, np.float32), 49 / 48)}
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 15, 1 << 22
"""Pixels per SSIM chunk: strips whose intermediates fit a core's cache, or frames that saturate a GPU."""


def _validate_frames(first: Any, second: Any) -> tuple[Tensor, Tensor, int]:
    """Return both videos as tensors, and their data range (255 or 1)."""
    a, b = torch.as_tensor(first).detach(), torch.as_tensor(second).detach()
    if a.ndim != 4 or a.shape != b.shape or a.shape[1] > 4 or a.dtype != b.dtype:
        raise wm.UserError(
            "The frames must have equal dtypes and equal shapes (T, C, H, W), "
            f"got {a.dtype} {tuple(a.shape)} and {b.dtype} {tuple(b.shape)}."
        )
    if a.dtype == torch.uint8:
        return a, b, 255
    if a.numel() and not all(x.is_floating_point() and -0.25 <= x.amin() <= x.amax() <= 1.25 for x in (a, b)):
        low, high = min(a.amin().item(), b.amin().item()), max(a.amax().item(), b.amax().item())
        raise wm.UserError(
            f"The frames must be uint8, or float in [0, 1]; got {a.dtype} in [{low:g}, {high:g}]. Rescale them."
        )
    return a.float(), b.float(), 1


def _to_images(frames: Tensor) -> Any:
    """Convert frames (T, C, H, W) to an array (T, H, W, C)."""
    return frames.movedim(1, -1).contiguous().cpu().numpy()


def psnr(first: Any, second: Any) -> Tensor:
    """Compute the peak signal-to-noise ratio of each pair of frames, over all channels together.

    Args:
        first: Frames (T, C, H, W), uint8 or float in [0, 1].
        second: Frames of the same shape and dtype.

    Returns:
        Decibels (T,), float64 on the CPU. Infinite for identical frames.
    """
    a, b, data_range = _validate_frames(first, second)
    # OpenCV sums a frame's errors in less time than a copy to a GPU would take.
    errors = [cv2.norm(x, y, cv2.NORM_L2SQR) / x.size for x, y in zip(_to_images(a), _to_images(b), strict=True)]
    return 10 * torch.log10(data_range**2 / torch.tensor(errors, dtype=torch.float64))


def _apply_window(planes: Any, out: Any, window: _Window) -> None:
    """Filter (..., H, W, C) with `window`. `out` is undefined within its radius of the border."""
    kernel, radius = window.kernel, window.radius
    if isinstance(planes, np.ndarray):
        stacked = (-1, *planes.shape[-2:])  # one call filters all, since the rows where they mix are border
        cv2.sepFilter2D(planes.reshape(stacked), -1, kernel, kernel, out.reshape(stacked))
        return
    # Use explicit sums: a convolution would follow the caller's autocast and TF32, too imprecise for the variances.
    for axis in (-3, -2):
        shifted = planes.unfold(axis, len(kernel), 1).unbind(-1)
        planes = torch.zeros_like(shifted[0])
        for weight, neighbours in zip(kernel.ravel().tolist(), shifted, strict=True):
            planes.add_(neighbours, alpha=weight)
    out[..., radius:-radius, radius:-radius, :] = planes


def _compute_ssim_map(a: Any, b: Any, data_range: int, window: _Window = _GAUSSIAN) -> Any:
    """Return the SSIM map of (..., H, W, C). Filtering sum and difference takes four passes, accurate in float32."""
    library: Any = np if isinstance(a, np.ndarray) else torch
    radius = window.radius
    shape = (2, 4, *a.shape)  # allocate once: page faults cost more than the arithmetic
    planes, means = np.empty(shape, np.float32) if library is np else a.new_empty(shape, dtype=torch.float32)
    planes[0], planes[2] = a, b
    library.subtract(planes[0], planes[2], out=planes[1])
    planes[0] += planes[2]
    planes[0] -= data_range
    library.square(planes[:2], out=planes[2:])
    _apply_window(planes, means, window)
    squares, variances, scratch = planes[:2], means[2:], planes[2]
    variances -= library.square(means[:2], out=squares)
    means[0] += data_range
    library.square(means[0], out=squares[0])
    squares, variances, scratch = (array[..., radius:-radius, :, :] for array in (squares, variances, scratch))
    # Luminance, and contrast with structure, are each (total - difference) / (total + difference).
    # Scaling the variances equals dividing their constant.
    constants = 0.01 * data_range, 0.03 * data_range / window.variance_scale**0.5
    for (total, difference), constant in zip((squares, variances), constants, strict=True):
        total += 2 * constant**2
        library.add(total, difference, out=scratch)
        total -= difference
        total /= scratch
    return library.multiply(squares[0], variances[0], out=scratch)[..., radius:-radius, :]


def _compute_ssim_in_strips(a: Any, b: Any, data_range: int, window: _Window) -> float:
    radius = window.radius
    row_count = max(_CPU_CHUNK_SIZE // a.shape[1], 32)
    strips = (slice(top, top + row_count + 2 * radius) for top in range(0, len(a) - 2 * radius, row_count))
    total = sum(float(_compute_ssim_map(a[strip], b[strip], data_range, window).sum()) for strip in strips)
    return total / int(a[radius:-radius, radius:-radius].size)


def _compute_ssim(a: Tensor, b: Tensor, data_range: int, window: _Window = _GAUSSIAN) -> Tensor:
    """Return SSIM (T,) on the device of the frames, without synchronizing it."""
    height, width = a.shape[2:]
    if min(height, width) < (side := len(window.kernel)):
        raise wm.UserError(f"SSIM requires frames of at least {side}x{side} pixels, got {height}x{width}.")
    if a.is_cpu:
        jobs = (
            functools.partial(_compute_ssim_in_strips, *pair, data_range, window)
            for pair in zip(_to_images(a), _to_images(b), strict=True)
        )
        return torch.tensor(list(prefetch(jobs)), dtype=torch.float64)
    batches = (frames.movedim(1, -1).split(max(_GPU_CHUNK_SIZE // (height * width), 1)) for frames in (a, b))
    return torch.cat(
        [_compute_ssim_map(x, y, data_range, window).mean((1, 2, 3)) for x, y in zip(*batches, strict=True)]
    )


def ssim(first: Any, second: Any, *, window: Literal["gaussian", "uniform"] = "gaussian") -> Tensor:
    """Compute SSIM without the border, averaged over channels.

    Args:
        first: Frames (T, C, H, W), uint8 or float in [0, 1]. SSIM is computed on their device.
        second: Frames of the same shape and dtype.
        window: The standard 11x11 Gaussian of sigma 1.5 with population variances, or scikit-image's default:
            uniform 7x7 with sample variances.

    Returns:
        Scores (T,), float64 on the CPU.
    """
    if window not in _WINDOWS:
        raise wm.unknown("SSIM window", window, _WINDOWS)
    return _compute_ssim(*_validate_frames(first, second), _WINDOWS[window]).cpu().double()


def warp_frames(frames: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Sample frames at each pixel plus its flow. The flow from frame t to t + 1 warps frame t + 1 onto t.

    Args:
        frames: Float frames (T, C, H, W).
        flow: Displacements (T, 2, H, W), as (dx, dy) in pixels.

    Returns:
        The warped frames, and a mask (T, H, W) of the pixels that were sampled inside the frame.
    """
    height, width = frames.shape[2:]
    x = flow[:, 0] + torch.arange(width, device=flow.device)
    y = flow[:, 1] + torch.arange(height, device=flow.device)[:, None]
    is_inside = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    grid = torch.stack([x * (2 / (width - 1)) - 1, y * (2 / (height - 1)) - 1], -1)
    return grid_sample(frames, grid, padding_mode="border", align_corners=True), is_inside


def find_unoccluded_pixels(forward: Tensor, backward: Tensor) -> Tensor:
    """Return the mask (T, H, W) of forward-backward consistent pixels off motion boundaries (Lai et al. 2018)."""
    warped_backward, squared_length = warp_frames(backward, forward)[0], forward.square().sum(1)
    is_consistent = (forward + warped_backward).square().sum(1) <= 0.01 * (
        squared_length + warped_backward.square().sum(1)
    ) + 0.5
    squared_gradient = torch.zeros_like(squared_length)
    squared_gradient[:, 1:] += forward.diff(dim=2).square().sum(1)
    squared_gradient[:, :, 1:] += forward.diff(dim=3).square().sum(1)
    return is_consistent & (squared_gradient <= 0.01 * squared_length + 0.002)


def warp_errors(frames: Tensor, flow: Tensor, backward: Tensor | None = None) -> Tensor:
    """Compare each frame with its successor warped along the flow.

    Args:
        frames: uint8 frames (T, C, H, W).
        flow: Forward flow (T - 1, 2, H, W), as (dx, dy) in pixels.
        backward: Backward flow of the same shape. If passed, occluded pixels are invalid too.

    Returns:
        An array (T - 1, 4) of the L1 error on [0, 1] over the valid pixels (those that stay in view), SSIM over all
        pixels, the fraction of valid pixels, and the mean flow magnitude in pixels.
    """
    pixels = frames / 255
    warped, is_valid = warp_frames(pixels[1:], flow)
    if backward is not None:
        is_valid &= find_unoccluded_pixels(flow, backward)
    valid_count = is_valid.sum((1, 2))
    error = (warped - pixels[:-1]).abs_().mean(1).mul_(is_valid).sum((1, 2)) / valid_count
    similarity = _compute_ssim(warped, pixels[:-1], data_range=1).to(error)
    magnitude = torch.hypot(flow[:, 0], flow[:, 1]).mean((1, 2))
    # A frame without valid pixels gets the maximum error.
    return torch.stack([error.where(valid_count > 0, 1), similarity, valid_count / is_valid[0].numel(), magnitude], 1)
