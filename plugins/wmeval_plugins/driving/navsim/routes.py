"""The route of a recorded trajectory on a map of lanes: its centreline, its lanes, and their red phases.

As in `wmeval_sdk.lanes`, a position is the complex number x + iy.
"""

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving.road_geometry import MAX_LANE_GAP
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import LightState, RoadMap

_COS_ALIGNED = np.cos(np.pi / 4)
_MAX_SEGMENT_LENGTH = 4.0
"""The maximum length in metres of the lane segments that are compared with a centreline."""
_ROAD_WIDTH = 20.0
"""Metres from a centreline within which a lane of the same direction is on the route."""


def _remove_duplicates(positions: Array) -> Array:
    """Remove consecutive duplicates from `positions`, since a zero-length segment has no direction."""
    return np.asarray(positions[np.abs(np.diff(positions, prepend=np.inf)) > 1e-3])


@attrs.frozen(eq=False)
class Polyline:
    """A polyline through distinct `positions` (P,)."""

    positions: Array

    def project(self, query_positions: Array, direction: Array) -> tuple[Array, Array, Array]:
        """Return, each (N,): the distance from the line, whether the direction is aligned, and if past its start."""
        distances, steps = lanes.compute_arc_length(self.positions), np.diff(self.positions)
        line = shapely.linestrings(lanes.to_points(self.positions))
        along = shapely.line_locate_point(line, shapely.points(lanes.to_points(query_positions)))
        step = steps[np.searchsorted(distances[1:-1], along)]
        return (
            np.abs(query_positions - np.interp(along, distances, self.positions)),
            np.cos(np.angle(direction * step.conj())) > _COS_ALIGNED,
            along > 0,
        )


class LaneIndex:
    """A map's lanes as polygons, indexed as in its network. `get_lane_index` caches one per map."""

    def __init__(self, road: RoadMap) -> None:
        self.network = lanes.get_network(road)
        self.areas = np.array([shapely.Polygon(lane.outline) for lane in self.network.lanes])
        self.buffered_areas = shapely.buffer(shapely.make_valid(self.areas), MAX_LANE_GAP, join_style="bevel")
        """Dilated, so that the gap between two adjacent lanes belongs to both."""
        self._tree = shapely.STRtree(self.buffered_areas)
        centres = shapely.segmentize(
            [shapely.LineString(lane.centerline) for lane in self.network.lanes], _MAX_SEGMENT_LENGTH
        )
        self._centres = [_remove_duplicates(lanes.to_complex(shapely.get_coordinates(centre))) for centre in centres]
        index_by_id = {lane.id: index for index, lane in enumerate(self.network.lanes)}
        self._gate_by_successor = {
            lane: index
            for index, gate in enumerate(self.network.gates)
            for lane in self.network.successors[index_by_id[gate.lane.id]]
            if gate.lights
        }

    def find_intersecting(self, shape: shapely.Geometry) -> Array:
        """Return the sorted indices of the lanes that intersect `shape`."""
        return np.sort(self._tree.query(shape, "intersects"))

    def find_centerline(self, trajectory: Array, length: float) -> Polyline | None:
        """Find the centreline of a lane at the start of `trajectory` (T, 3) and of its nearest successors.

        The line extends at least `length` metres, extrapolated straight where the map ends. The result is None if the
        trajectory's heading deviates from every candidate by 45 degrees or more.
        """
        path, heading, candidates = lanes.to_complex(trajectory), np.exp(1j * trajectory[:, 2]), []
        for lane in self.find_intersecting(shapely.Point(trajectory[0, :2])):
            centre = _remove_duplicates(self.network.trace_centreline(lane, length, towards=path))
            if len(centre) > 1:
                line = Polyline(np.append(centre, centre[-1] + length * np.exp(1j * np.angle(centre[-1] - centre[-2]))))
                distance, is_aligned, _ = line.project(path, heading)
                if is_aligned.all():
                    candidates.append((distance.mean(), line))
        return min(candidates, key=lambda pair: pair[0])[1] if candidates else None

    def select_route_lanes(self, line: Polyline, candidates: Array) -> Array:
        """Select the `candidates` that run beside `line` and are aligned with it wherever they are near it."""
        centres = [self._centres[lane] for lane in candidates]
        lane = np.repeat(candidates, [len(centre) - 1 for centre in centres])
        first, last = (np.concatenate([centre[ends] for centre in centres]) for ends in (slice(-1), slice(1, None)))
        distance, is_aligned, is_past_start = line.project((first + last) / 2, last - first)
        is_near = distance < _ROAD_WIDTH
        return np.setdiff1d(lane[is_near & is_past_start], lane[is_near & ~is_aligned])

    def list_red_lanes(self, route: Array, times: Array) -> list[tuple[shapely.Polygon, Array]]:
        """List the lanes of `route` that start at a light, each with whether its turn is red at `times` (T,)."""
        red_lanes = []
        for lane in filter(self._gate_by_successor.__contains__, route):
            # A turn off the route may begin with a straight segment, whose signal does not apply to the route.
            if (successors := self.network.successors[lane]) and not np.isin(successors, route).any():
                continue
            light_states = self.network.get_light_states(np.full(len(times), self._gate_by_successor[lane]), times)
            turn = lanes.TURNS.index(self.network.lanes[lane].turn or "straight")
            red_lanes.append(
                (self.areas[lane], np.isin(light_states[:, turn], (LightState.RED, LightState.RED_YELLOW)))
            )
        return red_lanes


get_lane_index = lanes.cache_weakly(LaneIndex)
