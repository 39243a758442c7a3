"""Aligning the frame rates and frame sizes of two videos."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import override

import attrs
import numpy as np

from wmeval_sdk.errors import UserError
from wmeval_sdk.media.conditions import ConditionedVideo
from wmeval_sdk.media.containers import MIN_GIF_DELAY, VideoFile
from wmeval_sdk.media.images import Frame
from wmeval_sdk.media.limits import check_length
from wmeval_sdk.media.videos import Video

_RATE_TOLERANCE = 0.01
_MACROBLOCK_SIDES = (2, 4, 8, 16)
_LATENT_BLOCK_SIDES = (32, 64)
_MAX_LATENT_BLOCK_CHANGE = 0.08


@attrs.frozen(eq=False)
class ResampledVideo(Video):
    """A selection of another video's frames, at a constant frame rate.

    Attributes:
        video: The source video.
        indices: The non-decreasing index in `video` of each frame.
        rate: The frame rate in frames per second, or None if it is unknown.
    """

    video: Video
    indices: Sequence[int]
    rate: float | None

    @override
    def __len__(self) -> int:
        return len(self.indices)

    @property
    @override
    def fps(self) -> float | None:
        return self.rate

    @property
    @override
    def source_indices(self) -> Sequence[int]:
        source_indices = self.video.source_indices
        return [source_indices[index] for index in self.indices]

    @property
    @override
    def cacheable(self) -> bool:
        return self.video.cacheable

    @property
    @override
    def is_lossy(self) -> bool:
        return self.video.is_lossy

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self.video.size

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return self.video.decoders([self.indices[index] for index in indices])


def _is_gif(video: Video) -> bool:
    video = video.video if isinstance(video, ConditionedVideo) else video
    return isinstance(video, VideoFile) and video.path.suffix.lower() == ".gif" and video.is_gif


def has_frame_rate(video: Video, fps: float) -> bool:
    """Return whether a video states a frame rate, within 1% or the precision of a GIF's delays.

    Args:
        video: Any video. The result is False if it states no rate.
        fps: The expected rate in frames per second.
    """
    if video.fps is None:
        return False
    if _is_gif(video):  # delays are integers, in hundredths of a second
        return abs(100 / video.fps - 100 / fps) < 0.99
    return math.isclose(video.fps, fps, rel_tol=_RATE_TOLERANCE)


def resample_video(video: Video, fps: float, start: int = 0) -> Video:
    """Resample a video to another frame rate, by selecting the frames nearest in time.

    Args:
        video: A video that states its frame rate.
        fps: The new rate in frames per second.
        start: The index of the frame that becomes the first.
    """
    assert video.fps is not None
    step = video.fps / fps
    # 29.97 fps counts as three times 10 fps.
    if step > 1 and math.isclose(step, round(step), rel_tol=_RATE_TOLERANCE):
        step = round(step)
    indices = start + np.floor(np.arange(math.ceil((len(video) - start) / step)) * step + 0.5).astype(int)
    return ResampledVideo(video, tuple(indices[indices < len(video)].tolist()), fps)


def to_constant_rate(video: Video) -> Video:
    """Resample a variable-rate video to its median frame rate, by repeating the frames displayed for longer.

    Args:
        video: Any video. One with a constant rate is returned unchanged.
    """
    if not video.variable_rate or (timestamps := video.timestamps) is None:
        return video
    period = float(np.sort(np.diff(timestamps))[(len(timestamps) - 2) // 2])
    check_length(frame_count := round(timestamps[-1] / period) + 1, video)
    indices = np.searchsorted(timestamps, (np.arange(frame_count) + 0.5) * period) - 1
    return ResampledVideo(video, tuple(indices.tolist()), 1 / period)


def expand_merged_gifs(videos: Mapping[str, Video]) -> dict[str, Video]:
    """Restore the repeated frames of each GIF whose encoder merged every frame with equally many repeats.

    The delays of such a GIF cannot reveal the repeats. It is recognised by having the same duration as another GIF, and
    a frame count that divides the other's.

    Args:
        videos: The videos of one set, by name.

    Returns:
        The same videos by name, with each such GIF resampled.
    """
    names_by_duration: dict[int, list[str]] = defaultdict(list)
    for name, video in videos.items():
        with contextlib.suppress(UserError):  # an unreadable file is reported where it is validated
            if _is_gif(video) and video.fps:
                names_by_duration[round(100 * len(video) / video.fps)].append(name)
    expanded = dict(videos)
    for names in names_by_duration.values():
        longest_video = max((videos[name] for name in names), key=len)
        for name in names:
            repeat_count, remainder = divmod(len(longest_video), len(videos[name]))
            if repeat_count > 1 and not remainder:
                indices = tuple(index // repeat_count for index in range(len(longest_video)))
                expanded[name] = ResampledVideo(videos[name], indices, longest_video.fps)
    return expanded


def expand_still_gif(video: Video, fps: float | None, frame_count: int | None = None) -> Video:
    """Repeat the frame of a single-frame GIF, whose delay is the duration of the entire video.

    Args:
        video: Any video. All but such a GIF are returned unchanged.
        fps: The frame rate that it was saved at, if that is known.
        frame_count: The expected number of frames, used if `fps` is None.
    """
    if not _is_gif(video) or len(video) > 1 or video.fps is None:
        return video
    repeat_count = round(fps / video.fps) if fps else frame_count or 1
    is_plausible = repeat_count > 1 and 100 / (video.fps * repeat_count) >= MIN_GIF_DELAY
    return ResampledVideo(video, (0,) * repeat_count, fps or video.fps * repeat_count) if is_plausible else video


def is_macroblock_rounding(size: tuple[int, int], original_size: tuple[int, int]) -> bool:
    """Return whether a size differs from the original only by rounding both sides to a multiple of a block.

    Video encoders round to a macroblock of up to 16 pixels, and latent models to a block of 32 or 64.

    Args:
        size: The actual (H, W).
        original_size: The (H, W) before any rounding.
    """
    sides = list(zip(size, original_size, strict=True))
    is_small_change = all(abs(side / original - 1) <= _MAX_LATENT_BLOCK_CHANGE for side, original in sides)
    return size != original_size and any(
        all(side % block == 0 and abs(side - original) < block for side, original in sides)
        for block in _MACROBLOCK_SIDES + _LATENT_BLOCK_SIDES * is_small_change
    )
