"""One file of NAVSIM's metric cache: an LZMA pickle of nuPlan's and NAVSIM's objects."""

import gc
import io
import itertools
import lzma
import math
import operator
import pickletools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving.motion import resample, to_frame
from wmeval_plugins.driving.navsim.scene import (
    AGENT_STEP_COUNTS,
    AXLE_TO_CENTRE,
    DT,
    STEP_TIMES,
    NavsimScene,
    Version,
    translate_forward,
)
from wmeval_plugins.driving.navsim.unpickler import (
    decode_array,
    decode_objects,
    decode_scalar,
    decode_scalars,
    load_pickle,
    translate_read_errors,
)
from wmeval_plugins.driving.readers.files import encode_labels
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Tracks

MAX_BYTES = 1 << 30
_FORMAT_NAME = "a file of a NAVSIM metric cache"
_HEADER_BYTE_COUNT = 8192
_RED_LIGHT = "red_light"
_HALF_FRAME_US = 250_000
# nuPlan's SemanticMapLayer and TrackedObjectType.
_LANE_LAYERS, _INTERSECTION_LAYERS, _DRIVABLE_LAYERS = (0, 11), (1,), (1, 5, 15, 17)
_KINDS = {0: Kind.VEHICLE, 1: Kind.PEDESTRIAN, 2: Kind.CYCLIST, 7: Kind.VEHICLE}
_BOX_WKB = np.dtype([("header", "S13"), ("ring", "<f8", (5, 2))])
_BOX_HEADER = bytes.fromhex("01 03000000 01000000 05")  # little-endian, a polygon, one ring, five points


@attrs.frozen
class CacheHeader:
    """The metadata in the first bytes of a cache file."""

    version: Version
    time_us: int
    synthetic: bool


def read_header(path: Path) -> CacheHeader:
    """Read the metadata that orders the scenes of a log, in about 1% of the time of reading the scene."""
    with translate_read_errors(path, _FORMAT_NAME), path.open("rb") as file:
        header = lzma.LZMADecompressor().decompress(file.read(_HEADER_BYTE_COUNT), _HEADER_BYTE_COUNT)
        values = (value for code, value, _ in pickletools.genops(header) if code.stack_after and value is not None)

        def read_value_after(marker: str) -> Any:
            return next(itertools.islice(itertools.dropwhile(lambda value: value != marker, values), 1, None), None)

        first = next((value for value in values if value in ("TimePoint", "InterpolatedTrajectory")), None)
        if first == "InterpolatedTrajectory":
            return CacheHeader(1, 0, False)
        time_us, scene_type = read_value_after("time_us"), read_value_after("SceneFrameType")
        if not (isinstance(time_us, int) and isinstance(scene_type, int)):
            raise ValueError("it contains no MetricCache")
        return CacheHeader(2, time_us, scene_type != 0)


def decompress_file(path: Path) -> bytes:
    """Return the decompressed pickle of `path`. The single LZMA call releases the GIL, so it suits a thread."""
    with translate_read_errors(path, _FORMAT_NAME), path.open("rb") as file:
        decompressor = lzma.LZMADecompressor()
        pickled = decompressor.decompress(file.read(min(path.stat().st_size, MAX_BYTES)), MAX_BYTES + 1)
        if len(pickled) > MAX_BYTES:
            raise ValueError(f"it decompresses to more than {MAX_BYTES >> 20} MiB")
        if not decompressor.eof:
            raise ValueError("it is truncated")
        return pickled


@attrs.frozen(eq=False)
class ReactiveScene:
    """A scene of version 2, with what reactive traffic also reads."""

    scene: NavsimScene
    current: Tracks
    """The objects of the logged frame at step 0, in stored order."""
    map_version: str
    map_name: str


def _parse_file[T](path: Path, pickled: bytes, build: Callable[[Any, str], T]) -> T:
    # A file creates about 100,000 objects, all freed on return. Garbage collection would double the parse time.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        with translate_read_errors(path, _FORMAT_NAME):
            return build(load_pickle(io.BytesIO(pickled)), path.absolute().parent.name)
    finally:
        if was_gc_enabled:
            gc.enable()


def parse_scene(path: Path, pickled: bytes) -> NavsimScene:
    """Parse the scene in `pickled`, which `decompress_file` returned for `path`."""
    return _parse_file(path, pickled, _build_scene)


