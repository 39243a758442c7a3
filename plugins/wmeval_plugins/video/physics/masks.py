"""Instance masks, stored on a fixed grid over each object's box so that memory does not depend on the frame size."""

import numpy as np

from wmeval_sdk.arrays import Array

MASK_SIZE = 32
_CELL_CENTRES = (np.arange(MASK_SIZE) + 0.5) / MASK_SIZE


def compute_pixel_indices(boxes: Array, offsets: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the rows (N, K, 1) and columns (N, 1, K) at fractions `offsets` (K,) of boxes in a frame of `size`."""
    columns, rows = (
        (boxes[:, [axis]] + offsets * (boxes[:, [axis + 2]] - boxes[:, [axis]])).astype(int).clip(0, side - 1)
        for axis, side in enumerate(size[::-1])
    )
    return rows[:, :, None], columns[:, None, :]


def crop_masks(masks: Array, boxes: Array) -> Array:
    """Resample masks of a complete frame to their boxes.

    Args:
        masks: (N, H, W) Booleans, or probabilities that are thresholded at 0.5.
        boxes: (N, 4) Left, top, right and bottom, in the pixels of `masks`.

    Returns:
        Booleans (N, 32, 32), whose grid spans each box.
    """
    rows, columns = compute_pixel_indices(boxes, _CELL_CENTRES, masks.shape[1:])
    return np.asarray(masks[np.arange(len(boxes))[:, None, None], rows, columns] > 0.5)


def compute_mask_points(box: Array, mask: Array) -> Array:
    """Return the x and y (P, 2) of the centre of each true cell of a mask (32, 32) that spans `box` (4,)."""
    return np.asarray(box[:2] + _CELL_CENTRES[np.argwhere(mask)[:, ::-1]] * (box[2:] - box[:2]))


def sample_masks(points: Array, boxes: Array, masks: Array) -> Array:
    """Return whether each of N masks (N, 32, 32), which span `boxes` (N, 4), contains each point (P, 2), as (N, P)."""
    fractions = (points - boxes[:, None, :2]) / np.maximum(boxes[:, None, 2:] - boxes[:, None, :2], 1e-12)
    columns, rows = np.moveaxis((fractions * MASK_SIZE).clip(0, MASK_SIZE - 1).astype(int), -1, 0)
    return np.asarray(masks[np.arange(len(boxes))[:, None], rows, columns] & (np.abs(fractions - 0.5) <= 0.5).all(-1))


def compute_mask_areas(boxes: Array, masks: Array) -> Array:
    """Return the areas (...) of masks (..., 32, 32), in the units of their boxes (..., 4)."""
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).prod(-1) * masks.mean((-2, -1)))
