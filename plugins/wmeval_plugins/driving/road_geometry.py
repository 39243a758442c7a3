"""A map as shapely geometries: the road surface, its continuation past the map, solid lines and forbidden zones."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import shapely

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap

MAX_LANE_GAP = 0.05
"""The gap between adjacent lanes, in metres, that counts as road."""
_RIM_PROBE_DISTANCE, _FAN_LENGTH = 10.0, 2000.0
_EXIT_LENGTH = 15.0
"""Metres past an exit inside the map's hull that count as road for any vehicle: more than half the longest one."""
_PROBE_DISTANCES = np.arange(0.5, 50, 0.5)
"""Metres past the end of a lane at which to look for the edge of the surface."""
_LANE_DROP_LENGTH = 20.0
"""A lane ends on the road, not at the map's edge, if an adjacent lane continues for this many metres."""


@attrs.frozen
class _Exit:
    """A lane end at which the road leaves or enters the map."""

    left: complex
    right: complex
    outward: complex
    is_at_rim: bool
    surface_length: float = 0.0
    """Metres of drivable area between the end of the lane and the edge of the surface."""

    def get_fan(self, length: float = _FAN_LENGTH) -> Array:
        """Return the ring (4, 2) of the area that the road may cover within `length` metres past the surface."""
        spread = (self.surface_length + length) * np.exp(1j * np.pi / 6)
        far_left, far_right = self.left + self.outward * spread, self.right + self.outward * spread.conjugate()
        return lanes.to_points([self.left, far_left, far_right, self.right])


