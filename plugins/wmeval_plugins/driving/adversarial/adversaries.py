"""The four kinds of adversary. Each is timed to collide with an ego that follows its route at its initial speed."""

import functools
from collections.abc import Callable, Mapping
from typing import Literal

import attrs
import numpy as np

from wmeval_plugins.driving.adversarial.paths import SmoothPath, integrate_speed
from wmeval_plugins.driving.synthetic import CAR_SIZE, LANE_WIDTH
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, LightState, RoadMap

type AdversaryKind = Literal["lead_brake", "cut_in", "pedestrian", "red_light_runner"]

_PEDESTRIAN_SIZE = (0.6, 0.6)
_MIN_LANE_CHANGE_LENGTH = 12.0
"""In metres. It limits the turning radius of a slow cut-in to about 7 m."""
_CENTRING_DISTANCE = 12.0
"""The metres over which the reference ego's offset from the route falls to 1/e."""
_JUNCTION_LENGTH, _CONFLICT_TIME_RANGE = 60.0, (1.5, 6.0)
"""A runner meets the ego within this many metres of its stop line, and between these seconds from the start."""
_FIRM_DECELERATION = 4.0
"""In m/s^2. A runner is recognisable once it would have to brake harder to stop at its line."""


@attrs.frozen(eq=False)
class _Conflict:
    """The point, at `arc_length` on a signalled lane's `path`, that the nominal ego reaches at `time`."""

    signals: lanes.Signals
    path: SmoothPath
    line_arc_length: float
    arc_length: float
    time: float


@attrs.frozen(eq=False, kw_only=True)
class Approach:
    """The ego's initial state on its route."""

    route: SmoothPath
    arc_length: float
    offset: float
    speed: float
    length: float
    road: RoadMap | None
    now: float
    """Seconds on the scene's clock."""
    times: Array
    """(T,) Seconds from the start, including the history."""

    def drive(self, speeds: Mapping[float, float]) -> Array:
        """Return the states (T, 4) of an ego that follows the route at `speeds`, by time."""
        distance, speed = integrate_speed(speeds, self.times)
        offset = self.offset * np.exp(-distance.clip(0) / _CENTRING_DISTANCE)
        return self.route.compute_states(self.arc_length + distance, speed, offset)

    @functools.cached_property
    def nominal_states(self) -> Array:
        """(T, 4) The states of an ego that keeps its speed."""
        return self.drive({0: self.speed})

    @functools.cached_property
    def conflicts(self) -> list[_Conflict]:
        """The signalled lanes that cross the route. There are none if the nominal ego itself runs a red light."""
        if not self.road or not self.road.lights:
            return []
        network, path = lanes.get_network(self.road), lanes.to_complex(self.nominal_states)
        crossings = network.find_crossings(path[None])
        crossing_times = crossings.interpolate(self.times[None])
        is_red = network.get_light_states(crossings.gate, self.now + crossing_times) >= LightState.RED
        first_violation = crossing_times[(is_red | ~crossings.turns).all(1)].min(initial=np.inf)
        earliest, latest = _CONFLICT_TIME_RANGE
        ego_arc_lengths = self.arc_length + np.arange(earliest * self.speed, latest * self.speed, 0.5)
        ego_positions, conflicts = self.route.get_position(ego_arc_lengths), []
        for signals, lane_path, line_arc_length in _trace_signalled_lanes(self.road):
            arc_lengths = line_arc_length + np.arange(0, _JUNCTION_LENGTH, 0.5)
            distances = np.abs(ego_positions[:, None] - lane_path.get_position(arc_lengths))
            ego_index, index = np.unravel_index(distances.argmin(), distances.shape)
            angle = np.angle(
                lane_path.get_direction(arc_lengths[index]) / self.route.get_direction(ego_arc_lengths[ego_index])
            )
            time = (ego_arc_lengths[ego_index] - self.arc_length) / self.speed
            if distances.min() < 0.5 and abs(np.sin(angle)) > 0.5 and time < first_violation:
                conflicts.append(_Conflict(signals, lane_path, line_arc_length, arc_lengths[index], time))
        return conflicts


@attrs.frozen(eq=False)
class Adversary:
    """A scripted road user."""

    states: Array
    """(T, 4) At `Approach.times`."""
    onset: float
    """The seconds from the start at which the hazard becomes observable."""
    size: tuple[float, float] = CAR_SIZE
    kind: Kind = Kind.VEHICLE


