"""Physical plausibility metrics. Each video is scored separately, and a run's score is their mean."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.physics.collisions import Overlap, overlapping_pairs
from wmeval_plugins.video.physics.detection_metric import DetectionMetric
from wmeval_plugins.video.physics.detections import Detections
from wmeval_plugins.video.physics.mask_tracking import MaskTrack, track_masks
from wmeval_plugins.video.physics.occupancy import CuboidTracking, build_motions, iterate_swept_overlaps, track_cuboids
from wmeval_plugins.video.physics.sam2 import SAM2, Sam2
from wmeval_plugins.video.physics.tracking import Track, Tracking, track_objects
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import box_corners

_DEFAULT_MIN_SCORE = 0.5


def _to_percentages(counts: Sequence[float], totals: Sequence[float]) -> Any:
    percentages = wm.Totals.ratio(100 * np.array(counts), np.array(totals))
    return wm.defined(percentages, where=~np.isnan(percentages))


def _validate_pixel_coordinates(detections: Detections, size: Sequence[int]) -> Detections:
    """Return `detections`, unless its image boxes are normalized or belong to frames of another size."""
    centres = (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2
    # A tracker may extrapolate a few boxes beyond the frame.
    if detections.boxes.max() < 1.5 or (centres > np.array(size[::-1])).any(1).mean() > 0.25:
        raise wm.UserError(
            f"Its boxes reach x={detections.boxes[:, 2].max():g} and y={detections.boxes[:, 3].max():g}, "
            f"and its scored frames are {size[1]} wide and {size[0]} high. Boxes must be in the pixels of those frames."
        )
    return detections


def _build_failure_records(track: Track) -> list[dict[str, Any]]:
    events = ["appeared"] if isinstance(track, MaskTrack) and track.has_appeared else []
    if track.is_lost:
        events.append("shrank" if isinstance(track, MaskTrack) and track.has_shrunk else "vanished")
    elif track.changed_frame is not None:
        events.append("changed")
    elif track.missed_count and not events:
        events.append("flickered")
    frames = {"first_frame": track.first_frame, "last_frame": track.last_frame, "frames_missing": track.missed_count}
    return [{"event": event, "object": track.label, **frames, "changed_at": track.changed_frame} for event in events]


@attrs.frozen(kw_only=True, slots=False)
class ObjectPermanence(DetectionMetric):
    """The percentage of expected frames in which objects are visible, and of objects that retain their identity."""

    detector: wm.Extractor = attrs.field(factory=lambda: wm.extractor("detr"), converter=wm.extractor)
    """An extractor that returns a dict with image `boxes` for each frame. Unused if the option `boxes` is set."""
    tracking: Tracking = attrs.field(factory=Tracking)
    """The tracker's thresholds."""
    tracker: Literal["masks", "boxes"] | None = None
    """What is tracked. Defaults to `masks` for the detector `detr` and for `segmenter=detector`, else to `boxes`."""
    segmenter: Literal["sam2", "detector"] = "sam2"
    """The source of masks: SAM 2.1, prompted by the detector's boxes, or the `box_masks` of the detector or files."""
    segmenter_checkpoint: Path | None = None
    """A directory with SAM 2's config.json and model.safetensors, to use instead of the published ones."""

    better = "higher"
    version = 3
    reason = "no video has an object with a box in the image"

    @property
    def _uses_masks(self) -> bool:
        if self.tracker:
            return self.tracker == "masks"
        has_segmenter_option = self.segmenter == "detector" or self.segmenter_checkpoint is not None
        return has_segmenter_option or (not self.boxes and self.detector.name == "detr")

    @functools.cached_property
    def _sam2(self) -> Sam2 | None:
        if not self._uses_masks or self.segmenter != "sam2":
            return None
        return Sam2(detector=self.detector, min_score=self.tracking.keep_score, checkpoint=self.segmenter_checkpoint)

    @property
    @override
    def _detector_need(self) -> wm.Extracted | None:
        return None if self.boxes else wm.Extracted("generated_frames", self._sam2 or self.detector)

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> Self:
        if self._sam2 and self.boxes:
            raise wm.UserError(
                f"SAM 2 cannot be prompted from box files. Add {self._format_option('tracker', 'boxes')}, or save "
                f"`box_masks` in npz files and add {self._format_option('segmenter', 'detector')}."
            )
        if self._sam2:
            SAM2.check_installed()
        return attrs.evolve(super().configure(dataset, task), tracker="masks" if self._uses_masks else "boxes")

    @override
    def _validate_detections(self, detections: Detections, source: object) -> None:
        if self.tracking.start_score == Tracking().start_score:
            self._validate_score_range(detections, source, "tracking.start_score")
        if self._uses_masks and detections.boxes.size and not detections.box_masks.size:
            raise wm.UserError(
                f"{source} has no `box_masks` (N, 32, 32). Compute them with "
                f"wmeval_plugins.video.physics.masks.crop_masks, or add {self._format_option('tracker', 'boxes')}."
            )

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        track_video = track_masks if self._uses_masks else track_objects
        videos = [
            track_video(_validate_pixel_coordinates(detections, size), length, size, self.tracking)
            if detections.boxes.size
            else []
            for detections, length, size in zip(
                self._iterate_detections(batch), batch["frame_count"], batch["frame_size"], strict=True
            )
        ]
        # A track that starts in the last frame cannot vanish, so it would inflate the score.
        videos = [
            [track for track in tracks if track.first_frame < length - 1 or track.missed_count]
            for tracks, length in zip(videos, batch["frame_count"], strict=True)
        ]
        object_counts = [len(tracks) for tracks in videos]
        records = [[record for track in tracks for record in _build_failure_records(track)] for tracks in videos]
        counts: dict[str, list[float]] = {
            "": [sum(track.permanence for track in tracks) for tracks in videos],
            "identity": [sum(track.is_preserved for track in tracks) for tracks in videos],
        }
        for event in self._counted_events:
            counts[event] = [sum(record["event"] == event for record in video_records) for video_records in records]
        percentages = {key: _to_percentages(values, object_counts) for key, values in counts.items()}
        return percentages | {"objects": object_counts, "records": records}

    @property
    def _counted_events(self) -> tuple[str, ...]:
        return ("appeared", "shrank") if self._uses_masks else ()

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        events = {event: wm.Quantity(totals.mean(event), better="lower") for event in self._counted_events}
        objects = wm.Quantity(totals.sums["objects"], unit="", better="neither", exact=True)
        return {"": totals.mean(""), "identity": totals.mean("identity"), **events, "objects": objects}


