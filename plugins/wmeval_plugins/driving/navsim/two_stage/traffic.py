"""NAVSIM's reactive traffic: vehicles follow their lane by the intelligent driver model (IDM).

Within a scene, vehicles update in order and each sees the new state of those before it. So the simulation is
vectorized across scenes: one operation updates the k-th active vehicle of every scene.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim.scene import AXLE_TO_CENTRE, DT, EGO_SIZE, STEP_COUNT, translate_forward
from wmeval_plugins.driving.navsim.two_stage.maps import LaneMap
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import boxes_overlap

_MAX_SNAP_DISTANCE, _MAX_EGO_DISTANCE, _HEADING_LOOKAHEAD = 3.0, 100.0, 0.5
_DEFAULT_TARGET_SPEED, _PARKED_SPEED = 10.0, 0.1
_MIN_GAP, _HEADWAY, _MAX_ACCELERATION, _MAX_DECELERATION = 1.0, 1.5, 1.0, 2.0
_CORNERS = np.array([[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]])


@attrs.frozen(eq=False)
class Placement:
    """The V vehicles of one scene at step 0, of which N are active."""

    states: Array
    """(V, 4) The logged x, y, heading and speed."""
    sizes: Array
    active: Array
    """(N,) Indices of the vehicles that follow a baseline."""
    baselines: Array
    """(N,) Their line strings."""
    progress: Array
    """(N,) Their arc lengths along those."""
    poses: Array
    """(N, 3) Their poses there."""
    target_speeds: Array
    parked: Array
    """Indices of the inactive vehicles that stay at their logged pose. The others vanish."""


def _build_boxes(poses: Array, sizes: Array) -> Array:
    return shapely.polygons(from_frame(_CORNERS * sizes[:, None], poses[:, None]))


def _snap_to_baselines(baselines: Array, points: Array) -> tuple[Array, Array]:
    """Return the arc length and the pose (N, 3) of each baseline's nearest point."""
    progress = shapely.line_locate_point(baselines, points)
    behind, here, ahead = (
        shapely.get_coordinates(shapely.line_interpolate_point(baselines, np.maximum(progress + offset, 0)))
        for offset in (-_HEADING_LOOKAHEAD, 0, _HEADING_LOOKAHEAD)
    )
    direction = np.where((ahead == here).all(1, keepdims=True), here - behind, ahead - here)
    return progress, np.column_stack([here, np.arctan2(direction[:, 1], direction[:, 0])])


def place_vehicles(states: Array, sizes: Array, ego: Array, lane_map: LaneMap) -> Placement:
    """Snap the vehicles of a scene to their lanes.

    Args:
        states: (V, 4) x, y, heading and speed of each box's centre, in stored order.
        sizes: (V, 2) Length and width.
        ego: (3,) The pose of the ego's rear axle.
        lane_map: The scene's map.
    """
    points = shapely.points(states[:, :2])
    vehicle, segment, is_on_road = lane_map.find_segments(points)
    progress, poses = _snap_to_baselines(lane_map.baselines[segment], points[vehicle])
    # NAVSIM does not wrap the heading difference.
    order = np.lexsort([segment, np.abs(poses[:, 2] - states[vehicle, 2]), vehicle])
    best = order[np.unique(vehicle[order], return_index=True)[1]]
    is_near = np.hypot(*(poses[best, :2] - states[vehicle[best], :2]).T) <= _MAX_SNAP_DISTANCE
    is_parked = (states[:, 3] < _PARKED_SPEED) & ~is_on_road
    is_parked[vehicle[best[~is_near]]] = True

    best = best[is_near]
    box_poses, box_sizes = poses[best], sizes[vehicle[best]]
    is_active = ~boxes_overlap(translate_forward(ego[:3], AXLE_TO_CENTRE), np.array(EGO_SIZE), box_poses, box_sizes)
    overlaps = np.tril(boxes_overlap(box_poses[:, None], box_sizes[:, None], box_poses, box_sizes), -1)
    for index in np.flatnonzero(overlaps.any(1)):
        is_active[index] &= not (overlaps[index] & is_active).any()
    best = best[is_active]

    target_speeds = [_DEFAULT_TARGET_SPEED]
    for limit in lane_map.speed_limits[segment[best]]:  # without a limit, NAVSIM reuses the previous vehicle's
        target_speeds.append(limit if limit > 0 else target_speeds[-1])
    return Placement(
        states, sizes, vehicle[best], lane_map.baselines[segment[best]], progress[best], poses[best],
        np.array(target_speeds[1:]), np.flatnonzero(is_parked),
    )  # fmt: skip


