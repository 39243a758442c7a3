"""The lanes of a nuPlan map, read from its GeoPackage."""

import contextlib
import functools
import json
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array

_ENVELOPE_BYTES = (0, 32, 48, 48, 64)
_WGS84 = 4326
_SEMI_MAJOR_AXIS, _FLATTENING, _UTM_SCALE = 6378137.0, 1 / 298.257223563, 0.9996


@attrs.frozen(eq=False, slots=False)
class LaneMap:
    """S segments, lanes first and then lane connectors, as arrays of shapely geometries in metres."""

    polygons: Array
    baselines: Array
    speed_limits: Array
    """(S,) In m/s, or NaN."""
    is_connector: Array
    intersections: Array

    @functools.cached_property
    def _trees(self) -> tuple[Any, Any]:
        return shapely.STRtree(self.polygons), shapely.STRtree(self.intersections)

    def find_segments(self, points: Array) -> tuple[Array, Array, Array]:
        """Find the lanes that contain each of N points or, for a point only in an intersection, the connectors.

        Returns:
            The point index and the segment index of each candidate, and (N,) whether a point is in a lane or an
            intersection.
        """
        point, segment = self._trees[0].query(points, "within")
        is_in_lane = np.isin(range(len(points)), point[~self.is_connector[segment]])
        is_in_intersection = np.isin(range(len(points)), self._trees[1].query(points, "within")[0])
        is_candidate = ~self.is_connector[segment] | (is_in_intersection & ~is_in_lane)[point]
        return point[is_candidate], segment[is_candidate], is_in_lane | is_in_intersection


def project_to_utm(degrees: Array, epsg: int) -> Array:
    """Project (N, 2) longitudes and latitudes to the UTM zone `epsg`, by Krüger's series of the fourth order."""
    n = _FLATTENING / (2 - _FLATTENING)
    longitude, sine = np.radians(degrees[:, 0] - (6 * (epsg % 100) - 183)), np.sin(np.radians(degrees[:, 1]))
    eccentricity = 2 * np.sqrt(n) / (1 + n)
    tangent = np.sinh(np.arctanh(sine) - eccentricity * np.arctanh(eccentricity * sine))
    conformal = np.arctan2(tangent, np.cos(longitude)) + 1j * np.arctanh(np.sin(longitude) / np.hypot(1, tangent))
    coefficients = (
        n / 2 - 2 * n**2 / 3 + 5 * n**3 / 16 + 41 * n**4 / 180,
        13 * n**2 / 48 - 3 * n**3 / 5 + 557 * n**4 / 1440,
        61 * n**3 / 240 - 103 * n**4 / 140,
        49561 * n**4 / 161280,
    )
    series = conformal + sum(value * np.sin(2 * order * conformal) for order, value in enumerate(coefficients, 1))
    metres = _UTM_SCALE * _SEMI_MAJOR_AXIS / (1 + n) * (1 + n**2 / 4 + n**4 / 64) * series
    return np.column_stack([500_000 + metres.imag, metres.real + 1e7 * (epsg > 32700)])


def locate_map(root: Path, map_version: str, map_name: str) -> Path:
    """Return the GeoPackage of `map_name` below `root`, or raise `UserError`."""
    index_path = root / f"{map_version}.json"
    remedy = f"Point {wm.format_setting('dataset.maps', 'DIR')} at nuPlan's maps."
    try:
        path = root / map_name / str(json.loads(index_path.read_bytes())[map_name]["version"]) / "map.gpkg"
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise wm.UserError(
            f"{index_path} does not give the version of the map {map_name} ({error!r}). {remedy}"
        ) from error
    if not path.is_file():
        raise wm.UserError(f"The map {map_name} is missing: there is no {path}. {remedy}")
    return path


def _read_layer(database: sqlite3.Connection, epsg: int, table: str, *columns: str) -> tuple[Array, Sequence[Any]]:
    """Return the projected geometries of a table, and a tuple of `columns` for each."""
    query = (
        "SELECT column_name, organization_coordsys_id FROM gpkg_geometry_columns "
        "JOIN gpkg_spatial_ref_sys USING (srs_id) WHERE table_name = ?"
    )
    if not (layer := database.execute(query, (table,)).fetchone()):
        raise ValueError(f"it has no layer {table}")
    geometry_column, layer_epsg = layer[0].replace('"', '""'), layer[1]
    if layer_epsg not in (_WGS84, epsg):
        raise ValueError(f"its layer {table} is in EPSG:{layer_epsg}, expected {_WGS84} or {epsg}")
    rows = database.execute(f'SELECT "{geometry_column}", {", ".join(columns)} FROM {table} ORDER BY fid').fetchall()
    geometries = shapely.from_wkb([row[0][8 + _ENVELOPE_BYTES[row[0][3] >> 1 & 7] :] for row in rows])
    project = functools.partial(project_to_utm, epsg=epsg) if layer_epsg == _WGS84 else np.asarray
    return shapely.transform(geometries, project), [row[1:] for row in rows]


def _build_map(database: sqlite3.Connection) -> LaneMap:
    (system,) = database.execute("SELECT value FROM meta WHERE key = 'projectedCoordSystem'").fetchone()
    if not (zone := re.fullmatch(r"epsg:(32[67]\d\d)", system.lower())):
        raise ValueError(f"its projectedCoordSystem is {system}, which is not a UTM zone")
    read_layer = functools.partial(_read_layer, database, int(zone[1]))
    lanes, lane_rows = read_layer("lanes_polygons", "fid", "speed_limit_mps")
    connectors, connector_rows = read_layer("gen_lane_connectors_scaled_width_polygons", "lane_connector_fid")
    lines, line_rows = read_layer("baseline_paths", "lane_fid", "lane_connector_fid")
    connector_limits = dict(database.execute("SELECT fid, speed_limit_mps FROM lane_connectors").fetchall())
    line_index = {
        (is_connector, int(float(fid))): index
        for index, row in enumerate(line_rows)
        for is_connector, fid in enumerate(row)
        if fid is not None
    }
    keys = [(0, fid) for fid, _ in lane_rows] + [(1, int(float(fid))) for (fid,) in connector_rows]
    limits = [limit for _, limit in lane_rows] + [connector_limits[fid] for _, fid in keys[len(lanes) :]]
    return LaneMap(
        polygons=np.concatenate([lanes, connectors]),
        baselines=lines[[line_index[key] for key in keys]],
        speed_limits=np.array(limits, np.float64),
        is_connector=np.arange(len(keys)) >= len(lanes),
        intersections=read_layer("intersections", "fid")[0],
    )


def read_map(path: Path) -> LaneMap:
    """Read the lanes, connectors and intersections of a nuPlan `map.gpkg`, or raise `UserError`."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            return _build_map(database)
    except (sqlite3.Error, shapely.errors.ShapelyError, ValueError, LookupError, TypeError) as error:
        raise wm.UserError(f"{path} is not a readable nuPlan map: {error!r}. Download it again.") from error
