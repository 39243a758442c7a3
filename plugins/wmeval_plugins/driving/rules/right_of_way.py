"""The right-of-way rule, derived from lights, signs and the paths of the vehicles."""

from collections import defaultdict
from collections.abc import Iterator
from typing import override

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving import motion
from wmeval_plugins.driving.rules import priority
from wmeval_plugins.driving.rules.crosswalks import find_crosswalk_encounters
from wmeval_plugins.driving.rules.rule import Drives, Rule, Verdicts, Violation
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, RoadMap, Scene

_PROBE_DISTANCES = np.arange(0, 40, 0.5)
"""The metres past its stop line at which a vehicle is tested for being in an agent's path."""
_MAX_JUNCTION_SIZE = 60.0
"""The maximum distance in metres between two gates of one junction."""
_EXTRAPOLATION_LENGTH = 50.0
"""The metres by which a recorded path is extended straight, since a log may end before its vehicle arrives."""
_ENCOUNTER_DURATION = 10.0
"""Two vehicles have an encounter if they occupy the same area within this many seconds."""
_CROSSING_CHUNK_SIZE = 128


def _interpolate_rows(queries: Array, knots: Array, values: Array) -> Array:
    """Apply `np.interp` to each of `queries` (N,), with its row of `knots` and `values` (N, T)."""
    rows, before = np.arange(len(queries)), (np.sum(knots <= queries[:, None], axis=1) - 1).clip(0, knots.shape[1] - 2)
    low, high = knots[rows, before], knots[rows, before + 1]
    fraction = ((queries - low) / np.where(high > low, high - low, np.inf)).clip(0, 1)
    return np.asarray((1 - fraction) * values[rows, before] + fraction * values[rows, before + 1])


