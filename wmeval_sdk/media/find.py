"""Finding the videos under a directory, or in Python objects."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.arrays import to_numpy
from wmeval_sdk.errors import ErrorCollector, UserError, first_few
from wmeval_sdk.media.array_files import ARRAY_SUFFIXES
from wmeval_sdk.media.arrays import find_frame_arrays, read_dataset_item, split_videos, stack_frames
from wmeval_sdk.media.condition_files import SideFiles
from wmeval_sdk.media.conditions import attach_conditions
from wmeval_sdk.media.containers import VIDEO_SUFFIXES, VideoFile
from wmeval_sdk.media.directories import NO_FRAMES_REASON, DirectoryScanner, join_names
from wmeval_sdk.media.frame_names import FrameGroup
from wmeval_sdk.media.layout import ArrayLayout
from wmeval_sdk.media.lerobot import Selection, find_lerobot_root, read_lerobot, reject_shared_file
from wmeval_sdk.media.side_files import SideFileIndex, find_array_members
from wmeval_sdk.media.videos import ImageSequence, Video
from wmeval_sdk.storage.lazy import Deferred

INFERRED_LAYOUT = ArrayLayout()
_log = logging.getLogger("wmeval")

type _NamedVideos = Iterator[tuple[str, Video, object]]
"""The name, the video and its location for messages."""


@attrs.frozen(eq=False)
class VideoListing:
    """The result of `list_videos`.

    Attributes:
        videos: The videos by name.
        ignored: The paths that were not read, by reason.
    """

    videos: dict[str, Video]
    ignored: Mapping[str, Sequence[Path]] = attrs.field(factory=dict)

    def describe_ignored(self) -> dict[str, int]:
        """Return a warning for each kind of ignored file, with the number of files."""
        return {
            f"{reason}, which were ignored ({first_few((Path(*path.parts[-3:]) for path in paths), 3)})": len(paths)
            for reason, paths in self.ignored.items()
            if paths
        }

    def log_ignored(self) -> None:
        """Log the warnings of `describe_ignored`."""
        for text, count in self.describe_ignored().items():
            _log.warning("%s: %d", text, count)


@attrs.frozen
class _VideoFinder:
    layout: ArrayLayout
    errors: ErrorCollector
    scanner: DirectoryScanner
    selection: Selection
    side_file_index: SideFileIndex | None
    used_paths: set[Path] = attrs.field(factory=set)
    """The side files that belong to a video."""

    def find_side_files(self, path: Path, video_directory: Path | None = None) -> dict[str, SideFiles]:
        if self.side_file_index is None:
            return {}
        files = self.side_file_index.find_files(path.absolute(), video_directory and video_directory.absolute())
        self.used_paths.update(path for item in files.values() for path in item.paths)
        return files

    def find_in_array(self, source: Any, name: str, label: object) -> _NamedVideos:
        for index, video in split_videos(source, self.layout, label).items():
            yield join_names(name, index), video, label

    def find_in_file(self, path: Path, name: str, video_directory: Path | None = None) -> _NamedVideos:
        side_files = self.find_side_files(path.with_suffix(""), video_directory)
        if path.suffix.lower() not in ARRAY_SUFFIXES:
            reject_shared_file(path)
            yield name, attach_conditions(VideoFile(path), side_files, str(path)), path
            return
        if not (files := find_frame_arrays(path, self.layout)):
            self.scanner.ignored[NO_FRAMES_REASON].append(path)
        for member, file in files.items():
            for index, video in split_videos(file, self.layout, file).items():
                sources: dict[str, Any] = {} if index or member else side_files
                if self.side_file_index is not None and not member:
                    sources = find_array_members(file, int(index) if index else None) | sources
                yield join_names(name, member, index), attach_conditions(video, sources, str(file)), file

    def find_in_frames(self, frames: FrameGroup, name: str, location: Path, is_alone: bool) -> _NamedVideos:
        frames.validate()
        directory = frames.paths[0].parent
        side_files = self.find_side_files(*((directory, directory) if is_alone else (directory / frames.key,)))
        yield name, attach_conditions(ImageSequence(frames.paths), side_files, str(location)), location

    def find_in_lerobot(self, root: Path, path: Path, name: str) -> _NamedVideos:
        videos, depth_cameras = read_lerobot(root, path, self.selection, name)
        if videos:
            self.scanner.ignored["depth cameras"] += [Path(camera) for camera in depth_cameras]
        for video in videos:
            yield join_names(video.episode_id, video.camera), video, root

    def find_in_path(self, path: Path, name: str) -> _NamedVideos:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        if (root := find_lerobot_root(path)) and (videos := list(self.find_in_lerobot(root, path, name))):
            yield from videos
            return
        if not path.is_dir():
            yield from self.find_in_file(path, name)
            return
        candidates = self.scanner.scan(path)
        video_counts = Counter(candidate.paths[0].parent for candidate in candidates)
        for candidate in candidates:
            location, directory = candidate.location, candidate.paths[0].parent
            is_alone, full_name = video_counts[directory] == 1, join_names(name, candidate.name)
            with self.errors.catch():
                if candidate.frames is not None:
                    yield from self.find_in_frames(candidate.frames, full_name, location, is_alone)
                elif location.is_dir():
                    yield from self.find_in_lerobot(location, location, full_name)
                else:
                    yield from self.find_in_file(location, full_name, directory if is_alone else None)

    def find_in_dataset(self, dataset: Any, name: str) -> _NamedVideos:
        """Read a map-style dataset by its length: iterating would not end, unless it raises `IndexError`."""
        for index in range(len(dataset)):
            item = Deferred(functools.partial(read_dataset_item, dataset, index))
            yield from self.find_in_array(item, join_names(name, index), f"item {index} of {type(dataset).__name__}")

    def find(self, source: Any, name: str) -> _NamedVideos:
        if isinstance(source, list | tuple) and (frames := stack_frames(source)) is not None:
            source = frames
        if isinstance(source, Video):
            yield name, source, name
        elif isinstance(source, str | os.PathLike):
            yield from self.find_in_path(Path(source).expanduser(), name)
        elif isinstance(source, Mapping | list | tuple):
            for key, item in source.items() if isinstance(source, Mapping) else enumerate(source):
                with self.errors.catch():
                    yield from self.find(item, join_names(name, key))
        elif hasattr(source, "__array__"):
            yield from self.find_in_array(to_numpy(source), name, f"the array {name}".strip())
        elif hasattr(source, "__len__") and hasattr(source, "__getitem__"):
            yield from self.find_in_dataset(source, name)
        else:
            raise UserError(
                f"Cannot read videos from a {type(source).__name__}. Pass a path, an array, a tensor, a list or a dict "
                "of them, or a dataset with __len__ and __getitem__."
            )


def list_videos(
    root: Any,
    layout: ArrayLayout = INFERRED_LAYOUT,
    *,
    expected_names: Collection[str] = (),
    is_image_set: bool = False,
    side_files: bool = False,
) -> VideoListing:
    """List the videos at or under `root`, by their relative names without the suffix. No frame is decoded.

    A LeRobot dataset gives a video named `episode_000000/CAMERA` for each episode and camera, with its `conditions`.

    Args:
        root: A path; an array or tensor of one video or several; a list of frames; a map-style dataset; or a list or
            dict of any of these.
        layout: How to read arrays.
        expected_names: The names on the other side of a comparison. They distinguish a video from a preview or a
            conditioning image beside it.
        is_image_set: Whether each image file is a video of one frame.
        side_files: Whether to attach the actions, states and prompt beside each video as its `conditions`.

    Returns:
        The videos and the ignored files.

    Raises:
        UserError: With every file that is unreadable, missing or ambiguous.
    """
    return list_selected_videos(
        root, layout, Selection(), expected_names=expected_names, is_image_set=is_image_set, side_files=side_files
    )


def list_selected_videos(
    root: Any,
    layout: ArrayLayout,
    selection: Selection,
    *,
    expected_names: Collection[str] = (),
    is_image_set: bool = False,
    side_files: bool = False,
) -> VideoListing:
    """Implement `list_videos`, for the `selection` of each LeRobot dataset."""
    path = Path(root).expanduser().resolve() if isinstance(root, str | os.PathLike) else None
    videos: dict[str, Video] = {}
    locations: dict[str, object] = {}
    with ErrorCollector() as errors:
        scanner = DirectoryScanner(expected_names, errors, is_image_set=is_image_set)
        side_file_index = SideFileIndex() if side_files and not is_image_set else None
        finder = _VideoFinder(layout, errors, scanner, selection, side_file_index)
        for name, video, location in finder.find(root, ""):
            name = name or ("0" if path is None else path.name if path.is_dir() else Path(root).stem)
            if name in videos:
                errors.add(f"{locations[name]} and {location} would both be the video '{name}'. Rename or remove one.")
            videos[name], locations[name] = video, location
        if selection != Selection() and not all(video.camera for video in videos.values()):
            errors.add(
                f"{path or 'The collection'} has videos that are not in a LeRobot dataset (with meta/info.json), so "
                "cameras, a split or feature keys cannot be selected. Check the path, or remove those options."
            )
    ignored_paths = {
        reason: [path for path in paths if path.absolute() not in finder.used_paths]
        for reason, paths in scanner.ignored.items()
    }
    listing = VideoListing(videos, {reason: paths for reason, paths in ignored_paths.items() if paths})
    if not videos:
        suffixes = ", ".join(sorted(VIDEO_SUFFIXES | ARRAY_SUFFIXES))
        ignored = "".join(f" It contains {text}." for text in listing.describe_ignored())
        raise UserError(
            f"{path or 'The collection'} contains no video ({suffixes}) and no directory of frames.{ignored} "
            "Check the path and the format."
        )
    return listing


def find_videos(
    root: Any, layout: ArrayLayout = INFERRED_LAYOUT, *, expected_names: Collection[str] = (), side_files: bool = False
) -> dict[str, Video]:
    """Find the videos at or under `root`, and log a warning for ignored files. No frame is decoded.

    Args:
        root: A path; an array or tensor of one video or several; a list of frames; a map-style dataset; or a list or
            dict of any of these.
        layout: How to read arrays.
        expected_names: The names on the other side of a comparison; see `list_videos`.
        side_files: Whether to attach the actions, states and prompt beside each video as its `conditions`.

    Returns:
        The videos by their relative names without the suffix.

    Raises:
        UserError: With every file that is unreadable, missing or ambiguous.
    """
    listing = list_videos(root, layout, expected_names=expected_names, side_files=side_files)
    listing.log_ignored()
    return listing.videos


def open_video(path: Path, layout: ArrayLayout = INFERRED_LAYOUT) -> Video:
    """Open one video. No frame is decoded.

    Args:
        path: A video file, a directory of frames or an array file.
        layout: How to read an array.

    Raises:
        UserError: If `path` does not contain exactly one video.
    """
    video, *other_videos = find_videos(path, layout).values()
    if other_videos:
        raise UserError(
            f"{path} contains {len(other_videos) + 1} videos where one is expected. Save each in a separate file."
        )
    return video
