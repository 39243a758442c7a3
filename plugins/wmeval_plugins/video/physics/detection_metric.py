"""The base of the physics metrics, which reads each video's objects from a file or a detector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self, override, runtime_checkable

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.dataset import VideoEpisode
from wmeval_plugins.video.physics.box_files import find_box_files, read_boxes
from wmeval_plugins.video.physics.detections import Detections
from wmeval_sdk.media import Video


@runtime_checkable
class DetectorWithClasses(Protocol):
    """A detector whose `labels` are indices."""

    @property
    def classes(self) -> Sequence[str]:
        """The class name of each label."""


@runtime_checkable
class DetectorWithExtra(Protocol):
    """A detector that depends on an optional package."""

    def check_installed(self) -> None:
        """Raise `Unavailable` if the package is missing."""


@runtime_checkable
class FrameLimitedTask(Protocol):
    """A task that may score only the start of each video."""

    @property
    def frames(self) -> int | None:
        """The maximum number of scored frames, or None for all."""


def _get_stored_video(sample: wm.Sample, is_real: bool) -> Video | None:
    """Return the sample's real or saved generated video, as the task sliced and resampled it, if it has one."""
    if is_real:
        return sample.episode.video if isinstance(sample.episode, VideoEpisode) else None
    return sample.locator if isinstance(sample.locator, Video) else None


@attrs.frozen(kw_only=True, slots=False)
class DetectionMetric(wm.Metric):
    """Reads each video's objects from a file, or else from a detector."""

    detector: wm.Extractor | None = attrs.field(default=None, converter=attrs.converters.optional(wm.extractor))
    """An extractor that returns a dict of detections for each frame. Unused if `boxes` is set."""
    boxes: Path | None = None
    """A directory with a box file for each generated video, at the video's relative name, or one such file."""
    reference_boxes: Path | None = None
    """The same for the real videos."""
    frames: int | None = None
    """The task's frame limit. A box file may extend past its video only if this limit truncated the video."""
    # A run's identity includes the content of these files.
    box_files: Mapping[str, list[Path]] = attrs.field(init=False, eq=False, repr=False)
    reference_files: Mapping[str, list[Path]] = attrs.field(init=False, eq=False, repr=False)

    model_options = ("boxes", "box_files")
    unit = "%"

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "box_files", find_box_files(self.boxes))
        object.__setattr__(self, "reference_files", find_box_files(self.reference_boxes))

    @property
    def _detector_need(self) -> wm.Extracted | None:
        return None if self.boxes or not self.detector else wm.Extracted("generated_frames", self.detector)

    @property
    @override
    def needs(self) -> Sequence[str | wm.Extracted]:
        return self._detector_need or "context_frames", "frame_count", "frame_size"

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return ()  # the engine fetches the detector's, if it is among the needs

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> Self:
        for path, files in ((self.boxes, self.box_files), (self.reference_boxes, self.reference_files)):
            if path and not files:
                raise wm.UserError(f"{path} contains no box file (.json, .txt or .npz). Check the path.")
        if self.reference_boxes and not self.boxes:
            raise wm.UserError(f"reference_boxes requires boxes. Add {self._format_option('boxes', 'PATH')}.")
        if not self.boxes and not self.detector:
            raise wm.Unavailable(
                f"{self.name} needs 3D boxes. Pass them with {self._format_option('boxes', 'PATH')}, "
                f"or name a 3D detector with {self._format_option('detector', 'NAME')}."
            )
        if self._detector_need and isinstance(self.detector, DetectorWithExtra):
            self.detector.check_installed()
        return attrs.evolve(self, frames=task.frames if isinstance(task, FrameLimitedTask) else None)

    @override
    def validate_input(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        """Report every box file that is missing or unreadable."""
        with wm.ErrorCollector() as errors:
            for sample in samples:
                if self.boxes and (_get_stored_video(sample, is_real=False) is not None or sample.id in self.box_files):
                    with errors.catch():
                        self._read_file(sample.id, is_real=False)
                if self.reference_boxes and _get_stored_video(sample, is_real=True) is not None:
                    with errors.catch():
                        self._read_file(sample.id, is_real=True)

    def _format_option(self, option: str, value: str) -> str:
        return wm.format_setting(f"{self.name}.{option}", value)

    def _validate_detections(self, detections: Detections, source: object) -> None:
        """Raise `UserError` if `detections` is on another scale than the options assume."""

    def _validate_score_range(self, detections: Detections, source: object, option: str) -> None:
        if len(detections) and not 0 <= detections.scores.min() <= detections.scores.max() <= 1 + 1e-6:
            raise wm.UserError(
                f"{source} has scores from {detections.scores.min():g} to {detections.scores.max():g}, and the default "
                f"threshold assumes 0 to 1. Convert them, or set it with {self._format_option(option, 'SCORE')}."
            )

    def _read_file(self, video: str, is_real: bool) -> tuple[Path, Detections]:
        directory, files = (self.reference_boxes, self.reference_files) if is_real else (self.boxes, self.box_files)
        if len(paths := files.get(video, [])) != 1:
            raise wm.UserError(
                f"{directory} has {len(paths) or 'no'} box files for the video {video}. "
                f"Expected exactly one, named {video}.json, .txt or .npz."
            )
        detections = read_boxes(paths[0])
        self._validate_detections(detections, paths[0])
        return paths[0], detections

    def _read_scored_frames(self, sample: wm.Sample, is_real: bool, start: int, length: int) -> Detections:
        if (self.reference_boxes if is_real else self.boxes) is None:
            return Detections.from_frames([])
        path, detections = self._read_file(sample.id, is_real)
        video = _get_stored_video(sample, is_real)
        indices = range(start, start + length) if video is None else video.source_indices
        last_index = indices[-1] + np.diff(indices).max(initial=1) - 1  # resampling may skip the last frames
        if length != self.frames and detections.frames.max(initial=-1) > last_index:
            raise wm.UserError(
                f"{path} has boxes in frame {detections.frames[-1]}, and the video ends with frame "
                f"{last_index}. Count frames from 0, and use a separate file for each video."
            )
        return detections.select_frames(indices)

    def _iterate_detections(self, batch: wm.Batch) -> Iterator[Detections]:
        for index, (sample, length) in enumerate(zip(batch.samples, batch["frame_count"], strict=True)):
            if self.detector and (need := self._detector_need):
                source = f"The detector {self.detector.name}"
                detections = Detections.from_frames(batch[need][index], source)
                self._validate_detections(detections, source)
                classes = self.detector.classes if isinstance(self.detector, DetectorWithClasses) else ()
                names = {str(label_index): name.lower() for label_index, name in enumerate(classes)}
                yield attrs.evolve(
                    detections, labels=np.array([names.get(label, label) for label in detections.labels], str)
                )
            else:
                yield self._read_scored_frames(sample, batch.part == "reference", batch["context_frames"], length)
