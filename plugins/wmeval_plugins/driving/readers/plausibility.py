"""Checks that a file's numbers are in metres, seconds and radians, and precise enough to be scored."""

from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import wrap_angle
from wmeval_sdk.arrays import Array

MAX_COORDINATE = 1e9
MAX_RESOLUTION = 0.01
"""The largest distance, in metres, between adjacent values of a dtype that can represent a trajectory."""
MAX_INTERVAL = 10.0
"""The longest typical time step, in seconds."""

_MANTISSA_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}
_MAX_INSPECTED_PATHS = 512
_MIN_SPEED, _MAX_SPEED = 2.0, 150.0
_MAX_GEOGRAPHIC_SPEED = 0.002  # degrees per second, about 200 m/s


def get_dtype_name(values: Any) -> str:
    """Return the dtype of an array, a tensor, or the first of a list of them."""
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return str(getattr(values, "dtype", "float64")).removeprefix("torch.")


def _subsample(paths: Array) -> Array:
    """Return evenly spaced paths (M, T, C) of `paths` (N, ..., T, C)."""
    return paths[:: max(len(paths) // _MAX_INSPECTED_PATHS, 1)].reshape(-1, *paths.shape[-2:])


def _is_rounded_to(points: Array, bit_count: int) -> bool:
    """Return whether paths (M, T, 2) were rounded to `bit_count` mantissa bits, and then widened or saved as text."""
    points = points[~np.isnan(points).any((1, 2))]
    mantissas = np.frexp(points)[0] * 2**bit_count
    if points.shape[1] < 4 or points.size < 48 or (mantissas % 1).any():
        return False
    # Round numbers are representable too, but they leave the last bit unset on an axis, or have no jitter.
    uses_last_bit = ((mantissas % 2).mean((0, 1)) > 0.1) | (np.ptp(points, axis=1) == 0).all(0)
    return bool(uses_last_bit.all() and np.diff(points, 3, axis=1).any(-1).mean() > 0.25)


def check_resolution(poses: Array, dtype_name: str, source: object, remedy: str) -> None:
    """Reject poses whose rounding error would be scored as displacement and jerk.

    Args:
        poses: (N, ..., T, 2 or more), as float64.
        dtype_name: The dtype that they had. Values that were rounded to a narrower one before are detected too.
        source: The file or the planner, for the error message.
        remedy: The last sentence of the error message.
    """
    points = _subsample(poses)[..., :2]
    magnitude = np.fmax.reduce(np.abs(poses[..., :2] if dtype_name in _MANTISSA_BITS else points), None, initial=0)
    for name, bit_count in _MANTISSA_BITS.items():
        resolution = 2.0 ** (np.frexp(magnitude)[1] - bit_count)
        if resolution > MAX_RESOLUTION and (name == dtype_name or _is_rounded_to(points, bit_count)):
            raise wm.UserError(
                f"{source}: the positions are rounded to {name}, which resolves only {resolution:.2g} m at a "
                f"coordinate of {magnitude:,.0f} m, so rounding noise would be scored. {remedy}"
            )


def check_interval(times: Array, source: object) -> None:
    """Reject times whose steps are too long to be seconds, or that have one outlier."""
    steps = np.diff(times)
    if len(steps) and (interval := np.median(steps)) > MAX_INTERVAL:
        raise wm.UserError(
            f"{source}: the times are {interval:g} apart, which cannot be seconds. "
            "Convert them, or name their unit, as in `t (ms)` or `times_us`."
        )
    if len(steps) and steps.max() > 1e6:
        before, after = times[steps.argmax() :][:2]
        raise wm.UserError(f"{source}: the time jumps from {before:g} to {after:g} s. Correct or delete that step.")


def check_yaw(poses: Array, source: object) -> None:
    """Reject paths (N, ..., T, 2 or more) whose yaw is in degrees."""
    if (
        poses.shape[-1] < 3
        or not (magnitude := np.fmax.reduce(np.abs(poses[..., 2]), None, initial=0)) > 2 * np.pi + 0.01
    ):
        return
    paths = _subsample(poses)
    steps, yaw = np.diff(paths[..., :2], axis=1), paths[:, 1:, 2]
    is_moving = (np.hypot(steps[..., 0], steps[..., 1]) > 0.2) & ~np.isnan(yaw)
    course = np.arctan2(steps[..., 1], steps[..., 0])[is_moving]
    # Modulo pi, since a vehicle may reverse. An unwrapped yaw exceeds 2 pi too, but it follows the course.
    radian_error, degree_error = (
        np.abs(wrap_angle(2 * (angles[is_moving] - course))).mean() / 2 if is_moving.any() else np.inf
        for angles in (yaw, np.radians(yaw))
    )
    if degree_error < radian_error / 2 or (radian_error > 0.35 and magnitude > 4 * np.pi):
        raise wm.UserError(
            f"{source}: the yaw reaches {magnitude:g}, and as radians it contradicts the direction of travel. "
            "Convert it to radians, counter-clockwise from +x, or name the CSV column `yaw (deg)`."
        )


def check_motion(steps: Array, intervals: Array, recorded_speeds: Array | None, source: object) -> None:
    """Reject recorded motion that contradicts metres and seconds.

    Args:
        steps: (M, 2, 2) Pairs of consecutive positions, NaN where one is missing.
        intervals: (M,) The seconds between the two.
        recorded_speeds: (M,) The speed that the file states, NaN where it has none.
        source: The file, for error messages.
    """
    speeds = np.hypot(*(steps[:, 1] - steps[:, 0]).T) / intervals
    if not len(nonzero_speeds := speeds[speeds > 0]):
        return
    magnitudes = np.fmax.reduce(np.abs(steps), (0, 1))
    if (
        nonzero_speeds.max() < _MAX_GEOGRAPHIC_SPEED
        and nonzero_speeds.max() > 1e-6
        and magnitudes.min() > 1
        and magnitudes.max() <= 180
    ):
        raise wm.UserError(
            f"{source}: no position changes by {_MAX_GEOGRAPHIC_SPEED} a second, so they look like longitude and "
            "latitude. Project them to metres, such as UTM."
        )
    if (typical_speed := np.median(nonzero_speeds)) > _MAX_SPEED:
        raise wm.UserError(
            f"{source}: the typical speed is {typical_speed:g} m/s. "
            "Convert positions to metres and times to seconds, or name their units, as in `x (cm)`."
        )
    if recorded_speeds is not None:
        recorded_speeds = np.abs(recorded_speeds)
        is_moving = (np.fmax(speeds, recorded_speeds) > _MIN_SPEED) & (speeds > 0) & ~np.isnan(recorded_speeds)
        if is_moving.any() and not 2 / 3 < (ratio := np.median(recorded_speeds[is_moving] / speeds[is_moving])) < 3 / 2:
            raise wm.UserError(
                f"{source}: the speed is {ratio:.2g} times the change of position per second. Convert the file to "
                "m/s, metres and seconds, or name the units in a CSV header, as in `speed (km/h)` or `x (ft)`."
            )


def check_paths(paths: Array, times: Array, source: object) -> None:
    """Apply every check of units to recorded paths (N, T, 2 or more) at `times`."""
    check_interval(times, source)
    with wm.ErrorCollector() as errors:
        with errors.catch():
            check_yaw(paths, source)
        paths = _subsample(paths)
        steps = np.stack([paths[:, :-1, :2], paths[:, 1:, :2]], 2).reshape(-1, 2, 2)
        speeds = (paths[:, :-1, 3] + paths[:, 1:, 3]).ravel() / 2 if paths.shape[-1] > 3 else None
        check_motion(steps, np.tile(np.diff(times), len(paths)), speeds, source)
