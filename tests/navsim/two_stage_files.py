"""Writing a two-stage metric cache, its mapping and its map, without NAVSIM."""

import contextlib
import json
import lzma
import sqlite3

import numpy as np
import shapely

from tests.navsim.files import PickleStub, dump_pickle, make_metric_cache
from wmeval_plugins.driving.navsim.synthetic import made_up_scene

EPSG = 32611


def write_map(root, centerline):
    """Write nine parallel lanes along `centerline`, in segments of 60 m."""
    sections = [shapely.LineString(centerline[start : start + 241]) for start in range(0, len(centerline) - 1, 240)]
    baselines = [section.offset_curve(3.6 * lane) if lane else section for section in sections for lane in range(-1, 8)]
    layers = {
        "lanes_polygons": ("speed_limit_mps", [(line.buffer(1.8, cap_style="flat"), 12.0) for line in baselines]),
        "baseline_paths": ("lane_fid, lane_connector_fid", [(line, fid, None) for fid, line in enumerate(baselines)]),
        "lane_connectors": ("speed_limit_mps", []),
        "gen_lane_connectors_scaled_width_polygons": ("lane_connector_fid", []),
        "intersections": ("name", []),
    }
    (root / "city/1").mkdir(parents=True)
    (root / "maps-v1.json").write_text(json.dumps({"city": {"version": "1"}}))
    with contextlib.closing(sqlite3.connect(root / "city/1/map.gpkg")) as database, database:
        database.executescript(
            f"CREATE TABLE meta AS SELECT 'projectedCoordSystem' AS key, 'epsg:{EPSG}' AS value;"
            f"CREATE TABLE gpkg_spatial_ref_sys AS SELECT 1 AS srs_id, {EPSG} AS organization_coordsys_id;"
            "CREATE TABLE gpkg_geometry_columns (table_name, column_name, srs_id);"
        )
        for table, (columns, rows) in layers.items():
            database.execute(f"CREATE TABLE {table} (fid, geom, {columns})")
            database.execute("INSERT INTO gpkg_geometry_columns VALUES (?, 'geom', 1)", (table,))
            for fid, (geometry, *values) in enumerate(rows):
                row = (fid, b"GP\0\1\0\0\0\0" + geometry.wkb, *values)
                database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    return root


def serialize_scene(scene, is_synthetic):
    stub, agents = make_metric_cache(scene, is_synthetic), scene.agents
    objects = [
        PickleStub(
            "Agent",
            _tracked_object_type=PickleStub("TrackedObjectType", int(kind)),
            _velocity=PickleStub("StateVector2D", _x=speed, _y=0.0),
            _metadata=PickleStub("SceneObjectMetadata", track_token=token),
            _box=PickleStub(
                "OrientedBox", _center=PickleStub("StateSE2", x=x, y=y, heading=heading), _length=length, _width=width
            ),
        )
        for token, kind, (length, width), (x, y, heading, speed) in zip(
            agents.ids, agents.kinds, agents.sizes, agents.states[:, 0], strict=True
        )
    ]
    tracked_objects = PickleStub("TrackedObjects", tracked_objects=objects)
    stub.reduced[2]["current_tracked_objects"] = [PickleStub("DetectionsTracks", tracked_objects=tracked_objects)]
    stub.reduced[2]["map_parameters"] = PickleStub("MapParameters", map_version="maps-v1", map_name="city")
    return lzma.compress(dump_pickle(stub), preset=0)


def write_two_stage_cache(directory, pair_counts, agent_count):
    """Write a group for each entry of `pair_counts`, and return the recipe's options and a plan for each token."""
    scenes = [made_up_scene(frame=frame, agent_count=agent_count) for frame in (1, 0, 9, 8)]
    contents = [serialize_scene(scene, index >= 2) for index, scene in enumerate(scenes)]
    mapping, plans = [], {}
    for group, pair_count in enumerate(pair_counts):
        pairs = [[f"g{group}p{pair}m{member}" for member in (0, 1)] for pair in range(1 + pair_count)]
        mapping.append([*pairs[0], pairs[1:]])
        for pair, member in np.ndindex(len(pairs), 2):
            path = directory / f"cache/log{group // 3}/unknown/{pairs[pair][member]}/metric_cache.pkl"
            path.parent.mkdir(parents=True)
            path.write_bytes(contents[2 * bool(pair) + member])
            plans[pairs[pair][member]] = scenes[2 * bool(pair) + member].human
    (directory / "split.yaml").write_text(json.dumps({"reactive_all_mapping": mapping}))
    options = {"dataset.root": directory / "cache", "dataset.mapping": directory / "split.yaml"}
    return options | {"dataset.maps": write_map(directory / "maps", scenes[0].centerline)}, plans
