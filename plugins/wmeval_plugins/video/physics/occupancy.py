"""Tracking of 3D boxes, and intersection tests of the volumes that they sweep between frames."""

from collections.abc import Iterator

import attrs
import numpy as np
import scipy

from wmeval_plugins.video.physics.collisions import Overlap, compute_overlaps, compute_radii, find_candidate_pairs
from wmeval_plugins.video.physics.detections import Detections
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import boxes_overlap, iou_3d

_SAMPLE_COUNT = 65  # per pair and frame interval, within the time in which their circumscribed circles intersect
_PAIR_CHUNK_SIZE = 256


@attrs.frozen(kw_only=True)
class CuboidTracking:
    """The thresholds that link 3D boxes across frames."""

    min_iou: float = attrs.field(default=0.25, validator=[attrs.validators.ge(0), attrs.validators.lt(1)])
    """The 3D IoU with a track's predicted box, above which a box can continue it."""
    max_step: float = attrs.field(default=15.0, validator=attrs.validators.ge(0))
    """The maximum distance in metres between an object's first two boxes, before its velocity is known."""
    max_gap: int = attrs.field(default=2, validator=attrs.validators.ge(0))
    """A track ends if it has no box for more frames than this. Shorter gaps are interpolated."""


def _assign_rows(rows: Array, other_rows: Array, gains: Array) -> tuple[Array, Array]:
    """Return the one-to-one pairs of rows with the largest sum of positive `gains` (rows, other rows)."""
    indices, other_indices = scipy.optimize.linear_sum_assignment(gains.clip(0), maximize=True)
    is_match = gains[indices, other_indices] > 0
    return rows[indices[is_match]], other_rows[other_indices[is_match]]


def _compute_iou_matrix(first: Array, second: Array) -> Array:
    """Return the 3D IoU (M, N) of cuboids (M, 7) with cuboids (N, 7)."""
    distances = scipy.spatial.distance.cdist(first[:, :2], second[:, :2])
    rows, columns = np.nonzero(distances < compute_radii(first)[:, None] + compute_radii(second))
    ious = np.zeros(distances.shape)
    ious[rows, columns] = iou_3d(first[rows], second[columns])
    return ious


def track_cuboids(detections: Detections, tracking: CuboidTracking | None = None) -> Array:
    """Track the 3D boxes of one video, by optimal assignment on the IoU with constant-velocity predictions.

    A fast object's second box does not overlap its first. They are linked by distance, if a third box confirms it.

    Args:
        detections: The objects, with `cuboids`.
        tracking: The thresholds. Defaults to `CuboidTracking()`.

    Returns:
        The track id (N,) of each row, which is the index of the track's first row.
    """
    tracking = tracking or CuboidTracking()
    frames, labels, cuboids = detections.frames, detections.labels, detections.cuboids
    track_ids, velocities = np.arange(len(detections)), np.zeros((len(detections), 3))
    unconfirmed_predecessors = np.full(len(detections), -1)
    is_tracked = np.zeros(len(detections), bool)
    last_rows = np.empty(0, np.intp)
    for frame in np.unique(frames):
        rows = np.arange(*np.searchsorted(frames, [frame, frame + 1]))
        last_rows = last_rows[frames[last_rows] >= frame - 1 - tracking.max_gap]
        # The second pass is for boxes whose unconfirmed velocity was wrong.
        unmatched_rows = rows
        for uses_unconfirmed in (True, False):
            predicted = cuboids[last_rows]
            steps = (frame - frames[last_rows]) * (is_tracked[last_rows] | uses_unconfirmed)
            predicted[:, :3] += velocities[last_rows] * steps[:, None]
            gains = _compute_iou_matrix(predicted, cuboids[unmatched_rows]) - tracking.min_iou
            gains *= labels[last_rows, None] == labels[unmatched_rows]
            earlier, later = _assign_rows(last_rows, unmatched_rows, gains)
            if uses_unconfirmed:
                confirmed = earlier[np.isin(unconfirmed_predecessors[earlier], np.setdiff1d(last_rows, earlier))]
                track_ids[confirmed] = track_ids[unconfirmed_predecessors[confirmed]]
                last_rows = np.setdiff1d(last_rows, unconfirmed_predecessors[confirmed])
            track_ids[later], is_tracked[later] = track_ids[earlier], True
            velocities[later] = (cuboids[later, :3] - cuboids[earlier, :3]) / (frame - frames[earlier, None])
            last_rows, unmatched_rows = np.setdiff1d(last_rows, earlier), np.setdiff1d(unmatched_rows, later)
        new_rows = last_rows[~is_tracked[last_rows] & (frames[last_rows] == frame - 1)]
        distances = scipy.spatial.distance.cdist(cuboids[new_rows, :3], cuboids[unmatched_rows, :3])
        is_candidate = (labels[new_rows, None] == labels[unmatched_rows]) & (distances <= tracking.max_step)
        earlier, later = _assign_rows(new_rows, unmatched_rows, (3 * tracking.max_step - distances) * is_candidate)
        unconfirmed_predecessors[later], velocities[later] = earlier, cuboids[later, :3] - cuboids[earlier, :3]
        last_rows = np.concatenate([last_rows, rows])
    return track_ids


