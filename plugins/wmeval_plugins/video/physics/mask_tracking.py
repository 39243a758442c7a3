"""Multi-object tracking of instance masks, which also finds objects that appear abruptly or shrink away."""

from collections import deque
from collections.abc import Sequence
from typing import override

import attrs
import numpy as np

from wmeval_plugins.video.physics.detections import Detections
from wmeval_plugins.video.physics.masks import MASK_SIZE, compute_mask_areas, compute_mask_points, sample_masks
from wmeval_plugins.video.physics.tracking import (
    EDGE_DIRECTIONS,
    EDGE_MARGIN,
    Track,
    Tracking,
    build_tracks,
    compute_extents,
    find_nearer_boxes,
)
from wmeval_sdk.arrays import Array

_CONTACT_FRACTION = 0.25  # the fraction of a mask's edge that must touch an occluder for that edge to be truncated


def _find_covered_points(points: Array, boxes: Array, masks: Array) -> Array:
    """Return whether any of the masks (N, 32, 32), which span `boxes` (N, 4), contains each point (P, 2)."""
    is_near = ((boxes[:, :2] <= points.max(0)) & (boxes[:, 2:] >= points.min(0))).all(-1)
    return np.asarray(sample_masks(points, boxes[is_near], masks[is_near]).any(0))


@attrs.define(eq=False, kw_only=True)
class MaskTrack(Track):
    """The state of one object that is tracked by its mask."""

    shape: Array = attrs.field(factory=lambda: np.ones((MASK_SIZE, MASK_SIZE), bool))
    """(32, 32) Its last untruncated mask, or else its first, which spans `box`."""
    visible_box: Array = attrs.field(factory=lambda: np.zeros(4))
    """(4,) Its last detected box, without any occluded part."""
    visible_mask: Array = attrs.field(factory=lambda: np.zeros((MASK_SIZE, MASK_SIZE), bool))
    """(32, 32) Its last mask, which spans `visible_box`."""
    has_appeared: bool = False
    """Whether it started inside the view, with no occluder to come from."""
    has_shrunk: bool = False
    _is_truncated: bool = False
    _background: Sequence[Track] = ()
    _recent_extents: deque[tuple[int, float]] = attrs.field(factory=deque)

    @staticmethod
    @override
    def analyze_occlusion(detections: Detections) -> tuple[Array, Array]:
        boxes, masks = detections.boxes, detections.box_masks
        is_truncated = np.zeros((len(boxes), 4), bool)
        for index, is_nearer in enumerate(find_nearer_boxes(boxes, boxes)):
            points = compute_mask_points(boxes[index], masks[index])
            for edge, direction in enumerate(EDGE_DIRECTIONS):
                offsets = points @ direction
                outer_points = points[offsets >= offsets.max() - EDGE_MARGIN / 2] + 1.5 * EDGE_MARGIN * direction
                is_covered = _find_covered_points(outer_points, boxes[is_nearer], masks[is_nearer])
                is_truncated[index, edge] = is_covered.mean() >= _CONTACT_FRACTION
        # A mask excludes its occluders' pixels, so its appearance is valid unless much of the object is hidden.
        return is_truncated | (np.abs(boxes - 0.5) > 0.5 - EDGE_MARGIN), np.ones(len(boxes), bool)

    @override
    def compare_shapes(self, frame: int, detections: Detections) -> Array:
        box, boxes, masks = self.predict_box(frame), detections.boxes, detections.box_masks
        area = compute_mask_areas(box, self.shape)
        intersections = area * sample_masks(compute_mask_points(box, self.shape), boxes, masks).mean(-1)
        return np.asarray(intersections / np.maximum(area + compute_mask_areas(boxes, masks) - intersections, 1e-12))

    @override
    def update_shape(self, detections: Detections, index: int, is_truncated: bool, tracking: Tracking) -> None:
        self.visible_box, self.visible_mask = detections.boxes[index], detections.box_masks[index]
        # Contact with a nearer object hides little as long as the visible box is nearly complete.
        extent = float(compute_extents(self.box))
        self._is_truncated = is_truncated and float(compute_extents(self.visible_box)) < 0.9 * extent
        if self.seen_count == 1 or not self._is_truncated:
            self.shape = self.visible_mask
        self._recent_extents.append((self.last_frame, extent))
        while self._recent_extents[0][0] < self.last_frame - tracking.shrink_frames:
            self._recent_extents.popleft()

    @override
    def is_occluded(self, frame: int, occluders: Sequence[Track]) -> bool:
        expected = self.predict_box(frame)
        candidates = [other for other in occluders if isinstance(other, MaskTrack)]
        boxes = np.reshape([other.visible_box for other in candidates], (-1, 4))
        masks = np.array([other.visible_mask for other in candidates], bool).reshape(-1, MASK_SIZE, MASK_SIZE)
        if frame == self.last_frame + 1:
            # An object that was fully visible where another's mask now closes over it was in front of that one.
            earlier_boxes = boxes - np.tile(np.reshape([other.velocity for other in candidates], (-1, 2)), 2)
            coverage = sample_masks(compute_mask_points(self.box, self.shape), earlier_boxes, masks).mean(-1)
            is_behind = (coverage > 0.75) & (not self._is_truncated)
            self._background = [candidates[index] for index in np.flatnonzero(is_behind)]
        is_nearer = find_nearer_boxes(expected[None], boxes)[0]
        is_nearer &= np.array([other not in self._background for other in candidates], bool)
        points = compute_mask_points(expected, self.shape)
        return bool(_find_covered_points(points, boxes[is_nearer], masks[is_nearer]).mean() >= 0.5)

    @override
    def advance(self, frame: int, length: int, others: Sequence[Track], tracking: Tracking) -> bool:
        extent = compute_extents(self.box)
        is_shrinking = 2 * extent <= max(earlier_extent for _, earlier_extent in self._recent_extents)
        if is_shrinking and extent < tracking.min_size:
            self.mark_lost(frame, length)
        else:
            is_active = super().advance(frame, length, others, tracking)
            if not self.is_lost:
                return is_active
        self.has_shrunk = bool(is_shrinking)
        return False


def track_masks(
    detections: Detections, length: int, size: tuple[int, int], tracking: Tracking | None = None
) -> list[MaskTrack]:
    """Track the objects of one video by their instance masks.

    An object that appears abruptly is one that vanishes or shrinks away in the reversed video. The frames that it
    misses there count as missed.

    Args:
        detections: The objects, with image `boxes` in pixels and `box_masks`. Those with an empty mask are dropped.
        length: The number of frames.
        size: The frame size (H, W) in pixels.
        tracking: The thresholds. Defaults to `Tracking()`.

    Returns:
        The tracks, in the order of their first frames.
    """
    if not len(detections):
        return []
    tracking = tracking or Tracking()
    detections = detections[detections.box_masks.any((1, 2))]
    tracks = build_tracks(MaskTrack, detections, length, size, tracking)
    reversed_detections = attrs.evolve(detections, frames=length - 1 - detections.frames)[::-1]
    track_by_row = {row: track for track in tracks for row in track.rows}
    for reversed_track in build_tracks(MaskTrack, reversed_detections, length, size, tracking):
        rows = [len(detections) - 1 - row for row in reversed(reversed_track.rows)]
        # Detections below `start_score` or `min_size` may precede the first row of the forward track.
        first_row = next((row for row in rows if row in track_by_row), None)
        if first_row is not None and (track := track_by_row[first_row]).rows[0] == first_row:
            track.missed_count += reversed_track.trailing_missed_count
            track.has_appeared = reversed_track.is_lost
    return tracks
