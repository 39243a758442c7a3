"""Vectorised queries on a road map: the lane at a position, the stop lines on a path, and their lights.

A position is the complex number x + iy in metres, and a direction is a complex number of magnitude 1.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
import numpy as np
lazy import shapely

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError
from wmeval_sdk.scenes.records import Lane, Light, LightState, RoadMap, view_read_only

__all__ = [
    "TURNS",
    "TURN_ANGLE",
    "Crossings",
    "Gate",
    "Network",
    "Signals",
    "cache_weakly",
    "compute_arc_length",
    "get_network",
    "to_complex",
    "to_points",
]

TURNS: tuple[Literal["left", "straight", "right"], ...] = ("left", "straight", "right")
"""The turn directions, in the order of every axis of length 3."""
TURN_ANGLE = np.pi / 6
"""The change of heading, in radians and within 30 m past a stop line, above which a path turns."""
_TURN_DISTANCE = 30.0
_MAX_LANE_KM = 20_000
_CELL_SIZE, _TILE_LENGTH = 2.0, 4.0


def to_complex(coordinates: Array) -> Array:
    """Convert points or states (..., 2 or more) to complex positions (...)."""
    return coordinates[..., 0] + 1j * coordinates[..., 1]


def to_points(positions: Array | Sequence[complex] | complex) -> Array:
    """Convert complex positions (...) to points (..., 2)."""
    return np.array(positions, complex, order="C")[..., None].view(float)


def compute_arc_length(path: Array) -> Array:
    """Return the cumulative length (..., T) of a `path` (..., T) of positions. A segment with NaN has length 0."""
    distances = np.zeros(path.shape)
    np.cumsum(np.fmax(np.abs(path[..., 1:] - path[..., :-1]), 0), axis=-1, out=distances[..., 1:])
    return distances


def cache_weakly[K, V](build: Callable[[K], V]) -> Callable[[K], V]:
    """Decorate a function of one argument, such as a map, to cache its result for the argument's lifetime."""
    cache: weakref.WeakKeyDictionary[K, V] = weakref.WeakKeyDictionary()

    @functools.wraps(build)
    def get_cached(key: K) -> V:
        if key not in cache:
            cache[key] = build(key)
        return cache[key]

    return get_cached


def _expand_counts(counts: Array) -> tuple[Array, Array]:
    """For groups of sizes `counts`, return each member's group index and its index within that group."""
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - (np.cumsum(counts) - counts)[items]


class Signals:
    """The states over time of groups of traffic lights. A group has the state of its first light that is not off."""

    def __init__(self, groups: Sequence[Sequence[Light]]) -> None:
        rows = {light: row for row, light in enumerate(dict.fromkeys(light for group in groups for light in group))}
        change_count = max((len(light.times) for light in rows), default=0)
        # The last row is a light that is always off, and the first column is the time before any change.
        self._times = np.full((len(rows) + 1, change_count), np.inf)
        self._states = np.full((len(rows) + 1, change_count + 1), LightState.OFF)
        self._periods = np.array([*(light.period or np.inf for light in rows), np.inf])
        for light, row in rows.items():
            self._times[row, : len(light.times)] = light.times
            self._states[row, 1 : len(light.times) + 1] = light.states
            if light.period:
                self._states[row, 0] = light.states[-1]
        self._group_rows = np.full((len(groups), max([1, *map(len, groups)])), -1)
        for group_rows, group in zip(self._group_rows, groups, strict=True):
            group_rows[: len(group)] = [rows[light] for light in group]

    def get_states(self, groups: Array, times: Array) -> Array:
        """Look up the states of groups.

        Args:
            groups: (...) Indices into the constructor's `groups`.
            times: (...) Seconds on the scene's clock, broadcast with `groups`.

        Returns:
            (...) Values of `LightState`.
        """
        rows = self._group_rows[groups]
        clock, periods = times[..., None] + 1e-6, self._periods[rows]  # a step's time may round to just before it
        clock = np.where(np.isfinite(periods), clock % periods, clock)
        states = self._states[rows, (self._times[rows] <= clock[..., None]).sum(-1)]
        return np.take_along_axis(states, (states != LightState.OFF).argmax(-1)[..., None], -1)[..., 0]


