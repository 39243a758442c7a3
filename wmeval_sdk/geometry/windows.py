"""Splitting a frame into an encoder's crops, and merging per-token predictions into a dense map."""

import functools
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from wmeval_sdk.geometry.fit import Fit, Size, round_up_size

# Padding with the ImageNet mean equals padding the normalised image with zeros, as DINOv2's depth models do.
_PAD_COLOUR = (0.485, 0.456, 0.406)


def compute_window_starts(length: int, crop: int, stride: int) -> list[int]:
    """Return the offsets of sliding windows along one axis. The last window ends at the border.

    Args:
        length: The length of the axis in pixels.
        crop: The length of a window in pixels.
        stride: The distance between consecutive windows in pixels.
    """
    last_start = max(length - crop, 0)
    return [*range(0, last_start, stride), last_start]


def _build_interpolation_matrix(source_length: int, target_length: int) -> Tensor:
    """Return the (target_length, source_length) matrix of linear interpolation with half-pixel centres."""
    return interpolate(torch.eye(source_length, dtype=torch.float64)[None], target_length, mode="linear")[0].T


@attrs.frozen
class Windows:
    """Sliding windows over a fitted frame, each padded symmetrically to a multiple of the patch size.

    `len(windows)` is the number of windows, K.

    Attributes:
        fit: How the frame is resized and padded before it is split.
        patch: The encoder's patch size in pixels.
        crop: The side of a window in pixels. By default, one window covers the frame.
        stride: The distance between windows in pixels. Defaults to the side of a window.
    """

    fit: Fit
    patch: int
    crop: int | None = None
    stride: int | None = None

    @property
    def window(self) -> Size:
        """The (H, W) of a window before padding."""
        height, width = self.fit.size
        return min(self.crop or height, height), min(self.crop or width, width)

    @property
    def padded(self) -> Fit:
        """The padding of a window to the crop that the encoder receives."""
        return Fit(self.window, round_up_size(self.window, self.patch))

    @property
    def tokens(self) -> Size:
        """The (h, w) of a crop's token grid."""
        return self.padded.size[0] // self.patch, self.padded.size[1] // self.patch

    def get_starts(self, axis: int) -> list[int]:
        """Return the pixel offsets of the windows along the vertical (0) or horizontal (1) `axis`."""
        return compute_window_starts(self.fit.size[axis], self.window[axis], self.stride or self.window[axis])

    def __len__(self) -> int:
        return len(self.get_starts(0)) * len(self.get_starts(1))

    def extract_crops(self, frames: Tensor) -> Tensor:
        """Extract the crops, and pad them with the ImageNet mean colour.

        Args:
            frames: Fitted frames, float (N, 3, H, W) in [0, 1].

        Returns:
            (N, K, 3, *padded.size), with the windows in row-major order.
        """
        (height, width), (top, _, left, _) = self.window, self.padded.pad
        corners = [(y, x) for y in self.get_starts(0) for x in self.get_starts(1)]
        crops = frames.new_empty(len(frames), len(corners), 3, *self.padded.size)
        if self.padded.size != self.window:
            crops[:] = frames.new_tensor(_PAD_COLOUR)[:, None, None]
        for index, (y, x) in enumerate(corners):
            crops[:, index, :, top : top + height, left : left + width] = frames[..., y : y + height, x : x + width]
        return crops

    def merge(self, values: Tensor, size: Size, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        """Merge per-token values into a dense map of the original frame.

        Each window is upsampled bilinearly, overlaps are averaged, and all padding is removed. These steps are linear
        and separable, so they are two matrix products.

        Args:
            values: float32 (N, K, h, w, C).
            size: The (H, W) of the map.
            rows: The rows of the map to compute.
            columns: The columns of the map to compute.

        Returns:
            (N, H, W, C), restricted to `rows` and `columns`.
        """
        row_matrix, token_rows = self._compute_factors(values, size, columns)
        return torch.unflatten(row_matrix[rows] @ token_rows, 2, (-1, values.shape[-1]))

    def merge_in_bands(self, values: Tensor, size: Size, buffer: Tensor) -> Iterator[Tensor]:
        """Compute the result of `merge` in horizontal bands, from top to bottom, in bounded memory.

        Args:
            values: float32 (N, K, h, w, C).
            size: The (H, W) of the map.
            buffer: A flat float32 tensor of at least N x W x C elements. Its length sets the height of a band.

        Yields:
            (N, band height, W, C) views of `buffer`. Each band overwrites the previous one.
        """
        row_matrix, token_rows = self._compute_factors(values, size, slice(None))
        frame_count, row_element_count = len(token_rows), token_rows[:, 0].numel()
        for band_matrix in row_matrix.split(len(buffer) // row_element_count):
            band = buffer[: len(band_matrix) * row_element_count].view(frame_count, len(band_matrix), -1)
            torch.bmm(band_matrix.expand(frame_count, -1, -1), token_rows, out=band)
            yield torch.unflatten(band, 2, (size[1], -1))

    def _compute_factors(self, values: Tensor, size: Size, columns: slice) -> tuple[Tensor, Tensor]:
        """Return (H, R) and (N, R, W x C), whose product is the map. R is the number of token rows in all windows."""
        frame_count, _, height, width, channel_count = values.shape
        row_matrix, column_matrix = (_build_axis_matrix(self, axis, size[axis], values.device) for axis in (0, 1))
        grid = values.reshape(frame_count, len(self.get_starts(0)), -1, height, width, channel_count).transpose(2, 3)
        grid = grid.reshape(frame_count, row_matrix.shape[1], column_matrix.shape[1], channel_count)
        return row_matrix, (column_matrix[columns] @ grid).flatten(2)


@functools.lru_cache(maxsize=64)
def _build_axis_matrix(windows: Windows, axis: int, length: int, device: torch.device) -> Tensor:
    """Return the (length, windows x tokens) matrix that maps the tokens along `axis` to the pixels of the map."""
    side, token_count, starts = windows.window[axis], windows.tokens[axis], windows.get_starts(axis)
    crop_matrix = _build_interpolation_matrix(token_count, windows.padded.size[axis])
    window_matrix = crop_matrix.narrow(0, windows.padded.pad[2 * axis], side)
    weights = torch.zeros(windows.fit.size[axis], len(starts), token_count, dtype=torch.float64)
    for index, start in enumerate(starts):
        weights[start : start + side, index] = window_matrix
    averaged = weights.flatten(1) / weights.sum((1, 2))[:, None]
    content = averaged.narrow(0, windows.fit.pad[2 * axis], windows.fit.content[axis])
    return (_build_interpolation_matrix(len(content), length) @ content).float().to(device)  # MPS has no float64
