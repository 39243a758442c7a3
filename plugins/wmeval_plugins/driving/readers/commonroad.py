"""Read a CommonRoad scenario, in schema 2018b or 2020a."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import Element, ParseError, parse

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import AnnotatedScene
from wmeval_plugins.driving.readers.commonroad_obstacles import read_obstacles
from wmeval_plugins.driving.readers.commonroad_xml import (
    get_child,
    get_text,
    get_value,
    index_by_id,
    parse_float,
    read_number,
    read_points,
    read_references,
)
from wmeval_sdk.lanes import TURN_ANGLE, TURNS
from wmeval_sdk.scenes import Lane, Light, LightState, RoadMap, Scene, StopLine

type Turn = Literal["left", "straight", "right"]

VERSIONS = ("2018b", "2020a")
# Sign ids follow each country's catalogue. The strictest sign comes first.
SIGNS: dict[Literal["stop", "yield", "priority", "priority_to_right"], set[str]] = {
    "stop": {"206", "R1-1", "R1-3", "r2"},
    "yield": {"205", "R1-2", "r1"},
    "priority": {"301", "306"},
    "priority_to_right": {"102"},
}
PRIORITY_TO_RIGHT_COUNTRIES = {"ARG", "BEL", "CHN", "DEU", "ESP", "FRA", "GRC", "HRV", "ITA", "RUS", "ZAM"}
"""The prefixes of `benchmarkID` where traffic from the right has priority by default. ZAM follows German rules."""
LIMIT_SIGNS = {"274", "274.1", "R2-1", "r301", "3.24", "R15", "C43", "B14", "B31", "\N{GREEK CAPITAL LETTER RHO}-32"}
SOLID: dict[str, bool | None] = {
    **dict.fromkeys(("solid", "broad_solid", "solid_solid", "curb"), True),
    **dict.fromkeys(("dashed", "broad_dashed", "dashed_dashed", "lowered_curb", "no_marking"), False),
    **dict.fromkeys(("", "unknown", "solid_dashed", "dashed_solid")),
}
COLOURS = {
    "inactive": LightState.OFF,
    "green": LightState.GREEN,
    "yellow": LightState.YELLOW,
    "red": LightState.RED,
    "redYellow": LightState.RED_YELLOW,
}
JUNCTION_OVERLAP = 0.1
"""The minimum fraction of a lane's area that other lanes cover in a junction. Adjacent lanes overlap less."""


def read_commonroad(path: str | Path) -> Scene:
    """Read the road map and the recorded traffic of a scenario.

    Args:
        path: An XML file in schema 2018b or 2020a.

    Returns:
        The scene, in metres, seconds and radians, with the file's stem as its id. An uncertain value is read as the
        midpoint of its interval or region.

    Raises:
        UserError: If the file is unreadable or malformed.
    """
    try:
        root = parse(path).getroot()
    except ParseError as error:
        raise wm.UserError(f"{path} is truncated or is not XML ({error}). Download it again.") from error
    except (OSError, LookupError, ValueError) as error:  # the last two are unsupported encodings
        raise wm.UserError(f"{path} cannot be read ({error}). Pass a readable file in UTF-8.") from error
    version = root.get("commonRoadVersion")
    if root.tag != "commonRoad" or version not in VERSIONS:
        actual = f"CommonRoad version {version}" if root.tag == "commonRoad" else f"<{root.tag}>"
        raise wm.UserError(
            f"{path} contains {actual}. Expected a CommonRoad scenario of version {' or '.join(VERSIONS)}."
        )
    try:
        dt = parse_float(root.get("timeStepSize"), "timeStepSize")
        if dt <= 0:
            raise ValueError(f"timeStepSize must be positive, got {dt}")
        tracks, skipped_egos, notes = read_obstacles(root, dt)
        notes += _remove_dangling_references(root)
        return AnnotatedScene(
            id=Path(path).stem,
            tracks=tracks,
            map=_read_road_map(root, dt),
            skipped_egos=skipped_egos,
            notes=tuple(notes),
        )
    except ValueError as error:
        raise wm.UserError(f"{path} is not a valid CommonRoad scenario: {error}. Correct the file.") from error


