"""The coordinate frames of saved trajectories, and checks that detect a wrongly declared one."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import from_frame, to_frame
from wmeval_sdk.arrays import Array

type CoordinateFrame = Literal["map", "x-forward", "y-forward"]
"""The map's frame, the ego's with x forward and y left, or the ego's with x right and y forward."""

EGO_YAW: Mapping[CoordinateFrame, float] = {"x-forward": 0.0, "y-forward": np.pi / 2}
"""The ego's yaw in each ego frame."""

_MIN_MOVING_COUNT = 5  # fewer moving samples cannot distinguish a convention from outliers
_MOVING_THRESHOLD = 2.0
_DEFAULT_SPEED = 40.0


def _compute_origin(frame: CoordinateFrame, start: Array) -> Array:
    """Return the map pose (..., 3) of the origin of an ego `frame`, given the ego's pose `start`."""
    return np.asarray(start[..., :3] - [0, 0, EGO_YAW[frame]])


def to_map(poses: Array, frame: CoordinateFrame, start: Array) -> Array:
    """Transform `poses` (..., 2 or more) from `frame` to the map. They broadcast with the ego's pose `start`."""
    return poses if frame == "map" else from_frame(poses, _compute_origin(frame, start))


def from_map(poses: Array, frame: CoordinateFrame, start: Array) -> Array:
    """Transform `poses` from the map to `frame`: the inverse of `to_map`."""
    return poses if frame == "map" else to_frame(poses, _compute_origin(frame, start))


def compute_max_displacement(speed: Array | float, seconds: float) -> Array:
    """Return the plausible displacement in metres after `seconds`, with margins of 5 m and 10 m/s. NaN is 40 m/s."""
    return np.asarray(5 + (np.nan_to_num(np.abs(speed), nan=_DEFAULT_SPEED) + 10) * seconds)


def check_axes(ends: Array, frame: CoordinateFrame, source: str, option: str) -> None:
    """Raise `UserError` if the end points `ends` (N, 2 or more), in an ego `frame`, are mostly lateral."""
    longitudinal, lateral = np.abs(ends[:, :2].T if frame == "x-forward" else ends[:, 1::-1].T)
    is_moving = np.hypot(longitudinal, lateral) > _MOVING_THRESHOLD
    if is_moving.sum() >= _MIN_MOVING_COUNT and (lateral > 2 * longitudinal)[is_moving].mean() > 0.7:
        other_frame = "y-forward" if frame == "x-forward" else "x-forward"
        setting = wm.format_setting(option, other_frame)
        raise wm.UserError(f"{source}: read as {frame}, most trajectories drive sideways. Try {setting}.")


def check_offsets(points: Array, times: Array, offsets: bool, source: str) -> None:
    """Raise `UserError` if the first and last `points` (N, 2, 2) of plans in an ego frame contradict `offsets`."""
    first, last = np.hypot(*points[:, 0].T), np.hypot(*points[:, -1].T)
    is_moving, time_ratio = first > _MOVING_THRESHOLD * times[0], times[-1] / times[0]
    if is_moving.sum() < _MIN_MOVING_COUNT or time_ratio < 4:
        return
    # At a constant speed the last position is `time_ratio` times the first, and all offsets are equal.
    if (np.median(last[is_moving] / first[is_moving]) < time_ratio ** (0.75 if offsets else 0.25)) != offsets:
        actual = "positions, not offsets" if offsets else "offsets from step to step, not positions"
        raise wm.UserError(
            f"{source}: the plans look like {actual}. Try {wm.format_setting('task.offsets', not offsets)}."
        )
