"""Resizing and padding a frame to a model's input size, and inverting that for its output."""

from typing import TYPE_CHECKING

import attrs
import numpy as np
from PIL import Image
lazy from torch.nn.functional import interpolate

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.forecasters import Constraints
from wmeval_sdk.media.images import Frame

if TYPE_CHECKING:
    from torch import Tensor

type Size = tuple[int, int]
"""(H, W) in pixels."""


def scale_to_short_side(size: Size, short_side: int | None) -> Size:
    """Scale a size to a shorter side, preserving its aspect ratio.

    Args:
        size: (H, W) in pixels.
        short_side: The new length of the shorter side, or None to return `size` unchanged.
    """
    scale = 1 if short_side is None else short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def resize(frame: Frame, size: Size) -> Frame:
    """Resize a frame with Pillow's antialiased bilinear filter, which the evaluation protocols specify.

    Args:
        frame: uint8 (H, W, 3).
        size: The new (H, W).

    Returns:
        uint8 (*size, 3). It is `frame` itself if that already has the size.
    """
    if frame.shape[:2] == size:
        return frame
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))


def resize_labels(labels: Array, size: Size) -> Array:
    """Resize a label or depth map with Pillow's nearest-neighbour filter.

    Args:
        labels: uint8 or float32 (H, W).
        size: The new (H, W).

    Returns:
        A map of the same dtype. It is `labels` itself if that already has the size.
    """
    if labels.shape == size:
        return labels
    return np.asarray(Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST))


def round_up_size(size: Size, multiple: int) -> Size:
    """Round both sides of `size` up to a multiple of `multiple`."""
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple


@attrs.frozen
class Fit:
    """The resizing and centred padding that convert a frame to a model's input.

    Attributes:
        content: The (H, W) that the frame is resized to.
        size: The (H, W) after padding. Of an odd amount of padding, the extra pixel is at the bottom or right.
    """

    content: Size
    size: Size

    @classmethod
    def of(cls, source: Size, constraints: Constraints) -> Fit:
        """Compute the fit that a model declares.

        Args:
            source: The (H, W) of the original frames.
            constraints: The model's constraints, of which `size`, `fit` and `patch` apply.
        """
        size = content = constraints.size or source
        if constraints.fit == "letterbox":
            scale = min(size[0] / source[0], size[1] / source[1])
            content = max(round(source[0] * scale), 1), max(round(source[1] * scale), 1)
        return cls(content, round_up_size(size, constraints.patch))

    @property
    def pad(self) -> tuple[int, int, int, int]:
        """The padding in pixels at the top, bottom, left and right."""
        vertical, horizontal = self.size[0] - self.content[0], self.size[1] - self.content[1]
        return vertical // 2, vertical - vertical // 2, horizontal // 2, horizontal - horizontal // 2

    def apply(self, frame: Frame) -> Frame:
        """Resize a uint8 (H, W, 3) frame to `content`, and pad it with black to `size`."""
        frame = resize(frame, self.content)
        return frame if self.size == self.content else np.pad(frame, (self.pad[:2], self.pad[2:], (0, 0)))

    def invert(self, frames: Tensor, size: Size) -> Tensor:
        """Remove the padding from a model's output, and resize it with the same filter as `resize`.

        Args:
            frames: Float (N, C, H, W), at the padded size.
            size: The (H, W) of the result.

        Returns:
            Float (N, C, *size), which is a view of `frames` if no resizing is needed.
        """
        top, _, left, _ = self.pad
        content = frames[..., top : top + self.content[0], left : left + self.content[1]]
        return content if self.content == size else interpolate(content, size, mode="bilinear", antialias=True)
