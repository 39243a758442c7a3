"""The action-following dataset: clips with a commanded path, a camera and an optional real video."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import TIME_TOLERANCE, to_frame, wrap_angle
from wmeval_plugins.driving.perception.camera import Camera
from wmeval_plugins.driving.readers.csv_table import Table, read_table
from wmeval_plugins.driving.readers.sample_table import (
    explain_missing_log,
    find_table,
    group_by_log,
    read_optional_text,
    read_tags,
    read_unique_ids,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.media import Video, find_videos

_REQUIRED_COLUMNS = ("image_height", "image_width", "fx", "fy", "cx", "cy", "camera_height", "fps")
_OPTIONAL_COLUMNS = ("pitch", "ahead", "hood", "start")
_ALIASES = {"id": "clip", "t": "time", "camera_pitch": "pitch", "start_frame": "start"}
_ALIASES |= {name: name for name in _OPTIONAL_COLUMNS} | dict.fromkeys(("yaw", "heading", "theta", "psi"), "yaw")
_CLIP_COLUMN_PATTERNS = {
    "pitch": r"pitch|tilt",
    "ahead": r"ahead|camera_(offset|x)",
    "hood": r"hood|bonnet",
    "start": r"start|first_frame|frame_offset|context_frames?",
    "video": r"video_(path|file|name|id)|file_?(name|path)?",
    "prompt": r"prompts?|captions?",
}
_PATH_COLUMN_PATTERNS = {"yaw": r"yaw(?!_rate)|heading|orientation|q[wz]"}
"""For each optional column, a pattern for other column names that may denote it."""
_MAX_CAMERA_HEIGHT = 20.0
_MIN_FOCAL_LENGTH = 4.0
_MAX_SPEED = 150.0


@attrs.frozen(eq=False, kw_only=True)
class CommandedClip:
    """A commanded path, with the camera and the real video that precede it."""

    id: str
    camera: Camera
    fps: float
    times: Array
    """(T,) Seconds after the last context frame, positive and increasing."""
    path: Array
    """(T, 3) x ahead, y to the left and yaw, from the vehicle at time 0. A missing yaw is NaN."""
    video: Video | None = None
    start: int = 0
    """The index of the real video's frame at time 0."""
    prompt: str = ""


@attrs.frozen(eq=False)
class DriveLog(wm.Episode):
    """The clips of one recording."""

    clips: Sequence[CommandedClip]
    _dependence: str | None = attrs.field(default=None, kw_only=True)

    @override
    def explain_dependence(self) -> str | None:
        return self._dependence

    @override
    def validate(self) -> None:
        for clip in self.clips:
            if clip.video is not None:
                next(clip.video.frames([clip.start]))


type ClipSample = wm.Sample[CommandedClip, DriveLog]


def is_readable(video: Video) -> bool:
    """Return whether `video` opens. If not, the error recurs when it is scored, where `allow_failures` applies."""
    try:
        return len(video) == 0 or bool(video.size)
    except wm.UserError:
        return False


def _read_numbers(table: Table, column: str, default: float | None = None) -> Array:
    """Read a column of finite numbers. `default`, if set, replaces blank cells or a missing column."""
    if column not in table:
        return np.full(len(table), default)
    values = table.parse_numbers(column, blanks=default is not None)
    if (is_invalid := np.isinf(values) | (np.isnan(values) & (default is None))).any():
        raise table.create_error(int(is_invalid.argmax()), f"the column '{column}' is not a finite number. Correct it.")
    return values if default is None else np.where(np.isnan(values), default, values)


