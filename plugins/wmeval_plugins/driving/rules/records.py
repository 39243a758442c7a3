"""The JSON records of violations, each with a top-down sketch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving import motion, visualization
from wmeval_plugins.driving.episodes import get_episode
from wmeval_plugins.driving.road_geometry import get_road_geometry
from wmeval_plugins.driving.rules.drives import Drives, Violation
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap, Scene, box_corners

_SKETCH_RADIUS, _GRID_SPACING = 35.0, 20.0
"""In metres. A sketch is centred on the nearest grid point, so that nearby violations share a background."""
_TRAIL_TIMES, _TRAIL_RADIUS = np.array([-2, -1, -0.6, -0.3, 0, 0.3, 0.6, 1, 2]), 12.0
"""The path is drawn at these seconds from a violation, and within this many metres of it."""
_MAX_AGENT_COUNT = 4


@lanes.cache_weakly
def _get_background_cache(road: RoadMap) -> dict[complex, list[wm.Shape]]:
    return {}


def _sketch_background(road: RoadMap, position: complex) -> list[wm.Shape]:
    """Return the road's outline around `position`, with its solid lines, stop lines and forbidden zones."""
    centre, cache = complex(np.round(position / _GRID_SPACING) * _GRID_SPACING), _get_background_cache(road)
    if centre not in cache:
        geometry = get_road_geometry(road)
        window = (
            centre.real - _SKETCH_RADIUS,
            centre.imag - _SKETCH_RADIUS,
            centre.real + _SKETCH_RADIUS,
            centre.imag + _SKETCH_RADIUS,
        )
        layers = [geometry.surface, geometry.solid_lines, geometry.stop_lines, geometry.forbidden]
        parts, part_layers = shapely.get_parts(shapely.clip_by_rect(layers, *window), return_index=True)
        parts = shapely.simplify(parts, 0.1, preserve_topology=False)
        # The road's exterior ring is filled. Its holes and the other layers are drawn as lines.
        rings, ring_parts = shapely.get_rings(parts, return_index=True)
        is_filled = (part_layers[ring_parts] == 0) & (np.diff(ring_parts, prepend=-1) > 0)
        lines = np.concatenate([rings[is_filled], rings[~is_filled], parts[shapely.get_dimensions(parts) == 1]])
        points, ends = shapely.get_coordinates(lines).round(2).tolist(), shapely.get_num_points(lines).cumsum().tolist()
        cache[centre] = [
            {"role": "road" if index < is_filled.sum() else "line", "points": points[start:end]}
            for index, (start, end) in enumerate(itertools.pairwise([0, *ends]))
        ]
    return cache[centre]


def _compute_outlines(poses: Array, sizes: Array) -> Array:
    return np.asarray(box_corners(poses, sizes)[..., [0, 1, 2, 3, 0], :].round(2))


def _sketch_neighbours(scene: Scene, vehicles: Sequence[str], times: Array, positions: Array) -> list[list[wm.Shape]]:
    """Return, for each of N `times`, the boxes nearest to its position, excluding its vehicle."""
    tracks = scene.tracks
    poses = motion.resample(tracks.states[..., :3], tracks.times, times).swapaxes(0, 1)
    distances = np.abs(lanes.to_complex(poses) - positions[:, None])
    distances[np.array(vehicles)[:, None] == np.array(tracks.ids, str)] = np.nan
    nearest = np.argsort(distances, axis=1)[:, :_MAX_AGENT_COUNT]
    is_visible = np.take_along_axis(distances, nearest, 1) < _SKETCH_RADIUS - _GRID_SPACING / 2
    outlines = _compute_outlines(np.nan_to_num(np.take_along_axis(poses, nearest[..., None], 1)), tracks.sizes[nearest])
    return [
        [{"role": "agent", "points": points} for points in row_outlines[row_is_visible].tolist()]
        for row_outlines, row_is_visible in zip(outlines, is_visible, strict=True)
    ]


