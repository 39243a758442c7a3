"""VSPW, and any labelled videos in its layout: `data/VIDEO/origin/N.jpg` and `data/VIDEO/mask/N.png`."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, cast, override

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import (
    INVALID_LABEL,
    MIN_IGNORE_VALUE,
    VOID,
    Clip,
    ClipDataset,
    FrameReference,
    decode_labels,
    format_head_setting,
    read_lines,
)
from wmeval_sdk.media import ImageSequence, read_mask, visible_files
from wmeval_sdk.storage import Files

_OFFICIAL_VIDEO_NAME = re.compile(r"\d+_[\w-]{11}")
_BACKGROUND_OR_HEADER = re.compile(
    r"[\W\d_]*(back.?ground|bg|void|unlabell?ed|undefined|unknown|ignored?|others?|none|id|class(es)?|labels?|names?)"
    r"([\W_].*)?",
    re.IGNORECASE,
)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class VspwClip(Clip):
    """A video with a mask for every frame."""

    masks: Sequence[Path]
    class_count: int
    first_mask_value: int = 1
    _class_list: Path | None = None
    """The user's `classes.txt`, which must name every mask value. VSPW's official masks contain invalid values."""

    @override
    def labels(self, index: int) -> NDArray[np.uint8]:
        mask = read_mask(self.masks[index])
        values = range(self.first_mask_value, self.first_mask_value + self.class_count)
        labels = decode_labels(mask, values, void=(0, VOID))
        if self._class_list and (value := mask[labels == INVALID_LABEL].min(initial=VOID)) < MIN_IGNORE_VALUE:
            raise wm.UserError(
                f"{self.masks[index]} contains the value {value}, and {self._class_list} names only the values "
                f"{values[0]} to {values[-1]}. List one name for each value, or store {VOID} in pixels to ignore."
            )
        return labels


@attrs.frozen(kw_only=True)
class Vspw(ClipDataset):
    """VSPW, or labelled videos in its layout. Every window of every listed video is a sample.

    Attributes:
        root: The directory that contains the lists and `data`.
        split: The videos of `SPLIT.txt` are scored.
        train_split: Heads are trained on the videos of `TRAIN_SPLIT.txt`.
        first_mask_value: The mask value of the first name in `classes.txt`. The default is 1; it is an error if the
            masks suggest 0.
    """

    root: Path | None = None
    split: str = "val"
    train_split: str = "train"
    first_mask_value: Literal[0, 1] | None = None

    model_options = ("train_split",)

    @override
    def classes(self) -> tuple[str, ...]:
        class_list, official_list = self.location() / "classes.txt", self.location() / "label_num_dic_final.json"
        if official_list.exists() and not class_list.exists():
            try:
                values = {name: int(value) for name, value in json.loads(official_list.read_bytes()).items()}
            except (ValueError, TypeError, AttributeError) as error:
                raise wm.UserError(f"{official_list} does not map names to numbers. Download it again.") from error
            return tuple(sorted((name for name in values if values[name]), key=values.__getitem__))
        names = read_lines(class_list if class_list.exists() else Path(__file__).with_name("vspw_classes.txt"), "")
        if not 0 < len(names) < INVALID_LABEL:
            raise wm.UserError(f"{class_list} names {len(names)} classes. List 1 to {INVALID_LABEL - 1}, one per line.")
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise wm.UserError(f"{class_list} names {wm.first_few(duplicates)} twice. Class names must be unique.")
        return tuple(names)

    @override
    def get_mask_values(self) -> Sequence[int]:
        first_value = 0 if self.first_mask_value == 0 else 1
        return range(first_value, first_value + len(self.classes()))

    @override
    def episodes(self) -> Iterator[VspwClip]:
        return self._list_clips(
            self.split, f"Pass the directory that contains it and data/ as {wm.format_setting('data', 'PATH')}."
        )

    @override
    def training_clips(self) -> Iterator[VspwClip]:
        remedy = f"It lists the videos to train a head on; or pass one with {format_head_setting()}."
        return self._list_clips(self.train_split, remedy)

    @override
    def validate_labels(self, frames: Sequence[FrameReference]) -> None:
        root, vspw_frames = self.location(), cast("Sequence[tuple[VspwClip, int]]", frames)
        clips = list(dict.fromkeys(clip for clip, _ in vspw_frames))
        with wm.ErrorCollector() as errors:
            if missing_masks := [clip.masks[index] for clip, index in vspw_frames if not clip.masks[index].exists()]:
                suffix = f", as are {len(missing_masks) - 1} more masks" if len(missing_masks) > 1 else ""
                errors.add(f"{missing_masks[0]} is missing{suffix}. Restore each, or remove its frame.")
            if (root / "classes.txt").exists():
                for clip, index in dict(vspw_frames).items():
                    if clip.masks[index].exists():
                        with errors.catch():
                            clip.labels(index)
                if self.first_mask_value is None:
                    self._check_first_mask_value(clips)
            elif self.first_mask_value == 0 or not (
                (root / "label_num_dic_final.json").exists()
                or all(_OFFICIAL_VIDEO_NAME.fullmatch(clip.id) for clip in clips)
            ):
                errors.add(
                    f"{root / 'classes.txt'} is missing, and VSPW's 124 classes may not apply to the video "
                    f"{clips[0].id}. Write that file, with the name of mask value n on line n."
                )

    def _list_masks(self, run_clips: Sequence[VspwClip]) -> Iterator[Path]:
        """Yield the existing masks of `run_clips`, then those of the other videos of both splits."""
        visited_ids: set[str] = set()
        for source in (run_clips, self.episodes(), self.training_clips()):
            clips: list[VspwClip] = []
            with contextlib.suppress(wm.UserError):  # a run with a head file needs no valid training list
                clips.extend(clip for clip in source if clip.id not in visited_ids)
            visited_ids.update(clip.id for clip in clips)
            # Alternating between the videos finds a rare class after the fewest reads.
            paths = itertools.chain.from_iterable(itertools.zip_longest(*(clip.masks for clip in clips)))
            yield from (path for path in paths if path and path.exists())

    def _check_first_mask_value(self, clips: Sequence[VspwClip]) -> None:
        """Reject masks that may count from 0. One mask with the last class's one-based value rules that out."""
        names, has_zero = self.classes(), False
        for mask in map(read_mask, self._list_masks(clips)):
            if (mask == len(names)).any():
                return
            has_zero = has_zero or not mask.all()
        is_background = _BACKGROUND_OR_HEADER.fullmatch(names[0])
        if has_zero or is_background:
            evidence = f"it starts with {names[0]!r}" if is_background else "the masks contain 0"
            zero_setting, one_setting = (wm.format_setting("dataset.first_mask_value", value) for value in (0, 1))
            raise wm.UserError(
                f"{self.location() / 'classes.txt'} may count from 0: {evidence}, and no mask contains {len(names)}, "
                f"the value of {names[-1]!r}. Pass {zero_setting} if {names[0]!r} is the value 0, or {one_setting} if "
                "it is 1 and 0 is void. If it is not a class to score, remove its line."
            )

    def _list_clips(self, split: str, remedy: str) -> Iterator[VspwClip]:
        list_path, class_list = self.location() / f"{split}.txt", self.location() / "classes.txt"
        values, listed_names = self.get_mask_values(), dict[Path, str]()
        with wm.ErrorCollector() as errors:
            for name in dict.fromkeys(Path(line).as_posix() for line in read_lines(list_path, remedy)):
                directory = self.location() / "data" / name
                if missing := [path for path in (directory / "origin", directory / "mask") if not path.is_dir()]:
                    errors.add(f"{list_path} lists {name!r}, but {missing[0]} is missing. Restore or unlist it.")
                    continue
                if (first_name := listed_names.setdefault((directory / "origin").resolve(), name)) != name:
                    errors.add(f"{list_path} lists {first_name!r} and {name!r}, which link to one video. Unlist one.")
                frames = visible_files(directory / "origin")
                if len({frame.stem for frame in frames}) < len(frames):
                    errors.add(f"{directory / 'origin'} contains frames in two formats. Use one format.")
                masks = {path.stem: path for path in visible_files(directory / "mask", {".png"})}
                yield VspwClip(
                    name,
                    video=ImageSequence(frames),
                    numbers=[int(frame.stem) for frame in frames]
                    if all(frame.stem.isdecimal() for frame in frames)
                    else None,
                    masks=Files(masks.get(frame.stem) or directory / "mask" / f"{frame.stem}.png" for frame in frames),
                    class_count=len(values),
                    first_mask_value=values[0],
                    class_list=class_list if class_list.exists() else None,
                )
