"""Selects the frames of real and saved videos that cover a commanded path."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.action_dataset import ClipSample, CommandedClip, is_readable
from wmeval_plugins.driving.perception.camera import Resize
from wmeval_sdk.media import Frame, SavedVideos, Video, expand_merged_gifs
from wmeval_sdk.storage import digest


@attrs.frozen(eq=False)
class FrameSequence:
    """The frames of `video` at `indices`, 1 / `fps` seconds apart."""

    video: Video
    indices: Sequence[int]
    fps: float
    starts_at_time_zero: bool = True
    """If false, the first frame is one step after time 0."""

    def decode(self) -> Iterator[Frame]:
        """Decode the frames lazily."""
        return self.video.frames(self.indices)


def count_path_steps(clip: CommandedClip, fps: float) -> int:
    """Return the number of frames after time 0 that cover the path, whose times may have been rounded up."""
    return max(math.ceil(float(clip.times[-1]) * fps - 0.25), 1)


def select_reference_frames(clip: CommandedClip) -> FrameSequence | None:
    """Return the real frames that cover the path, or None if the real video is missing or too short."""
    last_index = clip.start + count_path_steps(clip, clip.fps)
    if clip.video is None or last_index >= len(clip.video):
        return None
    return FrameSequence(clip.video, range(clip.start, last_index + 1), clip.fps)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class SavedDrives(SavedVideos):
    """Saved generated videos, named by clip id. The fields are the options of `ActionFollowing`."""

    _context_frames: int
    _fps: float | None
    _resized: Resize | None
    _horizon: float | None
    _videos: dict[str, Video] = attrs.field(init=False, factory=dict)

    def load_listing(self, clip_ids: Collection[str]) -> None:
        """List the saved videos. `clip_ids` distinguish them from previews and conditioning images."""
        self._videos.clear()
        self._videos.update(expand_merged_gifs(self.find(clip_ids)))

    def select_frames(self, clip: CommandedClip) -> FrameSequence:
        """Return the frames of the clip's saved video, from the last context frame to the end of the path."""
        context_count, fps = self._context_frames, self._fps or clip.fps
        indices = range(max(context_count - 1, 0), max(context_count + count_path_steps(clip, fps), 2))
        return FrameSequence(self._videos[clip.id], indices, fps, starts_at_time_zero=context_count > 0)

    def _find_problems(self, clip: CommandedClip, allows_extra_frames: bool) -> Iterator[str]:
        """Yield each problem of a clip's video, as text that follows its name."""
        sequence, setting = self.select_frames(clip), wm.format_setting
        video, required_count, duration = sequence.video, sequence.indices[-1] + 1, float(clip.times[-1])
        if self._resized is None and not clip.camera.matches_aspect_ratio(video.size):
            size, camera_size = ("{}x{}".format(*size) for size in (video.size, clip.camera.size))
            yield (
                f"is {size}, whose aspect ratio differs from its camera's {camera_size}. "
                f"State how it was resized with {setting('task.resized', 'stretch')}, or crop or letterbox."
            )
        lengths = (
            f"has {len(video)} frames, and its path of {duration:g} s at {sequence.fps:g} fps takes {required_count}, "
            f"with {self._context_frames} of context."
        )
        has_other_rate = video.fps and not math.isclose(video.fps, clip.fps, rel_tol=0.01)
        if self._fps is None and (video.variable_rate or has_other_rate):
            rate = "a variable rate" if video.variable_rate else f"{video.fps:g} fps"
            yield (
                f"is stored at {rate}, and the clip has {clip.fps:g} fps. The rate scales every speed, so set the "
                f"one that the model generates at with {setting('task.fps', 'RATE')}."
            )
        elif len(video) < required_count:
            yield (
                f"{lengths} Check that paths.csv is in seconds, or use {setting('task.horizon', 'SECONDS')}, "
                f"{setting('task.fps', 'RATE')} or {setting('task.context_frames', 'N')}."
            )
        elif len(video) > required_count and not allows_extra_frames:
            yield (
                f"{lengths} If the extra frames come first, use {setting('task.context_frames', 'N')}; if they come "
                f"last, {setting('task.horizon', 'SECONDS')}; if the rate is higher, {setting('task.fps', 'RATE')}."
            )

    @override
    def validate(self, task: wm.Task, samples: Sequence[ClipSample]) -> None:
        with wm.ErrorCollector() as errors:
            if missing_ids := [sample.id for sample in samples if sample.id not in self._videos]:
                errors.add(
                    f"The predictions have no video named {wm.first_few(missing_ids)}, "
                    f"only {wm.first_few(self._videos)}. Add or rename them."
                )
            videos = self._videos
            clips = [sample.locator for sample in samples if sample.id in videos and is_readable(videos[sample.id])]
            # A fixed-length model exceeds the shorter paths, so one exact fit confirms the layout of all videos.
            has_exact_fit = any(
                len(sequence.video) == sequence.indices[-1] + 1 for sequence in map(self.select_frames, clips)
            )
            allows_extra_frames = has_exact_fit or self._horizon is not None or self._context_frames != 1
            for clip in clips:
                for problem in self._find_problems(clip, allows_extra_frames):
                    errors.add(f"The generated video {clip.id} {problem}")

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[ClipSample]) -> str:
        return digest([self._videos[sample.id] for sample in samples])[:16]