def _compute_union(shapes: Any) -> shapely.Geometry:
    """Unite `shapes` on a micrometre grid: in floating point, GEOS can drop a lane with a near-coincident edge."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return shapely.union_all(parts[shapely.area(parts) > 0], grid_size=1e-6)


def _merge_rings(rings: Sequence[Array]) -> shapely.Geometry:
    if not (rings := [ring for ring in rings if len(ring)]):
        return shapely.Polygon()
    ring_indices = np.arange(len(rings)).repeat([len(ring) for ring in rings])
    polygons = shapely.make_valid(shapely.polygons(shapely.linearrings(np.concatenate(rings), indices=ring_indices)))
    return _compute_union(polygons).buffer(MAX_LANE_GAP, join_style="mitre").buffer(-MAX_LANE_GAP, join_style="mitre")


def _prepare_geometry(geometry: shapely.Geometry) -> shapely.Geometry:
    shapely.prepare(geometry)
    return geometry


class RoadGeometry:
    """The geometries of a map, each computed lazily. `get_road_geometry` returns a cached instance."""

    def __init__(self, road: RoadMap) -> None:
        self._network, self._drivable, self._forbidden = lanes.get_network(road), road.drivable, road.forbidden
        self.stop_lines = shapely.MultiLineString(
            [lanes.to_points([gate.left, gate.right]) for gate in self._network.gates if gate.lights or gate.lane.sign]
        )
        self._buffered_surfaces: dict[float, shapely.Geometry] = {}

    @functools.cached_property
    def surface(self) -> shapely.Geometry:
        """The union of the lanes and the other drivable areas."""
        return _prepare_geometry(_merge_rings([*(lane.outline for lane in self._network.lanes), *self._drivable]))

    def get_buffered_surface(self, distance: float) -> shapely.Geometry:
        """Return the area within `distance` metres of `surface` or of `beyond`."""
        if distance not in self._buffered_surfaces:
            self._buffered_surfaces[distance] = _prepare_geometry(
                _compute_union([self.surface, self.beyond]).buffer(distance)
            )
        return self._buffered_surfaces[distance]

    def _find_unconnected_ends(self) -> Iterator[tuple[complex, complex, complex, complex]]:
        """Yield the two corners, the outward direction and the direction of travel of each unconnected lane end."""
        successor_indices = {index for indices in self._network.successors for index in indices}
        for index, lane in enumerate(self._network.lanes):
            left, right = lanes.to_complex(lane.left), lanes.to_complex(lane.right)
            steps = np.diff(left + right)
            directions = steps[steps != 0] / np.abs(steps[steps != 0])
            if len(directions) and not self._network.successors[index]:
                yield left[-1], right[-1], directions[-1], directions[-1]
            if len(directions) and index not in successor_indices:
                yield right[0], left[0], -directions[0], directions[0]

    def _is_lane_drop(self, left: complex, right: complex, outward: complex, travel: complex) -> bool:
        """Return whether a lane ends, or begins, beside one of the same direction that continues."""
        beside = np.array([left + 1j * outward, right - 1j * outward]) + outward
        further = (left + right) / 2 + outward * (_LANE_DROP_LENGTH + 1j * np.arange(-8, 9))
        return all(
            (self._network.locate(probes, np.full(len(probes), travel))[1] > 0.5).any() for probes in (beside, further)
        )

    @functools.cached_property
    def _exits(self) -> list[_Exit]:
        hull, exits = self.surface.convex_hull, []
        for left, right, outward, travel in self._find_unconnected_ends():
            middle = (left + right) / 2
            if not shapely.contains_xy(hull, *lanes.to_points(middle + _RIM_PROBE_DISTANCE * outward)):
                exits.append(_Exit(left, right, outward, is_at_rim=True))
                continue
            probes = middle + _PROBE_DISTANCES * outward
            is_off = ~shapely.intersects_xy(self.surface, probes.real, probes.imag)
            on_surface = probes[: is_off.argmax()]
            meets_lane = (self._network.locate(on_surface, np.full(len(on_surface), travel))[0] >= 0).any()
            if is_off.any() and not meets_lane and not self._is_lane_drop(left, right, outward, travel):
                exits.append(_Exit(left, right, outward, False, _PROBE_DISTANCES[is_off.argmax()]))
        return exits

    @functools.cached_property
    def beyond(self) -> shapely.Geometry:
        """The unmapped continuation of the road: a fan from each exit.

        Inside the map's hull a fan is short, since a long one would cover the verges of other roads.
        """
        return _prepare_geometry(
            _merge_rings([end.get_fan(_FAN_LENGTH if end.is_at_rim else _EXIT_LENGTH) for end in self._exits])
        )

    def _is_in_line_with_exit(self, position: complex, direction: complex) -> bool:
        """Return whether a vehicle is in the long fan of an exit, and faces towards it or away from it."""
        return any(
            abs((direction * end.outward.conjugate()).real) > np.cos(np.pi / 4)
            and shapely.intersects_xy(shapely.Polygon(end.get_fan()), position.real, position.imag)
            for end in self._exits
        )

    def find_exit_fans(self, path: Array) -> shapely.Geometry:
        """Return the long fans of the exits inside the map's hull that a `path` (P,) of positions leaves through."""
        line, fans = shapely.linestrings(lanes.to_points(path)), []
        for end in self._exits:
            if not end.is_at_rim and line.intersects(shapely.linestrings(lanes.to_points([end.left, end.right]))):
                nearest = np.abs((path[1:] + path[:-1]) / 2 - (end.left + end.right) / 2) - np.abs(np.diff(path)) / 2
                if (np.diff(path)[nearest.argmin()] * end.outward.conjugate()).real > 0:
                    fans.append(end.get_fan())
        return _merge_rings(fans)

    def find_unmapped_steps(self, centres: Array, directions: Array) -> Array:
        """Return a mask (B, T) of the steps at which `centres` (B, T) are on a road that is not mapped.

        That lasts from leaving the surface by an exit, or from a start past one, until the return to the surface.
        """
        is_off = np.isfinite(centres) & ~shapely.intersects_xy(self.surface, centres.real, centres.imag)
        is_unmapped = np.zeros_like(is_off)
        edges = np.diff(is_off, axis=1, prepend=False, append=False).nonzero()
        for drive, first, stop in zip(edges[0][::2], edges[1][::2], edges[1][1::2], strict=True):
            position = centres[drive, first]
            if first and np.isfinite(previous := centres[drive, first - 1]):
                # The whole step is tested, since it may be longer than a short fan.
                is_past_exit = self.beyond.intersects(shapely.linestrings(lanes.to_points([previous, position])))
            else:
                is_past_exit = shapely.intersects_xy(self.beyond, position.real, position.imag)
                is_past_exit |= self._is_in_line_with_exit(position, directions[drive, first])
            is_unmapped[drive, first:stop] = is_past_exit
        return is_unmapped

    @functools.cached_property
    def solid_lines(self) -> shapely.Geometry:
        """The solid lines outside junctions. Inside one, crossing traffic has to drive over them."""
        outside = [lane for lane in self._network.lanes if not lane.in_intersection]
        bounds = [lane.left for lane in outside if lane.left_solid] + [
            lane.right for lane in outside if lane.right_solid
        ]
        return _prepare_geometry(shapely.line_merge(shapely.union_all([shapely.LineString(bound) for bound in bounds])))

    @functools.cached_property
    def forbidden(self) -> shapely.Geometry:
        """The union of the forbidden zones."""
        return _prepare_geometry(_merge_rings(self._forbidden))


get_road_geometry = lanes.cache_weakly(RoadGeometry)
