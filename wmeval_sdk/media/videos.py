"""The `Video` interface, and its implementations for image files and arrays."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, override

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.media.images import Frame, read_image, read_image_size
from wmeval_sdk.media.limits import check_length
from wmeval_sdk.media.prefetching import prefetch
from wmeval_sdk.storage.lazy import Files


class Video:
    """A sequence of frames that are decoded on demand. A subclass implements `__len__` and `decoders`."""

    conditions: Mapping[str, Any] = MappingProxyType({})
    """Those of `actions`, `states` and `prompt` that the data provides, as in `Recording`. Each is read on access."""
    episode_id: str | None = None
    """The id that the cameras of one episode share, or None if the video is an episode by itself."""
    camera: str = ""
    """The camera's name within its episode."""
    tags: Mapping[str, str] = MappingProxyType({})
    """Attributes that the data states, such as `camera` and `task`."""

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def fps(self) -> float | None:
        """The frame rate in frames per second, or None if the format states none."""
        return None

    @property
    def timestamps(self) -> Array | None:
        """The float64 (T,) display times in seconds from the first frame, or None if the format states no rate."""
        return np.arange(len(self)) / self.fps if self.fps else None

    @property
    def source_indices(self) -> Sequence[int]:
        """The index of each frame in the video that this one was sliced or resampled from."""
        return range(len(self))

    @property
    def is_lossy(self) -> bool:
        """Whether the format may store a frame inexactly, as mp4 and JPEG do."""
        return False

    @property
    def variable_rate(self) -> bool:
        """Whether the frames' display durations differ by more than rounding explains."""
        return False

    @property
    def cacheable(self) -> bool:
        """Whether the public fields, with each `Path` by its content, determine every frame."""
        return False

    @property
    def size(self) -> tuple[int, int]:
        """The (H, W) of the first frame."""
        return self.read_frame(0).shape[:2]

    def read_frame(self, index: int) -> Frame:
        """Decode the frame at `index` on the calling thread, as uint8 (H, W, 3) RGB."""
        return next(self.decoders([index]))()

    def decoders(self, indices: Sequence[int], /) -> Iterator[Callable[[], Frame]]:
        """Return a decoding function for each requested frame.

        Args:
            indices: Non-decreasing frame indices.

        Returns:
            Functions without arguments that any thread may call. Each returns a uint8 (H, W, 3) RGB frame.
        """
        raise NotImplementedError

    def frames(self, indices: Sequence[int] | None = None) -> Iterator[Frame]:
        """Decode frames on worker threads, ahead of the consumer.

        Args:
            indices: Non-decreasing frame indices. Defaults to all frames.

        Returns:
            uint8 (H, W, 3) RGB frames, in the order of `indices`.
        """
        return prefetch(self.decoders(range(len(self)) if indices is None else indices))


@attrs.frozen
class ImageSequence(Video):
    """A video with one image file for each frame.

    Attributes:
        paths: The files, in frame order.
    """

    paths: Sequence[Path] = attrs.field(converter=Files)

    cacheable = True

    def __attrs_post_init__(self) -> None:
        check_length(len(self.paths), self.paths and self.paths[0].parent)

    @override
    def __len__(self) -> int:
        return len(self.paths)

    @property
    @override
    def size(self) -> tuple[int, int]:
        return read_image_size(self.paths[0])

    @property
    @override
    def is_lossy(self) -> bool:
        return self.paths[0].suffix.lower() in (".jpg", ".jpeg", ".webp")

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return (functools.partial(read_image, self.paths[index]) for index in indices)


@attrs.frozen(eq=False)
class ArrayVideo(Video):
    """A video in memory.

    Attributes:
        array: uint8 (T, H, W, 3) RGB, or a list of (H, W, 3) frames.
        rate: The frame rate in frames per second, if it is known.
    """

    array: Any
    rate: float | None = None

    cacheable = True

    @override
    def __len__(self) -> int:
        return len(self.array)

    @property
    @override
    def fps(self) -> float | None:
        return self.rate

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return (functools.partial(np.asarray, self.array[index]) for index in indices)
