"""The scored slice of a video, and the videos of a sample."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.streaming import Side
from wmeval_sdk.geometry import Size, resize
from wmeval_sdk.media import Frame, Video

type Crop = tuple[int, int, int, int]
"""(top, left, height, width) in pixels."""


@attrs.frozen(eq=False)
class VideoSlice(Video):
    """At most `count` frames of a video from `start` on, cropped to `crop` and then stretched to `stretch`."""

    video: Video
    start: int = 0
    count: int | None = None
    stretch: Size | None = None
    crop: Crop | None = None

    def __len__(self) -> int:
        return len(range(self.start, len(self.video))[: self.count])

    @property
    @override
    def fps(self) -> float | None:
        return self.video.fps

    @property
    @override
    def variable_rate(self) -> bool:
        return self.video.variable_rate

    @property
    @override
    def source_indices(self) -> Sequence[int]:
        return self.video.source_indices[self.start :][: self.count]

    @property
    @override
    def cacheable(self) -> bool:
        return self.video.cacheable

    @property
    @override
    def is_lossy(self) -> bool:
        return self.video.is_lossy

    @functools.cached_property
    def _source_size(self) -> Size:
        return self.video.size

    @property
    @override
    def size(self) -> Size:
        self._validate_crop(self._source_size)
        return self.stretch or (self.crop[2:] if self.crop else self._source_size)

    def _validate_crop(self, size: Size) -> None:
        if self.crop and (self.crop[0] + self.crop[2] > size[0] or self.crop[1] + self.crop[3] > size[1]):
            raise wm.UserError(
                f"{wm.format_setting('task.generated_crop', self.crop)} exceeds a frame of {size[0]}x{size[1]}. "
                "TOP,LEFT,HEIGHT,WIDTH must lie within it."
            )

    def _decode_and_transform(self, decode: Callable[[], Frame]) -> Frame:
        frame = decode()
        if self.crop:
            top, left, height, width = self.crop
            self._validate_crop(frame.shape[:2])
            frame = frame[top : top + height, left : left + width]
        return resize(frame, self.stretch) if self.stretch else frame

    @override
    def decoders(self, positions: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        jobs = self.video.decoders([self.start + index for index in positions])
        return (
            (functools.partial(self._decode_and_transform, job) for job in jobs) if self.stretch or self.crop else jobs
        )


def get_videos(sample: wm.Sample) -> dict[Side, VideoSlice]:
    """Return the videos that exist before any model runs. A saved video belongs to the model, not to the episode."""
    sides: dict[Side, VideoSlice | None] = {"generated": sample.locator, "reference": sample.episode.video}
    return {side: video for side, video in sides.items() if video is not None}


def get_readable_videos(sample: wm.Sample) -> dict[Side, VideoSlice]:
    """Return the videos of `sample`, or none if one is unreadable. Validation or scoring reports that error."""
    videos = get_videos(sample)
    try:
        for video in videos.values():
            if len(video):
                _ = video.size
    except wm.UserError:
        return {}
    return videos
