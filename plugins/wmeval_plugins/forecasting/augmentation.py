"""Random crops: their parameters are drawn on the host, and their pixels are computed on the device."""

from collections.abc import Sequence

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from wmeval_plugins.forecasting.clips import INVALID_LABEL
from wmeval_plugins.forecasting.uploads import upload_arrays
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size

MIN_SCALE, MAX_SCALE = 0.5, 2
_MAX_COLOUR_CHANGES = (0.125, 0.5, 0.5)
"""Of the brightness, the contrast and the saturation."""
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@attrs.frozen
class Crop:
    """The parameters of one crop.

    Attributes:
        rows: The rows of the frame that it covers.
        columns: The columns of the frame that it covers.
        size: The (H, W) that they are resized to, before any padding.
        is_mirrored: Whether left and right are swapped.
        colour_factors: The gains of the brightness, the contrast and the saturation, or None to change nothing.
    """

    rows: slice
    columns: slice
    size: Size
    is_mirrored: bool
    colour_factors: Array | None = None


def sample_crop(frame_size: Size, scaled_size: Size, crop_size: Size, rng: np.random.Generator) -> Crop:
    """Draw a crop at a random position, which is mirrored with a probability of 0.5.

    Args:
        frame_size: The (H, W) of the frame.
        scaled_size: The (H, W) that the frame has at the scale of the crop.
        crop_size: The largest (H, W) of the crop.
        rng: The source of the position and the mirroring.
    """
    size, spans = (min(crop_size[0], scaled_size[0]), min(crop_size[1], scaled_size[1])), []
    for frame_length, scaled_length, length in zip(frame_size, scaled_size, size, strict=True):
        span = max(round(length * frame_length / scaled_length), 1)
        spans.append(slice(start := int(rng.integers(frame_length - span + 1)), start + span))
    return Crop(spans[0], spans[1], size, is_mirrored=bool(rng.choice([False, True])))


def sample_scaled_crop(labels: Array, scaled_size: Size, crop_size: Size, rng: np.random.Generator) -> Crop:
    """Draw a crop at a random scale, retrying up to 10 times while one class has 75% of its labelled pixels."""
    scale = rng.uniform(MIN_SCALE, MAX_SCALE)
    size = (max(round(scaled_size[0] * scale), 1), max(round(scaled_size[1] * scale), 1))
    stride = max(round(4 * len(labels) / size[0]), 1)  # every fourth pixel of the crop
    for _ in range(10):
        crop = sample_crop((labels.shape[0], labels.shape[1]), size, crop_size, rng)
        pixel_counts = np.bincount(labels[crop.rows, crop.columns][::stride, ::stride].ravel(), minlength=256)
        if pixel_counts[:INVALID_LABEL].max() < 0.75 * pixel_counts[:INVALID_LABEL].sum():
            break
    return crop


def sample_colour_factors(rng: np.random.Generator) -> Array:
    """Draw `Crop.colour_factors`, each of which is 1 with a probability of 0.5."""
    return (1 + (rng.random(3) < 0.5) * rng.uniform(-1, 1, 3) * _MAX_COLOUR_CHANGES).astype(np.float32)


def jitter_colours(frames: Tensor, factors: Tensor) -> Tensor:
    """Scale the brightness, the contrast and the saturation of `frames` (B, 3, H, W) in place, by `factors` (B, 3)."""
    brightness, contrast, saturation = factors.T[..., None, None, None]

    def compute_luma() -> Tensor:
        (red, green, blue), weights = frames.split(1, 1), _LUMA_WEIGHTS
        return (weights[0] * red).add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])

    frames.mul_(brightness).clamp_(0, 1)
    frames.lerp_(compute_luma().mean((2, 3), keepdim=True), 1 - contrast).clamp_(0, 1)
    return frames.lerp_(compute_luma(), 1 - saturation).clamp_(0, 1)


def render_crops(
    sources: Sequence[tuple[Tensor, Tensor, Crop]], crop_size: Size, void_value: float
) -> tuple[Tensor, Tensor]:
    """Compute a batch of crops.

    Args:
        sources: For each crop, a uint8 frame (1, H, W, 3) and its ground truth (1, H, W) on the device, and the crop.
        crop_size: The (H, W) of the result. A smaller crop is padded at the bottom and the right.
        void_value: The ground truth of the padding, whose pixels are black.

    Returns:
        float32 frames (B, 3, H, W) in [0, 1], and their ground truth (B, H, W).
    """
    frames = sources[0][0].new_zeros((len(sources), 3, *crop_size), dtype=torch.float32)
    ground_truth = sources[0][1].new_full((len(sources), *crop_size), void_value)
    for index, (frame, values, crop) in enumerate(sources):
        pixels, values = frame[:, crop.rows, crop.columns].movedim(-1, 1), values[None, :, crop.rows, crop.columns]
        if pixels.shape[2:] != crop.size:
            # Only a CPU has the filter for uint8, where it is several times faster.
            pixels = interpolate(
                pixels if pixels.is_cpu else pixels.float(), crop.size, mode="bilinear", antialias=True
            )
            values = interpolate(values, crop.size, mode="nearest-exact")
        height, width = crop.size
        frames[index, :, :height, :width] = pixels[0].flip(-1) if crop.is_mirrored else pixels[0]
        ground_truth[index, :height, :width] = values[0, 0].flip(-1) if crop.is_mirrored else values[0, 0]
    frames /= 255
    if factors := [crop.colour_factors for *_, crop in sources if crop.colour_factors is not None]:
        jitter_colours(frames, upload_arrays(factors, frames.device))
    return frames, ground_truth