def _sketch_cuboids(cuboids: Array, is_colliding: Array) -> list[dict[str, Any]]:
    outlines = box_corners(cuboids[:, [0, 1, 6]], cuboids[:, 3:5]).round(2)
    return [
        {"role": "alert" if is_alert else "agent", "points": outline}
        for is_alert, outline in zip(is_colliding, outlines, strict=True)
    ]


def _iterate_collision_records(detections: Detections, pairs: Array, fractions: Array) -> Iterator[dict[str, Any]]:
    """Yield a record for each run of consecutive frames with a collision, sketched at the largest overlap."""
    frames = detections.frames[pairs[:, 0]]
    for run in np.split(np.arange(len(pairs)), np.flatnonzero(np.diff(frames) > 1) + 1) if len(pairs) else ():
        peak_index = run[fractions[run].argmax()]
        rows = np.arange(*np.searchsorted(detections.frames, frames[peak_index] + np.arange(2)))
        yield {
            "event": "collision",
            "objects": " and ".join(detections.labels[pairs[peak_index]]),
            "first_frame": frames[run[0]],
            "last_frame": frames[run[-1]],
            "overlap": round(fractions[peak_index], 3),
            "sketch": _sketch_cuboids(detections.cuboids[rows], np.isin(rows, pairs[peak_index])),
        }


