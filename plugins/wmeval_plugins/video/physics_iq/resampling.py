"""The benchmark's frame rate conversion."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np

from wmeval_plugins.video.physics_iq.dataset import SOURCE_FPS
from wmeval_sdk.media import Frame, Video, VideoFile


def _blend_frames(earlier: Frame, later: Frame, weight: float) -> Frame:
    # The cast truncates, so any other formula or precision changes some levels.
    blended = earlier * np.float32(1 - weight)
    blended += later * np.float32(weight)
    return blended.astype(np.uint8)


@attrs.frozen
class BlendedVideo(Video):
    """A video interpolated linearly to `frame_count` frames, with the same first and last frame."""

    source: Video
    frame_count: int

    @override
    def __len__(self) -> int:
        return self.frame_count

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self.source.size

    @override
    def decoders(self, indices: Sequence[int], /) -> Iterator[Callable[[], Frame]]:
        last_index = len(self.source) - 1
        positions = [index * last_index / max(self.frame_count - 1, 1) for index in indices]
        neighbors = [(int(position), min(int(position) + 1, last_index)) for position in positions]
        source_indices = sorted(set(itertools.chain.from_iterable(neighbors)))
        decoders = zip(source_indices, self.source.decoders(source_indices), strict=True)
        frames: dict[int, Frame] = {}
        for position, (earlier, later) in zip(positions, neighbors, strict=True):
            frames = {index: frame for index, frame in frames.items() if index >= earlier}
            while later not in frames:
                index, decode = next(decoders)
                frames[index] = decode()
            yield functools.partial(_blend_frames, frames[earlier], frames[later], position - earlier)


def open_at_rate(paths: Mapping[float, Path], fps: float, duration: int) -> Video | None:
    """Open a video of `duration` seconds at `fps`, resampling it if needed. Return None if `paths` has no source."""
    if fps in paths:
        return VideoFile(paths[fps])
    if SOURCE_FPS in paths:
        return BlendedVideo(VideoFile(paths[SOURCE_FPS]), max(int(duration * fps + 1e-6), 1))
    return None
