"""Routes with their speed profiles, lights and signs. Positions and directions are complex numbers, x + iy."""

from collections.abc import Sequence

import attrs
import numpy as np

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Light, RoadMap

LANE_ROUTE_LENGTH = 400.0
"""Metres of road that a lane's route covers. Past its end, a route continues straight."""
LATERAL_ACCELERATION, APPROACH_DECELERATION = 2.0, 1.0
"""The lateral acceleration in a bend, and the braking ahead of a bend or a lower limit, in m/s^2."""
SMOOTHING_POINT_COUNT = 7
"""The width of the moving average that smooths the corners of a map's polylines."""


@attrs.frozen(eq=False)
class StopLine:
    """A stop line with a light or a sign, `arc_length` metres along a route."""

    arc_length: float
    lights: Sequence[Light]
    sign: str | None
    turns_left: bool


@attrs.frozen(eq=False)
class Route:
    """A polyline with points 1 m apart."""

    line: Array
    max_speed: Array
    """The speed at each point that the limits and bends ahead allow, in m/s."""
    has_limit: Array
    """Whether the map has a speed limit at each point."""
    stop_lines: list[StopLine]


def build_route(line: Array, road: RoadMap | None) -> Route:
    """Resample and smooth the polyline `line`, and add the speed limits and stop lines of `road`."""
    distance = lanes.compute_arc_length(line)
    points = np.interp(np.arange(max(distance[-1], 2)), distance, line)
    padded = np.pad(points, SMOOTHING_POINT_COUNT // 2, "reflect", reflect_type="odd")
    points = np.convolve(padded, np.full(SMOOTHING_POINT_COUNT, 1 / SMOOTHING_POINT_COUNT), "valid")
    yaw = np.unwrap(np.angle(np.gradient(points)))
    limits, stop_lines = np.full(len(points), np.nan), []
    if road is not None:
        network = lanes.get_network(road)
        limits = network.limits[network.locate(points, np.exp(1j * yaw))[0]]
        crossings = network.find_crossings(points[None])
        for arc_length, gate_index, turns in zip(
            crossings.step + crossings.fraction, crossings.gate, crossings.turns, strict=True
        ):
            gate, turn = network.gates[gate_index], "straight" if turns[1] else lanes.TURNS[turns.argmax()]
            if gate.lights or gate.lane.sign not in (None, "priority_to_right"):
                stop_lines.append(StopLine(arc_length, gate.list_lights(turn), gate.lane.sign, turn == "left"))
    braking = 2 * APPROACH_DECELERATION * np.arange(len(points))
    squared_speed = np.fmin(limits**2, LATERAL_ACCELERATION / np.maximum(np.abs(np.gradient(yaw)), 1e-6)) + braking
    max_speed = np.sqrt(np.minimum.accumulate(squared_speed[::-1])[::-1] - braking)
    return Route(points, max_speed, ~np.isnan(limits), sorted(stop_lines, key=lambda stop: stop.arc_length))


@lanes.cache_weakly
def _get_route_cache(road: RoadMap) -> dict[int, Route]:
    return {}


def find_lane_routes(road: RoadMap, states: Array, is_waiting: Array | bool = False) -> list[Route | None]:
    """Return the straightest lane route for each of `states` (N, 4).

    The route is None for a vehicle in no lane of its direction, or one that waits in a junction for an unknown reason.
    """
    network, cache = lanes.get_network(road), _get_route_cache(road)
    nearest_lanes, cosines = network.locate(lanes.to_complex(states), np.exp(1j * states[:, 2]))
    is_routable = (cosines > 0.5) & ~(network.in_intersection[nearest_lanes] & is_waiting)
    lane_indices = np.where(is_routable, nearest_lanes, -1).tolist()
    for lane_index in set(lane_indices) - cache.keys() - {-1}:
        cache[lane_index] = build_route(network.trace_centreline(lane_index, LANE_ROUTE_LENGTH), road)
    return [cache.get(lane_index) for lane_index in lane_indices]


class Routes:
    """The routes of N drivers, concatenated for vectorized lookup. Arc lengths start at 0 on each route."""

    def __init__(self, routes: Sequence[Route]) -> None:
        rows = {route: row for row, route in enumerate(dict.fromkeys(routes))}
        driver_rows, lengths = [rows[route] for route in routes], np.array([len(route.line) for route in rows])
        starts = np.cumsum(lengths) - lengths
        self._start, self._last_segment = starts[driver_rows], lengths[driver_rows] - 2
        self._line = np.concatenate([route.line for route in rows])
        self._direction = np.exp(1j * np.angle(np.diff(self._line)))
        self._max_speed = np.concatenate([route.max_speed for route in rows])
        self._has_limit = np.concatenate([route.has_limit for route in rows])
        stop_lines = [stop for route in rows for stop in route.stop_lines] + [StopLine(np.inf, (), None, False)]
        self._stop_arc_lengths = np.array(
            [*(starts[row] + stop.arc_length for route, row in rows.items() for stop in route.stop_lines), np.inf]
        )
        self.signals = lanes.Signals([stop.lights for stop in stop_lines])
        self.must_stop = np.array([stop.sign == "stop" for stop in stop_lines])
        self.must_yield = np.array([stop.sign in ("stop", "yield") for stop in stop_lines])
        self.turns_left = np.array([stop.turns_left for stop in stop_lines])

    def _get_point_index(self, drivers: Array, arc_length: Array) -> Array:
        return np.asarray(
            self._start[drivers] + np.minimum(np.maximum(arc_length, 0), self._last_segment[drivers]).astype(np.intp)
        )

    def interpolate(self, drivers: Array, arc_length: Array) -> tuple[Array, Array]:
        """Return the position and the direction at `arc_length` on the routes of `drivers`."""
        index = self._get_point_index(drivers, arc_length)
        direction = self._direction[index]
        return self._line[index] + direction * (arc_length + (self._start[drivers] - index)), direction

    def refine_projection(self, drivers: Array, position: Array, estimate: Array) -> tuple[Array, Array, Array]:
        """Return the arc length, leftward offset and route direction at `position`, starting from `estimate`."""
        for _ in range(2):
            centre, direction = self.interpolate(drivers, estimate)
            local = (position - centre) * direction.conj()
            estimate = estimate + local.real
        return estimate, local.imag, direction

    def project(self, position: Array, direction: Array) -> tuple[Array, Array]:
        """Return (N,) each driver's arc length and offset. `direction` disambiguates a self-crossing route."""
        drivers, coarse = np.arange(len(position)), np.arange(0.0, self._last_segment.max() + 4, 4)
        index = self._get_point_index(drivers[:, None], coarse)
        cost = np.abs(self._line[index] - position[:, None]) + np.abs(self._direction[index] - direction[:, None])
        return self.refine_projection(drivers, position, coarse[cost.argmin(1)])[:2]

    def get_target_speed(self, arc_length: Array, cruise: Array) -> Array:
        """Return (N,) the desired speed, which is at most `cruise` where the map has no limit."""
        index = self._get_point_index(np.arange(len(arc_length)), arc_length)
        return np.asarray(np.minimum(self._max_speed[index], np.where(self._has_limit[index], np.inf, cruise)))

    def find_next_stop_line(self, arc_length: Array) -> tuple[Array, Array]:
        """Return (N,) the index of the next stop line and its distance, or -1 and infinity."""
        index = np.searchsorted(self._stop_arc_lengths, self._start + np.maximum(arc_length, 0))
        is_on_route = self._stop_arc_lengths[index] <= self._start + self._last_segment + 1
        distance = self._stop_arc_lengths[index] - self._start - arc_length
        return np.where(is_on_route, index, -1), np.where(is_on_route, distance, np.inf)