@attrs.frozen(eq=False)
class Gate:
    """The exit line of a lane that has a stop line or a sign, or that leads into a junction."""

    lane: Lane
    """The lane that it ends."""
    left: complex
    """The position of its left end."""
    right: complex
    """The position of its right end."""
    forward: complex
    """The direction of travel."""
    lights: tuple[Light, ...]
    """The lights that govern it."""
    turns: tuple[bool, ...]
    """Which of `TURNS` the lane allows."""

    def list_lights(self, turn: str) -> list[Light]:
        """List the lights that govern `turn`, with arrows before the lights that they override."""
        governing = (light for light in self.lights if turn in light.directions)
        return sorted(governing, key=lambda light: len(light.directions))


@attrs.frozen(eq=False)
class Crossings:
    """N forward crossings of a gate by a path."""

    path: Array = attrs.field(converter=view_read_only)
    """(N,) The index of the path."""
    gate: Array = attrs.field(converter=view_read_only)
    """(N,) The index into `Network.gates`."""
    step: Array = attrs.field(converter=view_read_only)
    """(N,) The last step before the crossing."""
    fraction: Array = attrs.field(converter=view_read_only)
    """(N,) The crossing's position between `step` and the next step, in [0, 1)."""
    turns: Array = attrs.field(converter=view_read_only)
    """(N, 3) A mask of the turn that the path takes, or of all that the lane allows if the path ends too early."""

    def interpolate(self, values: Array) -> Array:
        """Interpolate `values` (paths, T) at each crossing, which gives (N,)."""
        before, after = values[self.path, self.step], values[self.path, self.step + 1]
        return np.asarray(before + self.fraction * (after - before))


