"""3x3 convolutions by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

_POINTS = (0, 1, -1, 2, -0.5)
"""The finite interpolation points. The sixth is infinity."""
_STRIP_CHUNK_SIZE = 1 << 16
"""Tiles times channels per chunk and per two threads, so that the intermediates fit their cache."""


def _build_vandermonde(coefficient_count: int) -> Tensor:
    """Return the matrix (6, `coefficient_count`) that evaluates a polynomial at the interpolation points."""
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite, torch.eye(coefficient_count)[-1:]])


def build_winograd_convolution(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function equal to `conv2d(x, weight, bias, padding=1)`, faster on wide channels-last input."""
    axis_transforms = _build_vandermonde(6).inverse().T, _build_vandermonde(3), _build_vandermonde(4).T.contiguous()
    to_tile, to_kernel, from_tile = (torch.kron(m.contiguous(), m.contiguous()).to(weight) for m in axis_transforms)
    kernels = (to_kernel @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)

    def convolve(x: Tensor) -> Tensor:
        batch_size, channel_count, height, width = x.shape
        padded = pad(x.movedim(1, -1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)  # (6, 6, N, rows, columns, C)
        row_count, column_count = tiles.shape[3:5]
        output = x.new_empty(batch_size, row_count, 4, column_count, 4, len(bias))
        strip_height = max(
            _STRIP_CHUNK_SIZE * max(torch.get_num_threads() // 2, 1) // (batch_size * column_count * channel_count), 1
        )
        for strip, out in zip(tiles.split(strip_height, 3), output.split(strip_height, 1), strict=True):
            products = (to_tile @ strip.reshape(36, -1)).view(36, -1, channel_count) @ kernels
            blocks = (from_tile @ products.view(36, -1)).view(4, 4, batch_size, -1, column_count, len(bias))
            torch.add(blocks.permute(2, 3, 0, 4, 1, 5), bias, out=out)
        return output.view(batch_size, 4 * row_count, 4 * column_count, -1)[:, :height, :width].movedim(-1, 1)

    return convolve
