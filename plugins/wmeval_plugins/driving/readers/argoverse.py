"""Argoverse 2: motion-forecasting scenarios, sensor logs, and the vector maps of both."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import ListedItem, SampleLocator, SceneEpisode, build_time_grid
from wmeval_plugins.driving.readers.files import encode_labels, read_arrow, read_json, translate_format_errors
from wmeval_plugins.driving.readers.poses import project_to_ground, rotate_vectors, to_rotation_matrices
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Lane, RoadMap, Scene, Tracks

_STEP = 0.1
_OBSERVED_STEP_COUNT = 50
_FORECASTING_TIMES = build_time_grid(-4.9, 6, _STEP)
# Forecasting scenarios record no sizes. These are the kind and a typical length and width.
_TYPES = {
    "vehicle": (Kind.VEHICLE, 4.5, 2.0),
    "bus": (Kind.VEHICLE, 12.0, 2.6),
    "pedestrian": (Kind.PEDESTRIAN, 0.7, 0.7),
    "cyclist": (Kind.CYCLIST, 2.0, 0.7),
    "motorcyclist": (Kind.CYCLIST, 2.0, 0.7),
}
_OTHER_TYPE = (Kind.STATIC, 1.0, 1.0)
_CATEGORIES = {
    Kind.VEHICLE: "REGULAR_VEHICLE LARGE_VEHICLE BUS ARTICULATED_BUS SCHOOL_BUS BOX_TRUCK TRUCK TRUCK_CAB "
    "VEHICULAR_TRAILER RAILED_VEHICLE",
    Kind.PEDESTRIAN: "PEDESTRIAN OFFICIAL_SIGNALER STROLLER WHEELCHAIR DOG ANIMAL",
    Kind.CYCLIST: "BICYCLE BICYCLIST MOTORCYCLE MOTORCYCLIST WHEELED_DEVICE WHEELED_RIDER",
}
_KINDS = {category: kind for kind, names in _CATEGORIES.items() for category in names.split()}
# A Ford Fusion. A sensor log's poses are those of its rear axle.
_EGO_SIZE, _CENTRE_OFFSET = (4.87, 1.85), 1.42
_POSE_COLUMNS = ("timestamp_ns", "qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m")


def _parse_polyline(points: Sequence[Mapping[str, float]]) -> Array:
    return np.array([(point["x"], point["y"]) for point in points])


def _resample_bounds(left: Array, right: Array) -> tuple[Array, Array]:
    """Resample two lane bounds at the same fractions of their arc lengths, retaining every vertex."""
    lengths = [np.concatenate([[0], np.hypot(*np.diff(bound, axis=0).T).cumsum()]) for bound in (left, right)]
    fractions = [length / (length[-1] or 1) for length in lengths]
    common_fractions = np.unique(np.concatenate(fractions).round(9))
    left, right = (
        np.stack([np.interp(common_fractions, fraction, axis) for axis in bound.T], 1)
        for fraction, bound in zip(fractions, (left, right), strict=True)
    )
    return left, right


def _is_solid(mark_type: str) -> bool | None:
    """Return whether a lane marking is solid, or None if it is unknown or solid on one side only."""
    return None if mark_type == "UNKNOWN" or ("SOLID" in mark_type and "DASH" in mark_type) else "SOLID" in mark_type


def read_argoverse_map(path: Path) -> RoadMap:
    """Read the vehicle lanes and the drivable areas. The format has no lights, signs or speed limits."""
    content, lanes = read_json(path, check_keys=False), {}
    with translate_format_errors("an Argoverse 2 map", path):
        segments = {
            str(segment["id"]): segment
            for segment in content["lane_segments"].values()
            if segment["lane_type"] != "BIKE"
        }
        for name, segment in segments.items():
            left, right = _resample_bounds(
                _parse_polyline(segment["left_lane_boundary"]), _parse_polyline(segment["right_lane_boundary"])
            )
            lanes[name] = Lane(
                id=name,
                left=left,
                right=right,
                successors=tuple(str(successor) for successor in segment["successors"] if str(successor) in segments),
                left_solid=_is_solid(segment["left_lane_mark_type"]),
                right_solid=_is_solid(segment["right_lane_mark_type"]),
                in_intersection=segment["is_intersection"],
            )
        drivable = tuple(_parse_polyline(area["area_boundary"]) for area in content["drivable_areas"].values())
    return RoadMap(lanes=lanes, drivable=drivable)


@attrs.frozen(eq=False)
class _ArgoverseEpisode(SceneEpisode):
    map_file: Path | None

    @override
    def read_map(self) -> RoadMap | None:
        return read_argoverse_map(self.map_file) if self.map_file else None


@attrs.frozen(eq=False)
class ForecastingScenario(_ArgoverseEpisode):
    """A motion-forecasting scenario, whose default sample is the focal track after 5 s of history."""

    file: Path

    caveat = "Argoverse 2 forecasting scenarios record no box sizes, so typical sizes are used"

    @property
    @override
    def default_times(self) -> Array:
        return _FORECASTING_TIMES

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[ListedItem]:
        if stride is None and future < _FORECASTING_TIMES[-1] + _STEP / 2:
            return iter([wm.Sample(self.id, self, SampleLocator(None, (_OBSERVED_STEP_COUNT - 1) * _STEP))])
        return super().samples(future=future, stride=stride)

    @override
    def read(self) -> Scene:
        numeric_columns = ("timestep", "position_x", "position_y", "heading", "velocity_x", "velocity_y")
        table = read_arrow(self.file, ("track_id", "object_type", "focal_track_id", *numeric_columns))
        with translate_format_errors("an Argoverse 2 scenario", self.file):
            step, x, y, yaw, vx, vy = (table[column].to_numpy() for column in numeric_columns)
            encoded = table["track_id"].dictionary_encode()
            ids, track = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
            types = table["object_type"].take(np.unique(track, return_index=True)[1]).to_pylist()
            kinds_and_sizes = np.array([_TYPES.get(name, _OTHER_TYPE) for name in types])
            states = np.full((len(ids), len(_FORECASTING_TIMES), 4), np.nan)
            speed = np.copysign(np.hypot(vx, vy), vx * np.cos(yaw) + vy * np.sin(yaw))
            states[track, step] = np.stack([x, y, yaw, speed], 1)
            focal_id = ids[ids.index(table["focal_track_id"][0].as_py())]
        times = np.arange(states.shape[1]) * _STEP
        tracks = Tracks(
            ids=tuple(ids),
            kinds=kinds_and_sizes[:, 0].astype(int),
            sizes=kinds_and_sizes[:, 1:],
            times=times,
            states=states,
        )
        return Scene(id=self.id, tracks=tracks, ego=focal_id)


def _read_poses(table: Mapping[str, Any]) -> tuple[Array, Array, Array]:
    """Return the timestamps (N,) in nanoseconds, the rotations (N, 3, 3) and the positions (N, 3)."""
    timestamps, *components = (table[column].to_numpy() for column in _POSE_COLUMNS)
    return timestamps, to_rotation_matrices(np.stack(components[:4], 1)), np.stack(components[4:], 1)


@attrs.frozen(eq=False)
class SensorLog(_ArgoverseEpisode):
    """The annotated boxes of a sensor log, with the recording vehicle as the ego."""

    annotations: Path
    ego_poses: Path

    @override
    def read(self) -> Scene:
        boxes = read_arrow(self.annotations, (*_POSE_COLUMNS, "track_uuid", "category", "length_m", "width_m"))
        ego_poses = read_arrow(self.ego_poses, _POSE_COLUMNS)
        with translate_format_errors("an Argoverse 2 sensor log", self.annotations.parent):
            (timestamps, rotations, positions), (ego_timestamps, ego_rotations, ego_positions) = (
                _read_poses(boxes),
                _read_poses(ego_poses),
            )
            sweeps, step = np.unique(timestamps, return_inverse=True)
            # The ego comes from its poses. Its annotation would be an obstacle that it always overlaps.
            is_other = np.array(boxes["category"].to_pylist()) != "EGO_VEHICLE"
            boxes = {name: column.filter(is_other) for name, column in boxes.items()}
            step, rotations, positions = step[is_other], rotations[is_other], positions[is_other]
            row_by_timestamp = {timestamp: row for row, timestamp in enumerate(ego_timestamps.tolist())}
            rows = [row_by_timestamp[timestamp] for timestamp in sweeps.tolist()]
            ego_rotations, ego_positions = ego_rotations[rows], ego_positions[rows]
            ids, track = encode_labels(boxes["track_uuid"].to_pylist())
            first_rows = np.unique(track, return_index=True)[1]
            kinds = [_KINDS.get(name, Kind.STATIC) for name in boxes["category"].take(first_rows).to_pylist()]
            sizes = np.stack([boxes["length_m"].to_numpy(), boxes["width_m"].to_numpy()], 1)[first_rows]
            times = (sweeps - sweeps[0]) / 1e9
        states = np.full((len(ids) + 1, len(sweeps), 4), np.nan)
        states[0, :, :3] = project_to_ground(
            ego_positions + _CENTRE_OFFSET * ego_rotations[..., 0], ego_rotations[..., 0]
        )
        states[track + 1, step, :3] = project_to_ground(
            rotate_vectors(ego_rotations[step], positions) + ego_positions[step],
            rotate_vectors(ego_rotations[step], rotations[..., 0]),
        )
        tracks = Tracks(
            ids=("ego", *ids), kinds=np.array([Kind.VEHICLE, *kinds]), sizes=np.vstack([_EGO_SIZE, sizes]),
            times=times, states=states,
        )  # fmt: skip
        return Scene(id=self.id, tracks=tracks, ego="ego")


def open_forecasting_scenario(file: Path) -> ForecastingScenario:
    """Return the episode of a Parquet `file` and the map in its directory, without reading them."""
    name = file.stem.removeprefix("scenario_")
    map_file = file.with_name(f"log_map_archive_{name}.json")
    return ForecastingScenario(name, map_file if map_file.exists() else None, file)


def open_sensor_log(directory: Path) -> SensorLog:
    """Return the episode of the sensor log in `directory`, without reading it."""
    map_file = min(directory.glob("map/log_map_archive_*.json"), default=None)
    annotations, with_ego = directory / "annotations.feather", directory / "annotations_with_ego.feather"
    if with_ego.exists() and not annotations.exists():
        annotations = with_ego
    return SensorLog(directory.resolve().name, map_file, annotations, directory / "city_SE3_egovehicle.feather")
