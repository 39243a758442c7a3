"""Multi-object tracking of image boxes, for object permanence."""

from collections.abc import Sequence

import attrs
import numpy as np
import scipy

from wmeval_plugins.video.physics.detections import Detections
from wmeval_sdk.arrays import Array

EDGE_MARGIN = 0.01  # the maximum gap between a box and an edge that it touches, as a fraction of the frame
_BORDER_WIDTH = 0.03  # a centre this near the frame's edge counts as outside
_INITIAL_GATE = 0.1  # a small object's maximum step before its velocity is known, as when the camera pans
_GRID = np.stack(np.meshgrid(*2 * [(np.arange(8) + 0.5) / 8]), axis=-1).reshape(-1, 2)
EDGE_DIRECTIONS = np.array([[-1, 0], [0, -1], [1, 0], [0, 1]])  # outwards from the left, top, right and bottom
_MATCH_REWARD = 4.0  # exceeds three costs of at most 1 each, so that any gated match is better than none


@attrs.frozen(kw_only=True)
class Tracking:
    """The thresholds that start, continue and end a track."""

    start_score: float = 0.9
    """The confidence that starts a track."""
    keep_score: float = 0.5
    """The confidence that continues one. The gap between the two is a hysteresis against detector noise."""
    min_size: float = attrs.field(default=0.03, validator=attrs.validators.ge(0))
    """The square root of a box's area fraction, below which an object starts no track and is not missed."""
    max_gap: int = attrs.field(default=5, validator=attrs.validators.ge(0))
    """An object that is missing without occlusion for more frames than this is lost."""
    min_likeness: float = 0.7
    """The cosine similarity to its earlier appearance, below which an object has changed identity."""
    shrink_frames: int = attrs.field(default=10, validator=attrs.validators.ge(0))
    """For masks: an object has shrunk away if its size halves within this many frames, to below `min_size`."""


@attrs.define(eq=False, kw_only=True)
class Track:
    """The state of one object that is tracked by its box."""

    label: str
    first_frame: int
    last_frame: int
    """The frame in which it was last seen."""
    box: Array
    """(4,) Its box in that frame, in fractions of the frame size, including any occluded part."""
    appearance: Array
    velocity: Array = attrs.field(factory=lambda: np.zeros(2))
    seen_count: int = 1
    missed_count: int = 0
    """Frames in which it should have been seen, and was not."""
    trailing_missed_count: int = 0
    """Those of them that follow `last_frame`."""
    rows: list[int] = attrs.field(factory=list)
    """The indices of its detections."""
    is_lost: bool = False
    changed_frame: int | None = None
    """The frame in which its appearance first changed."""
    _occluded_count: int = 0
    _unexplained_count: int = 0

    @property
    def permanence(self) -> float:
        """The fraction of its expected frames in which it was seen."""
        return self.seen_count / (self.seen_count + self.missed_count)

    @property
    def is_preserved(self) -> bool:
        """Whether it was never lost and never changed its appearance."""
        return not self.is_lost and self.changed_frame is None

    @staticmethod
    def analyze_occlusion(detections: Detections) -> tuple[Array, Array]:
        """Return which box edges (N, 4) of one frame are truncated, and which appearances (N,) are unoccluded."""
        return _find_truncated_edges(detections.boxes), _compute_occlusion(detections.boxes, detections.boxes) < 0.25

    def compare_shapes(self, frame: int, detections: Detections) -> Array:
        """Return the similarity (N,) of its shape to each detection's, from 0 to 1. Boxes have no shape."""
        return np.zeros(len(detections))

    def update_shape(self, detections: Detections, index: int, is_truncated: bool, tracking: Tracking) -> None:
        """Store the shape of the matched detection at `index`. Boxes have no shape."""

    def is_occluded(self, frame: int, occluders: Sequence[Track]) -> bool:
        """Return whether `occluders` hide at least half of it at its predicted position."""
        boxes = np.reshape([other.box for other in occluders], (-1, 4))
        return bool(_compute_occlusion(self.predict_box(frame)[None], boxes)[0] >= 0.5)

    def predict_box(self, frame: int) -> Array:
        """Extrapolate its box (4,) to `frame` at constant velocity."""
        return np.asarray(self.box + np.tile(self.velocity * (frame - self.last_frame), 2))

    def update_box(self, frame: int, box: Array) -> None:
        """Update the position and velocity with a matched detection."""
        residual = _compute_centres(box) - _compute_centres(self.predict_box(frame))
        self.velocity = self.velocity + max(1 / self.seen_count, 0.3) * residual / (frame - self.last_frame)
        self.box, self.last_frame, self.seen_count = box, frame, self.seen_count + 1
        self.close_gap()

    def update_appearance(self, frame: int, appearance: Array, min_likeness: float) -> None:
        """Compare an unoccluded appearance with the moving average, which adapts to lighting, and update that."""
        similarity = appearance @ _normalize_vectors(self.appearance)
        if self.changed_frame is None and self.appearance.any() and similarity < min_likeness:
            self.changed_frame = frame
        self.appearance = 0.9 * self.appearance + appearance

    def close_gap(self) -> int:
        """Count and return the missed frames of a gap: none with an occlusion, since detectors miss hidden objects."""
        missed_count = 0 if self._occluded_count else self._unexplained_count
        self.missed_count += missed_count
        self._occluded_count = self._unexplained_count = 0
        return missed_count

    def mark_lost(self, frame: int, length: int) -> None:
        """End the track at `frame`. It is missed until the video ends or it would have left the view."""
        centre = _compute_centres(self.predict_box(frame))
        frames_to_edge = np.where(self.velocity < 0, centre, 1 - centre).clip(0) / (np.abs(self.velocity) + 1e-12)
        self.trailing_missed_count = self._unexplained_count + int(min(*frames_to_edge, length - frame - 1))
        self.missed_count += self.trailing_missed_count
        self.is_lost = True

    def advance(self, frame: int, length: int, others: Sequence[Track], tracking: Tracking) -> bool:
        """Complete a frame whose visible tracks are `others`, and return whether this track stays active."""
        if self.last_frame == frame:
            return True
        expected = self.predict_box(frame)
        centre = _compute_centres(expected)
        if np.abs(centre - 0.5).max() > 0.5 - _BORDER_WIDTH or compute_extents(expected) < tracking.min_size:
            return False
        # An object that first appears as this one vanishes is a replacement, not an occluder.
        occluders = [other for other in others if self._occluded_count or other.first_frame <= self.last_frame]
        if self.is_occluded(frame, occluders):
            self._occluded_count += 1
        else:
            self._unexplained_count += 1
        if self._unexplained_count > tracking.max_gap:
            self.mark_lost(frame, length)
        return not self.is_lost


