"""Operations on paths: coordinate transforms, resampling, headings, smoothed derivatives and comfort.

A path is (..., T, C) at increasing `times` (T,): x, y and optionally yaw and speed. NaN marks a missing step.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, is_tensor

TIME_TOLERANCE = 1e-6
"""The tolerance, in seconds, within which two times are equal."""
MIN_MOVING_SPEED = 0.5
"""Below this speed, in m/s, the direction of travel is mostly noise."""
SMOOTHING_WINDOW = 1.5
"""The duration in seconds of the window that each derivative is fitted to."""


def as_floats(values: Any) -> Array:
    """Convert an array, a list, or a tensor on any device to a float64 array. Masked values become NaN."""
    if is_tensor(values):
        values = values.detach().cpu().double()
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(np.float64).filled(np.nan)
    return np.asarray(values, np.float64)


def wrap_angle(angle: Array) -> Array:
    """Wrap `angle`, in radians, to [-pi, pi]."""
    return np.asarray(angle - 2 * np.pi * np.rint(angle / (2 * np.pi)))


def to_frame(poses: Array, origin: Array) -> Array:
    """Transform `poses` (..., 2 or more) to the frame of `origin` (..., 3 or more): x forward, y left."""
    dx, dy = poses[..., 0] - origin[..., 0], poses[..., 1] - origin[..., 1]
    cos, sin = np.cos(origin[..., 2]), np.sin(origin[..., 2])
    return _replace_pose(poses, dx * cos + dy * sin, dy * cos - dx * sin, -origin[..., 2])


def from_frame(poses: Array, origin: Array) -> Array:
    """Transform `poses` out of the frame of `origin`: the inverse of `to_frame`."""
    x, y, cos, sin = poses[..., 0], poses[..., 1], np.cos(origin[..., 2]), np.sin(origin[..., 2])
    return _replace_pose(
        poses, origin[..., 0] + (x * cos - y * sin), origin[..., 1] + (x * sin + y * cos), origin[..., 2]
    )


def _replace_pose(poses: Array, x: Array, y: Array, rotation: Array) -> Array:
    transformed = np.empty((*x.shape, poses.shape[-1]))
    transformed[..., 0], transformed[..., 1], transformed[..., 3:] = x, y, poses[..., 3:]
    if poses.shape[-1] > 2:
        transformed[..., 2] = wrap_angle(poses[..., 2] + rotation)
    return transformed


def resample(path: Array, times: Array, query_times: Array) -> Array:
    """Interpolate a path linearly, and its yaw along the shorter arc.

    Args:
        path: (..., T, C) The path.
        times: (T,) Its times in seconds.
        query_times: The times to evaluate, of any shape.

    Returns:
        (..., *query_times.shape, C), with NaN outside `times` and next to a missing step.
    """
    before = (np.searchsorted(times, query_times + TIME_TOLERANCE, "right") - 1).clip(0)
    resampled = np.take(path, before, axis=-2).astype(np.float64, copy=False)
    is_between = np.abs(query_times - times[before]) > TIME_TOLERANCE
    if is_between.any():
        first = before[is_between]
        second = np.minimum(first + 1, len(times) - 1)
        is_inside = (query_times[is_between] > times[0]) & (second > first)
        fraction = (query_times[is_between] - times[first]) / np.where(is_inside, times[second] - times[first], np.nan)
        change = path[..., second, :] - path[..., first, :]
        change[..., 2:3] = wrap_angle(change[..., 2:3])
        resampled[..., is_between, :] += fraction[:, None] * change
    return resampled


def _compute_velocities(path: Array, times: Array) -> Array:
    """Return the x and y velocities (2, ..., T - 1) between consecutive steps."""
    points = np.moveaxis(path[..., :2], -1, 0)
    velocities = np.subtract(points[..., 1:], points[..., :-1], dtype=np.float64, order="C")
    velocities /= np.diff(times)
    return np.asarray(velocities)


def _compute_norm(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("i...,i...->...", vectors, vectors)))


def _fill_forward(values: Array) -> Array:
    """Return a copy of `values` (..., T) with each NaN replaced by the last preceding value, if there is one."""
    filled, missing = values.flatten(), np.isnan(values)
    missing[..., :1] = False
    gaps = np.flatnonzero(missing)
    filled[gaps] = filled[np.maximum.accumulate(np.where(np.diff(gaps, prepend=-1) > 1, gaps - 1, 0))]
    return filled.reshape(values.shape)


def compute_travel_direction(path: Array, times: Array) -> Array:
    """Return the direction of travel (..., T) by central differences, or NaN below `MIN_MOVING_SPEED`."""
    if len(times) < 2:
        return np.full(path.shape[:-1], np.nan)
    velocities = _compute_velocities(path, times)
    incoming, outgoing = (
        np.concatenate([velocities[..., :1], velocities], -1),
        np.concatenate([velocities, velocities[..., -1:]], -1),
    )
    np.copyto(incoming, outgoing, where=np.isnan(incoming))
    np.copyto(outgoing, incoming, where=np.isnan(outgoing))
    velocity_sum = np.add(incoming, outgoing, out=incoming)
    return np.where(
        _compute_norm(velocity_sum) >= 2 * MIN_MOVING_SPEED, np.arctan2(velocity_sum[1], velocity_sum[0]), np.nan
    )


def resize_channels(path: Array, channel_count: int) -> Array:
    """Return a copy of `path`, truncated or padded with NaN to `channel_count` channels."""
    resized = np.empty((*path.shape[:-1], channel_count))
    for channel in range(channel_count):  # one at a time, since NumPy is slow on a short last axis
        resized[..., channel] = path[..., channel] if channel < path.shape[-1] else np.nan
    return resized


def infer_yaw(path: Array, times: Array) -> Array:
    """Return poses (..., T, 3) whose missing yaws are the direction of travel, constant while stationary.

    `path` should begin with the current pose. A path that has no yaw and never moves gets the yaw 0.
    """
    poses = resize_channels(path, 3)
    yaw, present = poses[..., 2], ~np.isnan(poses[..., 0])
    if (np.isnan(yaw) & present).any():
        yaw = np.where(np.isnan(yaw), compute_travel_direction(poses, times), yaw)
        yaw = _fill_forward(_fill_forward(yaw)[..., ::-1])[..., ::-1]
        poses[..., 2] = np.where(present, np.where(np.isnan(yaw), 0, yaw), np.nan)
    return poses


def fill_yaw(states: Array, times: Array) -> Array:
    """Return `states` (..., T, 4) with the missing yaws of `infer_yaw`. It is the same array if none is missing."""
    if not (np.isnan(states[..., 2]) & ~np.isnan(states[..., 0])).any():
        return states
    return np.concatenate([infer_yaw(states, times), states[..., 3:]], -1)


def to_states(path: Array, times: Array) -> Array:
    """Return x, y, yaw and speed (..., T, 4). Missing values use backward differences, so they are causal."""
    states = resize_channels(path, 4)
    present, yaw, speed = ~np.isnan(states[..., 1:, 0]), states[..., 1:, 2], states[..., 1:, 3]
    is_yaw_missing, is_speed_missing = np.isnan(yaw) & present, np.isnan(speed) & present
    if is_yaw_missing.any() or is_speed_missing.any():
        incoming = _compute_velocities(states, times)
        step_speed, course = _compute_norm(incoming), np.arctan2(incoming[1], incoming[0])
        is_reversing = (np.abs(wrap_angle(course - yaw)) > np.pi / 2) & (step_speed > 0)  # needs a recorded yaw
        np.copyto(yaw, course, where=is_yaw_missing & (step_speed >= MIN_MOVING_SPEED))
        np.copyto(yaw, _fill_forward(states[..., 2])[..., 1:], where=is_yaw_missing)
        np.copyto(speed, np.where(is_reversing, -step_speed, step_speed), where=is_speed_missing)
    return states


def prepend_start(path: Array, times: Array, start: Array) -> tuple[Array, Array]:
    """Prepend the current pose `start` (..., C or more) to `path` (..., T, C), and 0 to `times`."""
    now = np.broadcast_to(start[..., None, : path.shape[-1]], (*path.shape[:-2], 1, path.shape[-1]))
    return np.concatenate([now, path], -2), np.concatenate([[0.0], times])


@functools.lru_cache(16)
def _compute_fit_weights(seconds: tuple[float, ...], degree: int, window: float) -> tuple[Array, Array]:
    """Return each step's window indices (T, W), and the weights (T, degree + 1, W) of a polynomial fit to them."""
    times, step_count = np.array(seconds), len(seconds)
    width = min(max(round(window / np.median(np.diff(times)) + 1e-6) // 2 * 2 + 1, 5), step_count)
    window_indices = (np.arange(step_count) - width // 2).clip(0, step_count - width)[:, None] + np.arange(width)
    return window_indices, np.linalg.pinv(
        (times[window_indices] - times[:, None])[..., None] ** np.arange(min(degree, width - 1) + 1)
    )


def _build_filter(times: Array, order: int, degree: int, window: float) -> Array:
    """Return the Savitzky-Golay filter matrix (T, T) for any spacing. Steps near an end use that end's window."""
    window_indices, weights = _compute_fit_weights(tuple(times.tolist()), degree, window)
    matrix = np.zeros((len(times), len(times)))
    np.put_along_axis(matrix, window_indices, math.factorial(order) * weights[:, order], 1)
    return matrix


def _group_by_mask(present: Array) -> Iterator[tuple[Any, Array]]:
    """Yield each distinct row of the mask `present` (N, T), after the index of its true cells in all equal rows."""
    if len(present) and (present == present[0]).all():
        yield (slice(None), present[0]), present[0]
        return
    packed = np.ascontiguousarray(np.packbits(present, axis=1))
    _, first_rows, patterns = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    for pattern, steps in enumerate(present[first_rows]):
        yield np.ix_(patterns == pattern, steps), steps


def compute_derivative(
    values: Array, times: Array, order: int = 1, *, degree: int = 3, window: float = SMOOTHING_WINDOW
) -> Array:
    """Differentiate series by fitting a polynomial around each step.

    Args:
        values: (..., T) The series. NaN steps are excluded from the fit.
        times: (T,) Seconds.
        order: The order of the derivative.
        degree: The degree of the polynomial.
        window: The duration of each fit in seconds. It spans at least 5 steps.

    Returns:
        (..., T), with NaN at missing steps and for a series with at most `order` steps.
    """
    series = values.reshape(-1, len(times))
    result = np.full(series.shape, np.nan)
    for cells, steps in _group_by_mask(~np.isnan(series)):  # one filter for each mask
        if steps.sum() > order:
            present_values = series[cells]
            result[cells] = (present_values - present_values[:, :1]) @ _build_filter(
                times[steps], order, degree, window
            ).T
    return result.reshape(values.shape)


@attrs.frozen(eq=False)
class Kinematics:
    """The smoothed derivatives (..., T) of a path, in metres, seconds and radians. Each is computed lazily."""

    _path: Array
    _times: Array
    _window: float

    def _differentiate(self, values: Array, order: int = 1, degree: int = 3) -> Array:
        return compute_derivative(values, self._times, order, degree=degree, window=self._window)

    @functools.cached_property
    def _points(self) -> Array:
        return np.moveaxis(self._path[..., :2], -1, 0).copy()

    @functools.cached_property
    def _yaw(self) -> Array:
        """The yaw, unwrapped even across missing steps."""
        yaw = infer_yaw(self._path, self._times)[..., 2]
        turns = np.rint(np.diff(_fill_forward(yaw)) / (2 * np.pi))
        yaw[..., 1:] -= 2 * np.pi * np.nancumsum(turns, -1)
        return yaw

    @functools.cached_property
    def _acceleration(self) -> Array:
        return self._differentiate(self._points, 2)

    @functools.cached_property
    def speed(self) -> Array:
        """The magnitude of the velocity."""
        return _compute_norm(self._differentiate(self._points))

    @functools.cached_property
    def acceleration(self) -> Array:
        """The magnitude of the acceleration."""
        return _compute_norm(self._acceleration)

    @functools.cached_property
    def longitudinal_acceleration(self) -> Array:
        """The acceleration along the yaw."""
        return np.asarray(self._acceleration[0] * np.cos(self._yaw) + self._acceleration[1] * np.sin(self._yaw))

    @functools.cached_property
    def lateral_acceleration(self) -> Array:
        """The acceleration to the left of the yaw."""
        return np.asarray(self._acceleration[1] * np.cos(self._yaw) - self._acceleration[0] * np.sin(self._yaw))

    @functools.cached_property
    def jerk(self) -> Array:
        """The magnitude of the jerk."""
        return _compute_norm(self._differentiate(self._points, 3))

    @functools.cached_property
    def magnitude_jerk(self) -> Array:
        """The derivative of `acceleration`, which is the jerk that nuPlan bounds."""
        return self._differentiate(self.acceleration, degree=2)

    @functools.cached_property
    def longitudinal_jerk(self) -> Array:
        """The derivative of `longitudinal_acceleration`."""
        return self._differentiate(self.longitudinal_acceleration, degree=2)

    @functools.cached_property
    def yaw_rate(self) -> Array:
        """The first derivative of the yaw."""
        return self._differentiate(self._yaw, degree=2)

    @functools.cached_property
    def yaw_acceleration(self) -> Array:
        """The second derivative of the yaw."""
        return self._differentiate(self._yaw, 2)


def compute_kinematics(path: Any, times: Any, *, window: float = SMOOTHING_WINDOW) -> Kinematics:
    """Return the derivatives of `path` (..., T, 2 or more), smoothed over `window` seconds. Jerk needs 4 steps."""
    return Kinematics(as_floats(path), as_floats(times), window)


type BoundsName = Literal["open-loop", "closed-loop", "nuplan"]
COMFORT_BOUNDS: Mapping[BoundsName, Mapping[str, tuple[float, float]]] = {
    "open-loop": {"acceleration": (-3.0, 3.0), "jerk": (-5.0, 5.0)},
    "closed-loop": {"lateral_acceleration": (-3.0, 3.0), "jerk": (-5.0, 5.0)},
    "nuplan": {
        "longitudinal_acceleration": (-4.05, 2.40),
        "lateral_acceleration": (-4.89, 4.89),
        "magnitude_jerk": (-8.37, 8.37),
        "longitudinal_jerk": (-4.13, 4.13),
        "yaw_acceleration": (-1.93, 1.93),
        "yaw_rate": (-0.95, 0.95),
    },
}


def check_bounds(signals: Kinematics, bounds: BoundsName = "open-loop") -> dict[str, Array]:
    """Return, by signal name, a mask (...) of the paths that are strictly within `bounds` at every known step."""
    return {
        name: np.asarray(~((getattr(signals, name) <= low) | (getattr(signals, name) >= high)).any(-1))
        for name, (low, high) in COMFORT_BOUNDS[bounds].items()
    }


def comfortable(path: Any, times: Any, bounds: BoundsName = "open-loop", *, window: float = SMOOTHING_WINDOW) -> Array:
    """Test paths against comfort bounds.

    Args:
        path: (..., T, 2 or more) An array, a list or a tensor.
        times: (T,) Seconds.
        bounds: A key of `COMFORT_BOUNDS`.
        window: The smoothing window in seconds.

    Returns:
        (...) 1 if the path is within every bound, 0 if not, and NaN if it has fewer than 4 steps.
    """
    signals = compute_kinematics(path, times, window=window)
    is_comfortable = np.all(list(check_bounds(signals, bounds).values()), axis=0)
    return np.where(np.isnan(signals.jerk).all(-1), np.nan, is_comfortable)