@attrs.frozen(eq=False, kw_only=True)
class Motions:
    """M linear motions of tracked objects, each over one frame interval, sorted by frame."""

    frames: Array
    """(M,) The frame at which each ends."""
    rows: Array
    """(M, 2) The rows of the detections before and after it."""
    track_ids: Array
    """(M,) The track of each."""
    starts: Array
    """(M, 7) The cuboid in the previous frame."""
    changes: Array
    """(M, 7) Its change over the interval."""

    def interpolate_cuboids(self, indices: Array, times: Array) -> Array:
        """Return the cuboids (..., 7) of the motions at `indices`, at `times` from 0 to 1. The two broadcast."""
        return np.asarray(self.starts[indices] + times[..., None] * self.changes[indices])


def build_motions(detections: Detections, track_ids: Array) -> Motions:
    """Interpolate linearly between the consecutive boxes of each track."""
    order = np.argsort(track_ids, kind="stable")
    links = np.column_stack([order[:-1], order[1:]])[np.diff(track_ids[order]) == 0]
    durations = np.diff(detections.frames[links])[:, 0]
    rows = np.repeat(links, durations, axis=0)
    steps = np.arange(len(rows)) - np.repeat(durations.cumsum() - durations, durations)
    cuboids = detections.cuboids.reshape(-1, 7)[rows]
    changes = cuboids[:, 1] - cuboids[:, 0]
    changes[:, 6] = (changes[:, 6] + np.pi / 2) % np.pi - np.pi / 2  # a box equals itself after half a turn
    changes /= np.repeat(durations, durations)[:, None]
    frames, starts = detections.frames[rows[:, 0]] + steps + 1, cuboids[:, 0] + steps[:, None] * changes
    order = np.argsort(frames, kind="stable")
    return Motions(
        frames=frames[order],
        rows=rows[order],
        track_ids=track_ids[rows[order, 0]],
        starts=starts[order],
        changes=changes[order],
    )


def iterate_swept_overlaps(motions: Motions, overlap: Overlap) -> Iterator[tuple[Array, Array, Array]]:
    """Find the pairs of motions whose cuboids intersect at the same time.

    Args:
        motions: The motions of one video.
        overlap: The divisor of the intersection volume.

    Yields:
        For each chunk, in frame order: the indices (P, 2) of the motions, their largest overlap fraction (P,), and
        its time (P,) from 0 to 1 within the interval.
    """
    radii = np.maximum(compute_radii(motions.starts), compute_radii(motions.starts + motions.changes))
    midpoints = motions.starts[:, :2] + motions.changes[:, :2] / 2
    swept_radii = radii + np.linalg.norm(motions.changes[:, :2], axis=-1) / 2
    candidates = find_candidate_pairs(motions.frames, midpoints, swept_radii)
    for pairs in np.array_split(candidates, len(candidates) // _PAIR_CHUNK_SIZE + 1):
        offsets, velocities = (np.diff(array[pairs, :2], axis=1)[:, 0] for array in (motions.starts, motions.changes))
        speeds = np.linalg.norm(velocities, axis=-1) + 1e-9
        closest_times, half_durations = -(offsets * velocities).sum(-1) / speeds**2, radii[pairs].sum(-1) / speeds
        first_times, last_times = np.clip([closest_times - half_durations, closest_times + half_durations], 0, 1)
        times = np.linspace(first_times, last_times, _SAMPLE_COUNT, axis=1)
        first, second = (motions.interpolate_cuboids(indices[:, None], times) for indices in pairs.T)
        intersects = boxes_overlap(first[..., [0, 1, 6]], first[..., 3:5], second[..., [0, 1, 6]], second[..., 3:5])
        fractions = np.zeros(times.shape)
        fractions[intersects] = compute_overlaps(first[intersects], second[intersects], overlap)
        indices = np.flatnonzero(fractions.any(1))
        peaks = indices, fractions[indices].argmax(1)
        yield pairs[indices], fractions[peaks], times[peaks]