class _AgentPaths:
    """The paths of a scene's A vehicles and cyclists, and the rank with which each entered a junction."""

    def __init__(self, scene: Scene) -> None:
        tracks, network = scene.tracks, lanes.get_network(scene.map or RoadMap())
        states = motion.to_states(tracks.states, tracks.times)
        is_known: Array = np.asarray(np.isfinite(states[..., :3]).all(-1))
        track_indices = np.flatnonzero(np.isin(tracks.kinds, (Kind.VEHICLE, Kind.CYCLIST)) & is_known.any(1))
        self.ids, self.sizes, step_counts = (
            np.array(tracks.ids)[track_indices],
            tracks.sizes[track_indices],
            is_known[track_indices].sum(1)[:, None],
        )
        # Each row has the known steps, padded with the last one extrapolated along its yaw.
        columns = np.arange(step_counts.max(initial=1) + 1)
        steps = np.take_along_axis(
            np.argsort(~is_known[track_indices], 1, "stable"), np.minimum(columns, step_counts - 1), 1
        )
        states, extension = states[track_indices[:, None], steps], _EXTRAPOLATION_LENGTH * (columns >= step_counts)
        self.span = tracks.times[steps[:, 0]], tracks.times[steps[:, -1]]
        self.speeds = np.nan_to_num(states[..., 3])
        self.paths = lanes.to_complex(states) + extension * np.exp(1j * states[:, -1:, 2])
        self.times = tracks.times[steps] + extension / np.maximum(self.speeds, motion.MIN_MOVING_SPEED)
        self.distances = lanes.compute_arc_length(self.paths)

        self.entries = priority.find_entries(
            scene.map or RoadMap(), self.paths, np.exp(1j * states[..., 2]), self.times, self.sizes[:, 0] / 2
        )
        # The rank of a vehicle that starts inside a junction is unknown unless its lane identifies its entry.
        self.starts_in_junction = network.in_intersection[
            network.locate(self.paths[:, 0], np.exp(1j * states[:, 0, 2]))[0]
        ]
        self._network, self._corridors = network, np.full(len(track_indices), None)

    def find_priority_agents(self, entries: priority.JunctionEntries, rows: Array) -> tuple[Array, Array]:
        """Return masks (N, A) of the agents with priority over the N `rows` of `entries`, and of those preempted."""
        lines, crossed, times = self._network.lefts, self.entries.crossings, entries.times[rows]
        distances = np.abs(lines[entries.crossings.gate[rows], None] - lines[crossed.gate])
        ego_rows, agent_rows = (distances < _MAX_JUNCTION_SIZE).nonzero()
        has_priority = (entries.ranks[rows] < priority.RANK_UNSIGNED)[:, None] & ~self.starts_in_junction
        is_preempted, pairs = np.zeros_like(has_priority), (ego_rows, crossed.path[agent_rows])
        has_priority[pairs], is_preempted[pairs] = priority.compare_entries(
            entries, rows[ego_rows], self.entries, agent_rows
        )
        is_concurrent = (self.span[0] < times[:, None] + 2 * _ENCOUNTER_DURATION) & (
            self.span[1] > times[:, None] - _ENCOUNTER_DURATION
        )
        return has_priority & is_concurrent, is_preempted

    def get_corridors(self, agents: Array) -> Array:
        """Return the polygon that each of `agents` sweeps, cached."""
        uncached = np.unique(agents[shapely.is_missing(self._corridors[agents])])
        lines = shapely.simplify(
            shapely.linestrings(lanes.to_points(self.paths[uncached])), 0.05, preserve_topology=False
        )
        self._corridors[uncached] = shapely.buffer(lines, self.sizes[uncached, 1] / 2, quad_segs=2)
        shapely.prepare(self._corridors[uncached])
        return self._corridors[agents]

    def compute_time_gaps(self, agents: Array, corners: Array, times: Array) -> Array:
        """Return the seconds (N,) until `agents` reach the nearer of `corners` (N, 2), at their speeds at `times`.

        The gap is infinite for an agent that is stationary or past both corners, and NaN if there is no encounter.
        """
        paths, clocks, distances = self.paths[agents, None], self.times[agents], self.distances[agents]
        steps, offsets, lengths = np.diff(paths), corners[..., None] - paths[..., :-1], np.diff(distances)[:, None]
        fractions = ((offsets * steps.conj()).real / np.maximum(lengths**2, 1e-12)).clip(0, 1)
        nearest = np.abs(offsets - fractions * steps).argmin(-1, keepdims=True)
        near_distance, far_distance = np.sort(
            np.take_along_axis(distances[:, None, :-1] + fractions * lengths, nearest, -1)[..., 0]
        ).T
        current_distance, half_length = _interpolate_rows(times, clocks, distances), self.sizes[agents, 0] / 2
        speed = _interpolate_rows(times, clocks, self.speeds[agents])
        is_approaching = (
            (times >= clocks[:, 0])
            & (current_distance - half_length < far_distance)
            & (speed > motion.MIN_MOVING_SPEED)
        )
        gaps = np.where(
            is_approaching,
            np.maximum(near_distance - current_distance - half_length, 0) / np.maximum(speed, motion.MIN_MOVING_SPEED),
            np.inf,
        )
        is_encounter = (
            np.minimum(gaps, np.abs(_interpolate_rows(near_distance, distances, clocks) - times)) < _ENCOUNTER_DURATION
        )
        # An agent whose path begins at the corners is a leading vehicle, not crossing traffic.
        return np.where(is_encounter & (near_distance > half_length), gaps, np.nan)


_get_agent_paths = lanes.cache_weakly(_AgentPaths)


def _probe_junction(drives: Drives, crossed: lanes.Crossings, crossing: int) -> Array:
    """Return both front corners and the time (3, K) at each of `_PROBE_DISTANCES`, or NaN where not reached."""
    drive, step = crossed.path[crossing], crossed.step[crossing]
    valid_index = drive, step + np.flatnonzero(np.isfinite(drives.fronts[drive, step:]))
    fronts, side = drives.fronts[valid_index], 0.5j * drives.sizes[drive, 1] * drives.directions[valid_index]
    distance_past = lanes.compute_arc_length(fronts) - crossed.fraction[crossing] * abs(fronts[1] - fronts[0])
    return np.array(
        [
            np.interp(_PROBE_DISTANCES, distance_past, values, right=np.nan)
            for values in (fronts + side, fronts - side, drives.times[valid_index])
        ]
    )