class _TileIndex:
    """A spatial index: the lanes as short quadrilaterals, sorted by the grid cells that they overlap."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        left, right = (
            to_complex(np.concatenate([getattr(lane, side) for lane in lanes])) for side in ("left", "right")
        )
        point_lanes, _ = _expand_counts(np.array([len(lane.left) for lane in lanes]))
        steps = np.diff(left + right) / 2 * (np.diff(point_lanes) == 0)
        if not max(np.abs(steps).sum(), np.abs(left - right).max() ** 2) < _MAX_LANE_KM * 1000:
            raise UserError(
                f"The map has over {_MAX_LANE_KM:,} km of lanes, or lanes kilometres wide. Its units must be metres."
            )
        tile_counts = np.ceil(np.abs(steps) / _TILE_LENGTH).astype(int)
        segment, tile_offset = _expand_counts(tile_counts)
        fractions = (tile_offset + np.array([[0], [1]])) / tile_counts[segment]
        on_left, on_right = ((1 - fractions) * side[segment] + fractions * side[segment + 1] for side in (left, right))
        self.corners = np.concatenate([on_left, on_right[::-1]])
        self.lane, self.direction = point_lanes[segment], steps[segment] / np.abs(steps[segment])
        cells = self._compute_cells(self.corners)
        low, span = cells.min(0), np.ptp(cells, axis=0) + 1
        tile, cell = _expand_counts(span.prod(-1))
        keys = self._compute_keys(low[tile] + np.stack(np.divmod(cell, span[tile, 1]), -1))
        self.tile_indices, self.keys = tile[np.argsort(keys, kind="stable")], np.sort(keys)

    @staticmethod
    def _compute_cells(positions: Array) -> Array:
        return np.asarray(
            np.floor(np.fmax(np.fmin(to_points(positions) / _CELL_SIZE, 2**30), -(2**30))), np.int64
        )  # NaN: no lane

    @staticmethod
    def _compute_keys(cells: Array) -> Array:
        return np.asarray((cells[:, 0] << 32) + cells[:, 1])

    def find_containing_tiles(self, positions: Array) -> tuple[Array, Array]:
        """Return the position index and the tile index of every pair in which the tile contains the position."""
        keys = self._compute_keys(self._compute_cells(positions))
        first = np.searchsorted(self.keys, keys)
        position_indices, offsets = _expand_counts(np.searchsorted(self.keys, keys, "right") - first)
        tile = self.tile_indices[first[position_indices] + offsets]
        corners = self.corners.take(tile, axis=1) - positions[position_indices]
        x, y = corners.real, corners.imag
        inside = np.zeros(len(tile), bool)
        for a, b in ((0, 1), (1, 2), (2, 3), (3, 0)):  # count the edges that a ray along +x crosses
            inside ^= ((y[a] > 0) != (y[b] > 0)) & ((x[a] * y[b] > x[b] * y[a]) == (y[b] > 0))
        return position_indices[inside], tile[inside]


class Network:
    """The indexed lanes and gates of a map. `get_network` returns a cached instance.

    Attributes:
        lanes: The L lanes. A lane index refers to this tuple, and -1 means no lane.
        successors: For each lane, the indices of its successors.
        limits: (L + 1,) The speed limits in m/s, NaN where there is none. The last entry is for the index -1.
        in_intersection: (L + 1,) Whether a lane is inside a junction. The last entry is for the index -1.
        gates: The G gates.
        lefts: (G,) `Gate.left` of each gate.
        rights: (G,) `Gate.right` of each gate.
        forwards: (G,) `Gate.forward` of each gate.
        turns: (G, 3) `Gate.turns` of each gate.
    """

    def __init__(self, road: RoadMap) -> None:
        self.lanes = tuple(road.lanes.values())
        lane_indices = {name: index for index, name in enumerate(road.lanes)}
        self.successors = [
            [lane_indices[name] for name in lane.successors if name in lane_indices] for lane in self.lanes
        ]
        self.limits = view_read_only(np.array([*(lane.speed_limit for lane in self.lanes), None], float))
        self.in_intersection = view_read_only([*(lane.in_intersection for lane in self.lanes), False])
        self._centres = [view_read_only(to_complex(lane.centerline)) for lane in self.lanes]
        stop_lines = {line.lane: line for line in road.stop_lines}
        self.gates: list[Gate] = []
        for lane, successor_indices, centre in zip(self.lanes, self.successors, self._centres, strict=True):
            line, enters_junction = (
                stop_lines.get(lane.id),
                self.in_intersection[successor_indices].any() and not lane.in_intersection,
            )
            steps = np.diff(centre)
            if not (line or lane.sign or enters_junction) or not steps.any():
                continue
            left, right = to_complex(np.array([lane.left[-1], lane.right[-1]] if line is None else line.ends))
            step = steps[np.where(steps == 0, np.inf, np.abs(centre[1:] - steps / 2 - (left + right) / 2)).argmin()]
            if (width := ((left - right) / step).imag) == 0:
                continue
            available_turns = {self.lanes[index].turn for index in successor_indices} or {None}
            lights = tuple(road.lights[name] for name in line.lights if name in road.lights) if line else ()
            turns = tuple(turn in available_turns or None in available_turns for turn in TURNS)
            left, right = (left, right) if width > 0 else (right, left)
            self.gates.append(Gate(lane, left, right, step / abs(step), lights, turns))
        frames = np.array([(gate.left, gate.right, gate.forward) for gate in self.gates], complex).reshape(-1, 3)
        self.lefts, self.rights, self.forwards = view_read_only(frames.T)
        self.turns = view_read_only(np.array([gate.turns for gate in self.gates], bool).reshape(-1, 3))
        self._continuations: dict[int, Any] = {}
        self._signals = Signals([gate.list_lights(turn) for gate in self.gates for turn in TURNS])
        self._tiles = _TileIndex(self.lanes) if self.lanes else None

    def locate(self, positions: Array, direction: Array) -> tuple[Array, Array]:
        """Find the lane that contains each position and best matches its direction.

        Args:
            positions: (...) Complex positions.
            direction: (...) Complex directions.

        Returns:
            The lane indices (...), and the cosines (...) between lane and direction. -1 and NaN outside all lanes.
        """
        lanes, cosines = np.full(positions.size, -1), np.full(positions.size, np.nan)
        if tiles := self._tiles:
            position_indices, tile = tiles.find_containing_tiles(positions.ravel())
            cosine = (tiles.direction[tile] * direction.ravel()[position_indices].conj()).real
            np.fmax.at(cosines, position_indices, cosine)
            best = cosine == cosines[position_indices]
            np.maximum.at(lanes, position_indices[best], tiles.lane[tile[best]])
        return lanes.reshape(positions.shape), cosines.reshape(positions.shape)

    def find_approaches(self, paths: Array, within: float = 0.0) -> tuple[Array, Array, Array, Array]:
        """Find the N pairs of a path and a gate whose bounding boxes are close.

        Args:
            paths: (paths, T) Complex positions.
            within: The distance in metres up to which every pair is included.

        Returns:
            The path indices (N,), the gate indices (N,), the signed distances past the gate (N, T) in metres, and
            the lateral coordinates (N, T), which are 0 at the gate's left end and 1 at its right end.
        """
        left, span, forward = self.lefts, self.rights - self.lefts, self.forwards
        is_near = np.ones((len(paths), len(left)), bool)
        margin = np.abs(span) + within
        for axis, gates in ((paths.real, left.real), (paths.imag, left.imag)):
            is_near &= np.fmin.reduce(axis, 1, keepdims=True) <= gates + margin
            is_near &= np.fmax.reduce(axis, 1, keepdims=True) >= gates - margin
        path, gate = is_near.nonzero()
        local = (paths[path] - left[gate, None]) * forward[gate, None].conj()
        line = (span * forward.conj())[gate, None]
        across = local.imag / line.imag
        return path, gate, local.real - across * line.real, across

    def find_crossings(self, paths: Array) -> Crossings:
        """Return every forward crossing of a gate by `paths` (paths, T) of positions, sorted by path."""
        path, gate, past, across = self.find_approaches(paths)
        pair, step = ((past[:, :-1] <= 0) & (past[:, 1:] > 0)).nonzero()
        fraction = past[pair, step] / (past[pair, step] - past[pair, step + 1])
        offset = across[pair, step] + fraction * (across[pair, step + 1] - across[pair, step])
        is_crossing = (offset >= 0) & (offset < 1)  # half open, since neighbouring lines share an end
        path, gate, step, fraction = (
            path[pair[is_crossing]],
            gate[pair[is_crossing]],
            step[is_crossing],
            fraction[is_crossing],
        )

        rows, crossing_paths = np.arange(len(path)), paths[path]
        distance_past = compute_arc_length(crossing_paths)
        distance_past -= ((1 - fraction) * distance_past[rows, step] + fraction * distance_past[rows, step + 1])[
            :, None
        ]
        last = (distance_past < np.minimum(distance_past[:, -1:], _TURN_DISTANCE)).sum(1)
        earlier = np.maximum((distance_past < distance_past[rows, last, None] - 2).sum(1) - 1, 0)
        heading_change = np.angle(
            (crossing_paths[rows, last] - crossing_paths[rows, earlier]) * self.forwards[gate].conj()
        )
        straight = (np.abs(heading_change) <= TURN_ANGLE) & (distance_past[:, -1] >= _TURN_DISTANCE)
        observed_turns = (
            np.stack([heading_change > TURN_ANGLE, straight, heading_change < -TURN_ANGLE], -1) & self.turns[gate]
        )
        return Crossings(
            path, gate, step, fraction, np.where(observed_turns.any(1, keepdims=True), observed_turns, self.turns[gate])
        )

    def get_light_states(self, gates: Array, times: Array) -> Array:
        """Return the `LightState` values (..., 3), by turn, of the gate indices `gates` (...) at `times` (...)."""
        return self._signals.get_states(gates[..., None] * 3 + np.arange(3), times[..., None])

    def trace_centreline(self, lane: int, length: float, towards: Array | None = None) -> Array:
        """Trace the centreline of a lane and its successors.

        Args:
            lane: The index of the first lane.
            length: The minimum length in metres past that lane. The line is shorter if the map ends first.
            towards: Positions that select the nearest successor at a fork. By default, the straightest is selected.

        Returns:
            (P,) Complex positions.
        """

        def compute_cost(successor: int) -> float:
            candidate = self._centres[successor]
            heading_change = abs(np.angle((candidate[-1] - candidate[0]) * (line[-1] - line[-2]).conjugate()))
            if targets is None:
                return float(heading_change)
            if successor not in self._continuations:
                self._continuations[successor] = shapely.linestrings(
                    to_points(self.trace_centreline(successor, 2 * _TURN_DISTANCE))
                )
            return float(shapely.distance(self._continuations[successor], targets).mean() + 1e-3 * heading_change)

        targets = None if towards is None else shapely.points(to_points(towards))
        line, visited = self._centres[lane], {lane}
        while length > 0 and (
            candidates := [candidate for candidate in self.successors[lane] if candidate not in visited]
        ):
            lane = candidates[0] if len(candidates) == 1 else min(candidates, key=compute_cost)
            visited.add(lane)
            line = np.concatenate([line, self._centres[lane][1:]])
            length -= compute_arc_length(self._centres[lane])[-1]
        return line


@cache_weakly
def get_network(road: RoadMap) -> Network:
    """Return the `Network` of `road`, cached for the lifetime of the map."""
    return Network(road)
