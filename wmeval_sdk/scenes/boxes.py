"""Oriented boxes. Every function broadcasts over its leading axes.

A box in the plane is a pose (..., 3 or more), which starts with the centre's x, y and the yaw, and a size (..., 2),
length and width. Differences are taken first, so float64 keeps its precision at UTM coordinates.
"""

import sys
from typing import Any

import numpy as np

from wmeval_sdk.arrays import Array, is_tensor

_CORNER_SIGNS = ((1, 1), (-1, 1), (-1, -1), (1, -1))


def _get_array_module(array: Any) -> Any:
    """Return the module of `array`: torch or NumPy."""
    return sys.modules["torch"] if is_tensor(array) else np


def box_corners(pose: Any, size: Any) -> Any:
    """Compute the corners of boxes, from arrays or tensors.

    Args:
        pose: (..., 3 or more) The centre's x, y and the yaw.
        size: (..., 2) Length and width.

    Returns:
        (..., 4, 2) The front left, rear left, rear right and front right corners.
    """
    xp = _get_array_module(pose)
    cos, sin, length, width = xp.cos(pose[..., 2]), xp.sin(pose[..., 2]), size[..., 0] / 2, size[..., 1] / 2
    x = [
        pose[..., 0] + (forward_sign * length * cos - left_sign * width * sin)
        for forward_sign, left_sign in _CORNER_SIGNS
    ]
    y = [
        pose[..., 1] + (forward_sign * length * sin + left_sign * width * cos)
        for forward_sign, left_sign in _CORNER_SIGNS
    ]
    return xp.stack([xp.stack(x, -1), xp.stack(y, -1)], -1)


def boxes_overlap(a: Any, a_size: Any, b: Any, b_size: Any) -> Any:
    """Test pairs of boxes for overlap, from arrays or tensors.

    Args:
        a: (..., 3 or more) The first box's x, y and yaw.
        a_size: (..., 2) Its length and width.
        b: (..., 3 or more) The second box's x, y and yaw.
        b_size: (..., 2) Its length and width.

    Returns:
        (...) True where the boxes overlap or touch. False where a value is NaN.
    """
    xp = _get_array_module(a)
    dx, dy = b[..., 0] - a[..., 0], b[..., 1] - a[..., 1]
    a_cos, a_sin, b_cos, b_sin = xp.cos(a[..., 2]), xp.sin(a[..., 2]), xp.cos(b[..., 2]), xp.sin(b[..., 2])
    cos, sin = abs(a_cos * b_cos + a_sin * b_sin), abs(a_cos * b_sin - a_sin * b_cos)
    a_length, a_width = a_size[..., 0] / 2, a_size[..., 1] / 2
    b_length, b_width = b_size[..., 0] / 2, b_size[..., 1] / 2
    # Two rectangles are disjoint exactly when one of their four axes separates them.
    return (
        (abs(dx * a_cos + dy * a_sin) <= a_length + b_length * cos + b_width * sin)
        & (abs(dy * a_cos - dx * a_sin) <= a_width + b_length * sin + b_width * cos)
        & (abs(dx * b_cos + dy * b_sin) <= b_length + a_length * cos + a_width * sin)
        & (abs(dy * b_cos - dx * b_sin) <= b_width + a_length * sin + a_width * cos)
    )


def _compute_relative_corners(origin: Array, pose: Array, size: Array) -> Array:
    """Return the corners (..., 4, 2) of a box in the coordinate frame of the pose `origin`."""
    dx, dy = pose[..., 0] - origin[..., 0], pose[..., 1] - origin[..., 1]
    cos, sin = np.cos(origin[..., 2]), np.sin(origin[..., 2])
    relative = np.stack([dx * cos + dy * sin, dy * cos - dx * sin, pose[..., 2] - origin[..., 2]], -1)
    return np.asarray(box_corners(relative, size))


def box_distance(a: Array, a_size: Array, b: Array, b_size: Array) -> Array:
    """Return the distance (...) between boxes, 0 where they overlap. The arguments are those of `boxes_overlap`."""

    def compute_corner_distance(origin: Array, origin_size: Array, pose: Array, size: Array) -> Any:
        outside = np.maximum(np.abs(_compute_relative_corners(origin, pose, size)) - origin_size[..., None, :] / 2, 0)
        return np.hypot(outside[..., 0], outside[..., 1]).min(-1)

    gap = np.minimum(compute_corner_distance(a, a_size, b, b_size), compute_corner_distance(b, b_size, a, a_size))
    return np.where(boxes_overlap(a, a_size, b, b_size), 0.0, gap)


def intersection_area(a: Array, a_size: Array, b: Array, b_size: Array) -> Array:
    """Return the area (...) of the intersection of boxes. The arguments are those of `boxes_overlap`."""
    # Clamping b's outline into a leaves a curve that encloses exactly the intersection, with no special case for
    # parallel or coincident edges. It bends only where an edge crosses the line through a side of a.
    start = _compute_relative_corners(a, b, b_size)
    edge = np.roll(start, -1, axis=-2) - start
    half_size = a_size[..., None, :] / 2
    step = np.where(edge == 0, np.inf, edge)
    breakpoints = np.concatenate([(half_size - start) / step, (-half_size - start) / step], -1)
    fractions = np.sort(np.concatenate([np.zeros_like(breakpoints[..., :1]), breakpoints.clip(0, 1)], -1), -1)
    points = np.clip(
        start[..., None, :] + fractions[..., None] * edge[..., None, :],
        -half_size[..., None, :],
        half_size[..., None, :],
    )
    x, y = np.moveaxis(points.reshape(*points.shape[:-3], 20, 2), -1, 0)
    area = np.abs((x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1)) / 2
    return np.asarray(area * boxes_overlap(a, a_size, b, b_size))


def _compute_iou(intersection: Array, a: Array, b: Array) -> Array:
    union = a + b - intersection
    return np.asarray(np.minimum(intersection / np.where(union == 0, 1, union), 1))


def iou_bev(a: Array, a_size: Array, b: Array, b_size: Array) -> Array:
    """Return the intersection over union (...) in the plane. The arguments are those of `boxes_overlap`."""
    return _compute_iou(intersection_area(a, a_size, b, b_size), a_size.prod(-1), b_size.prod(-1))


def iou_3d(a: Array, b: Array) -> Array:
    """Compute the intersection over union of upright boxes.

    Args:
        a: (..., 7) The centre's x, y, z, then length, width, height and yaw.
        b: (..., 7) The other boxes, in the same layout.

    Returns:
        (...) Values in [0, 1].
    """
    area = intersection_area(a[..., [0, 1, 6]], a[..., 3:5], b[..., [0, 1, 6]], b[..., 3:5])
    top = np.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = np.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    return _compute_iou(area * np.maximum(top - bottom, 0), a[..., 3:6].prod(-1), b[..., 3:6].prod(-1))