def _find_encounters(
    drives: Drives, agent_paths: _AgentPaths, entries: priority.JunctionEntries, crossings: Array, starts: Array
) -> Iterator[tuple[float, float, int, int]]:
    """Yield the gap, time, agent and crossing wherever a crossing leads into the path of an agent with priority."""
    crossed = entries.crossings
    has_priority, is_preempted = agent_paths.find_priority_agents(entries, crossings)
    has_priority &= np.array(drives.vehicles)[crossed.path[crossings], None] != agent_paths.ids
    rows = has_priority.any(1)
    crossings, has_priority, is_preempted = crossings[rows], has_priority[rows], is_preempted[rows]
    if not len(crossings):
        return
    ego_rows, agents = has_priority.nonzero()
    probes = np.array([_probe_junction(drives, crossed, crossing) for crossing in crossings])
    corners, clocks = probes[ego_rows, :2], probes[:, 2].real
    entry = (
        shapely.contains_xy(agent_paths.get_corridors(agents)[:, None, None], corners.real, corners.imag)
        .any(1)
        .argmax(1)
    )
    # An agent whose corridor contains the stop line came from the same lane.
    pair = np.flatnonzero((entry > 0) & (clocks[ego_rows, entry] > starts[crossed.path[crossings[ego_rows]]]))
    ego_rows, agents, entry = ego_rows[pair], agents[pair], entry[pair]
    times = (clocks[ego_rows, entry - 1] + clocks[ego_rows, entry]) / 2
    gaps = agent_paths.compute_time_gaps(agents, corners[pair, :, entry], times)
    is_encounter = ~np.isnan(gaps)
    gaps[is_preempted[ego_rows, agents]] = 0  # the agent is stationary only because it waits for the ego
    yield from zip(
        *(values[is_encounter].tolist() for values in (gaps, times, agents, crossings[ego_rows])), strict=True
    )


@attrs.frozen(kw_only=True)
class RightOfWay(Rule):
    """A vehicle may not enter the path of a road user with priority that is about to arrive."""

    gap: float = attrs.field(default=3.0, validator=[attrs.validators.gt(0), attrs.validators.le(_ENCOUNTER_DURATION)])
    """The minimum time gap to that road user, in seconds."""

    version = 2

    @override
    def judge(self, drives: Drives) -> Verdicts:
        verdicts, encounters = (
            self._judge_junctions(drives),
            list(find_crosswalk_encounters(drives, _ENCOUNTER_DURATION)),
        )
        violations = [
            Violation(
                drive=encounter.drive,
                time=encounter.time,
                measured=encounter.gap,
                limit=self.gap,
                unit="s",
                details={"crosswalk": encounter.crosswalk, "other": encounter.pedestrian},
                mark=lanes.to_complex(drives.road.crosswalks[encounter.crosswalk]).tolist(),
            )
            for encounter in encounters
            if encounter.gap < self.gap
        ]
        occasions = drives.count_occasions((encounter.drive, encounter.crosswalk) for encounter in encounters)
        return Verdicts(verdicts.occasions + occasions, [*verdicts.violations, *violations])

    def _judge_junctions(self, drives: Drives) -> Verdicts:
        network = drives.network
        if not any(gate.lights or gate.lane.sign for gate in network.gates):
            return Verdicts(0)
        # A drive may begin between its stop line and the agent's path.
        starts, drives = drives.times[:, 0], drives.with_past
        entries = priority.find_entries(
            drives.road, drives.fronts, drives.directions, drives.times, np.zeros(len(drives))
        )
        crossed, by_scene = entries.crossings, defaultdict(list)
        for crossing in np.flatnonzero((entries.ranks < priority.RANK_PRIORITY) | ~crossed.turns[:, 1]):
            by_scene[drives.scenes[crossed.path[crossing]]].append(crossing)
        closest_encounters: dict[tuple[int, int], tuple[float, float, int, int]] = {}
        for scene, all_crossings in by_scene.items():
            agent_paths = _get_agent_paths(scene)
            for chunk in np.array_split(all_crossings, 1 + len(all_crossings) // _CROSSING_CHUNK_SIZE):
                for encounter in _find_encounters(drives, agent_paths, entries, chunk, starts):
                    occasion = crossed.path[encounter[-1]], crossed.gate[encounter[-1]]
                    closest_encounters[occasion] = min(encounter, closest_encounters.get(occasion, encounter))

        violations = []
        for (drive, gate), (gap, time, agent, _) in closest_encounters.items():
            if gap < self.gap:
                agent_paths = _get_agent_paths(drives.scenes[drive])
                approach_path = np.interp(
                    time + self.gap * np.arange(4) / 3, agent_paths.times[agent], agent_paths.paths[agent]
                )
                violations.append(
                    Violation(
                        drive=drive,
                        time=time,
                        measured=gap,
                        limit=self.gap,
                        unit="s",
                        details={"lane": network.gates[gate].lane.id, "other": str(agent_paths.ids[agent])},
                        mark=approach_path.tolist(),
                    )
                )
        return Verdicts(drives.count_occasions(closest_encounters), violations)
