"""Scenes in generic files: tracks as CSV or npz, and tracks with a map as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import resize_channels
from wmeval_plugins.driving.readers import files, plausibility, schemas
from wmeval_plugins.driving.readers.chunked_input import MemberStream, to_float_array
from wmeval_plugins.driving.readers.columns import match_column, match_columns, reject_unread_names
from wmeval_plugins.driving.readers.csv_scenes import read_csv_scenes
from wmeval_plugins.driving.readers.csv_table import CsvReader
from wmeval_plugins.driving.readers.json_map import parse_road_map
from wmeval_plugins.driving.readers.long_recordings import SparseScene
from wmeval_plugins.driving.readers.masks import find_valid_steps
from wmeval_plugins.driving.readers.scene_validation import (
    PRECISION_REMEDY,
    check_sizes,
    find_ego,
    parse_kinds,
    validate_scene,
)
from wmeval_sdk.scenes import RoadMap, Scene, Tracks


def _build_dense_scene(name: str, content: Mapping[str, Any], road_map: RoadMap | None, source: object) -> Scene:
    matches = match_columns(content, schemas.SCENE_KEYS, source)
    unread_keys = (key for key in content if not match_column(key, schemas.SCENE_KEYS))
    reject_unread_names(unread_keys, {"mask": "`valid`"}, "truth", source)
    columns = {field: content[match.name] for field, match in matches.items()}
    times, sizes = (to_float_array(columns[field]) * matches[field].scale for field in ("times", "sizes"))
    ids, states = tuple(map(str, columns["ids"])), resize_channels(to_float_array(columns["states"]), 4)
    if (is_valid := find_valid_steps(columns, states, "truth", source)) is not None:
        states[~is_valid] = np.nan
    tracks = Tracks(ids=ids, kinds=parse_kinds(columns["kinds"]), sizes=sizes, times=times, states=states)
    ego = find_ego(ids) if columns.get("ego") is None else str(columns["ego"])
    scene, label = (
        validate_scene(Scene(id=name, tracks=tracks, ego=ego, map=road_map), source),
        f"{source}, scene {name}",
    )
    with wm.ErrorCollector() as errors:
        with errors.catch():
            check_sizes(sizes, tracks.kinds, label)
        plausibility.check_paths(states, times, label)
        plausibility.check_resolution(states, plausibility.get_dtype_name(columns["states"]), label, PRECISION_REMEDY)
    return scene


def _parse_json_scene(content: Mapping[str, Any], name: str, source: object) -> Scene:
    tracks = content["tracks"]
    columns = {key: value for key, value in content.items() if key not in ("id", "tracks", "map")}
    for key in {key for track in tracks for key in track} - {"id", "kind", "size", "states"}:
        columns.setdefault(key, [track.get(key) for track in tracks])  # a mask is used or named like a column
    columns |= {
        "ids": [track["id"] for track in tracks],
        "kinds": [track["kind"] for track in tracks],
        "sizes": [track["size"] for track in tracks],
        "states": [[[*(state or ()), *[None] * 4][:4] for state in track["states"]] for track in tracks],
    }
    road_map = parse_road_map(content["map"]) if content.get("map") else None
    return _build_dense_scene(str(content.get("id", name)), columns, road_map, source)


def contains_scenes(content: Any) -> bool:
    """Return whether the `content` of a file is scenes, and not trajectories."""
    if isinstance(content, CsvReader):
        return "track" in content and "id" not in content
    if isinstance(content, Mapping):
        return "states" in content or "tracks" in content
    key, first = content.first if isinstance(content, MemberStream) else (None, content and content[0])
    return key is None and isinstance(first, Mapping) and "tracks" in first


def parse_scenes(content: Any, name: str, source: object, interval: float | None) -> Iterator[Scene | SparseScene]:
    """Parse the scenes in the content of a file.

    Args:
        content: What `read_plain` returned, for which `contains_scenes` is true.
        name: The id of a scene that has none.
        source: The file, for error messages.
        interval: The seconds between steps, for a CSV file that has step indices.
    """
    if isinstance(content, CsvReader):
        yield from read_csv_scenes(content, name, interval)
        return
    with files.translate_format_errors("a scene", source):
        if isinstance(content, Mapping) and "states" in content:
            yield _build_dense_scene(name, content, None, source)
        elif isinstance(content, Mapping):
            yield _parse_json_scene(content, name, source)
        else:
            is_stream = isinstance(content, MemberStream)
            for index, entry in enumerate((entry for _, entry in content.iterator) if is_stream else content):
                yield _parse_json_scene(entry, f"{name}-{index}" if is_stream or len(content) > 1 else name, source)