class _Paths:
    """The paths of N vehicles, concatenated along one axis of arc length."""

    def __init__(self, baselines: Array) -> None:
        points, owner = shapely.get_coordinates(baselines, return_index=True)
        edges = np.diff(points, axis=0)
        # A path is its baseline without the last vertex, so that each vertex has an outgoing edge.
        is_kept = owner[:-1] == owner[1:]
        points, owner, edges = points[:-1][is_kept], owner[:-1][is_kept], edges[is_kept]
        self._vertices = np.column_stack([points, np.unwrap(np.arctan2(edges[:, 1], edges[:, 0]))])
        self._distances = np.concatenate([[0], np.cumsum(np.hypot(*edges[:-1].T))])
        first, last = (
            np.searchsorted(owner, range(len(baselines))),
            np.searchsorted(owner, range(len(baselines)), "right") - 1,
        )
        self._starts, self._ends = self._distances[first], self._distances[last]
        self._last_edge_starts = self._distances[np.maximum(last - 1, first)]
        self.lengths = self._ends - self._starts

    def _clamp(self, paths: Array, progress: Array) -> Array:
        return np.clip(self._starts[paths] + progress, self._starts[paths], self._ends[paths])

    def _interpolate(self, distances: Array) -> Array:
        upper = np.searchsorted(self._distances, distances).clip(1, len(self._distances) - 1)
        span = self._distances[upper] - self._distances[upper - 1]
        weight = (distances - self._distances[upper - 1]) / np.where(span > 0, span, 1)
        return self._vertices[upper - 1] + weight[:, None] * (self._vertices[upper] - self._vertices[upper - 1])

    def get_poses(self, paths: Array, progress: Array) -> Array:
        """Return the poses (N, 3) at `progress`, which is clamped to each path."""
        return self._interpolate(self._clamp(paths, progress))

    def buffer_sections(self, paths: Array, start: Array, end: Array, widths: Array) -> Array:
        """Return the polygons that the sections from `start` to `end` sweep. An empty section is the last edge."""
        start, end = self._clamp(paths, start), self._clamp(paths, end)
        start = np.where(start < self._ends[paths], start, self._last_edge_starts[paths])
        first = np.searchsorted(self._distances, start, "right")
        counts = np.maximum(np.searchsorted(self._distances, end) - first, 0) + 2
        line, offsets = np.repeat(np.arange(len(paths)), counts), np.cumsum(counts) - counts
        points = self._vertices[
            (np.arange(counts.sum()) + (first - 1 - offsets)[line]).clip(max=len(self._vertices) - 1), :2
        ]
        points[offsets], points[offsets + counts - 1] = self._interpolate(start)[:, :2], self._interpolate(end)[:, :2]
        return shapely.buffer(shapely.linestrings(points, indices=line), widths / 2, quad_segs=16, cap_style="flat")


