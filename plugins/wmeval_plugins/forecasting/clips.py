"""The contract of forecasting datasets: clips of frames, with ground truth for some or all of them."""

import functools
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, override

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import ImageSequence, Video, VideoFile, read_mask

VOID = 255
"""The label of a pixel that is not scored."""
INVALID_LABEL = 254
"""The label of a mask value that is neither a class nor void. The task counts these pixels, and makes them void."""
MIN_IGNORE_VALUE = 250
"""Annotation tools store unlabelled pixels as 250 to 255. A lower value that is no class indicates a misread file."""
_SIZE_LOCKS = tuple(threading.RLock() for _ in range(64))
"""Shared between clips, which could not be copied or pickled if each had its own."""


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Clip(wm.Episode):
    """A video to forecast. A subclass with ground truth implements `labels` or `depth`.

    Attributes:
        video: The frames.
        targets: The indices of the frames to score or to train on. By default, every frame that ends a window is
            scored, and every frame of a training clip is trained on.
        numbers: The number in each frame's file name, which names the samples and reveals missing frames.
        unscorable: The reason to skip a target, by frame index.
    """

    video: Video
    targets: Sequence[int] | None = None
    numbers: Sequence[int] | None = None
    unscorable: Mapping[int, str] = attrs.field(factory=dict)

    @property
    def name(self) -> str:
        """The prefix of its samples' ids, which is unique even among the cameras of one episode."""
        return self.id

    @functools.cached_property
    def _conditions(self) -> dict[str, Any]:
        return {}

    def read_condition(self, name: str) -> Any:
        """Return the `actions` (T, A), the `states` (T, S) or the `prompt` of the entire video, or None."""
        if name not in self._conditions:
            self._conditions[name] = self.video.conditions.get(name)
        return self._conditions[name]

    @property
    def size(self) -> Size:
        """The (H, W) of the first frame, to which the others are resized."""
        # Reading it may decode a frame, and the decoding threads all need it at once.
        with _SIZE_LOCKS[hash(self.id) % len(_SIZE_LOCKS)]:
            return self._size

    @functools.cached_property
    def _size(self) -> Size:
        return self.video.size

    @functools.cached_property
    def timestamps(self) -> NDArray[np.float64] | None:
        """(T,) The seconds from the first frame to each frame, or None if the video states no frame rate."""
        return self.video.timestamps

    def identify_source(self) -> Hashable:
        """Return a key of the recording, which a scored clip must not have in common with a training clip, or None."""
        if isinstance(self.video, ImageSequence) and len(self.video):
            return self.video.paths[0].resolve()
        return self.video.path.resolve() if isinstance(self.video, VideoFile) else None

    def labels(self, index: int) -> NDArray[np.uint8]:
        """Read the class labels of one frame.

        Args:
            index: The frame's index in `video`.

        Returns:
            (H, W) Indices into the dataset's `classes()`, `VOID` or `INVALID_LABEL`, with the frame's aspect ratio.
        """
        raise wm.UserError(f"The clip {self.id} has no class labels. Use a labelled dataset, or feature-forecast.")

    def depth(self, index: int) -> NDArray[np.float32]:
        """Read the depth of one frame.

        Args:
            index: The frame's index in `video`.

        Returns:
            (H, W) Metres, or 0 for a pixel that is not scored, with the frame's aspect ratio.
        """
        raise wm.UserError(f"The clip {self.id} has no depth. Use a dataset with depth maps, or feature-forecast.")

    @override
    def validate(self) -> None:
        for index in (self.targets or range(len(self.video)))[-1:]:
            if index not in self.unscorable:
                next(self.video.frames([index]))
                if type(self).depth is not Clip.depth:
                    self.depth(index)
                if type(self).labels is not Clip.labels and (self.labels(index) == INVALID_LABEL).any():
                    raise wm.UserError(
                        f"The labels of frame {index} of {self.id} contain values that are neither a class nor void."
                    )


type ClipSample = wm.Sample[int, Clip]
"""A window of a clip. Its locator is the index of the target frame."""
type FrameReference = tuple[Clip, int]
"""A clip, and the index of one of its frames."""


class ClipDataset(wm.Dataset):
    """A dataset for the forecasting tasks. A labelled one also implements `classes` and `training_clips`."""

    miou_rule: ClassVar[Literal["union", "labelled"]] = "labelled"
    """The default of `miou.rule`: which classes the dataset's benchmark averages."""
    movable: ClassVar[tuple[str, ...]] = ()
    """The default of `miou.movable`: the classes of objects that can move."""

    @override
    def episodes(self) -> Iterable[Clip]:
        raise NotImplementedError

    def training_clips(self) -> Iterable[Clip]:
        """Return the clips that heads are trained on."""
        raise wm.UserError(
            f"The dataset {self.name} has no training set. Pass a trained head with {format_head_setting()}."
        )

    def classes(self) -> tuple[str, ...]:
        """Return the class names, in the order of their indices."""
        raise wm.UserError(f"The dataset {self.name} has no classes. Use a labelled dataset, or feature-forecast.")

    def get_mask_values(self) -> Sequence[int]:
        """Return the value that the dataset's mask files store for each class, which saved label maps use too."""
        return range(len(self.classes()))

    def validate_labels(self, frames: Sequence[FrameReference]) -> None:
        """Check the labels before any network loads.

        Args:
            frames: The clip and the frame index of each mask that the run reads.

        Raises:
            UserError: If a mask is missing, or could be read in several ways.
        """


def format_head_setting() -> str:
    """Return the setting that passes a head file, for a message."""
    return wm.format_setting("head", "FILE")


def require_clip_dataset(dataset: wm.Dataset) -> ClipDataset:
    """Return `dataset`, or raise `UserError` if it is not a `ClipDataset`."""
    if not isinstance(dataset, ClipDataset):
        raise wm.UserError(f"The dataset {dataset.name} has no clips to forecast. Subclass {__name__}.ClipDataset.")
    return dataset


def read_labels(path: Path, classes: Sequence[int], void: Iterable[int]) -> NDArray[np.uint8]:
    """Read a mask file as class indices.

    Args:
        path: A single-channel or palette image.
        classes: The stored value of each class, in the order of the class indices.
        void: The stored values of pixels that are not scored.

    Returns:
        (H, W) Class indices, `VOID`, or `INVALID_LABEL` for any other stored value.
    """
    return decode_labels(read_mask(path), classes, void)


def decode_labels(mask: Array, classes: Sequence[int], void: Iterable[int]) -> NDArray[np.uint8]:
    """Map the integers of `mask` to class indices, `VOID` or `INVALID_LABEL`, as `read_labels` does for a file."""
    lookup_table = np.full(257, INVALID_LABEL, np.uint8)
    lookup_table[list(void)] = VOID
    lookup_table[list(classes)] = range(len(classes))
    return lookup_table.take(mask, mode="clip")


def read_lines(path: Path, remedy: str) -> list[str]:
    """Return the lines of `path` that are neither blank nor a `#` comment. `remedy` ends a read error's message."""
    try:
        lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
        return [line for line in lines if line and not line.startswith("#")]
    except UnicodeDecodeError as error:
        raise wm.UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise wm.UserError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