def parse_reactive_scene(path: Path, pickled: bytes) -> ReactiveScene:
    """Parse a file of version 2 as `parse_scene` does, with the inputs of reactive traffic."""
    return _parse_file(path, pickled, _build_reactive_scene)


def read_scene(path: str | Path) -> NavsimScene:
    """Read one scene of a NAVSIM v1 or v2 metric cache, without executing any code from the file.

    Args:
        path: A `metric_cache.pkl`. The name of its directory is the scene's id.

    Returns:
        The scene, as `score_plans` takes it.

    Raises:
        UserError: The file is unreadable, corrupt, or references a class outside the allowlist.
    """
    return parse_scene(Path(path), decompress_file(Path(path)))


@attrs.frozen(eq=False)
class _Occupancy:
    """The N polygons of agents and red lanes, over all steps."""

    tokens: list[str]
    step_count: int
    token_index: Array
    """(N,) An index into `tokens`."""
    step: Array
    polygons: list[memoryview]

    @classmethod
    def from_maps(cls, maps: Sequence[Any]) -> _Occupancy:
        tokens, token_index = encode_labels(
            list(itertools.chain.from_iterable(occupancy_map.args[0] for occupancy_map in maps))
        )
        polygons = [decode_objects(occupancy_map.args[1]) for occupancy_map in maps]
        step = np.repeat(np.arange(len(maps)), list(map(len, polygons)))
        return cls(tokens, len(maps), token_index, step, list(itertools.chain.from_iterable(polygons)))


def _build_scene(cache: Any, token: str) -> NavsimScene:
    version: Version = 2 if hasattr(cache, "log_name") else 1
    time_us = cache.ego_state._time_point.time_us
    (start,) = _decode_states([cache.ego_state])
    reference_states = cache.trajectory.args[0]
    reference = resample(
        to_frame(_decode_axle_poses(reference_states), start), _decode_times(reference_states, time_us), STEP_TIMES
    )

    ids, layers, stored_polygons = cache.drivable_area_map.args[:3]
    polygons, layer = _decode_polygons(decode_objects(stored_polygons)), np.array([layer.args[0] for layer in layers])
    route, is_lane = set(cache.route_lane_ids), np.isin(layer, _LANE_LAYERS)

    tracked_objects = cache.observation._unique_objects
    occupancy = _Occupancy.from_maps(cache.observation._occupancy_maps[: AGENT_STEP_COUNTS[version]])
    return NavsimScene(
        id=token,
        version=version,
        time_us=time_us,
        start=start,
        reference=reference,
        agents=_decode_agents(occupancy, tracked_objects),
        unseen=frozenset(
            id for id, agent in tracked_objects.items() if agent._metadata.timestamp_us > time_us + _HALF_FRAME_US
        ),
        drivable=tuple(polygons[np.isin(layer, _DRIVABLE_LAYERS)]),
        intersections=tuple(polygons[np.isin(layer, _INTERSECTION_LAYERS)]),
        lanes=tuple(polygons[is_lane]),
        route=tuple(polygons[is_lane & np.array([id in route for id in ids], bool)]),
        centerline=_decode_columns(cache.centerline.args[0], "x", "y"),
        red_lanes=_decode_red_lanes(occupancy),
        **(_decode_v2_fields(cache, time_us) if version == 2 else {}),
    )


def _build_reactive_scene(cache: Any, token: str) -> ReactiveScene:
    objects = cache.current_tracked_objects[0].tracked_objects.tracked_objects
    boxes = [item._box for item in objects]
    columns = (
        _decode_columns(boxes, "_center.x", "_center.y", "_center.heading", "_length", "_width")
        if boxes
        else np.empty((0, 5))
    )
    current = Tracks(
        ids=tuple(item._metadata.track_token for item in objects),
        kinds=_decode_kinds(objects),
        sizes=columns[:, 3:],
        times=STEP_TIMES[:1],
        states=np.column_stack([columns[:, :3], _decode_speeds(objects)])[:, None],
    )
    parameters = cache.map_parameters
    return ReactiveScene(_build_scene(cache, token), current, parameters.map_version, parameters.map_name)


def _decode_kinds(objects: Iterable[Any]) -> Array:
    return np.array([_KINDS.get(item._tracked_object_type.args[0], Kind.STATIC) for item in objects], int)


