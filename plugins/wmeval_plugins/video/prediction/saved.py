"""Futures that a model generated elsewhere."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.content_checks import find_content_errors
from wmeval_plugins.video.prediction.clips import ClipSample, DecodedClip
from wmeval_plugins.video.prediction.futures import Future
from wmeval_plugins.video.streaming import Side
from wmeval_plugins.video.video_slices import VideoSlice
from wmeval_sdk import media
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import Frame, Video
from wmeval_sdk.storage import digest

COUNTERFACTUAL_DIRECTORY = "counterfactual"
_ASPECT_TOLERANCE = 0.02


def list_future_names(sample_id: str, sample_count: int, *, is_counterfactual: bool = False) -> list[str]:
    """Return the names under which the futures of a sample are saved."""
    name = f"{COUNTERFACTUAL_DIRECTORY}/{sample_id}" if is_counterfactual else sample_id
    return [name] if sample_count == 1 else [f"{name}/{index}" for index in range(sample_count)]


def _is_resized(size: Size, original: Size) -> bool:
    has_same_aspect = math.isclose(size[0] * original[1], size[1] * original[0], rel_tol=_ASPECT_TOLERANCE)
    return has_same_aspect or media.is_macroblock_rounding(size, original)


def _describe_length(name: str, length: int, frame_count: int, context_count: int | None) -> str:
    description = f"The prediction {name} has {length} frames, and the task scores {frame_count}"
    if length < frame_count + (context_count or 0):
        remedy = wm.format_setting("task.frames", max(length - (context_count or 0), 1))
        return f"{description} after {context_count or 0} of context. Generate them all, or use {remedy}."
    with_context, without_context = (
        wm.format_setting("task.generated_context_frames", count) for count in (length - frame_count, 0)
    )
    return f"{description}. If it begins with its context, use {with_context}. To drop its end, use {without_context}."


@attrs.frozen(kw_only=True, eq=False)
class SavedFutures(media.SavedVideos):
    """One video for each future of each clip, named by `list_future_names`.

    Args:
        options: The options of the task.
    """

    _options: Mapping[str, Any]

    def _list_names(self, sample: ClipSample, *, is_counterfactual: bool = False) -> list[str]:
        return list_future_names(sample.id, self._options["sample_count"], is_counterfactual=is_counterfactual)

    def index_videos(self, samples: Sequence[ClipSample]) -> dict[str, Video]:
        """List the videos by name."""
        names = {
            name for s in samples for flag in (False, True) for name in self._list_names(s, is_counterfactual=flag)
        }
        return media.expand_merged_gifs(self.find(names))

    def _slice_video(self, video: Video, size: Size | None = None) -> VideoSlice:
        return VideoSlice(video, self._options["generated_context_frames"] or 0, self._options["frames"], size)

    def _describe_missing(self, missing: Sequence[str], videos: Mapping[str, Video]) -> str:
        future_count = sum(name.rpartition("/")[0] == missing[0] for name in videos)
        remedy = "Name them as the manifest of `wmeval export` does, with the same task options."
        if future_count > 1:
            remedy = (
                f"To score {future_count} futures each, use {wm.format_setting('task.sample_count', future_count)}."
            )
        elif missing[0].startswith(COUNTERFACTUAL_DIRECTORY):
            remedy = "delta_psnr needs a second video from the exported `counterfactual_actions`, with the same seed."
        return f"There is no prediction named {wm.first_few(missing, 3)}; found {wm.first_few(videos, 3)}. {remedy}"

    def find_errors(self, samples: Sequence[ClipSample], *, has_counterfactual: bool) -> list[str]:
        """Return a message for each kind of problem: missing, unreadable, or of another length, shape or scale."""
        videos, frame_count, size = self.index_videos(samples), self._options["frames"], self._options["size"]
        context_count = self._options["generated_context_frames"]
        missing, lengths, sizes, unreadable = [], [], [], []
        pairs: dict[str, dict[Side, VideoSlice]] = {}
        for sample in samples:
            clip = sample.locator
            for name in (
                self._list_names(sample) + self._list_names(sample, is_counterfactual=True) * has_counterfactual
            ):
                if (video := videos.get(name)) is None:
                    missing.append(name)
                    continue
                try:
                    length, actual_size = len(video), video.size
                except wm.UserError as error:
                    unreadable.append(str(error))
                    continue
                if length < frame_count + (context_count or 0) or (length > frame_count and context_count is None):
                    lengths.append(_describe_length(name, length, frame_count, context_count))
                elif not (size and _is_resized(actual_size, size)) and not _is_resized(actual_size, clip.video.size):
                    sizes.append(
                        f"The prediction {name} has the size {actual_size} and the real frames {clip.video.size}: "
                        "their aspect ratios differ. Remove any padding or other panel. If the model stretches its "
                        f"input, use {wm.format_setting('task.size', actual_size)}."
                    )
                elif len(pairs) < 16:
                    real = VideoSlice(clip.video, clip.future[0], frame_count)
                    pairs[name] = {"generated": self._slice_video(video), "reference": real}
        return [
            *([self._describe_missing(missing, videos)] if missing else ()),
            *unreadable,
            *(f"{group[0]} {len(group)} predictions are affected." for group in (lengths, sizes) if group),
            *find_content_errors(pairs, 0, is_context_confirmed=True),
        ]

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        return digest(self.index_videos(samples))[:16]

    def read_futures(
        self, videos: Mapping[str, Video], clips: Iterable[DecodedClip], *, has_counterfactual: bool
    ) -> Iterator[Future]:
        """Yield the futures of each of `clips` from `videos`, which `index_videos` returned."""

        def read_frames(name: str, size: Size) -> list[Frame]:
            return list(self._slice_video(videos[name], size).frames())

        for clip in clips:
            names = self._list_names(clip.sample), self._list_names(clip.sample, is_counterfactual=True)
            for name, counterfactual_name in zip(*names, strict=True):
                counterfactual = read_frames(counterfactual_name, clip.size) if has_counterfactual else None
                yield Future(clip, read_frames(name, clip.size), counterfactual)
