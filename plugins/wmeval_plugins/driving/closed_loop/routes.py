"""The route that a policy receives, and a rollout's progress along it."""

import numpy as np
import shapely

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap

_LENGTH_PAST_GOAL = 150.0
"""The metres by which a route extends past the goal, so that a policy does not brake for its end."""
_LANE_CHANGE_OFFSET, _MAX_DEVIATION = 1.5, 3.5
"""The distances from a route, in metres, above which the goal is in another lane, and the route is rejected."""


def _to_linestring(path: Array) -> shapely.LineString:
    return shapely.linestrings(lanes.to_points(path))


def _project(line: shapely.LineString, positions: Array) -> Array:
    return np.asarray(shapely.line_locate_point(line, shapely.points(lanes.to_points(positions))))


def find_lane_route(road: RoadMap, states: Array) -> Array | None:
    """Return the lane centreline (P, 2) that the recorded `states` (T, 4) follow, or None if there is none.

    A lane change is spread over the distance to the last state.
    """
    network, path = lanes.get_network(road), lanes.to_complex(states[::-5][::-1])
    start = lanes.to_complex(states[:1])
    lane, cosine = network.locate(start, np.exp(1j * states[:1, 2]))
    if not cosine[0] > 0.5:
        return None
    centre = network.trace_centreline(lane[0], lanes.compute_arc_length(path)[-1] + _LENGTH_PAST_GOAL, towards=path)
    steps = np.diff(centre)
    centre = np.append(centre, centre[-1] + np.exp(1j * np.angle(steps[steps != 0][-1])) * 2 * _LENGTH_PAST_GOAL)
    start_distance, goal_distance = _project(_to_linestring(centre), np.array([start[0], path[-1]]))
    if goal_distance <= start_distance:
        return None
    distances = np.arange(
        max(start_distance - 10, 0), min(goal_distance + _LENGTH_PAST_GOAL, lanes.compute_arc_length(centre)[-1])
    )
    route = np.interp(distances, lanes.compute_arc_length(centre), centre)
    normals = 1j * np.exp(1j * np.angle(np.gradient(route)))
    lateral_offset = (
        (path[-1] - np.interp(goal_distance, distances, route))
        * np.interp(goal_distance, distances, normals).conjugate()
    ).real
    if abs(lateral_offset) > _LANE_CHANGE_OFFSET:
        fraction = ((distances - start_distance) / (goal_distance - start_distance)).clip(0, 1)
        route += normals * lateral_offset * fraction**2 * (3 - 2 * fraction)
    deviates = np.abs(path[:, None] - route).min(1).max() > _MAX_DEVIATION
    return None if deviates else lanes.to_points(route)


def build_recorded_route(states: Array) -> Array:
    """Return the recorded `states` (T, 4) as a simplified polyline (P, 2) without timing, extended straight."""
    path = lanes.to_complex(states)
    line = _to_linestring(np.append(path, path[-1] + _LENGTH_PAST_GOAL * np.exp(1j * states[-1, 2])))
    return np.asarray(shapely.get_coordinates(shapely.segmentize(shapely.simplify(line, 0.2), 1.0)))


def compute_progress(route: Array, start: complex, goal: complex, end: complex) -> float:
    """Return the fraction, in [0, 1], of `route` (P, 2) between `start` and `goal` that lies before `end`."""
    start_distance, goal_distance, end_distance = _project(shapely.linestrings(route), np.array([start, goal, end]))
    return (
        float(np.clip((end_distance - start_distance) / (goal_distance - start_distance), 0, 1))
        if goal_distance > start_distance
        else 0.0
    )