def _decode_speeds(objects: Iterable[Any]) -> list[float]:
    velocities = (getattr(item, "_velocity", None) for item in objects)
    return [0 if v is None else math.hypot(decode_scalar(v._x), decode_scalar(v._y)) for v in velocities]


def _decode_times(states: Sequence[Any], time_us: int) -> Array:
    return np.array([(state._time_point.time_us - time_us) / 1e6 for state in states])


def _decode_columns(records: Sequence[Any], *attributes: str) -> Array:
    """Return the dotted `attributes` of N `records` as an array (N, len(attributes))."""
    return np.column_stack([decode_scalars(list(map(operator.attrgetter(name), records))) for name in attributes])


def _decode_axle_poses(states: Sequence[Any]) -> Array:
    centres = [state._car_footprint._center for state in states]
    return translate_forward(_decode_columns(centres, "x", "y", "heading"), -AXLE_TO_CENTRE)


def _decode_states(states: Sequence[Any]) -> Array:
    """Convert N stored `EgoState` objects to an array (N, 11)."""
    dynamics = [state._dynamic_car_state for state in states]
    vectors = (f"_rear_axle_{name}_2d._{axis}" for name in ("velocity", "acceleration") for axis in "xy")
    rates = _decode_columns(dynamics, "_tire_steering_rate", "_angular_velocity", "_angular_acceleration")
    return np.hstack(
        [
            _decode_axle_poses(states),
            _decode_columns(dynamics, *vectors),
            _decode_columns(states, "_tire_steering_angle"),
            rates,
        ]
    )


def _decode_v2_fields(cache: Any, time_us: int) -> dict[str, Any]:
    past, future = cache.past_human_trajectory.args[0], cache.human_trajectory
    return {
        "log": cache.log_name,
        "past": _decode_states(past),
        "past_times": _decode_times(past, time_us),
        "human": None if future is None else decode_array(future.poses),
    }


def _decode_polygons(stored: Sequence[Any]) -> Array:
    polygons = shapely.from_wkb(np.array([polygon.tobytes() for polygon in stored], object), on_invalid="ignore")
    if shapely.is_missing(polygons).any():
        raise ValueError("a polygon of its map is invalid WKB")
    return np.asarray(polygons)


def _decode_red_lanes(occupancy: _Occupancy) -> list[tuple[Any, Array]]:
    lanes = []
    for index, token in enumerate(occupancy.tokens):
        if token.startswith(_RED_LIGHT):
            indices = np.flatnonzero(occupancy.token_index == index)
            (lane,) = _decode_polygons([occupancy.polygons[indices[0]]])
            lanes.append((lane, np.isin(range(occupancy.step_count), occupancy.step[indices])))
    return lanes


def _decode_agents(occupancy: _Occupancy, tracked_objects: dict[str, Any]) -> Tracks:
    row_by_token = {token: row for row, token in enumerate(tracked_objects)}
    token_rows = np.array([-1 if _RED_LIGHT in token else row_by_token[token] for token in occupancy.tokens], int)
    rows = token_rows[occupancy.token_index]
    boxes = np.frombuffer(b"".join(itertools.compress(occupancy.polygons, (rows >= 0).tolist())), _BOX_WKB)
    rows, steps = rows[rows >= 0], occupancy.step[rows >= 0]
    if len(boxes) != len(rows) or (boxes["header"] != _BOX_HEADER).any():
        raise ValueError("an agent's polygon is not a box")
    front_left, rear_left, rear_right = np.moveaxis(boxes["ring"][:, :3], 1, 0)
    side, rear = front_left - rear_left, rear_left - rear_right

    states, sizes = np.full((len(row_by_token), occupancy.step_count, 4), np.nan), np.zeros((len(row_by_token), 2))
    states[rows, steps, :3] = np.column_stack([(front_left + rear_right) / 2, np.arctan2(side[:, 1], side[:, 0])])
    sizes[rows] = np.column_stack([np.hypot(*side.T), np.hypot(*rear.T)])
    first_steps = np.isfinite(states[..., 0]).argmax(1)
    states[np.arange(len(row_by_token)), first_steps, 3] = _decode_speeds(tracked_objects.values())
    kinds = _decode_kinds(tracked_objects.values())
    return Tracks(
        ids=tuple(row_by_token), kinds=kinds, sizes=sizes, times=np.arange(occupancy.step_count) * DT, states=states
    )
