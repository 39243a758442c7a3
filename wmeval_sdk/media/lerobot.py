"""Listing the episodes of a LeRobot dataset as videos with conditions."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import ErrorCollector, UserError, format_setting
from wmeval_sdk.media.conditions import ConditionedVideo, Conditions
from wmeval_sdk.media.lerobot_metadata import Metadata, is_lerobot_directory, open_parquet, translate_metadata_errors
from wmeval_sdk.media.lerobot_videos import EpisodeFile, ParquetImages, VideoSegment, defer_digest
from wmeval_sdk.media.videos import Video
from wmeval_sdk.storage.lazy import Deferred

_SHARED_FILE = re.compile(r"chunk-\d+/file-\d+\.mp4")
_ROW_COLUMNS = ("episode_index", "frame_index", "timestamp", "task_index")


@attrs.frozen(kw_only=True)
class Selection:
    """The part of a dataset to read. `find_recordings` documents the fields."""

    cameras: Sequence[str] | None = None
    split: str | None = None
    action_keys: Sequence[str] | None = None
    state_keys: Sequence[str] | None = None


def find_lerobot_root(path: Path) -> Path | None:
    """Return the dataset that `path` is the root of, or whose `videos` directory contains `path`."""
    if is_lerobot_directory(path):
        return path
    # In the Hugging Face cache, each file is a link that leaves the dataset.
    for candidate in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100
        for directory in (candidate, *candidate.parents):
            if directory.name == "videos" and is_lerobot_directory(directory.parent):
                return directory.parent
    return None


def reject_shared_file(path: Path) -> None:
    """Raise `UserError` if `path` is named like a file of concatenated episodes."""
    if _SHARED_FILE.fullmatch("/".join(path.absolute().parts[-2:])):
        raise UserError(
            f"{path} is named like a LeRobot v3.0 file, which concatenates episodes. Pass the dataset's directory, "
            "with its `meta` and `data`. If the file is a single video, rename it."
        )


def _to_matrix(column: Any, label: str) -> Array:
    """Convert a column of scalars or of nested lists to (rows, values). A null number becomes NaN."""
    values = column.combine_chunks()
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise UserError(f"{label} has missing vectors, or vectors of different lengths. Write it again.")
        values = values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(len(column), len(values) // (len(column) or 1))


@attrs.frozen(eq=False)
class _DataFile:
    """The numeric columns of a parquet file."""

    path: Path
    columns: Mapping[str, Array]
    rows: Mapping[int, Array]
    """By episode index: the indices of its rows, in frame order."""
    group_starts: Array


def _read_data_file(path: Path, keys: Sequence[str]) -> _DataFile:
    with open_parquet(path) as file:
        if missing_keys := [key for key in keys if key not in file.schema_arrow.names]:
            raise UserError(f"{path} lacks the columns {', '.join(missing_keys)}. Download or write it again.")
        table = file.read(list(keys))
        columns = {key: _to_matrix(table[key], f"The column {key} of {path}") for key in keys}
        group_sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    episode_indices = columns["episode_index"].ravel()
    order = np.lexsort((columns["frame_index"].ravel(), episode_indices))
    indices, starts = np.unique(episode_indices[order], return_index=True)
    rows = dict(zip(indices.tolist(), np.split(order, starts)[1:], strict=True))
    return _DataFile(path, columns, rows, np.cumsum([0, *group_sizes]))


class _EpisodeReader:
    """Builds the videos of each episode from the metadata and the data files."""

    def __init__(self, metadata: Metadata, selection: Selection) -> None:
        self._metadata = metadata
        self.episodes = metadata.read_episodes()
        self.cameras = metadata.select_cameras(selection.cameras)
        self._tasks = metadata.read_tasks()
        self._keys = {
            "actions": metadata.select_columns("actions", selection.action_keys),
            "states": metadata.select_columns("states", selection.state_keys),
        }
        keys = list(dict.fromkeys([*_ROW_COLUMNS, *self._keys["actions"], *self._keys["states"]]))
        self._read_data_file = functools.lru_cache(maxsize=2)(functools.partial(_read_data_file, keys=keys))
        self.video_paths: dict[tuple[int, str], Path] = {}
        self._segments: dict[tuple[int, str], tuple[EpisodeFile, tuple[int, int]]] = {}
        for camera in self.cameras:
            if metadata.info["features"][camera]["dtype"] == "video":
                self._index_video_files(camera)

    def _identify_file(self, path: Path) -> Path | Deferred[str]:
        return defer_digest(path) if self._metadata.has_shared_files else path

    def _get_start_time(self, index: int, camera: str) -> float:
        return float(self.episodes[index][f"videos/{camera}/from_timestamp"]) if self._metadata.has_shared_files else 0

    def _index_video_files(self, camera: str) -> None:
        indices_by_path = defaultdict(list)
        for index in sorted(self.episodes, key=lambda index: self._get_start_time(index, camera)):
            path = self.video_paths[index, camera] = self._metadata.locate_file(self.episodes[index], camera)
            indices_by_path[path].append(index)
        for path, indices in indices_by_path.items():
            starts = np.cumsum([0, *(self.episodes[index]["length"] for index in indices)]).tolist()
            file = EpisodeFile(self._identify_file(path), starts[-1], path)
            for episode_count, index in enumerate(indices):
                self._segments[index, camera] = file, (episode_count, starts[episode_count])

    @functools.cached_property
    def _data_paths(self) -> dict[int, Path]:
        """The file that actually contains each episode. Some converters recorded a wrong one."""
        paths: dict[int, Path] = {}
        for path in sorted(self._metadata.root.glob("data/[!.]*/[!.]*.parquet")):
            paths |= dict.fromkeys(self._read_data_file(path).rows, path)
        return paths

    def _find_rows(self, index: int, label: str) -> tuple[_DataFile, Array]:
        length = self.episodes[index]["length"]
        file = self._read_data_file(self._metadata.locate_file(self.episodes[index]))
        if index not in file.rows and self._metadata.has_shared_files:
            file = self._read_data_file(self._data_paths.get(index, file.path))
        rows = file.rows.get(index, np.empty(0, int))
        remedy = f"Download it again, or select other episodes with {format_setting('dataset.split', 'START:STOP')}."
        if len(rows) != length or not length:
            raise UserError(f"{file.path} has {len(rows)} rows of {label}, whose length is {length}. {remedy}")
        if (np.diff(file.columns["frame_index"][rows, 0]) != 1).any():
            raise UserError(f"{file.path} has a missing or repeated frame_index in {label}. {remedy}")
        return file, rows

    def _build_video(self, index: int, camera: str, file: _DataFile, rows: Array, label: str) -> Video:
        fps, label = float(self._metadata.info["fps"]), f"{camera} in {label}"
        if (index, camera) not in self._segments:
            return ParquetImages(fps, label, self._identify_file(file.path), camera, rows, file.path, file.group_starts)
        start_time = self._get_start_time(index, camera)
        if self._metadata.has_shared_files:
            frame_count = (self.episodes[index][f"videos/{camera}/to_timestamp"] - start_time) * fps
            if not math.isclose(frame_count, len(rows), abs_tol=0.5):
                raise UserError(
                    f"The from_timestamp and to_timestamp of {label} span {frame_count:.1f} frames, but its length is "
                    f"{len(rows)}. Download or convert the dataset again."
                )
        video_file, preceding_lengths = self._segments[index, camera]
        times = start_time + file.columns["timestamp"][rows, 0].astype(np.float64)
        return VideoSegment(fps, label, video_file, times, preceding_lengths)

    def read_episode(self, index: int, cameras: Sequence[str], id_prefix: str) -> list[ConditionedVideo]:
        """Return one video for each of `cameras`, which share their conditions."""
        name = f"episode_{index:06d}"
        label = f"{name} of {self._metadata.root}"
        file, rows = self._find_rows(index, label)
        videos = {camera: self._build_video(index, camera, file, rows, label) for camera in cameras}
        task_indices = dict.fromkeys(file.columns["task_index"][rows, 0].tolist())
        if unknown_indices := task_indices.keys() - self._tasks.keys():
            raise UserError(
                f"{label} has the task_index {min(unknown_indices)}, which `meta` lacks. Download it again."
            )
        prompt = "; ".join(self._tasks[task_index] for task_index in task_indices)
        sources: dict[str, Any] = {
            condition: np.hstack([file.columns[key][rows] for key in keys], dtype=np.float32)
            for condition, keys in self._keys.items()
            if keys
        }
        conditions = Conditions(sources | {"prompt": prompt}, videos[cameras[0]], label)
        return [
            ConditionedVideo(video, conditions, id_prefix + name, camera, {"camera": camera, "task": prompt})
            for camera, video in videos.items()
        ]


def read_lerobot(root: Path, path: Path, selection: Selection, name: str) -> tuple[list[ConditionedVideo], list[str]]:
    """List a video for each episode and camera. No video file is opened.

    Args:
        root: The dataset's directory.
        path: `root`, or a directory or file under its `videos`, which restricts the result to the episodes in it.
        selection: The cameras, episodes and features to read.
        name: The prefix of the episode ids, or an empty string.

    Returns:
        The videos in episode order, and the depth cameras that were omitted by default. There are no videos if `path`
        is to be read as plain video files.
    """
    videos: list[ConditionedVideo] = []
    with ErrorCollector() as errors, translate_metadata_errors(root):
        metadata = Metadata.read(root)
        is_one_camera = path != root and not (path.is_dir() and any(child.is_dir() for child in path.iterdir()))
        if is_one_camera and not metadata.has_shared_files and selection == Selection():
            return [], []  # each file is an independent episode, which retains its file name
        reader = _EpisodeReader(metadata, selection)
        target = path.resolve()
        is_in_path = functools.cache(lambda file: target in (file.resolve(), *map(Path.resolve, file.parents)))
        for index in metadata.select_episodes(reader.episodes, selection.split):
            cameras = [
                camera
                for camera in reader.cameras
                if path == root or ((file := reader.video_paths.get((index, camera))) and is_in_path(file))
            ]
            with errors.catch():
                videos += reader.read_episode(index, cameras, name and f"{name}/") if cameras else []
    return videos, [] if selection.cameras else [key for key in metadata.list_cameras() if key not in reader.cameras]
