"""Resizing a table of position embeddings to another grid of tokens."""

from torch import Tensor
from torch.nn.functional import interpolate


def resize_positions(table: Tensor, grid: tuple[int] | tuple[int, int]) -> Tensor:
    """Resize a table of position embeddings linearly, with half-pixel centres and no antialiasing.

    Args:
        table: (..., n, C) or (..., h, w, C). Leading axes, such as time, are not resized.
        grid: The new token grid: `(m,)` or `(H, W)`.

    Returns:
        (..., *grid, C), in the dtype of `table`. It is `table` itself if that already has the grid.
    """
    leading_shape, source_grid = table.shape[: -len(grid) - 1], table.shape[-len(grid) - 1 : -1]
    if source_grid == grid:
        return table
    planes = table.reshape(-1, *source_grid, table.shape[-1]).movedim(-1, 1)
    resized = interpolate(planes.float(), grid, mode="linear" if len(grid) == 1 else "bilinear")
    return resized.movedim(1, -1).reshape(*leading_shape, *grid, -1).to(table.dtype)
