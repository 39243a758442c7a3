"""A cache of scenes as NumPy arrays, which load many times faster than NAVSIM's pickles."""

import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wmeval_plugins.driving.navsim import cache
from wmeval_plugins.driving.navsim.scene import NavsimScene
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Tracks
from wmeval_sdk.storage import digest_file, get_cache_entry

_READER_VERSION = 1
"""Increment it whenever the parsed content or the stored layout changes."""
_LAYERS = ("drivable", "lanes", "route", "intersections")
_ARRAYS = ("start", "reference", "centerline", "human", "past", "past_times")
_AGENT_ARRAYS = ("kinds", "sizes", "times", "states")


def _serialize_scene(scene: NavsimScene) -> dict[str, Array]:
    layers = [*(getattr(scene, name) for name in _LAYERS), [lane for lane, _ in scene.red_lanes]]
    polygons = shapely.to_wkb(np.array([*itertools.chain(*layers)], object))
    metadata = {name: getattr(scene, name) for name in ("version", "log", "time_us")}
    metadata |= {"agents": scene.agents.ids, "unseen": sorted(scene.unseen), "layers": list(map(len, layers))}
    return {
        **{name: values for name in _ARRAYS if (values := getattr(scene, name)) is not None},
        **{name: getattr(scene.agents, name) for name in _AGENT_ARRAYS},
        "red": np.array([steps for _, steps in scene.red_lanes], bool),
        "polygons": np.frombuffer(b"".join(polygons), np.uint8),
        "polygon_ends": np.cumsum([0, *map(len, polygons)]),
        "words": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
    }


def _deserialize_scene(arrays: Mapping[str, Array], token: str) -> NavsimScene:
    metadata, packed = json.loads(arrays["words"].tobytes()), arrays["polygons"].tobytes()
    encoded_polygons = [packed[first:last] for first, last in itertools.pairwise(arrays["polygon_ends"].tolist())]
    *layers, red_lanes = np.split(
        shapely.from_wkb(np.array(encoded_polygons, object)), np.cumsum(metadata.pop("layers"))[:-1]
    )
    fields: dict[str, Any] = {name: arrays.get(name) for name in _ARRAYS}
    fields |= {name: tuple(layer) for name, layer in zip(_LAYERS, layers, strict=True)}
    agents = Tracks(ids=tuple(metadata.pop("agents")), **{name: arrays[name] for name in _AGENT_ARRAYS})
    red, unseen = list(zip(red_lanes, arrays["red"], strict=True)), frozenset(metadata.pop("unseen"))
    return NavsimScene(id=token, agents=agents, red_lanes=red, unseen=unseen, **fields, **metadata)


def start_cached_read(path: Path, token: str) -> Callable[[], NavsimScene]:
    """Start reading `path`, and return a function that completes the read. Only a cache miss decompresses it."""
    entry = get_cache_entry("navsim-scenes", (_READER_VERSION, digest_file(path)))
    if (arrays := entry.read()) is not None:
        return lambda: _deserialize_scene(arrays, token)
    pickled = cache.decompress_file(path)

    def finish_read() -> NavsimScene:
        entry.write(_serialize_scene(scene := cache.parse_scene(path, pickled)))
        return scene

    return finish_read
