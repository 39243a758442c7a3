"""Reducing the nuScenes tables to a cached index of the arrays that evaluation needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wmeval_plugins.driving.readers.files import read_json, translate_format_errors
from wmeval_plugins.driving.readers.json_members import iter_json_members
from wmeval_plugins.driving.readers.poses import rotate_vectors, to_rotation_matrices
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind
from wmeval_sdk.storage import cached_arrays

_TABLES = ("scene", "log", "sample", "sample_data", "sensor", "calibrated_sensor", "ego_pose")
_KEY_FRAME_FIELDS = ("ego_pose_token", "calibrated_sensor_token")
_MIN_SPEED_INTERVAL_US = 10_000  # over less, the noise of localisation dominates
_LABEL_TABLES = ("sample_annotation", "instance", "category")


def _get_kind(category: str) -> Kind:
    if category in ("vehicle.bicycle", "vehicle.motorcycle"):
        return Kind.CYCLIST
    return {"vehicle": Kind.VEHICLE, "human": Kind.PEDESTRIAN}.get(category.partition(".")[0], Kind.STATIC)


def _pack_strings(names: Sequence[str]) -> Array:
    return np.frombuffer("\n".join(names).encode(), np.uint8)


def unpack_strings(packed: Array) -> list[str]:
    """Decode one of the index's arrays of newline-separated UTF-8 strings."""
    return packed.tobytes().decode().splitlines()


def _iter_rows(table: Path) -> Iterator[dict[str, Any]]:
    """Stream the rows of a table, which may be gigabytes."""
    return (row for _, row in iter_json_members(table, check_keys=False))


def _read_ego(directory: Path, tokens: Sequence[str], first_tokens: Sequence[str]) -> dict[str, Array]:
    """Return the LiDAR's pose (N, 3, 4) at each of `tokens`, and the speed in m/s at each of `first_tokens`."""
    lidars = {row["token"] for row in read_json(directory / "sensor.json") if row["channel"] == "LIDAR_TOP"}
    calibrations = {
        row["token"]: row for row in read_json(directory / "calibrated_sensor.json") if row["sensor_token"] in lidars
    }
    key_frames = {}
    first_pose_tokens: dict[str, list[str]] = {token: [] for token in first_tokens}
    for row in _iter_rows(directory / "sample_data.json"):
        if row["calibrated_sensor_token"] in calibrations and row["is_key_frame"]:
            key_frames[row["sample_token"]] = {key: row[key] for key in _KEY_FRAME_FIELDS}
        elif row["sample_token"] in first_pose_tokens:
            first_pose_tokens[row["sample_token"]].append(row["ego_pose_token"])
    pose_tokens = {row["ego_pose_token"] for row in key_frames.values()}.union(*first_pose_tokens.values())
    poses = {row["token"]: row for row in _iter_rows(directory / "ego_pose.json") if row["token"] in pose_tokens}

    def stack_poses(table: Mapping[str, Any], key: str) -> tuple[Array, Array]:
        records = [table[key_frames[token][key]] for token in tokens]
        return to_rotation_matrices(np.array([record["rotation"] for record in records])), np.array(
            [record["translation"] for record in records]
        )

    def compute_first_speed(token: str) -> float:
        # No LiDAR sweep precedes a scene, but the cameras of its first sample fire up to 50 ms before the LiDAR.
        current = poses[key_frames[token]["ego_pose_token"]]
        candidates = (poses[pose_token] for pose_token in first_pose_tokens[token] if pose_token in poses)
        earliest = min(candidates, key=lambda pose: pose["timestamp"], default=current)
        if (microseconds := current["timestamp"] - earliest["timestamp"]) < _MIN_SPEED_INTERVAL_US:
            return math.nan
        return float(1e6 * math.dist(earliest["translation"], current["translation"]) / microseconds)

    (ego_rotation, ego_position), (rotation, position) = (
        stack_poses(poses, "ego_pose_token"),
        stack_poses(calibrations, "calibrated_sensor_token"),
    )
    return {
        "lidar": np.concatenate(
            [ego_rotation @ rotation, (rotate_vectors(ego_rotation, position) + ego_position)[..., None]], -1
        ),
        "first_speeds": np.array([compute_first_speed(token) for token in first_tokens]),
    }


def _read_boxes(directory: Path, tokens: Sequence[str]) -> dict[str, Array]:
    """Return all annotations in the layout of `NuScenesEpisode.boxes`, with global indices, sorted by sample."""
    categories = {row["token"]: _get_kind(row["name"]) for row in read_json(directory / "category.json")}
    instances = {row["token"]: categories[row["category_token"]] for row in read_json(directory / "instance.json")}
    instance_indices, sample_indices = (
        {token: index for index, token in enumerate(names)} for names in (instances, tokens)
    )

    def parse_annotation(row: Mapping[str, Any]) -> tuple[float, ...]:
        width, length, _ = row["size"]
        location = instance_indices[row["instance_token"]], sample_indices[row["sample_token"]], *row["translation"]
        return *location, *row["rotation"], length, width, int(row["visibility_token"] or 4), row["num_lidar_pts"]

    rows = np.fromiter(map(parse_annotation, _iter_rows(directory / "sample_annotation.json")), (np.float64, 13))
    boxes = np.concatenate([rows[:, :5], to_rotation_matrices(rows[:, 5:9])[..., 0], rows[:, 9:]], 1)
    return {
        "boxes": boxes[np.argsort(boxes[:, 1], kind="stable")],
        "instances": _pack_strings(list(instances)),
        "kinds": np.array(list(instances.values()), np.int64),
    }


def _build_index(directory: Path) -> dict[str, Array]:
    scenes = sorted(read_json(directory / "scene.json"), key=lambda scene: scene["name"])
    locations = {row["token"]: row["location"] for row in read_json(directory / "log.json")}
    next_tokens = {row["token"]: row["next"] for row in read_json(directory / "sample.json")}
    tokens, ends = [], [0]
    for scene in scenes:
        token = scene["first_sample_token"]
        while token:
            tokens.append(token)
            token = next_tokens.pop(token)
        ends.append(len(tokens))
    return {
        **_read_boxes(directory, tokens),
        **_read_ego(directory, tokens, [scene["first_sample_token"] for scene in scenes]),
        "scenes": _pack_strings([f"{scene['name']}\t{locations[scene['log_token']]}" for scene in scenes]),
        "ends": np.array(ends),
        "tokens": _pack_strings(tokens),
    }


def read_index(directory: Path) -> Mapping[str, Array]:
    """Return the samples of all scenes in order, with their poses and boxes. Cached until the tables change."""
    with translate_format_errors("the nuScenes format", directory):
        tables = [directory / f"{table}.json" for table in (*_TABLES, *_LABEL_TABLES)]
        return cached_arrays("nuscenes", ("index", 4, tables), lambda: _build_index(directory))