def _compute_centres(boxes: Array) -> Array:
    return np.asarray((boxes[..., :2] + boxes[..., 2:]) / 2)


def compute_extents(boxes: Array) -> Array:
    """Return the square roots (...) of the areas of boxes (..., 4)."""
    return np.asarray(np.sqrt((boxes[..., 2:] - boxes[..., :2]).prod(-1)) + 1e-9)


def _normalize_vectors(appearances: Array) -> Array:
    return np.asarray(appearances / (np.linalg.norm(appearances, axis=-1, keepdims=True) + 1e-12))


def find_nearer_boxes(boxes: Array, occluders: Array) -> Array:
    """Return whether each occluder (M, 4) may be nearer than each box (N, 4), by a lower bottom edge, as (N, M)."""
    return np.asarray((occluders[:, 3] > boxes[:, 3, None] - EDGE_MARGIN) & (occluders != boxes[:, None]).any(-1))


def _is_occluded(points: Array, boxes: Array, occluders: Array) -> Array:
    """Return whether points (N, P, 2) of boxes (N, 4) lie in a nearer box."""
    is_nearer = find_nearer_boxes(boxes, occluders)
    x, y = points[..., :1], points[..., 1:]
    inside = (x >= occluders[:, 0]) & (y >= occluders[:, 1]) & (x <= occluders[:, 2]) & (y <= occluders[:, 3])
    return np.asarray((inside & is_nearer[:, None]).any(-1))


def _compute_occlusion(boxes: Array, occluders: Array) -> Array:
    """Return the occluded fraction (N,) of each box."""
    points = boxes[:, None, :2] + _GRID * (boxes[:, None, 2:] - boxes[:, None, :2])
    return np.asarray(_is_occluded(points, boxes, occluders).mean(-1))


def _find_truncated_edges(boxes: Array) -> Array:
    """Return whether each box edge (N, 4) is truncated by the frame border or by an occluder."""
    half_sizes = (boxes[:, None, 2:] - boxes[:, None, :2]) / 2
    outer_points = _compute_centres(boxes)[:, None] + EDGE_DIRECTIONS * (half_sizes + EDGE_MARGIN)
    return np.asarray((np.abs(outer_points - 0.5) > 0.5).any(-1) | _is_occluded(outer_points, boxes, boxes))


def _complete_boxes(boxes: Array, is_truncated: Array, expected: Array) -> Array:
    """Return (tracks, N, 4): each box with its truncated edges extended to each track's expected size."""
    low, high = boxes[:, :2], boxes[:, 2:]
    is_low_truncated, is_high_truncated = is_truncated[:, :2], is_truncated[:, 2:]
    expected_low, expected_high = expected[:, None, :2], expected[:, None, 2:]
    size = np.maximum(expected_high - expected_low, high - low)
    extended_low = np.where(is_high_truncated, np.clip(expected_low, high - size, low), high - size)
    start = np.where(is_low_truncated, extended_low, low)
    return np.concatenate([start, np.where(is_high_truncated, start + size, high)], axis=-1)