def _interpolate_poses(drives: Drives, rows: Array, times: Array) -> Array:
    """Return the poses (N, K, 3) of the drives `rows` (N,) at `times` (N, K), clamped to each drive's duration."""
    clock, states = drives.times[rows], drives.states[rows, :, :3]
    last = clock.shape[1] - 1 - np.isfinite(states[:, ::-1, 0]).argmax(1)
    steps = ((times - clock[:, :1]) / (clock[:, 1:2] - clock[:, :1])).round(4).clip(0, last[:, None])
    before, after = (
        np.take_along_axis(states, round_steps(steps).astype(int)[..., None], 1) for round_steps in (np.floor, np.ceil)
    )
    change = after - before
    change[..., 2] = motion.wrap_angle(change[..., 2])
    return np.asarray(before + (steps % 1)[..., None] * change)


def build_violation_records(rule: str, drives: Drives, violations: Sequence[Violation]) -> list[list[dict[str, Any]]]:
    """Return, for each of `drives`, the JSON records of its `violations` of the rule named `rule`."""
    records: list[list[dict[str, Any]]] = [[] for _ in range(len(drives))]
    by_scene: dict[Scene, list[Violation]] = {}
    for violation in violations:
        by_scene.setdefault(drives.scenes[violation.drive], []).append(violation)
    for scene, scene_violations in by_scene.items():
        rows, times = (
            np.array([violation.drive for violation in scene_violations]),
            np.array([violation.time for violation in scene_violations]),
        )
        trails = _interpolate_poses(drives, rows, times[:, None] + _TRAIL_TIMES)
        poses, vehicles = trails[:, len(_TRAIL_TIMES) // 2], [drives.vehicles[row] for row in rows.tolist()]
        if np.isnan(poses).any():
            raise wm.UserError(
                f"The rule {rule} returned a `Violation.time` at which its drive has no pose. Use `drives.times`."
            )
        trails[np.abs(lanes.to_complex(trails - poses[:, None])) > _TRAIL_RADIUS] = np.nan
        positions, ego_outlines = lanes.to_complex(poses), _compute_outlines(poses, drives.sizes[rows]).tolist()
        for index, (violation, neighbours) in enumerate(
            zip(scene_violations, _sketch_neighbours(scene, vehicles, times, positions), strict=True)
        ):
            sketch = [
                *(_sketch_background(scene.map, positions[index]) if scene.map else ()),
                *neighbours,
                *visualization.sketch_line("prediction", trails[index]),
                {"role": "ego", "points": ego_outlines[index]},
                *(visualization.sketch_line("alert", lanes.to_points(violation.mark)) if len(violation.mark) else ()),
            ]
            records[violation.drive].append(
                {
                    "scene": scene.id,
                    "vehicle": vehicles[index],
                    "time": round(float(violation.time), 6),
                    "place": poses[index, :2].round(2).tolist(),
                    "rule": rule,
                    "measured": violation.measured,
                    "limit": violation.limit,
                    "unit": violation.unit,
                    **violation.details,
                    "sketch": sketch,
                }
            )
    return records


def make_draw_function(
    samples: Sequence[wm.Sample], drives: Drives, ground_truth: Array
) -> Callable[[int], wm.Picture]:
    """Return the function that draws a drive at its last step, with `ground_truth` (B, T, 2 or more) up to it."""
    # The closure outlives its batch, so it must not reference the maps and the indices cached for them.
    without_map = {scene: attrs.evolve(scene, map=None) for scene in set(drives.scenes)}
    drives = attrs.evolve(drives, scenes=[without_map[scene] for scene in drives.scenes])

    def draw(index: int) -> wm.Picture:
        tracks, states = drives.scenes[index].tracks, drives.states[index]
        last_step = np.flatnonzero(np.isfinite(states[:, 0]))[-1:]
        is_other = np.array(tracks.ids, str) != drives.vehicles[index]
        agents = motion.resample(tracks.states[is_other], tracks.times, drives.times[index, last_step])[:, 0]
        foreground = [
            *visualization.sketch_line("truth", ground_truth[index, : last_step[0] + 1]),
            *visualization.sketch_line("prediction", states),
        ]
        foreground += visualization.sketch_boxes("ego", states[last_step], drives.sizes[index])
        sketch = visualization.sketch_scene(
            get_episode(samples[index]).get_road_map(), agents, tracks.sizes[is_other], foreground
        )
        return {"the drive's end, and the recording": sketch}

    return draw
