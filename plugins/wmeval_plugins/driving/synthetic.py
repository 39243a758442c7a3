"""Synthetic crossroads and traffic, for demos and for testing rules."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import LoadedScene
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Lane, Light, LightState, RoadMap, Scene, StopLine, Tracks
from wmeval_sdk.storage import Deferred

ARMS = ("west", "south", "east", "north")
LANE_WIDTH, STOP_LINE_DISTANCE, ARM_LENGTH = 3.5, 12.0, 200.0
"""In metres. The last two are measured from the centre of the junction."""
SPEED_LIMIT = 13.9
CAR_SIZE = (4.5, 1.9)

type Control = Literal["stop", "yield", "priority", "priority_to_right"] | Sequence[Light] | None


def build_light(name: str, *changes: tuple[float, LightState], directions: tuple[str, ...] = lanes.TURNS) -> Light:
    """Build a light from `changes`, which are pairs of a time in seconds and the state from then on."""
    times, states = np.array(changes).T
    return Light(id=name, times=times, states=states.astype(int), directions=directions)


def _build_centrelines(arm: str) -> dict[str, tuple[Array, Array]]:
    """Return the positions and the directions of each lane of `arm`, in right-hand traffic."""
    fractions, entry = np.linspace(0, 1, 17), complex(-STOP_LINE_DISTANCE, -LANE_WIDTH / 2)
    left, right = np.exp(0.5j * np.pi * fractions), np.exp(-0.5j * np.pi * fractions)
    centrelines = {
        "in": (np.array([entry - (ARM_LENGTH - STOP_LINE_DISTANCE), entry]), np.ones(2)),
        "out": (np.array([entry, entry - (ARM_LENGTH - STOP_LINE_DISTANCE)]).conj(), -np.ones(2)),
        "left": (entry + 1j * (STOP_LINE_DISTANCE + LANE_WIDTH / 2) * (1 - left), left),
        "straight": (np.array([entry, entry + 2 * STOP_LINE_DISTANCE]), np.ones(2)),
        "right": (entry - 1j * (STOP_LINE_DISTANCE - LANE_WIDTH / 2) * (1 - right), right),
    }
    rotation = 1j ** ARMS.index(arm)
    return {name: (centre * rotation, direction * rotation) for name, (centre, direction) in centrelines.items()}


def _get_exit_arm(arm: str, turn: str) -> str:
    return ARMS[(ARMS.index(arm) + 3 - lanes.TURNS.index(turn)) % 4]


def build_crossroads(**controls: Control) -> RoadMap:
    """Build two roads that cross at the origin, with solid centre lines.

    The lane ids are `ARM-in`, `ARM-out`, and `ARM-TURN` inside the junction.

    Args:
        **controls: By arm name, a sign or a list of lights.
    """
    lanes_by_id, lines = {}, []
    lights: dict[str, Light] = {}
    for arm in ARMS:
        control = controls.get(arm)
        for name, (centre, direction) in _build_centrelines(arm).items():
            turn = next((turn for turn in lanes.TURNS if turn == name), None)
            successors = [f"{arm}-{turn}" for turn in lanes.TURNS] if name == "in" else []
            lane = lanes_by_id[f"{arm}-{name}"] = Lane(
                id=f"{arm}-{name}",
                left=lanes.to_points(centre + 0.5j * LANE_WIDTH * direction),
                right=lanes.to_points(centre - 0.5j * LANE_WIDTH * direction),
                successors=(f"{_get_exit_arm(arm, turn)}-out",) if turn else tuple(successors),
                left_solid=not turn,
                speed_limit=SPEED_LIMIT,
                in_intersection=bool(turn),
                turn=turn,
                sign=control
                if name == "in" and control in ("stop", "yield", "priority", "priority_to_right")
                else None,
            )
            if name == "in" and control and not isinstance(control, str):
                lights |= {light.id: light for light in control}
                ends = np.array([lane.left[-1], lane.right[-1]])
                lines.append(StopLine(lane=lane.id, ends=ends, lights=tuple(light.id for light in control)))
    square = lanes.to_points(STOP_LINE_DISTANCE * np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]))
    return RoadMap(lanes=lanes_by_id, stop_lines=tuple(lines), lights=lights, drivable=(square,))


def simulate_car(arm: str, turn: str, line_distance: float, speeds: Mapping[float, float], times: Array) -> Array:
    """Simulate a car that drives through the crossroads.

    Args:
        arm: The arm that it comes from.
        turn: One of `lanes.TURNS`.
        line_distance: The initial distance in metres from its front to its stop line.
        speeds: The speed in m/s by time in seconds, interpolated linearly.
        times: (T,) The times to sample.

    Returns:
        (T, 4) x, y, yaw and speed.
    """
    centrelines = [
        _build_centrelines(arm)["in"],
        _build_centrelines(arm)[turn],
        _build_centrelines(_get_exit_arm(arm, turn))["out"],
    ]
    centre, direction = (np.concatenate(side) for side in zip(*centrelines, strict=True))
    fine_times = np.linspace(0, times[-1], 2001)
    speed = np.interp(fine_times, list(speeds), list(speeds.values()))
    distance_driven = np.interp(times, fine_times, (np.cumsum(speed) - (speed + speed[0]) / 2) * fine_times[1])
    arc_length, distances = (
        ARM_LENGTH - STOP_LINE_DISTANCE - line_distance - CAR_SIZE[0] / 2 + distance_driven,
        lanes.compute_arc_length(centre),
    )
    positions, yaw = np.interp(arc_length, distances, centre), np.angle(np.interp(arc_length, distances, direction))
    return np.stack([positions.real, positions.imag, yaw, np.interp(times, fine_times, speed)], axis=-1)


def build_scene(name: str, road: RoadMap, times: Array, ego: Array, *agents: Array) -> Scene:
    """Build a scene from the states (T, 4) of cars, with the track ids `ego`, `1`, `2` and so on."""
    car_count = 1 + len(agents)
    tracks = Tracks(
        ids=("ego", *map(str, range(1, car_count))),
        kinds=np.full(car_count, Kind.VEHICLE),
        sizes=np.tile(CAR_SIZE, (car_count, 1)),
        times=times,
        states=np.stack([ego, *agents]),
    )
    return Scene(id=name, tracks=tracks, ego="ego", map=road)


def _build_demo_scene(name: str, road: RoadMap, speed: float, distance: float) -> Scene:
    """Build a demo scene. `distance` is the gap to the leading car or to a stop line, in metres."""
    (kind, index), times = name.split("-"), np.arange(151) / 10
    if kind == "following":
        slowing = {0.0: speed, 2: speed, 5: speed / 3, 7: speed / 3, 12: speed}
        cars = [simulate_car("south", "straight", 110 - offset, slowing, times) for offset in (0, distance)]
    elif kind == "turn":
        turning = {0.0: speed, 4: 4, 9: 4, 15: speed}
        cars = [simulate_car("south", ("left", "right")[int(index) % 2], 2 * speed + 8, turning, times)]
    elif kind == "hurry":
        cars = [simulate_car("north", "straight", distance + offset, {0: 18, 6: 18, 9: 9}, times) for offset in (0, 25)]
    else:
        stopping = simulate_car("west", "straight", 3 * speed + 1.5, {0: speed, 6: 0, 8: 0, 15: 9}, times)
        cars = [stopping, simulate_car("south", "straight", distance, {0: 11}, times)]
    return build_scene(name, road, times, *cars)


def list_demo_scenes(count: int) -> Iterator[tuple[str, Deferred[Scene]]]:
    """Yield the names and deferred scenes of 15 s. Four kinds are legal; in the fifth, two cars speed at a light."""
    rng = np.random.default_rng(0)
    first = [build_light("first", (0, LightState.GREEN), (1, LightState.RED))]
    second = [build_light("second", (0, LightState.RED), (7, LightState.GREEN))]
    road_with_lights = build_crossroads(west=second, east=second, south=first, north=first)
    road_with_signs = build_crossroads(west="stop", east="stop", south="priority", north="priority")
    distance_ranges = {"following": (18, 28), "turn": None, "light": (2, 10), "stop": (2, 10), "hurry": (20, 60)}
    for index, (kind, distance_range) in zip(range(count), itertools.cycle(distance_ranges.items())):
        name, road = f"{kind}-{index:02}", road_with_lights if kind in ("light", "hurry") else road_with_signs
        speed, distance = rng.uniform(8, 12), rng.uniform(*distance_range) if distance_range else 0
        yield name, Deferred(functools.partial(_build_demo_scene, name, road, speed, distance))


def build_demo_scenes(count: int) -> list[Scene]:
    """Build the scenes of `list_demo_scenes` in memory."""
    return [deferred.load() for _, deferred in list_demo_scenes(count)]


@attrs.frozen(kw_only=True)
class Crossroads(wm.Dataset):
    """Synthetic scenes at a junction with lights or signs."""

    count: int = attrs.field(default=30, validator=[attrs.validators.gt(0), attrs.validators.le(100_000)])
    """The number of scenes."""

    @override
    def episodes(self) -> list[wm.Episode]:
        scenes = list_demo_scenes(self.count)
        return [LoadedScene(name, deferred, tags={"kind": name.partition("-")[0]}) for name, deferred in scenes]
