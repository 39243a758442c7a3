"""Collision tests at each waypoint: with exact boxes, or on the raster of UniAD, ST-P3 and VAD."""

from typing import Any, Literal

import numpy as np
lazy import cv2

from wmeval_plugins.driving.motion import as_floats
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import box_corners, boxes_overlap

_PAIR_CHUNK_SIZE = 1 << 15
_CELL_COUNT = 200  # per side, 0.5 m each
_EGO_RADIUS = 5.0  # metres from the waypoint that enclose the ego's cells, plus a margin for rounding

Raster = Literal["uniad", "stp3", "vad"]
# The signs that map x to a column and y to a row, and the first of the ego's 8 rows. Its 4 columns start at 98.
_RASTERS = {"uniad": ((1, 1), 97), "stp3": ((-1, 1), 97), "vad": ((1, -1), 96)}


def _find_nearby_obstacles(points: Array, radius: Any, poses: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """Return the sample, obstacle and step indices of bounding circles within `radius` (N, 1) of `points` (N, T, 2)."""
    radii = np.sqrt(sizes[..., 0] ** 2 + sizes[..., 1] ** 2) / 2 + radius + 1e-6
    _, obstacle_count, step_count, _ = poses.shape
    chunk_size = max(_PAIR_CHUNK_SIZE // max(obstacle_count * step_count, 1), 1)
    is_nearby = np.empty(poses.shape[:3], bool)
    for start in range(0, len(poses), chunk_size):
        chunk = slice(start, start + chunk_size)
        dx, dy = (poses[chunk, ..., axis] - points[chunk, None, :, axis] for axis in (0, 1))
        dx *= dx
        dx += np.square(dy, out=dy)
        np.less_equal(dx, radii[chunk, :, None] ** 2, out=is_nearby[chunk])
    pair, step = np.divmod(np.flatnonzero(is_nearby), step_count)
    return *np.divmod(pair, max(obstacle_count, 1)), step


def exact_collisions(ego: Any, ego_size: Any, poses: Any, sizes: Any) -> Array:
    """Test whether the ego's oriented box intersects an obstacle's box. Touching counts.

    Args:
        ego: (N, T, 3) The centre in metres and the yaw in radians of the ego's box.
        ego_size: (2,) or (N, 2) Its length and width in metres.
        poses: (N, A, T, 3) The obstacles' centres and yaws, NaN where absent.
        sizes: (N, A, 2) Their lengths and widths.

    Returns:
        (N, T) Whether the ego collides at each step.
    """
    ego, poses, sizes = as_floats(ego), as_floats(poses), as_floats(sizes)
    ego_size = np.broadcast_to(as_floats(ego_size), (len(ego), 2))
    sample, obstacle, step = _find_nearby_obstacles(ego, np.hypot(*ego_size.T)[:, None] / 2, poses, sizes)
    overlaps = boxes_overlap(
        ego[sample, step], ego_size[sample], poses[sample, obstacle, step], sizes[sample, obstacle]
    )
    collisions = np.zeros(ego.shape[:2], bool)
    collisions[sample[overlaps], step[overlaps]] = True
    return collisions


def raster_collisions(waypoints: Any, poses: Any, sizes: Any, raster: Raster) -> Array:
    """Test whether an obstacle occupies any of the axis-aligned 8 by 4 raster cells at each waypoint.

    Only boxes whose bounds overlap those cells are drawn, so no complete raster is built.

    Args:
        waypoints: (N, T, 2) Positions in metres, with x right and y forward.
        poses: (N, A, T, 3) The obstacles' centres and yaws, NaN where absent.
        sizes: (N, A, 2) Their lengths and widths in metres.
        raster: The protocol that defines the raster's axes and the ego's cells.

    Returns:
        (N, T) Whether the ego collides at each step.
    """
    waypoints, poses, sizes = as_floats(waypoints)[..., :2], as_floats(poses), as_floats(sizes)
    signs, first_row = _RASTERS[raster]
    # Upstream clamps cells to the raster, so a waypoint beyond it is tested at the border.
    sample, obstacle, step = _find_nearby_obstacles(
        waypoints.clip(-_CELL_COUNT / 4, _CELL_COUNT / 4), _EGO_RADIUS, poses, sizes
    )
    corners = box_corners(poses[sample, obstacle, step], sizes[sample, obstacle])
    outlines = np.rint(2 * corners * signs + _CELL_COUNT / 2).astype(np.int32)
    cells = 2 * waypoints[sample, step] * signs
    low, high = (
        (cells + offset).clip(0, _CELL_COUNT - 1).astype(int) for offset in ((98, first_row), (101, first_row + 7))
    )
    candidates = np.flatnonzero(((outlines.max(1) >= low) & (outlines.min(1) <= high)).all(1))

    # Which cells a box fills is defined by OpenCV's drawing, outline and clipping included.
    collisions, canvas = np.zeros(waypoints.shape[:2], bool), np.zeros((_CELL_COUNT, _CELL_COUNT), np.uint8)
    for box, (left, top), (right, bottom) in zip(
        candidates, low[candidates].tolist(), high[candidates].tolist(), strict=True
    ):
        block = canvas[top : bottom + 1, left : right + 1]
        block[:] = 0
        cv2.fillPoly(canvas, [outlines[box]], 1)
        if block.any():
            collisions[sample[box], step[box]] = True
    return collisions


def compute_sparsedrive_yaw(waypoints: Array) -> Array:
    """Return SparseDrive's yaws (N, T) for `waypoints` (N, T, 2).

    They are central differences starting at the origin, or pi / 2 if the waypoints span less than 0.5 m.
    """
    path = np.concatenate([np.zeros_like(waypoints[:, :1]), waypoints, waypoints[:, -1:]], 1)
    travel, span = path[:, 2:] - path[:, :-2], waypoints[:, -1] - waypoints[:, 0]
    return np.where(np.hypot(span[:, :1], span[:, 1:2]) < 0.5, np.pi / 2, np.arctan2(travel[..., 1], travel[..., 0]))
