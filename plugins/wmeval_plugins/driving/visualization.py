"""Top-down sketches of scenes, for reports."""

from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import extract_windows, get_episode
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap, box_corners

_MARGIN = 15.0


def sketch_line(role: Any, points: Array) -> list[wm.Shape]:
    """Return the polyline through the `points` (P, 2 or more) that are not NaN, or no shape if all are."""
    valid_points = points[~np.isnan(points[:, :2]).any(1), :2]
    return [{"role": role, "points": valid_points.round(2).tolist()}] if len(valid_points) else []


def sketch_boxes(role: Any, poses: Array, sizes: Array) -> list[wm.Shape]:
    """Return the closed outline of each box whose pose in `poses` (A, 3 or more) is not NaN."""
    return [shape for corners in box_corners(poses, sizes) for shape in sketch_line(role, corners[[0, 1, 2, 3, 0]])]


def sketch_road(road_map: RoadMap | None, low: Array, high: Array) -> list[wm.Shape]:
    """Return the lanes and stop lines, clipped to the rectangle with the corners `low` and `high`."""
    if road_map is None:
        return []
    lanes = [lane.outline for lane in road_map.lanes.values()]
    layers = {"road": lanes or road_map.drivable, "line": [stop.ends for stop in road_map.stop_lines]}
    nearby = [
        (role, points)
        for role, layer in layers.items()
        for points in layer
        if (points.max(0) > low).all() and (points.min(0) < high).all()
    ]

    return [
        shape
        for role, points in nearby
        for part in shapely.get_parts(
            shapely.clip_by_rect((shapely.Polygon if role == "road" else shapely.LineString)(points), *low, *high)
        )
        for shape in sketch_line(role, shapely.get_coordinates(getattr(part, "exterior", part)))
    ]


def sketch_scene(
    road_map: RoadMap | None, agents: Array, agent_sizes: Array, foreground: Iterable[wm.Shape], margin: float = _MARGIN
) -> list[wm.Shape]:
    """Return the `foreground` shapes on top of the road and the `agents` (A, 3 or more) within `margin` metres."""
    foreground = list(foreground)
    if not foreground:
        return []
    points = np.concatenate([shape["points"] for shape in foreground])
    low, high = points.min(0) - margin, points.max(0) + margin
    is_near = ((agents[:, :2] > low) & (agents[:, :2] < high)).all(1)
    return [
        *sketch_road(road_map, low, high),
        *sketch_boxes("agent", agents[is_near], agent_sizes[is_near]),
        *foreground,
    ]


def sketch_plan(sample: wm.Sample, ground_truth: Array, modes: Array, *, seconds: float = 0.0) -> list[wm.Shape]:
    """Sketch a sample's ego, its ground truth and its predicted modes.

    Args:
        sample: A sample of a driving episode.
        ground_truth: (T, 2 or more) The recorded path on the map.
        modes: (K, T, 2 or more) The predicted paths on the map.
        seconds: The time, relative to the sample, at which the agents are drawn.
    """
    current_window = extract_windows([sample], np.zeros(1), agents=False)
    later_window, start = extract_windows([sample], np.array([seconds])), current_window.ego[0, :, :2]
    foreground = [
        *sketch_boxes("ego", current_window.ego[0], current_window.ego_size),
        *sketch_line("truth", np.concatenate([start, ground_truth[:, :2]])),
    ]
    foreground += [shape for mode in modes for shape in sketch_line("prediction", np.concatenate([start, mode[:, :2]]))]
    return sketch_scene(
        get_episode(sample).get_road_map(), later_window.agents[0, :, 0], later_window.agent_sizes[0], foreground
    )
