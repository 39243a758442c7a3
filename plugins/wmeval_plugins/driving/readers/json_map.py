"""The road map of a scene in JSON."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from wmeval_plugins.driving.readers.chunked_input import to_float_array
from wmeval_plugins.driving.readers.scene_validation import parse_enum_values
from wmeval_sdk.arrays import Array
from wmeval_sdk.lanes import TURNS
from wmeval_sdk.scenes import Lane, Light, LightState, RoadMap, StopLine


def _parse_polyline(points: Any) -> Array:
    array = to_float_array(points)
    if array.ndim != 2 or array.shape[1] != 2 or len(array) < 2 or not np.isfinite(array).all():
        raise ValueError("a line of the map is not a list of two or more [x, y]")
    return array


def _parse_lane(fields: Mapping[str, Any]) -> Lane:
    lines = {side: _parse_polyline(fields[side]) for side in ("left", "right")}
    lane = Lane(
        **{**fields, **lines, "id": str(fields["id"]), "successors": tuple(map(str, fields.get("successors", ())))}
    )
    if lane.left.shape != lane.right.shape:
        raise ValueError(f"the bounds of the lane {lane.id} differ in their number of points")
    if lane.turn not in (None, *TURNS) or lane.sign not in (None, "stop", "yield", "priority"):
        raise ValueError(f"the lane {lane.id} has an unknown turn or sign")
    return lane


def _parse_light(fields: Mapping[str, Any]) -> Light:
    cycle = {
        "times": to_float_array(fields["times"]),
        "states": parse_enum_values(fields["states"], LightState, "state of a light"),
    }
    light = Light(**{**fields, **cycle, "id": str(fields["id"])})
    if light.times.shape != light.states.shape or (np.diff(light.times) <= 0).any():
        raise ValueError(f"the light {light.id} needs increasing times, and a state for each")
    if not set(light.directions) <= set(TURNS):
        raise ValueError(f"the light {light.id} has an unknown direction")
    return attrs.evolve(light, directions=tuple(light.directions))


def parse_road_map(content: Mapping[str, Any]) -> RoadMap:
    """Parse the `map` of a JSON scene. Raises `KeyError`, `TypeError` or `ValueError` if it is malformed."""
    lanes = {lane.id: lane for lane in map(_parse_lane, content.get("lanes", ()))}
    lights = {light.id: light for light in map(_parse_light, content.get("lights", ()))}
    stop_lines = tuple(
        StopLine(
            lane=lanes[str(fields["lane"])].id,
            ends=_parse_polyline(fields["ends"]),
            lights=tuple(lights[str(light)].id for light in fields.get("lights", ())),
        )
        for fields in content.get("stop_lines", ())
    )
    rings = {layer: tuple(map(_parse_polyline, content.get(layer, ()))) for layer in ("drivable", "forbidden")}
    return RoadMap(**{**content, "lanes": lanes, "lights": lights, "stop_lines": stop_lines, **rings})