def _match_detections[T: Track](
    tracks: Sequence[T], frame: int, frame_detections: Detections, appearances: Array, is_truncated: Array
) -> dict[int, tuple[T, Array]]:
    """Match detections to tracks one to one within each class. Map detection index to track and completed box."""
    if not tracks or not len(frame_detections):
        return {}
    expected = np.array([track.predict_box(frame) for track in tracks])
    absence = np.array([[min((frame - track.last_frame - 1) / 10, 1)] for track in tracks])
    boxes, extent = _complete_boxes(frame_detections.boxes, is_truncated, expected), compute_extents(expected)[:, None]
    gate = np.maximum(extent, [[_INITIAL_GATE / track.seen_count] for track in tracks]) * (1 + absence / 2)
    distance = np.linalg.norm(_compute_centres(boxes) - _compute_centres(expected)[:, None], axis=-1) / gate
    growth = np.abs(np.log2(compute_extents(boxes) / extent))
    similarity = _normalize_vectors(np.array([track.appearance for track in tracks])) @ appearances.T
    is_same_class = np.array([[track.label] for track in tracks]) == frame_detections.labels
    is_candidate = is_same_class & (distance <= 1) & (growth <= 1)
    for track, row, candidates in zip(tracks, similarity, is_candidate, strict=True):
        if candidates.any():
            row[candidates] += track.compare_shapes(frame, frame_detections[candidates])
    gain = (_MATCH_REWARD - distance - growth - absence + similarity) * is_candidate
    pairs = zip(*scipy.optimize.linear_sum_assignment(gain, maximize=True), strict=True)
    return {index: (tracks[track], boxes[track, index]) for track, index in pairs if gain[track, index] > 0}


def track_objects(
    detections: Detections, length: int, size: tuple[int, int], tracking: Tracking | None = None
) -> list[Track]:
    """Track the objects of one video by their boxes.

    Args:
        detections: The objects, with image `boxes` in pixels.
        length: The number of frames.
        size: The frame size (H, W) in pixels.
        tracking: The thresholds. Defaults to `Tracking()`.

    Returns:
        The tracks, in the order of their first frames.
    """
    return build_tracks(Track, detections, length, size, tracking or Tracking())


def build_tracks[T: Track](
    track_type: type[T], detections: Detections, length: int, size: tuple[int, int], tracking: Tracking
) -> list[T]:
    """Run the tracker with `track_type`'s rules for shape and occlusion. The other arguments are `track_objects`'."""
    confident_rows = np.flatnonzero(detections.scores >= tracking.keep_score)
    confident = detections[confident_rows]
    confident = attrs.evolve(confident, boxes=confident.boxes.reshape(-1, 4) / np.tile(size[::-1], 2))
    tracks: list[T] = []
    active_tracks: list[T] = []
    for frame in range(length):
        frame_detections, first_row = confident.slice_frames(frame, 1), np.searchsorted(confident.frames, frame)
        boxes, appearances = frame_detections.boxes, _normalize_vectors(frame_detections.appearance)
        extents = compute_extents(boxes)
        is_truncated, is_unoccluded = track_type.analyze_occlusion(frame_detections)
        is_unoccluded &= appearances.any(-1)
        can_start = (frame_detections.scores >= tracking.start_score) & (extents >= tracking.min_size)
        matches = _match_detections(active_tracks, frame, frame_detections, appearances, is_truncated)
        for index, (label, box, appearance) in enumerate(zip(frame_detections.labels, boxes, appearances, strict=True)):
            if index in matches:
                track, box = matches[index]
                track.update_box(frame, box)
            elif can_start[index]:
                track = track_type(
                    label=str(label), first_frame=frame, last_frame=frame, box=box, appearance=np.zeros_like(appearance)
                )
                tracks.append(track)
                active_tracks.append(track)
            else:
                continue
            track.rows.append(int(confident_rows[first_row + index]))
            track.update_shape(frame_detections, index, is_truncated[index].any(), tracking)
            if is_unoccluded[index] and extents[index] > 0.9 * compute_extents(box):
                track.update_appearance(frame, appearance, tracking.min_likeness)
        visible_tracks = [track for track in active_tracks if track.last_frame == frame]
        active_tracks = [track for track in active_tracks if track.advance(frame, length, visible_tracks, tracking)]
    for track in active_tracks:
        track.trailing_missed_count = track.close_gap()
    return tracks
