"""A spatial index in tensor operations, which finds the points near a shape for many scenes in one call."""

import attrs
import torch
from torch import Tensor

_MAX_COORDINATE = 2048.0
"""Metres. Points beyond it are clamped to the border cells, which bounds the keys and loses no pair."""


def _expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate integer ranges, and return each element's range index and value."""
    range_indices = torch.repeat_interleave(counts)
    offsets = starts - counts.cumsum(0) + counts
    return range_indices, offsets.index_select(0, range_indices).add_(
        torch.arange(len(range_indices), device=range_indices.device)
    )


class Grid:
    """Points sorted by group, column and row, so that a rectangle's points are one contiguous run per column.

    Args:
        x: (G, N) Coordinates in metres. A point's index is into the flattened tensor.
        y: (G, N) Likewise.
        group: (G,) The group of each row.
        group_count: The number of groups.
        cell_size: The side of a cell in metres.
    """

    def __init__(self, x: Tensor, y: Tensor, group: Tensor, group_count: int, cell_size: float) -> None:
        self.x, self.y, self._cell_size = x.flatten(), y.flatten(), cell_size
        cells = self._to_cells(torch.stack([x, y]))
        self._cells_per_side = 2 * int(_MAX_COORDINATE / cell_size) + 1
        index, empty = group.expand(2, -1), cells.new_zeros(2, group_count)
        self._low = (empty + self._cells_per_side).scatter_reduce_(1, index, cells.amin(-1), "amin")
        self._high = empty.scatter_reduce_(1, index, cells.amax(-1), "amax")
        self._keys, self._order = self._compute_key(group[:, None], *cells).flatten().sort(stable=True)

    def _to_cells(self, coordinates: Tensor) -> Tensor:
        return coordinates.clamp(-_MAX_COORDINATE, _MAX_COORDINATE).add_(_MAX_COORDINATE).div_(self._cell_size).long()

    def _compute_key(self, group: Tensor, column: Tensor, row: Tensor) -> Tensor:
        return column.add(group, alpha=self._cells_per_side).mul_(self._cells_per_side).add_(row)

    def query_rectangles(self, low: Tensor, high: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
        """Return (rectangle, point) index pairs for the rectangles with corners `low` and `high` (2, R).

        Every point in a rectangle of its group is returned, and possibly points up to one cell outside.
        """
        low = self._to_cells(low).maximum(self._low.gather(1, group.expand(2, -1)))
        high = self._to_cells(high).minimum(self._high.gather(1, group.expand(2, -1)))
        column_count, row_count = (high - low + 1).clamp_(min=0)
        rectangle, column = _expand_ranges(low[0], column_count * (row_count > 0))
        bottom = self._compute_key(group.take(rectangle), column, low[1].take(rectangle))
        first, last = torch.searchsorted(self._keys, torch.stack([bottom, bottom + row_count.take(rectangle)]))
        run, position = _expand_ranges(first, last - first)
        return rectangle.index_select(0, run), self._order.index_select(0, position)


@attrs.frozen(eq=False)
class Outlines:
    """The edges of P polygons, holes included."""

    ends: Tensor
    """(4, E) x and y of the end with the lesser x, then of the other."""
    polygon: Tensor
    """(E,) The index of the edge's polygon."""
    group: Tensor
    """(E,) The grid group that the edge is tested against."""
    top: Tensor
    """(E,) The greatest y of the edge's polygon."""
    polygon_count: int

    def find_containing(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return (point, polygon) index pairs, by point, for the points strictly inside a polygon of their group."""
        x0, y0, x1, y1 = self.ends
        edge, point = grid.query_rectangles(torch.stack([x0, y0.minimum(y1)]), torch.stack([x1, self.top]), self.group)
        x, y = grid.x.index_select(0, point), grid.y.index_select(0, point)
        x0, y0, x1, y1 = (end.index_select(0, edge) for end in self.ends)
        cross_product = (x1 - x0).mul_(y - y0).sub_((y1 - y0).mul_(x - x0))
        pair = self.polygon.index_select(0, edge).add_(point, alpha=self.polygon_count)
        # A point is inside if an odd number of edges pass below it.
        pairs, crossing_count = pair[(cross_product > 0) & (x0 <= x) & (x < x1)].unique(return_counts=True)
        pairs = pairs[crossing_count % 2 == 1]
        if len(collinear := (cross_product == 0).nonzero()[:, 0]):
            x, y, x0, y0, x1, y1 = (values[collinear] for values in (x, y, x0, y0, x1, y1))
            on_edge = (x0 <= x) & (x <= x1) & ((y - y0) * (y - y1) <= 0)
            pairs = pairs[~torch.isin(pairs, pair[collinear[on_edge]])]
        return pairs // self.polygon_count, pairs % self.polygon_count

    def contains(self, grid: Grid) -> Tensor:
        """Return whether each point is strictly inside any polygon of its group."""
        is_inside = torch.zeros_like(grid.x, dtype=torch.bool)
        return is_inside.index_fill_(0, self.find_containing(grid)[0], True) if self.polygon_count else is_inside