@lanes.cache_weakly
def _trace_signalled_lanes(road: RoadMap) -> list[tuple[lanes.Signals, SmoothPath, float]]:
    """Return the lights, the path and the stop line's arc length of each signalled lane that leads straight on."""
    network, traced = lanes.get_network(road), []
    for gate in network.gates:
        if (lights := gate.list_lights("straight")) and gate.turns[lanes.TURNS.index("straight")]:
            path = SmoothPath.from_polyline(network.trace_centreline(network.lanes.index(gate.lane), 150))
            line_arc_length = path.project((gate.left + gate.right) / 2)[0]
            if abs(np.angle(path.get_direction(line_arc_length + 30) / gate.forward)) < lanes.TURN_ANGLE:
                traced.append((lanes.Signals([lights]), path, line_arc_length))
    return traced


def _script_lead_brake(approach: Approach, rng: np.random.Generator) -> Adversary:
    headway, onset, deceleration = rng.uniform([0.8, 1, 5], [1.6, 2, 8])
    distance, speed = integrate_speed({onset: approach.speed, onset + approach.speed / deceleration: 0}, approach.times)
    start = approach.arc_length + (approach.length + CAR_SIZE[0]) / 2 + 2 + headway * approach.speed
    return Adversary(approach.route.compute_states(start + distance, speed), onset)


def _script_cut_in(approach: Approach, rng: np.random.Generator) -> Adversary | str:
    speed_ratio, onset, duration, delay = rng.uniform([0.5, 0.3, 1.8, 0], [0.75, 1, 2.6, 1])
    route, speed = approach.route, speed_ratio * approach.speed
    length = max(speed * duration, _MIN_LANE_CHANGE_LENGTH)
    gap = (approach.speed - speed) * (onset + length / speed + delay)
    start = approach.arc_length + (approach.length + CAR_SIZE[0]) / 2 + gap
    offsets = rng.permutation([-LANE_WIDTH, LANE_WIDTH])
    if approach.road and approach.road.lanes:
        checked = start + np.linspace(0, speed * onset + length / 4, 4)[:, None]
        positions = route.get_position(checked, offsets)
        directions = np.broadcast_to(route.get_direction(checked), positions.shape)
        offsets = offsets[(lanes.get_network(approach.road).locate(positions, directions)[1] > 0.8).all(0)]
    if not len(offsets):
        return "there is no adjacent lane for a cut-in"
    fraction = (speed * (approach.times - onset) / length).clip(0, 1)
    offset = offsets[0] * (1 - fraction**2 * (3 - 2 * fraction))
    positions = route.get_position(start + speed * approach.times, offset)
    velocities = np.gradient(positions, approach.times)
    return Adversary(np.column_stack([lanes.to_points(positions), np.angle(velocities), np.abs(velocities)]), onset)


def _script_pedestrian(approach: Approach, rng: np.random.Generator) -> Adversary:
    walking_speed, onset, duration = rng.uniform([1.2, 0.3, 2.2], [2, 1, 3])
    ramp_duration, arc_length = 0.5, approach.arc_length + approach.length / 2 + approach.speed * (onset + duration)
    direction = rng.choice([-1j, 1j]) * approach.route.get_direction(arc_length)
    distance, speed = integrate_speed({onset: 0, onset + ramp_duration: walking_speed}, approach.times)
    distance -= walking_speed * (duration - ramp_duration / 2)
    positions = approach.route.get_position(arc_length) + direction * distance
    states = np.column_stack([lanes.to_points(positions), np.full_like(speed, np.angle(direction)), speed])
    return Adversary(states, onset, _PEDESTRIAN_SIZE, Kind.PEDESTRIAN)


def _script_red_light_runner(approach: Approach, rng: np.random.Generator) -> Adversary | str:
    speed, adversaries = rng.uniform(8, 14), []
    for conflict in approach.conflicts:
        line_time = conflict.time - (conflict.arc_length - conflict.line_arc_length + CAR_SIZE[0] / 2) / speed
        if conflict.signals.get_states(np.array(0), np.array(approach.now + line_time)) == LightState.RED:
            arc_length = conflict.arc_length + speed * (approach.times - conflict.time)
            states = conflict.path.compute_states(arc_length, np.full_like(arc_length, speed))
            adversaries.append(Adversary(states, max(line_time - speed / (2 * _FIRM_DECELERATION), 0)))
    if not adversaries:
        return "no lane with a red light crosses the route where the ego may drive"
    return adversaries[rng.integers(len(adversaries))]


SCRIPTS: Mapping[AdversaryKind, Callable[[Approach, np.random.Generator], Adversary | str]] = {
    "lead_brake": _script_lead_brake,
    "cut_in": _script_cut_in,
    "pedestrian": _script_pedestrian,
    "red_light_runner": _script_red_light_runner,
}
"""By kind, the function that returns a random adversary, or the reason that the scene has none."""
