"""Intersection tests between the 3D boxes of a video."""

import itertools
from typing import Literal

import numpy as np
import scipy

from wmeval_plugins.video.physics.detections import Detections
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import iou_3d

type Overlap = Literal["iou", "smaller"]
_OBJECT_CHUNK_SIZE = 2048


def overlapping_pairs(detections: Detections, overlap: Overlap = "iou") -> tuple[Array, Array]:
    """Find the pairs of cuboids that intersect within a frame.

    Args:
        detections: The objects of one video, with `cuboids`.
        overlap: The divisor of the intersection volume: the union (`iou`) or the `smaller` volume.

    Returns:
        The sorted row indices (P, 2) of the pairs, and their overlap fractions (P,).
    """
    if not len(detections):
        return np.empty((0, 2), np.intp), np.empty(0)
    cuboids = detections.cuboids
    pairs = find_candidate_pairs(detections.frames, cuboids[:, :2], compute_radii(cuboids))
    chunks = np.array_split(pairs, len(pairs) // _OBJECT_CHUNK_SIZE + 1)
    fractions = np.concatenate(
        [compute_overlaps(cuboids[chunk[:, 0]], cuboids[chunk[:, 1]], overlap) for chunk in chunks]
    )
    return pairs[fractions > 0], fractions[fractions > 0]


def compute_overlaps(first: Array, second: Array, overlap: Overlap) -> Array:
    """Return the overlap fractions (P,) of pairs of cuboids (P, 7)."""
    fractions = iou_3d(first, second)
    if overlap == "smaller":
        volumes = np.stack([first[:, 3:6].prod(-1), second[:, 3:6].prod(-1)])
        fractions = np.minimum(fractions / (1 + fractions) * volumes.sum(0) / volumes.min(0), 1)
    return np.asarray(fractions * (fractions > 1e-9))  # faces that touch, after rounding


def compute_radii(cuboids: Array) -> Array:
    """Return the radii (N,) of the circles that circumscribe the footprints of cuboids (N, 7)."""
    return np.asarray(np.hypot(cuboids[:, 3], cuboids[:, 4]) / 2)


def find_candidate_pairs(frames: Array, centres: Array, radii: Array) -> Array:
    """Return the sorted index pairs (P, 2) of the circles that intersect within a frame. `frames` is sorted."""
    chunks = [np.empty((0, 2), np.intp)]
    # Chunks of complete frames bound the memory.
    starts = np.unique(np.searchsorted(frames, frames[::_OBJECT_CHUNK_SIZE]))
    for start, stop in itertools.pairwise([*starts, len(frames)]):
        max_distance = 2 * radii[start:stop].max()
        tree = scipy.spatial.KDTree(np.column_stack([centres[start:stop], 2 * max_distance * frames[start:stop]]))
        pairs = start + tree.query_pairs(max_distance, output_type="ndarray")
        distances = np.linalg.norm(centres[pairs[:, 0]] - centres[pairs[:, 1]], axis=-1)
        chunks.append(pairs[distances < radii[pairs].sum(-1)])
    pairs = np.concatenate(chunks)
    return np.asarray(pairs[np.lexsort(pairs.T[::-1])])
