"""The synthetic street, as a dataset with exact labels and depth."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import override

import attrs
import numpy as np
from numpy.typing import NDArray

from wmeval_plugins.forecasting.clips import Clip, ClipDataset
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import Frame, Video
from wmeval_sdk.synthetic import CLASSES, Camera, Drive


@attrs.frozen
class _RenderedVideo(Video):
    drive: Drive
    frame_count: int

    @override
    def __len__(self) -> int:
        return self.frame_count

    @property
    @override
    def size(self) -> Size:
        return self.drive.camera.size

    def _render_frame(self, index: int) -> Frame:
        return self.drive.view(index).frame

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return (functools.partial(self._render_frame, index) for index in indices)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class _StreetClip(Clip):
    drive: Drive

    @override
    def labels(self, index: int) -> NDArray[np.uint8]:
        return self.drive.view(index).labels

    @override
    def depth(self, index: int) -> NDArray[np.float32]:
        return np.nan_to_num(self.drive.view(index).depth, posinf=0).astype(np.float32)


@attrs.frozen(kw_only=True)
class Street(ClipDataset):
    """Synthetic drives, each with different buildings and traffic.

    Attributes:
        drives: The number of scored drives.
        samples_per_drive: The number of consecutive target frames at the end of each.
        training_drives: The number of drives that heads are trained on.
        size: The (H, W) of the frames.
    """

    drives: int = 10
    samples_per_drive: int = 1
    training_drives: int = 16
    size: tuple[int, int] = (112, 224)

    movable = ("car",)

    @override
    def classes(self) -> tuple[str, ...]:
        return CLASSES

    def _build_clip(self, seed: int, targets: range) -> Clip:
        drive = Drive(seed, Camera(self.size, focal=0.58 * self.size[1]))
        return _StreetClip(f"drive-{seed}", video=_RenderedVideo(drive, targets.stop), targets=targets, drive=drive)

    @override
    def episodes(self) -> Iterator[Clip]:
        return (self._build_clip(seed, range(19, 19 + self.samples_per_drive)) for seed in range(self.drives))

    @override
    def training_clips(self) -> Iterator[Clip]:
        return (self._build_clip(1_000_000 + seed, range(4, 25, 20)) for seed in range(self.training_drives))
