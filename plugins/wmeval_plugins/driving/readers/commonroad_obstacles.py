"""The obstacles of a CommonRoad scenario as tracks."""

import math
from collections import Counter
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import to_states
from wmeval_plugins.driving.readers.commonroad_xml import (
    get_child,
    get_text,
    index_by_id,
    read_number,
    read_point,
    read_points,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Tracks

_KINDS = {"pedestrian": Kind.PEDESTRIAN, "bicycle": Kind.CYCLIST}
_MAX_OCCUPANCY_STEPS = 100_000
_OCCUPANCY_SET = "an occupancy set in place of a trajectory"
_NO_POSITION = "states without coordinates"
_COMPOSITE_SHAPE = "a shape of several parts"
_INTERPRETATIONS = {
    _OCCUPANCY_SET: "which are placed at the centre of each occupancy",
    _NO_POSITION: "which are absent at those steps",
    _COMPOSITE_SHAPE: "each of which is a box that is rigidly attached",
}


class _Box(NamedTuple):
    x: float
    y: float
    yaw: float
    length: float
    width: float


def _read_boxes(shape: Element) -> list[_Box]:
    """Return the smallest box around each part of `shape`."""
    match shape.tag:
        case "shape" | "position" | "shapeGroup" if len(shape):
            return [box for part in shape for box in _read_boxes(part)]
        case "polygon":
            envelope = shapely.oriented_envelope(shapely.Polygon(read_points(shape)))
            if not envelope.area:
                raise ValueError("its polygon has no area")
            a, b, c = (complex(*corner) for corner in shapely.get_coordinates(envelope)[:3])
            across, along = sorted((b - a, c - b), key=lambda side: abs(side.real / side))  # a vehicle faces +x
            midpoint = (a + c) / 2
            return [_Box(midpoint.real, midpoint.imag, math.atan(along.imag / along.real), abs(along), abs(across))]
        case "circle" | "rectangle" | "truckShape":
            centre = shape.find("center")
            x, y = (0.0, 0.0) if centre is None else read_point(centre)
            if shape.tag == "circle":
                return [_Box(x, y, 0.0, 2 * read_number(shape, "radius"), 2 * read_number(shape, "radius"))]
            dimensions = get_child(shape, "truckDims") if shape.tag == "truckShape" else shape
            x, yaw = x - read_number(shape, "originXShift", 0), read_number(shape, "orientation", 0)
            return [_Box(x, y, yaw, read_number(dimensions, "length"), read_number(dimensions, "width"))]
        case "semiTrailerTruckShape":
            (truck,), trailer = _read_boxes(get_child(shape, "truckShape")), get_child(shape, "trailerDims")
            rear_axle = truck.x - truck.length / 2 + read_number(shape, "truckShape/truckDims/distFromRearToRearAxle")
            hitch = rear_axle + read_number(shape, "truckShape/truckDims/distFromRearAxleToHitch")
            front, length = hitch + read_number(trailer, "distFromFrontToHitch"), read_number(trailer, "length")
            return [truck, _Box(front - length / 2, 0.0, 0.0, length, read_number(trailer, "width"))]
    raise ValueError(f"its <{shape.tag}> is not a rectangle, circle, polygon or truck")


def _read_centre(region: Element) -> tuple[float, float]:
    boxes = _read_boxes(region)
    return sum(box.x for box in boxes) / len(boxes), sum(box.y for box in boxes) / len(boxes)


def _read_state(state: Element) -> tuple[float, ...]:
    """Return step, x, y, yaw and speed, with NaN for what `state` does not give."""
    step, position = read_number(state, "time"), state.find("position")
    if position is None or position.find("lanelet") is not None:
        return step, math.nan, math.nan, math.nan, math.nan
    point = position.find("point")
    x, y = _read_centre(position) if point is None else read_point(point)
    yaw, speed, velocity_y = (read_number(state, tag, math.nan) for tag in ("orientation", "velocity", "velocityY"))
    if not math.isnan(velocity_y):
        if math.isnan(yaw):  # a point mass, whose `velocity` is along the map's x axis
            yaw, speed = (
                math.atan2(velocity_y, speed) if speed or velocity_y else math.nan,
                math.hypot(speed, velocity_y),
            )
        elif velocity_y or speed < 0:  # the components may be along the map's axes or the vehicle's: positions decide
            speed = math.nan
    return step, x, y, yaw, speed


def _read_states(obstacle: Element) -> Array:
    """Return (N, 5) step, x, y, yaw and speed of the initial state and the trajectory, at increasing steps."""
    initial = _read_state(get_child(obstacle, "initialState"))
    # commonroad-io returns the initial state at its step, even if the trajectory has that step too.
    trajectory = [state for state in map(_read_state, obstacle.findall("trajectory/state")) if state[0] != initial[0]]
    states = np.array([initial, *trajectory])
    is_duplicate = np.isclose(states[1:], states[:-1], rtol=0, atol=0, equal_nan=True).all(1)
    states = states[np.r_[True, ~is_duplicate]]
    if (np.diff(states[:, 0]) <= 0).any():
        raise ValueError("its time steps do not increase")
    return np.asarray(states)


def _read_occupancies(occupancy_set: Element, initial: Array, box: _Box) -> Array:
    """Return (N, 5) states as in `_read_states`, from the `initial` one on, with `box` at each occupancy's centre."""
    by_step: dict[float, tuple[float, ...]] = {}
    step_count = 0
    for occupancy in occupancy_set.findall("occupancy"):
        first, last = (
            read_number(occupancy, f"time/{tag}", read_number(occupancy, "time"))
            for tag in ("intervalStart", "intervalEnd")
        )
        steps = range(math.ceil(first), math.floor(min(last, first + _MAX_OCCUPANCY_STEPS)) + 1)
        if (step_count := step_count + len(steps)) > _MAX_OCCUPANCY_STEPS:
            raise ValueError(f"its occupancies span more than {_MAX_OCCUPANCY_STEPS:,} steps, the limit")
        shape = get_child(occupancy, "shape")
        yaw = read_number(shape, "rectangle/orientation", math.nan) - box.yaw
        origin = complex(*_read_centre(shape)) - complex(box.x, box.y) * np.exp(
            1j * np.nan_to_num(np.where(np.isnan(yaw), initial[3], yaw))
        )
        by_step |= {step: (step, origin.real, origin.imag, yaw, math.nan) for step in steps if step > initial[0]}
    return np.array([initial, *(by_step[step] for step in sorted(by_step))])


def _compute_box_states(box: _Box, states: Array, dt: float) -> Array:
    """Return (N, 4) x, y, yaw and speed of the centre of `box`, whose origin has the `states` (N, 5)."""
    poses = states[:, 1:].copy()
    if box.x or box.y or box.yaw:
        poses[:, 2] = np.nan_to_num(to_states(poses, states[:, 0] * dt)[:, 2])
        offset = complex(box.x, box.y) * np.exp(1j * poses[:, 2])
        poses[:, :3] += np.stack([offset.real, offset.imag, np.full(len(poses), box.yaw)], -1)
    poses[np.isnan(poses[:, 0])] = np.nan
    return poses


def read_obstacles(root: Element, dt: float) -> tuple[Tracks, dict[str, str], list[wm.Note]]:
    """Read the obstacles of a scenario.

    Args:
        root: The element `commonRoad`.
        dt: The length of a step in seconds.

    Returns:
        The tracks; by track id, why an obstacle cannot be the ego; and notes that count those obstacles.

    Raises:
        ValueError: If an obstacle is malformed.
    """
    tags = ("obstacle", "dynamicObstacle", "staticObstacle")
    # A road boundary is the outside of the lanes, drawn as an obstacle.
    obstacles = index_by_id(
        [child for child in root if child.tag in tags and get_text(child, "type") != "roadBoundary"]
    )
    parts: dict[str, tuple[Kind, _Box, Array]] = {}
    skipped_egos, reason_counts = {}, Counter[str]()
    for obstacle_id, element in obstacles.items():
        is_static = element.tag == "staticObstacle" or get_text(element, "role") == "static"
        kind = Kind.STATIC if is_static else _KINDS.get(get_text(element, "type"), Kind.VEHICLE)
        try:
            boxes, states = _read_boxes(get_child(element, "shape")), _read_states(element)
            if any(min(box.length, box.width) <= 0 for box in boxes):
                raise ValueError("its size is not positive")
            reasons = [_NO_POSITION] * bool(np.isnan(states[:, 1]).any()) + [_COMPOSITE_SHAPE] * (len(boxes) > 1)
            if (occupancy_set := element.find("occupancySet")) is not None and element.find("trajectory") is None:
                states, reasons = _read_occupancies(occupancy_set, states[0], boxes[0]), [_OCCUPANCY_SET, *reasons]
        except ValueError as error:
            raise ValueError(f"obstacle {obstacle_id}: {error}") from error
        reason_counts.update(reasons)
        for index, box in enumerate(boxes):
            parts[name := f"{obstacle_id}.{index}" if index else obstacle_id] = kind, box, states
            if reasons:
                skipped_egos[name] = f"the vehicle has {reasons[0]}"

    steps = np.unique(np.concatenate([states[:, 0] for _, _, states in parts.values()] or [np.zeros(1)]))
    grid = np.full((len(parts), len(steps), 4), np.nan)
    for track, (kind, box, states) in zip(grid, parts.values(), strict=True):
        poses = _compute_box_states(box, states, dt)
        if kind is Kind.STATIC:
            track[:] = [*poses[0, :3], 0.0]
        else:
            track[np.searchsorted(steps, states[:, 0])] = poses
    tracks = Tracks(
        ids=tuple(parts),
        kinds=np.array([kind for kind, _, _ in parts.values()], int),
        sizes=np.array([(box.length, box.width) for _, box, _ in parts.values()]).reshape(-1, 2),
        times=steps * dt,
        states=grid,
    )
    notes = [
        wm.Note(f"obstacles with {reason}, {_INTERPRETATIONS[reason]}", count)
        for reason, count in reason_counts.items()
    ]
    return tracks, skipped_egos, notes