@attrs.frozen(kw_only=True, slots=False)
class CollisionRate(DetectionMetric):
    """The percentage of frames in which two 3D boxes overlap, among the frames with at least two boxes."""

    overlap: Overlap = "smaller"
    """The divisor of the intersection volume: the `smaller` box's volume, or the union (`iou`)."""
    threshold: float = attrs.field(default=0.3, validator=[attrs.validators.ge(0), attrs.validators.lt(1)])
    """The overlap fraction above which a pair collides."""
    min_score: float = _DEFAULT_MIN_SCORE
    """Boxes with a lower confidence are dropped."""
    excused: tuple[str, ...] = ()
    """Classes that may overlap, each pair as `rider+bicycle`."""
    tracking: CuboidTracking = attrs.field(factory=CuboidTracking)
    """The thresholds of the 3D tracker, which `occupancy` and `pass_throughs` depend on."""

    version = 4
    better = "lower"
    reason = "no frame has two 3D boxes (boxes that overlap in the image show occlusion, not collision)"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if any(pair.count("+") != 1 for pair in self.excused):
            raise ValueError(f"excused must be pairs of classes, such as rider+bicycle, got {self.excused}.")

    @override
    def _validate_detections(self, detections: Detections, source: object) -> None:
        if self.min_score == _DEFAULT_MIN_SCORE:
            self._validate_score_range(detections, source, "min_score")

    def plausible(self, first: Detections, second: Detections) -> Array:
        """Decide which overlapping pairs are not collisions. Override it for a custom rule.

        Args:
            first: The first object of each of P pairs.
            second: The second object of each pair.

        Returns:
            A boolean mask (P,), true where the overlap is allowed.
        """
        allowed = {frozenset(map(str.strip, pair.lower().split("+"))) for pair in self.excused}
        return np.array([frozenset(pair) in allowed for pair in zip(first.labels, second.labels, strict=True)], bool)

    def _find_pass_throughs(self, detections: Detections, collisions: Array) -> tuple[Array, list[dict[str, Any]]]:
        """Find the pairs that collide only between their observations, given the row pairs (P, 2) of `collisions`.

        Returns:
            The frames that end an interval with such a collision, and a record for each run of them.
        """
        motions = build_motions(detections, track_cuboids(detections, self.tracking))
        observed_pairs = set(map(frozenset, collisions.tolist()))
        frames, records = [], []
        latest_records: dict[frozenset[int], dict[str, Any]] = {}
        for pairs, fractions, times in iterate_swept_overlaps(motions, self.overlap):
            first, second = (detections[rows] for rows in motions.rows[pairs.T, 0])
            is_collision = (fractions > self.threshold) & ~self.plausible(first, second)
            for pair, fraction, time in zip(*(array[is_collision] for array in (pairs, fractions, times)), strict=True):
                frame, rows = int(motions.frames[pair[0]]), motions.rows[pair]
                if any(frozenset(end_rows) in observed_pairs for end_rows in rows.T.tolist()):
                    continue
                frames.append(frame)
                track_pair = frozenset(motions.track_ids[pair].tolist())
                record = latest_records.get(track_pair)
                if record is None or record["last_frame"] < frame - 1:
                    objects = " and ".join(detections.labels[rows[:, 0]])
                    record = {"event": "pass_through", "objects": objects, "first_frame": frame - 1, "overlap": -1}
                    records.append(record)
                    latest_records[track_pair] = record
                record["last_frame"] = frame
                if fraction > record["overlap"]:
                    indices = np.arange(*np.searchsorted(motions.frames, [frame, frame + 1]))
                    sketch = _sketch_cuboids(motions.interpolate_cuboids(indices, time), np.isin(indices, pair))
                    record.update(overlap=round(fraction, 3), sketch=sketch)
        return np.unique(np.array(frames, np.int64)), records

    def _measure_video(self, detections: Detections) -> tuple[dict[str, tuple[int, int]], int, list[dict[str, Any]]]:
        """Return the count and the total of each percentage, the number of pass-throughs, and the records."""
        detections = detections[(detections.scores >= self.min_score) & bool(detections.cuboids.size)]
        pairs, fractions = overlapping_pairs(detections, self.overlap)
        is_collision = (fractions > self.threshold) & ~self.plausible(detections[pairs[:, 0]], detections[pairs[:, 1]])
        collisions = pairs[is_collision]
        frames, object_counts = np.unique(detections.frames, return_counts=True)
        scored_frames, collision_frames = frames[object_counts > 1], np.unique(detections.frames[collisions[:, 0]])
        swept_frames, swept_records = self._find_pass_throughs(detections, collisions)
        counts = {
            "": (len(collision_frames), len(scored_frames)),
            "pairs": (len(collisions), int((object_counts * (object_counts - 1)).sum()) // 2),
            "occupancy": (
                len(np.union1d(collision_frames, swept_frames)),
                len(np.union1d(scored_frames, swept_frames)),
            ),
        }
        records = [*_iterate_collision_records(detections, collisions, fractions[is_collision]), *swept_records]
        return counts, len(swept_records), records

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        videos, pass_through_counts, records = zip(
            *map(self._measure_video, self._iterate_detections(batch)), strict=True
        )
        percentages = {
            key: _to_percentages(*zip(*(counts[key] for counts in videos), strict=True)) for key in videos[0]
        }
        return percentages | {
            "pass_throughs": wm.defined(
                np.array(pass_through_counts), where=np.array([counts["occupancy"][1] > 0 for counts in videos])
            ),
            "frames": [counts[""][1] for counts in videos],
            "records": list(records),
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        return {
            "": totals.mean(""),
            "pass_rate": wm.Quantity(100 - totals.mean(""), better="higher"),
            "pairs": totals.mean("pairs"),
            "occupancy": totals.mean("occupancy"),
            "pass_throughs": wm.Quantity(totals.mean("pass_throughs"), unit=""),
            "frames": wm.Quantity(totals.sums["frames"], unit="", better="neither", exact=True),
        }