def _remove_dangling_references(root: Element) -> list[wm.Note]:
    """Remove references to missing signs and lights, which files cropped from a larger map have, and count them."""
    notes = []
    for tag, noun in (("trafficSign", "signs"), ("trafficLight", "lights")):
        ids = {element.get("id") for element in root.findall(tag)}
        dangling = [
            (parent, reference)
            for parent in (*root.findall("lanelet"), *root.findall("lanelet/stopLine"))
            for reference in parent.findall(f"{tag}Ref")
            if reference.get("ref") not in ids
        ]
        for parent, reference in dangling:
            parent.remove(reference)
        if dangling:
            notes.append(
                wm.Note(
                    f"references to traffic {noun} that are missing from the file, which no rule checks", len(dangling)
                )
            )
    return notes


def _read_road_map(root: Element, dt: float) -> RoadMap:
    signs = index_by_id(root.findall("trafficSign"))
    lights = {
        element_id: _read_light(element_id, element, dt)
        for element_id, element in index_by_id(root.findall("trafficLight")).items()
    }
    lanes, crosswalks, forbidden = {}, [], []
    stop_lines: list[StopLine] = []
    for element_id, element in index_by_id(root.findall("lanelet")).items():
        lane = _read_lane(element_id, element, signs)
        types = {(child.text or "").strip() for child in element.findall("laneletType")}
        if types & {"sidewalk", "restricted_area"}:
            forbidden.append(lane.outline)
        elif "crosswalk" in types:
            crosswalks.append(lane.outline)
        else:
            lanes[element_id] = lane
            stop_lines += _read_stop_lines(lane, element, lights)
            if {"vehicle", "car"} & {(user.text or "").strip() for user in element.findall("userBidirectional")}:
                reverse_lane = Lane(
                    id=f"{element_id}-back", left=lane.right[::-1], right=lane.left[::-1], speed_limit=lane.speed_limit
                )
                lanes[reverse_lane.id] = reverse_lane
    for element_id, turn in _find_turns(root, lanes).items():
        lanes[element_id] = attrs.evolve(lanes[element_id], in_intersection=True, turn=turn)
    for element_id in _find_unsigned_approaches(root, lanes, stop_lines):
        lanes[element_id] = attrs.evolve(lanes[element_id], sign="priority_to_right")
    return RoadMap(
        lanes=lanes,
        stop_lines=tuple(stop_lines),
        lights=lights,
        drivable=tuple(crosswalks),
        forbidden=tuple(forbidden),
        crosswalks=tuple(crosswalks),
    )


def _find_unsigned_approaches(root: Element, lanes: Mapping[str, Lane], stop_lines: Sequence[StopLine]) -> list[str]:
    """Return the ids of the lanes into junctions that have no light or sign on, before or after any such lane."""
    if root.get("benchmarkID", "").removeprefix("C-")[:3] not in PRIORITY_TO_RIGHT_COUNTRIES:
        return []
    controlled = {line.lane for line in stop_lines if line.lights}
    controlled |= {lane.id for lane in lanes.values() if lane.sign not in (None, "priority_to_right")}
    excluded = controlled | {ref for lane_id in controlled for ref in lanes[lane_id].successors}
    excluded |= {lane.id for lane in lanes.values() if controlled.intersection(lane.successors)}
    junctions = [read_references(junction, "incoming/incomingLanelet") for junction in root.findall("intersection")]
    return [ref for approaches in junctions if excluded.isdisjoint(approaches) for ref in approaches if ref in lanes]


