"""Encounters of vehicles with pedestrians on crosswalks."""

from collections.abc import Iterator

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving import motion
from wmeval_plugins.driving.rules.drives import Drives
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, RoadMap, Scene

_MAX_CROSSWALK_DEPTH = 10.0
_GAP_RESOLUTION = 0.05


@attrs.frozen(kw_only=True)
class CrosswalkEncounter:
    """A drive's entry into a crosswalk that a pedestrian uses."""

    drive: int
    crosswalk: int
    """The index into `RoadMap.crosswalks`."""
    time: float
    gap: float
    """The seconds until the first pedestrian on the crosswalk reaches the vehicle's path. Infinite if none does."""
    pedestrian: str
    """The track id of that pedestrian."""


@lanes.cache_weakly
def _get_crosswalk_tree(road: RoadMap) -> shapely.STRtree:
    return shapely.STRtree(shapely.make_valid([shapely.Polygon(ring) for ring in road.crosswalks]))


@lanes.cache_weakly
def _get_pedestrians(scene: Scene) -> tuple[Array, Array]:
    """Return the track indices (A,) of the pedestrians, and their positions and velocities (A, T, 4)."""
    indices = np.flatnonzero(scene.tracks.kinds == Kind.PEDESTRIAN)
    positions = scene.tracks.states[indices, :, :2]
    # A pedestrian's yaw need not be its direction of travel.
    velocities = np.diff(positions, axis=1, prepend=np.nan) / np.diff(scene.tracks.times, prepend=np.nan)[:, None]
    return indices, np.concatenate([positions, np.nan_to_num(velocities)], -1)


def _compute_gaps(states: Array, radii: Array, path: shapely.Geometry, max_gap: float) -> Array:
    """Return the seconds (A,) until pedestrians with constant velocities come within `radii` (A,) of `path`."""
    delays = np.arange(0, max_gap, _GAP_RESOLUTION)
    positions = states[:, None, :2] + delays[:, None] * states[:, None, 2:]
    is_in_path = shapely.dwithin(path, shapely.points(positions), radii[:, None])
    return np.where(is_in_path, delays, np.inf).min(1)


def find_crosswalk_encounters(drives: Drives, duration: float) -> Iterator[CrosswalkEncounter]:
    """Yield each entry of a front into a crosswalk that has a pedestrian on it within `duration` seconds."""
    if not drives.road.crosswalks:
        return
    tree = _get_crosswalk_tree(drives.road)
    for drive, scene in enumerate(drives.scenes):
        (indices, states), steps = _get_pedestrians(scene), np.flatnonzero(np.isfinite(drives.fronts[drive]))
        if not len(indices) or len(steps) < 2:
            continue
        fronts, tracks = drives.fronts[drive, steps], scene.tracks
        line, distances = shapely.linestrings(lanes.to_points(fronts)), lanes.compute_arc_length(fronts)
        for crosswalk in np.sort(tree.query(line, "intersects")).tolist():
            area = tree.geometries[crosswalk]
            points = shapely.points(shapely.get_coordinates(line.intersection(area)))
            entry_distance = shapely.line_locate_point(line, points).min(initial=np.inf)
            if not 1e-6 < entry_distance < np.inf:  # a drive that starts on the crosswalk entered it earlier
                continue
            time, entry, direction = (
                np.interp(entry_distance, distances, values)
                for values in (drives.times[drive, steps], fronts, drives.directions[drive, steps])
            )
            recent = states[:, np.abs(tracks.times - time) < duration]
            is_user = shapely.intersects_xy(area, recent[..., 0], recent[..., 1]).any(1)
            if not is_user.any():
                continue
            users, current = indices[is_user], motion.resample(states[is_user, :, :2], tracks.times, np.array([time]))
            step = min(int(np.searchsorted(tracks.times, time)), len(tracks.times) - 1)
            current = np.concatenate([current[:, 0], states[is_user, step, 2:]], -1)
            is_on_crosswalk, gaps = shapely.intersects_xy(area, *current[:, :2].T), np.full(len(users), np.inf)
            path = shapely.linestrings(lanes.to_points(entry + direction * np.array([0, _MAX_CROSSWALK_DEPTH])))
            radii = (drives.sizes[drive, 1] + tracks.sizes[users[is_on_crosswalk], 1]) / 2
            gaps[is_on_crosswalk] = _compute_gaps(current[is_on_crosswalk], radii, path.intersection(area), duration)
            yield CrosswalkEncounter(
                drive=drive, crosswalk=crosswalk, time=time, gap=gaps.min(), pedestrian=tracks.ids[users[gaps.argmin()]]
            )