def _find_unread_columns(table: Table, patterns: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each column that may be a missing optional column under another name."""
    for expected, pattern in patterns.items():
        for name in () if expected in table else table.columns:
            if re.search(rf"(^|_)({pattern})($|_)", name):
                yield f"{table.path}: the column '{name}' is not read, but could be '{expected}'. Rename it"


def _diagnose_yaw(poses: Array) -> str | None:
    """Return the non-standard convention, if any, under which the yaws of `poses` (T, 3) match the travel."""
    steps = np.diff(poses[:, :2], axis=0)
    is_usable = (np.hypot(*steps.T) > 0.5) & ~np.isnan(poses[1:, 2] + poses[:-1, 2])
    if not is_usable.any():
        return None

    def compute_error(scale: float) -> float:
        yaw = scale * poses[:, 2]
        difference = yaw[:-1] + wrap_angle(np.diff(yaw)) / 2 - np.arctan2(steps[:, 1], steps[:, 0])
        return float(np.abs(wrap_angle(2 * difference[is_usable])).mean() / 2)  # modulo pi, since a vehicle may reverse

    error = compute_error(1)
    alternatives = {"in degrees": np.pi / 180, "positive to the right": -1}
    return next((text for text, scale in alternatives.items() if error > 0.1 + 3 * compute_error(scale)), None)


def _convert_path(table: Table, clip_id: str, rows: Sequence[int], times: Array, poses: Array) -> tuple[Array, Array]:
    """Return one clip's positive times, and its poses in the vehicle's coordinate frame at time 0."""
    if (is_repeated := np.diff(times) <= TIME_TOLERANCE).any():
        raise table.create_error(rows[int(is_repeated.argmax()) + 1], f"{clip_id} has this time twice. Keep one row.")
    initial_poses, is_future = poses[np.abs(times) <= TIME_TOLERANCE], times > TIME_TOLERANCE
    if not is_future.any():
        raise table.create_error(rows[-1], f"{clip_id} has no time above 0. Use seconds after the last context frame.")
    first_time, (first_x, first_y, _) = times[is_future][0], poses[is_future][0]
    is_map_path = len(initial_poses) and not np.isnan(initial_poses[0, 2])
    if not is_map_path and (initial_poses[:, :2].any() or np.hypot(first_x, first_y) > _MAX_SPEED * first_time):
        raise table.create_error(
            rows[0],
            f"the path of {clip_id} does not start at the vehicle. Use x ahead of it and y to its left, in metres, "
            "or add a row with its x, y and yaw at time 0.",
        )
    start = initial_poses[0] if is_map_path else np.zeros(3)
    if convention := _diagnose_yaw(np.vstack([start, poses[is_future]])):
        raise table.create_error(
            rows[0],
            f"the yaw of {clip_id} agrees with its direction of travel only if it is {convention}. "
            "Use radians that are positive to the left, or name the column 'yaw (deg)'.",
        )
    times, poses = times[is_future], to_frame(poses[is_future], start) if is_map_path else poses[is_future]
    if (np.abs(poses[:, 1]) > 2 * np.abs(poses[:, 0]) + 1)[times <= 1 + TIME_TOLERANCE].any():
        raise table.create_error(
            rows[0], f"{clip_id} moves sideways in its first second. Use x ahead of the vehicle and y to its left."
        )
    return times, poses


def _read_paths(file: Path, known_ids: Collection[str]) -> dict[str, tuple[Array, Array]]:
    """Return the result of `_convert_path` for each clip id in `file`."""
    table = read_table(file, ("clip", "time", "x", "y"), aliases=_ALIASES)
    all_times = _read_numbers(table, "time")
    all_poses = np.stack(
        [_read_numbers(table, "x"), _read_numbers(table, "y"), _read_numbers(table, "yaw", np.nan)], axis=1
    )
    clip_ids, rows_by_clip = table.get_text("clip"), dict[str, list[int]]()
    for row in np.argsort(all_times, kind="stable").tolist():
        rows_by_clip.setdefault(clip_ids[row], []).append(row)

    paths = {}
    with wm.ErrorCollector() as errors:
        for message in _find_unread_columns(table, _PATH_COLUMN_PATTERNS):
            errors.add(f"{message}, or delete it.")
        for name in table.columns:
            if re.search(r"(^|_)((in)?valid|mask(ed)?|ignore|padd(ed|ing))($|_)", name):
                errors.add(f"{file}: '{name}' is not read, but could mark rows to omit. Delete those rows, and it.")
        for clip_id, rows in rows_by_clip.items():
            with errors.catch():
                if clip_id not in known_ids:  # a mistyped id would otherwise drop a point from its path
                    raise table.create_error(
                        rows[0], f"clips.csv has no clip '{clip_id}'. Correct the name, or delete its rows."
                    )
                paths[clip_id] = _convert_path(table, clip_id, rows, all_times[rows], all_poses[rows])
    return paths


def _build_camera(table: Table, row: int, values: Mapping[str, float]) -> Camera:
    """Validate the numeric `values` of one row of clips.csv, and return its camera."""
    height, width, fps, start = (values[name] for name in ("image_height", "image_width", "fps", "start"))
    if min(height, width, fps) <= 0 or start < 0 or not all(value.is_integer() for value in (height, width, start)):
        raise table.create_error(
            row,
            "fps must be positive, image_height and image_width positive integers, and start a non-negative integer; "
            f"got {fps:g}, {height:g}, {width:g} and {start:g}.",
        )
    parameters = {name: values[name] for name in ("fx", "fy", "cx", "cy", "pitch", "ahead", "hood")}
    try:
        camera = Camera(size=(int(height), int(width)), height=values["camera_height"], **parameters)
    except ValueError as error:
        raise table.create_error(row, f"the camera's {error}. Use pixels, metres and radians.") from error
    if not (min(camera.fx, camera.fy) > _MIN_FOCAL_LENGTH and 1 < camera.cx < width and 1 < camera.cy < height):
        raise table.create_error(row, f"fx, fy, cx and cy do not fit an image of {height:g}x{width:g}. Use its pixels.")
    if camera.height > _MAX_CAMERA_HEIGHT:
        raise table.create_error(
            row, f"camera_height must be in metres, at most {_MAX_CAMERA_HEIGHT:g}; got {camera.height:g}."
        )
    return camera


@attrs.frozen(kw_only=True)
class CommandedDrives(wm.Dataset):
    """Reads commanded paths from `paths.csv`, cameras from `clips.csv`, and optional real videos from `videos`."""

    root: Path | None = None
    """The directory that contains them."""
    tags: tuple[str, ...] | None = None
    """The columns of `clips.csv` that are tags. By default, all unrecognized columns."""
    ignore_video_fps: bool = False
    """Whether the column `fps` overrides a different rate in a real video's metadata."""
    independent: bool = False
    """Whether the clips that have no `log` are each from a different recording."""

    incidental = ("root", "ignore_video_fps", "independent")

    @override
    def episodes(self) -> Iterator[DriveLog]:
        root = self.location()
        table = read_table(find_table(root, "clips.csv"), ("clip", *_REQUIRED_COLUMNS), aliases=_ALIASES)
        ids = read_unique_ids(table, "clip")
        columns = {name: _read_numbers(table, name) for name in _REQUIRED_COLUMNS}
        columns |= {name: _read_numbers(table, name, 0) for name in _OPTIONAL_COLUMNS}
        videos = find_videos(root / "videos") if (root / "videos").exists() else {}
        video_names, prompts = read_optional_text(table, "video"), read_optional_text(table, "prompt")

        def build_clip(row: int, paths: Mapping[str, tuple[Array, Array]] | None) -> CommandedClip:
            if paths is not None and ids[row] not in paths:
                raise table.create_error(row, f"paths.csv has no path for {ids[row]}. Add it, or delete this row.")
            values = {name: float(column[row]) for name, column in columns.items()}
            camera, fps, video_name = _build_camera(table, row, values), values["fps"], video_names[row]
            video = videos.get(video_name or ids[row], videos.get(video_name.rpartition(".")[0]))
            if video_name and video is None:
                raise table.create_error(
                    row, f"{root / 'videos'} has no video '{video_name}'. Add it, or clear the cell."
                )
            stated_fps = video.fps if not self.ignore_video_fps and video is not None and is_readable(video) else None
            if stated_fps and not math.isclose(stated_fps, fps, rel_tol=0.01):
                raise table.create_error(
                    row,
                    f"fps is {fps:g}, and the real video is stored at {stated_fps:g}. Correct the cell, or if the "
                    f"file is wrong, use {wm.format_setting('dataset.ignore_video_fps', True)}.",
                )
            times, path = (np.empty(0), np.empty((0, 3))) if paths is None else paths[ids[row]]
            return CommandedClip(
                id=ids[row], camera=camera, fps=fps, times=times, path=path,
                video=video, start=int(values["start"]), prompt=prompts[row],
            )  # fmt: skip

        clips, paths = {}, None
        with wm.ErrorCollector() as errors:
            for message in _find_unread_columns(table, _CLIP_COLUMN_PATTERNS) if self.tags is None else ():
                errors.add(f"{message}, or name the tags with {wm.format_setting('dataset.tags', 'A,B')}.")
            with errors.catch():  # the rows of clips.csv are still checked if paths.csv is invalid
                paths = _read_paths(find_table(root, "paths.csv"), set(ids))
            for row in range(len(table)):
                with errors.catch():
                    clips[row] = build_clip(row, paths)
            tags = read_tags(table, self.tags, known=("clip", *columns, "video", "prompt", "log"))
        dependence = explain_missing_log(table, is_independent=self.independent)
        for log_id, rows, log_tags in group_by_log(table, ids, tags):
            yield DriveLog(log_id, [clips[row] for row in rows], tags=log_tags, dependence=dependence)