class _Simulation:
    """The N active vehicles of B scenes. Obstacle arrays have N + B entries, with each scene's ego at the end."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        counts = [len(placement.active) for placement in placements]
        self.scene = np.repeat(np.arange(len(counts)), counts)
        self.slot = np.concatenate([np.arange(count) for count in counts])
        count, everyone = len(self.scene), np.arange(len(self.scene))
        self.sizes = np.concatenate([placement.sizes[placement.active] for placement in placements])
        self.progress = np.concatenate([placement.progress for placement in placements])
        self.target_speeds = np.concatenate([placement.target_speeds for placement in placements])
        self.paths = _Paths(np.concatenate([placement.baselines for placement in placements]))

        self.states = np.zeros((count + len(counts), 4))
        self.states[:count, :3] = self.paths.get_poses(everyone, self.progress)
        self.states[:count, 3] = np.concatenate([placement.states[placement.active, 3] for placement in placements])
        self.is_present = np.ones(len(self.states), bool)
        self.footprints, self.bounds = np.empty(len(self.states), object), np.empty((len(self.states), 4))
        self._set_footprints(everyone, _build_boxes(np.concatenate([p.poses for p in placements]), self.sizes))
        self.obstacles = np.full((len(counts), max(counts) + 1), -1)
        """(B, slots + 1) The vehicles of each scene in order, then its ego. -1 is padding."""
        self.obstacles[self.scene, self.slot], self.obstacles[:, -1] = everyone, count + np.arange(len(counts))
        self.corridors, self.corridor_bounds = np.empty(count, object), np.empty((count, 4))
        self.corridor_progress = np.full(count, np.nan)
        """The progress at which each corridor was built. A later corridor lies inside it."""
        self._update_corridors(everyone)
        self.is_fresh = np.ones(count, bool)

    def _set_footprints(self, indices: Array, footprints: Array) -> None:
        self.footprints[indices], self.bounds[indices] = footprints, shapely.bounds(footprints)

    def _update_corridors(self, vehicles: Array) -> None:
        stale = vehicles[self.corridor_progress[vehicles] != self.progress[vehicles]]
        if len(stale):
            end = self.paths.lengths[stale]
            corridors = self.paths.buffer_sections(stale, self.progress[stale], end, self.sizes[stale, 1])
            self.corridors[stale], self.corridor_bounds[stale] = corridors, shapely.bounds(corridors)
            self.corridor_progress[stale] = self.progress[stale]

    def _find_leaders(self, vehicles: Array) -> tuple[Array, Array, Array]:
        """Return the rows of `vehicles` that have a leader, the leaders, and the gaps."""
        others = self.obstacles[self.scene[vehicles]]
        corridor, bounds = self.corridor_bounds[vehicles, None], self.bounds[others]
        is_near = ((bounds[..., :2] <= corridor[..., 2:]) & (corridor[..., :2] <= bounds[..., 2:])).all(-1)
        row, column = np.nonzero(is_near & (others >= 0) & (others != vehicles[:, None]) & self.is_present[others])
        other = others[row, column]
        self._update_corridors(vehicles[np.unique(row)])
        touches = shapely.intersects(self.corridors[vehicles[row]], self.footprints[other])
        row, other = row[touches], other[touches]
        gaps = shapely.distance(self.footprints[vehicles[row]], self.footprints[other])
        order = np.lexsort([gaps, row])  # a tie goes to the first in stored order, with the ego last
        nearest = order[np.unique(row[order], return_index=True)[1]]
        return row[nearest], other[nearest], gaps[nearest]

    def _advance(self, vehicles: Array) -> None:
        speed, (length, width) = self.states[vehicles, 3], self.sizes[vehicles].T
        gap, leader_speed = self.paths.lengths[vehicles] - self.progress[vehicles] - length / 2, np.zeros(len(vehicles))
        row, leader, gap_to_leader = self._find_leaders(vehicles)
        gap[row] = gap_to_leader
        leader_speed[row] = self.states[leader, 3] * np.cos(self.states[leader, 2] - self.states[vehicles[row], 2])
        braking_distance = speed * (speed - leader_speed) / (2 * math.sqrt(_MAX_ACCELERATION * _MAX_DECELERATION))
        desired_gap = _MIN_GAP + _HEADWAY * speed + braking_distance
        factor = 1 - (speed / self.target_speeds[vehicles]) ** 4 - (desired_gap / np.maximum(gap, _MIN_GAP)) ** 2
        acceleration = np.clip(_MAX_ACCELERATION * factor, -_MAX_DECELERATION, _MAX_ACCELERATION)
        new_speed = np.maximum(speed + DT * acceleration, 0)

        has_changed = (speed > 0) | (new_speed > 0) | self.is_fresh[vehicles]
        vehicles, speed, new_speed, length, width = (
            a[has_changed] for a in (vehicles, speed, new_speed, length, width)
        )
        self.progress[vehicles] += DT * speed
        progress = self.progress[vehicles]
        poses = self.paths.get_poses(vehicles, progress)
        self.states[vehicles], self.is_fresh[vehicles] = np.column_stack([poses, new_speed]), False
        if len(vehicles):
            end = progress + length / 2 + _HEADWAY * new_speed
            ahead = self.paths.buffer_sections(vehicles, progress - length / 2, end, width)
            # A collection has the distances and intersections of the union, at a fraction of its cost.
            parts = np.column_stack([_build_boxes(poses, self.sizes[vehicles]), ahead])
            self._set_footprints(vehicles, shapely.geometrycollections(parts))

    def step(self, egos: Array) -> Array:
        """Advance by one step around `egos` (B, 4). Return the states (N, 4), with NaN for a removed vehicle."""
        count = len(self.scene)
        self.states[count:] = egos
        # NAVSIM centres this box on the rear axle.
        self._set_footprints(self.obstacles[:, -1], _build_boxes(egos[:, :3], np.tile(EGO_SIZE, (len(egos), 1))))
        self.is_present[:count] &= np.hypot(*(self.states[:count, :2] - egos[self.scene, :2]).T) <= _MAX_EGO_DISTANCE
        for column in self.obstacles[:, :-1].T:
            if len(vehicles := column[(column >= 0) & self.is_present[column]]):
                self._advance(vehicles)
        return np.where(self.is_present[:count, None], self.states[:count], np.nan)


def _add_parked_vehicles(placement: Placement, states: Array) -> None:
    """Fill in `states` (V, 41, 4) of each parked vehicle, at the steps at which it touches no other vehicle."""
    parked, active = placement.parked, placement.active
    poses, sizes = placement.states[parked, :3], placement.sizes[parked]
    is_shown = ~boxes_overlap(
        poses[:, None, None], sizes[:, None, None], states[active, 1:, :3], placement.sizes[active, None]
    ).any(1)
    overlaps = np.tril(boxes_overlap(poses[:, None], sizes[:, None], poses, sizes), -1)
    for index in np.flatnonzero(overlaps.any(1)):
        is_shown[index] &= ~is_shown[overlaps[index]].any(0)
    states[parked, 1:] = np.where(is_shown[..., None], placement.states[parked, None], np.nan)


def simulate_traffic(placements: Sequence[Placement], egos: Array) -> list[Array]:
    """Simulate the vehicles of B scenes as they react to the ego.

    Args:
        placements: The initial state of each scene.
        egos: (B, 41, 4) x, y, heading and speed of the ego's rear axle, in the map's frame.

    Returns:
        For each scene, the states (V, 41, 4) of its vehicles, with NaN where one is absent.
    """
    counts = [len(placement.active) for placement in placements]
    active_states = np.empty((0, STEP_COUNT, 4))
    if any(counts):
        simulation = _Simulation(placements)
        active_states = np.stack([simulation.step(egos[:, step]) for step in range(STEP_COUNT)], axis=1)
    results = []
    for placement, moved in zip(placements, np.split(active_states, np.cumsum(counts)[:-1]), strict=True):
        states = np.full((len(placement.states), STEP_COUNT + 1, 4), np.nan)
        states[:, 0], states[placement.active, 1:] = placement.states, moved
        _add_parked_vehicles(placement, states)
        results.append(states)
    return results