def _read_lane(element_id: str, element: Element, signs: Mapping[str, Element]) -> Lane:
    left, right = read_points(get_child(element, "leftBound")), read_points(get_child(element, "rightBound"))
    if len(left) != len(right) or len(left) < 2:
        raise ValueError(f"the bounds of lanelet {element_id} have {len(left)} and {len(right)} points")
    sign_elements = [
        (get_text(part, "trafficSignID"), part)
        for ref in read_references(element, ".//trafficSignRef")
        for part in get_value(signs, ref, "traffic sign").findall("trafficSignElement")
    ]
    limits = [read_number(part, "additionalValue") for name, part in sign_elements if name in LIMIT_SIGNS]
    limit = min([read_number(element, "speedLimit", math.inf), *limits])
    return Lane(
        id=element_id,
        left=left,
        right=right,
        successors=read_references(element, "successor"),
        left_solid=get_value(SOLID, get_text(element, "leftBound/lineMarking"), "line marking"),
        right_solid=get_value(SOLID, get_text(element, "rightBound/lineMarking"), "line marking"),
        speed_limit=limit if math.isfinite(limit) else None,
        in_intersection=any((kind.text or "").strip() == "intersection" for kind in element.findall("laneletType")),
        sign=next((sign for sign, ids in SIGNS.items() if any(name in ids for name, _ in sign_elements)), None),
    )


def _read_stop_lines(lane: Lane, element: Element, lights: Mapping[str, Light]) -> Iterator[StopLine]:
    """Yield the stop line of a lanelet that has one or has a light. Without points, it is at the lanelet's end."""
    line = element.find("stopLine")
    refs = read_references(element, "stopLine/trafficLightRef") or read_references(element, "trafficLightRef")
    if line is not None or refs:
        points = () if line is None else read_points(line)
        ends = np.array(points if len(points) == 2 else [lane.left[-1], lane.right[-1]])
        yield StopLine(
            lane=lane.id, ends=ends, lights=tuple(get_value(lights, ref, "traffic light").id for ref in refs)
        )


def _read_light(element_id: str, element: Element, dt: float) -> Light:
    direction = get_text(element, "direction").lower()
    directions = tuple(turn for turn in TURNS if turn in direction) or TURNS
    phases = [phase for phase in element.findall("cycle/cycleElement") if read_number(phase, "duration") > 0]
    if not phases or get_text(element, "active") in ("false", "0"):
        return Light(id=element_id, times=np.zeros(1), states=np.array([LightState.OFF]), directions=directions)
    durations = np.array([read_number(phase, "duration") for phase in phases])
    states = np.array([get_value(COLOURS, get_text(phase, "color"), "colour") for phase in phases])
    starts = (np.cumsum(durations) - durations + read_number(element, "cycle/timeOffset", 0)) % durations.sum()
    order = np.argsort(starts)
    starts, states = starts[order], states[order]
    if starts[0] > 0:  # The last phase wraps around.
        starts, states = np.r_[0, starts], np.r_[states[-1], states]
    return Light(
        id=element_id, times=starts * dt, states=states, period=float(durations.sum() * dt), directions=directions
    )


def _find_turns(root: Element, lanes: Mapping[str, Lane]) -> dict[str, Turn]:
    """Return the turn direction of each lane in a junction, by lane id.

    A file lists only the first lanelet of each route through a junction. The route continues while lanes overlap it.
    """
    turns = {
        ref: turn
        for turn in TURNS
        for ref in read_references(root, f"intersection/incoming/successors{turn.title()}")
        if ref in lanes
    }
    if not turns:
        return turns
    areas = dict(
        zip(lanes, shapely.make_valid([shapely.Polygon(lane.outline) for lane in lanes.values()]), strict=True)
    )
    tree = shapely.STRtree(list(areas.values()))
    approaches = set(read_references(root, "intersection/incoming/incomingLanelet"))
    queue = list(turns)
    for element_id in queue:
        successors = [ref for ref in lanes[element_id].successors if ref in lanes]
        for ref in successors:
            if ref in turns or ref in approaches:
                continue
            area = areas[ref]
            overlap_area = shapely.area(shapely.intersection(area, tree.geometries[tree.query(area)])).sum() - area.area
            if overlap_area > JUNCTION_OVERLAP * area.area:
                turns[ref] = turns[element_id] if len(successors) == 1 else _classify_turn(lanes[ref])
                queue.append(ref)
    return turns


def _classify_turn(lane: Lane) -> Turn:
    steps = np.diff(lane.centerline @ [1, 1j])
    angle = np.angle(steps[-1] * steps[0].conjugate())
    return "straight" if abs(angle) < TURN_ANGLE else "left" if angle > 0 else "right"
