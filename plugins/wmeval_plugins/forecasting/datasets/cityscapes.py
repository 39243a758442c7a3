"""Cityscapes: the archives `leftImg8bit_sequence` and `gtFine`, unpacked into one directory."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipDataset, read_labels
from wmeval_sdk.media import ImageSequence

LABEL_IDS = {
    "road": 7, "sidewalk": 8, "building": 11, "wall": 12, "fence": 13, "pole": 17, "traffic light": 19,
    "traffic sign": 20, "vegetation": 21, "terrain": 22, "sky": 23, "person": 24, "rider": 25, "car": 26,
    "truck": 27, "bus": 28, "train": 31, "motorcycle": 32, "bicycle": 33,
}  # fmt: skip
_LABELLED_FRAME_INDEX = 19
_MASK_SUFFIX = "_gtFine_labelIds.png"


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Snippet(Clip):
    """A snippet up to its one labelled frame."""

    mask: Path

    @override
    def identify_source(self) -> Hashable:
        return self.mask.resolve()

    @override
    def labels(self, index: int) -> NDArray[np.uint8]:
        return read_labels(self.mask, list(LABEL_IDS.values()), void=(*range(34), 255))


@attrs.frozen(kw_only=True)
class Cityscapes(ClipDataset):
    """Cityscapes, with one sample for each label file.

    Attributes:
        root: The directory that contains `gtFine` and `leftImg8bit_sequence`.
        split: The split that is scored.
        train_split: The split that heads are trained on.
    """

    root: Path | None = None
    split: str = "val"
    train_split: str = "train"

    model_options = ("train_split",)
    miou_rule = "union"
    movable = tuple(LABEL_IDS)[11:]

    @override
    def classes(self) -> tuple[str, ...]:
        return tuple(LABEL_IDS)

    @override
    def get_mask_values(self) -> Sequence[int]:
        return list(LABEL_IDS.values())

    @override
    def episodes(self) -> Iterator[Clip]:
        return self._list_snippets(self.split, "leftImg8bit_sequence", _LABELLED_FRAME_INDEX)

    @override
    def training_clips(self) -> Iterator[Clip]:
        has_stills = (self.location() / "leftImg8bit" / self.train_split).is_dir()
        return self._list_snippets(self.train_split, "leftImg8bit" if has_stills else "leftImg8bit_sequence", 0)

    def _list_snippets(self, split: str, archive: str, target_index: int) -> Iterator[Clip]:
        mask_directory = self.location() / "gtFine" / split
        masks = sorted(mask_directory.glob(f"[!.]*/[!.]*_[0-9]*_[0-9][0-9][0-9][0-9][0-9][0-9]{_MASK_SUFFIX}"))
        if not masks:
            raise wm.UserError(
                f"{mask_directory} contains no *{_MASK_SUFFIX}. Unpack gtFine_trainvaltest.zip, and pass the directory "
                f"above gtFine/ as {wm.format_setting('data', 'PATH')}."
            )
        with wm.ErrorCollector() as errors:
            for mask in masks:
                # Frame numbers are absolute in some cities, so a snippet is located from its label file.
                name, city = mask.name.removesuffix(_MASK_SUFFIX), mask.parent.name
                sequence, _, target_number = name.rpartition("_")
                numbers = range(int(target_number) - target_index, int(target_number) + 1)
                image_directory = self.location() / archive / split / city
                frames = tuple(image_directory / f"{sequence}_{number:06}_leftImg8bit.png" for number in numbers)
                if missing_frames := [frame for frame in frames if not frame.exists()]:
                    hint = " Forecasting needs the sequences, not the stills of leftImg8bit." if target_index else ""
                    errors.add(f"{missing_frames[0]} is missing. Unpack {archive}_trainvaltest.zip there.{hint}")
                video = ImageSequence(frames)
                yield Snippet(
                    name, tags={"city": city}, video=video, targets=[target_index], numbers=numbers, mask=mask
                )
