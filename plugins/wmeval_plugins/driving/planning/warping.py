"""Dynamic time warping within a band."""

from typing import Any

import numpy as np
lazy import cv2

from wmeval_plugins.driving.motion import as_floats
from wmeval_sdk.arrays import Array

_CELL_CHUNK_SIZE = 1 << 15  # cells of one diagonal over all pairs: amortises call overhead, fits in the CPU cache


def _get_band_width(n: int, m: int, window: int) -> int:
    """Return the maximum number of cells of one anti-diagonal that lie within the band."""
    return min(window + 1 + abs(n - m) // 2, n, m)


def _compute_alignment_costs(a: Array, b: Array, window: int) -> Array:
    """Return the minimum alignment cost (N,) of pairs (N, n, 2) and (N, m, 2), one anti-diagonal at a time."""
    n, m = a.shape[1], b.shape[1]
    below, above = window + max(0, n - m), window + max(0, m - n)
    # The pair axis is last and `b` is reversed, so that an anti-diagonal of all pairs is contiguous.
    a, b = (paths.transpose(1, 2, 0).copy() for paths in (a, b[:, ::-1]))
    # Each buffer stores a diagonal's cells within the band, between two sentinels of infinity.
    second_previous, previous, current = np.full((3, _get_band_width(n, m, window) + 2, a.shape[-1]), np.inf)
    second_previous[1], scratch = 0, np.empty((len(current), *a.shape[1:]))
    second_previous_start, previous_start = -1, 0  # the index into `a` at which each diagonal starts
    for diagonal in range(n + m - 1):
        first = max(0, diagonal - m + 1, (diagonal - above + 1) // 2)
        cell_count = min(n - 1, diagonal, (diagonal + below) // 2) + 1 - first
        if cell_count:  # with a window of 0, every other diagonal is empty
            predecessors = previous[first - previous_start :]
            cells = np.minimum(
                predecessors[:cell_count], predecessors[1 : cell_count + 1], out=current[1 : cell_count + 1]
            )
            np.minimum(cells, second_previous[first - second_previous_start :][:cell_count], out=cells)
            differences = np.subtract(
                a[first:][:cell_count], b[first + m - 1 - diagonal :][:cell_count], out=scratch[:cell_count]
            )
            for axis in (0, 1):
                cv2.accumulateSquare(differences[:, axis], cells)
        current[cell_count + 1] = np.inf
        second_previous, previous, current, second_previous_start, previous_start = (
            previous,
            current,
            second_previous,
            previous_start,
            first,
        )
    return np.asarray(previous[1])


def _compact_paths(paths: Array) -> tuple[Array, Array]:
    """Return `paths` with their missing steps moved to the end, and their lengths."""
    if not np.isnan(paths.sum()):
        return paths, np.full(len(paths), paths.shape[1])
    is_missing = np.isnan(paths).any(-1)
    return np.take_along_axis(paths, np.argsort(is_missing, axis=1, kind="stable")[..., None], 1), (~is_missing).sum(1)


def dtw(a: Any, b: Any, *, window: int | None = 10) -> Array:
    """Compute the dynamic time warping cost of N pairs of paths. NaN steps are dropped.

    Args:
        a: (N, n, 2) Positions in metres.
        b: (N, m, 2) Positions in metres.
        window: The maximum offset in steps between matched points, widened by the difference in length. None
            allows any offset.

    Returns:
        (N,) The minimum sum of squared distances divided by the longer length, in m². NaN if a path is empty.
    """
    a, b = as_floats(a), as_floats(b)
    if a.ndim != 3 or b.ndim != 3 or len(a) != len(b) or (window is not None and window < 0):
        raise ValueError(
            "`a` and `b` must have shapes (N, n, 2) and (N, m, 2), and `window` must be at least 0; "
            f"got {a.shape}, {b.shape} and {window}."
        )
    (a, a_lengths), (b, b_lengths) = _compact_paths(a[..., :2]), _compact_paths(b[..., :2])
    costs = np.full(len(a), np.nan)
    shape_keys = a_lengths * (b.shape[1] + 1) + b_lengths
    for shape_key in np.unique(shape_keys[(a_lengths > 0) & (b_lengths > 0)]).tolist():
        n, m = divmod(shape_key, b.shape[1] + 1)
        band, indices = n + m if window is None else window, np.flatnonzero(shape_keys == shape_key)
        chunk_size = max(_CELL_CHUNK_SIZE // _get_band_width(n, m, band), 16)
        for start in range(0, len(indices), chunk_size):
            rows = slice(start, start + chunk_size) if len(indices) == len(a) else indices[start : start + chunk_size]
            costs[rows] = _compute_alignment_costs(a[rows, :n], b[rows, :m], band) / max(n, m)
    return costs
