"""Smooth paths and the motion along them. Positions and directions are complex numbers, x + iy."""

from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np
import shapely

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array

_SMOOTHING_POINT_COUNT = 9
"""The width of the moving average, over points 1 m apart, that rounds the corners of a map's polylines."""


@attrs.frozen(eq=False)
class SmoothPath:
    """A curve by arc length in metres, which continues straight past both ends."""

    points: Array
    arc_lengths: Array
    yaws: Array
    """Unwrapped."""

    @classmethod
    def from_polyline(cls, line: Array) -> Self:
        """Resample and smooth the positions `line` (P,)."""
        distances = lanes.compute_arc_length(line)
        points = np.interp(np.linspace(0, distances[-1], int(distances[-1]) + 2), distances, line)
        padded = np.pad(points, _SMOOTHING_POINT_COUNT // 2, "reflect", reflect_type="odd")
        points = np.convolve(padded, np.ones(_SMOOTHING_POINT_COUNT) / _SMOOTHING_POINT_COUNT, "valid")
        return cls(points, lanes.compute_arc_length(points), np.unwrap(np.angle(np.gradient(points))))

    def get_direction(self, arc_length: Array | float) -> Array:
        """Return the unit tangent at `arc_length`."""
        return np.asarray(np.exp(1j * np.interp(arc_length, self.arc_lengths, self.yaws)))

    def get_position(self, arc_length: Array | float, offset: Array | float = 0.0) -> Array:
        """Return the position `offset` metres to the left of the path at `arc_length`."""
        overshoot = arc_length - np.clip(arc_length, 0, self.arc_lengths[-1])
        centre = np.interp(arc_length, self.arc_lengths, self.points)
        return np.asarray(centre + (overshoot + 1j * offset) * self.get_direction(arc_length))

    def project(self, position: complex) -> tuple[float, float]:
        """Return the arc length of the point nearest to `position`, and the leftward offset from it."""
        line = shapely.linestrings(lanes.to_points(self.points))
        arc_length = float(line.project(shapely.Point(position.real, position.imag)))
        return arc_length, float(((position - self.get_position(arc_length)) / self.get_direction(arc_length)).imag)

    def compute_states(self, arc_length: Array, speed: Array, offset: Array | float = 0.0) -> Array:
        """Return the states (T, 4) at `arc_length` (T,), given its rate `speed` (T,) and a constant `offset`."""
        yaw = np.angle(self.get_direction(arc_length))
        return np.column_stack([lanes.to_points(self.get_position(arc_length, offset)), yaw, speed])


def integrate_speed(speeds: Mapping[float, float], times: Array) -> tuple[Array, Array]:
    """Return the distance from time 0 and the speed at `times` (T,), for `speeds` by time, interpolated linearly."""
    knots = np.union1d(times, [0, *speeds])
    speed = np.interp(knots, list(speeds), list(speeds.values()))
    distance = np.cumulative_sum(np.diff(knots) * (speed[1:] + speed[:-1]) / 2, include_initial=True)
    return np.interp(times, knots, distance - np.interp(0, knots, distance)), np.interp(times, knots, speed)
