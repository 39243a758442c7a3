"""Grouping the image files of one directory into clips, and ordering them, by their names."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import attrs

from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.media.images import get_natural_sort_key

_INTEGER = re.compile(r"([0-9]+)")
_DECIMAL = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_FRAME_LABEL = re.compile(r"(?<![a-z])(frame|frm|f|t)[ _=-]?$", re.IGNORECASE)
_SEPARATORS = " _-.="
_MAX_GAP_RATIO = Decimal("1.5")
"""A difference of frame numbers above this multiple of the typical one is a missing frame."""


@attrs.frozen
class FrameGroup:
    """Image files whose names differ only in the frame number."""

    key: str
    """The part of the names that identifies the clip."""
    stream: str
    """The text after the frame number, such as `depth` in `7_depth.png`."""
    paths: Sequence[Path]
    numbers: Sequence[Decimal] = ()
    """The frame number of each path, ascending. Empty if the names contain none."""

    def find_gaps(self) -> list[tuple[Path, Path]]:
        """Return the pairs of neighbouring files between which frames are missing."""
        steps = [later - earlier for earlier, later in itertools.pairwise(self.numbers)]
        if not steps:
            return []
        typical_step = 1 if min(steps) == 1 else statistics.median_low(steps)
        pairs = zip(itertools.pairwise(self.paths), steps, strict=True)
        return [pair for pair, step in pairs if step > _MAX_GAP_RATIO * typical_step]

    def validate(self) -> None:
        """Raise `UserError` if a frame is missing or has two files."""
        directory = self.paths[0].parent
        identities: Sequence[object] = self.numbers or [path.stem for path in self.paths]
        if len(set(identities)) < len(identities):
            raise UserError(f"{directory} has duplicate frames, under two suffixes or numberings. Remove one set.")
        if gaps := self.find_gaps():
            neighbours = first_few((f"{before.name} and {after.name}" for before, after in gaps), 3)
            raise UserError(
                f"Frames are missing from {directory}, between {neighbours}. "
                "Restore them or, if none is missing, number the files consecutively."
            )


def _build_group(key: str, stream: str, frames: list[tuple[Decimal, Path]]) -> FrameGroup:
    numbers, paths = zip(*sorted(frames), strict=True)
    return FrameGroup(key.strip(_SEPARATORS), stream.strip(_SEPARATORS).lower(), paths, numbers)


def _group_template(tokens: dict[Path, list[str]]) -> list[FrameGroup]:
    """Group names that have the same text between their numbers. Odd tokens are the numbers."""
    template = next(iter(tokens.values()))
    columns = range(len(template) - 2, 0, -2)
    varying_columns = [column for column in columns if len({name[column] for name in tokens.values()}) > 1]
    # The frame number is the one with a label, or else the last one that varies within a clip.
    labelled_columns = [column for column in varying_columns if _FRAME_LABEL.search(template[column - 1])]
    for column, is_labelled in [*((c, True) for c in labelled_columns), *((c, False) for c in varying_columns)]:
        frames: dict[str, list[tuple[Decimal, Path]]] = defaultdict(list)
        for path, name in tokens.items():
            key = _FRAME_LABEL.sub("", "".join(name[:column]))
            if is_labelled and column < varying_columns[0]:  # the clip number follows the frame number
                key += "".join(name[column + 1 :]).lstrip(_SEPARATORS)
            frames[key].append((Decimal(name[column]), path))
        if len(frames) < len(tokens):
            return [_build_group(key, "".join(template[column + 1 :: 2]), items) for key, items in frames.items()]
    return [FrameGroup(path.stem, "", [path]) for path in tokens]


def _group_by_pattern(paths: Sequence[Path], number_pattern: re.Pattern[str]) -> list[FrameGroup]:
    tokens = {path: number_pattern.split(path.stem) for path in paths}
    templates: dict[tuple[str, ...], dict[Path, list[str]]] = defaultdict(dict)
    for path, name in tokens.items():
        templates[tuple(text.lower() for text in name[::2])][path] = name
    # A unique leading number orders the frames, whatever follows it: a hash, a time, or `cond` and then `pred`.
    if all(len(name) > 1 for name in tokens.values()) and len({template[0] for template in templates}) == 1:
        frames = [(Decimal(name[1]), path) for path, name in tokens.items()]
        if len({number for number, _ in frames}) == len(frames) > 1:
            return [_build_group(_FRAME_LABEL.sub("", tokens[paths[0]][0]), "", frames)]
    return [group for names in templates.values() for group in _group_template(names)]


def _collect_steps(groups: Sequence[FrameGroup]) -> set[Decimal]:
    return {later - earlier for group in groups for earlier, later in itertools.pairwise(group.numbers)}


def group_frames(paths: Sequence[Path]) -> list[FrameGroup]:
    """Group the image files of one directory into clips, each in frame order.

    Args:
        paths: The files, in natural order.

    Returns:
        The groups in natural order of their keys. A file that belongs to no numbered sequence is a separate group,
        unless no file does: then all form one group.
    """
    groups = _group_by_pattern(paths, _INTEGER)
    if any(re.search(r"[0-9]\.[0-9]", path.stem) for path in paths):
        decimal_groups = _group_by_pattern(paths, _DECIMAL)
        # `0.05` is a time, unless only the reading as CLIP.FRAME counts its frames evenly.
        is_clip_and_frame = _collect_steps(groups) == {1} and len(_collect_steps(decimal_groups)) > 1
        groups = groups if is_clip_and_frame else decimal_groups
    if not any(group.numbers for group in groups):
        return [FrameGroup("", "", paths)]
    return sorted(groups, key=lambda group: get_natural_sort_key(group.key))
