"""IntPhys 2019's development set: `O1/01/1/scene/*.png` with `O1/01/1/status.json`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.forecasting.intuitive_physics.scenes import Pair, SampledVideo, Scene
from wmeval_sdk.media import ImageSequence, Video, open_video, read_image


def _find_first_difference(first: Video, second: Video, indices: Sequence[int]) -> int:
    """Return the first of `indices` at which the frames differ, or the length of the videos."""
    first_paths, second_paths = (cast("ImageSequence", video).paths for video in (first, second))
    for index in indices:
        paths = first_paths[index], second_paths[index]
        if paths[0].read_bytes() != paths[1].read_bytes() and not np.array_equal(
            read_image(paths[0]), read_image(paths[1])
        ):
            return index
    return len(first)


@attrs.frozen(eq=False, kw_only=True)
class IntPhysScene(Scene):
    """Four videos, whose pairs are not stored: video 1 pairs with the one that equals it for longest."""

    @override
    def list_pairs(self, frame_step: int) -> Iterator[Pair]:
        videos = {**self.possible, **self.impossible}
        first, *others = sorted(videos)
        # The published protocol samples 99 // frame_step of the 100 frames.
        indices = range(0, len(videos[first]), frame_step)[: (len(videos[first]) - 1) // frame_step]
        partner = max(others, key=lambda name: _find_first_difference(videos[first], videos[name], indices))
        for names in ([first, partner], [name for name in others if name != partner]):
            if (names[0] in self.possible) == (names[1] in self.possible):
                raise wm.UserError(
                    f"The frames pair {names[0]} with {names[1]}, but their status.json files give one label. "
                    f"Download the scene again, or lower {wm.format_setting('task.frame_step')} from {frame_step}."
                )
            names.sort(key=lambda name: name in self.impossible)
            yield Pair(*(SampledVideo(name, videos[name], indices) for name in names))


def _read_label(path: Path) -> bool:
    try:
        is_possible = json.loads(path.read_bytes())["header"]["is_possible"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise wm.UserError(
            f"Cannot read `header.is_possible` from {path} ({error!r}). Use the labelled set, dev."
        ) from error
    if not isinstance(is_possible, bool):
        raise wm.UserError(f"`header.is_possible` in {path} must be true or false, got {is_possible!r}.")
    return is_possible


def _read_scene(directory: Path) -> IntPhysScene:
    scene_id = f"{directory.parent.name}/{directory.name}"
    videos: dict[bool, dict[str, Video]] = {True: {}, False: {}}
    for number in "1234":
        video = open_video(directory / number / "scene")
        videos[_read_label(directory / number / "status.json")][f"{scene_id}/{number}"] = video
    if len(videos[True]) != 2:
        raise wm.UserError(f"{directory} has {len(videos[True])} possible videos, expected 2 of 4. Download it again.")
    all_videos = [*videos[True].values(), *videos[False].values()]
    lengths = [len(video) if isinstance(video, ImageSequence) else 0 for video in all_videos]
    if len(set(lengths)) > 1 or 0 in lengths:
        raise wm.UserError(
            f"The videos in {directory} have {lengths} images, expected equal counts. Download it again."
        )
    tags = {"property": directory.parent.name}
    return IntPhysScene(scene_id, tags=tags, possible=videos[True], impossible=videos[False])


def read_intphys(root: Path) -> Iterator[Scene]:
    """List the scenes under `root`, which contains `O1`, `O2` and `O3`."""
    with wm.ErrorCollector() as errors:
        for directory in sorted(root.glob("O[0-9]/[0-9]*/")):
            with errors.catch():
                yield _read_scene(directory)
