"""A batch of scenes as tensors on one device, each in its ego's frame."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import shapely
import torch
from torch import Tensor

from wmeval_plugins.driving.motion import resample, to_frame
from wmeval_plugins.driving.navsim.grid import Outlines
from wmeval_plugins.driving.navsim.scene import (
    AGENT_STEP_COUNTS,
    AXLE_TO_CENTRE,
    STEP_COUNT,
    YAW_RATE,
    NavsimScene,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, boxes_overlap

STOPPED_SPEED = 0.05
_STEP_US = 100_000


@attrs.frozen(eq=False, kw_only=True)
class Agents:
    """The A agents of all scenes, over S steps."""

    poses: Tensor
    """(A, S, 3) NaN where absent."""
    sizes: Tensor
    """(A, 2) Length and width."""
    scene: Tensor
    """(A,) The index of the agent's scene."""
    static: Tensor
    """(A,) Whether it is a static object, such as a cone, and not a road user."""
    stopped: Tensor
    """(A,) Whether it is stationary at its first step."""


class SceneBatch:
    """B scenes of one version. Each layer is transferred to the device on first access."""

    def __init__(
        self, scenes: Sequence[NavsimScene], device: torch.device, *, keeps_initial_overlaps: bool = False
    ) -> None:
        self._keeps_initial_overlaps = keeps_initial_overlaps
        self.scenes, self.device, self.version = scenes, device, scenes[0].version
        self._starts = np.array([scene.start for scene in scenes], np.float64)
        self._sizes = np.array([scene.ego_size for scene in scenes], np.float64)
        self.starts, self.ego_sizes = self.to_tensor(self._starts), self.to_tensor(self._sizes)

    def __len__(self) -> int:
        return len(self.scenes)

    def to_tensor(self, values: Array) -> Tensor:
        """Copy `values` to the device."""
        return torch.tensor(values, device=self.device)

    def _get_scene_indices(self, parts: Iterable[Sequence[Any]]) -> Array:
        return np.repeat(np.arange(len(self)), [len(part) for part in parts])

    def _build_outlines(self, layer: Callable[[NavsimScene], Sequence[Any]]) -> Outlines:
        areas = [layer(scene) for scene in self.scenes]
        scene = self._get_scene_indices(areas)
        parts, area_of_part = shapely.get_parts(np.array(list(itertools.chain(*areas)), object), return_index=True)
        rings, part_of_ring = shapely.get_rings(parts, return_index=True)
        points, ring = shapely.get_coordinates(rings, return_index=True)
        area = area_of_part[part_of_ring][ring]
        points = to_frame(points, self._starts[:, :3][scene[area]])
        top = np.full(len(scene), -np.inf)
        np.maximum.at(top, area, points[:, 1])
        edge = np.flatnonzero(ring[:-1] == ring[1:])
        is_reversed = points[edge + 1, 0] < points[edge, 0]
        ends = np.concatenate([points.T[:, edge + is_reversed], points.T[:, edge + ~is_reversed]])
        area = area[edge]
        return Outlines(
            self.to_tensor(ends), self.to_tensor(area), self.to_tensor(scene[area]), self.to_tensor(top[area]), len(top)
        )

    @functools.cached_property
    def drivable(self) -> Outlines:
        """The drivable areas."""
        return self._build_outlines(lambda scene: scene.drivable)

    @functools.cached_property
    def lanes(self) -> Outlines:
        """The lanes and lane connectors."""
        return self._build_outlines(lambda scene: scene.lanes)

    @functools.cached_property
    def route(self) -> Outlines:
        """The lanes on the route."""
        return self._build_outlines(lambda scene: scene.route)

    @functools.cached_property
    def intersections(self) -> Outlines:
        """The intersections."""
        return self._build_outlines(lambda scene: scene.intersections)

    @functools.cached_property
    def red_lanes(self) -> tuple[Outlines, Tensor]:
        """The L lanes, and the steps (L, 41) at which each is red."""
        red = [steps[: STEP_COUNT + 1] for scene in self.scenes for _, steps in scene.red_lanes]
        return self._build_outlines(lambda scene: [lane for lane, _ in scene.red_lanes]), self.to_tensor(
            np.array(red, bool)
        )

    @functools.cached_property
    def centerlines(self) -> Tensor:
        """(5, B, P) Each segment's first x and y, the cosine and sine of its direction, and its length.

        Shorter lines are padded with zero-length segments.
        """
        max_point_count = max(len(scene.centerline) for scene in self.scenes)
        lines = np.array(
            [scene.centerline.take(np.arange(max_point_count), axis=0, mode="clip") for scene in self.scenes]
        )
        x, y = np.moveaxis(to_frame(lines, self._starts[:, None]), -1, 0)
        dx, dy = np.diff(x), np.diff(y)
        direction = np.arctan2(dy, dx)
        return self.to_tensor(np.stack([x[:, :-1], y[:, :-1], np.cos(direction), np.sin(direction), np.hypot(dx, dy)]))

    @functools.cached_property
    def agents(self) -> Agents:
        """The agents of all scenes."""
        tracks = [scene.agents for scene in self.scenes]
        scene = self._get_scene_indices(scene_tracks.ids for scene_tracks in tracks)
        states = np.concatenate(
            [scene_tracks.states[:, : AGENT_STEP_COUNTS[self.version]] for scene_tracks in tracks], dtype=np.float64
        )
        sizes = np.concatenate([scene_tracks.sizes for scene_tracks in tracks], dtype=np.float64)
        static = np.concatenate([scene_tracks.kinds for scene_tracks in tracks]) == Kind.STATIC
        first_speed = states[np.arange(len(states)), np.isfinite(states[..., 0]).argmax(1), 3]
        poses = to_frame(states[..., :3], self._starts[scene, None])
        if self.version == 2 and not self._keeps_initial_overlaps:  # as v2's log replay does
            poses[boxes_overlap(np.array([AXLE_TO_CENTRE, 0, 0]), self._sizes[scene], poses[:, 0], sizes)] = np.nan
        return Agents(
            poses=self.to_tensor(poses),
            sizes=self.to_tensor(sizes),
            scene=self.to_tensor(scene),
            static=self.to_tensor(static),
            stopped=self.to_tensor(static | (np.abs(first_speed) <= STOPPED_SPEED)),
        )

    @functools.cached_property
    def histories(self) -> list[tuple[list[int], Tensor]]:
        """Groups of scenes, each with the states (len(group), H, 11) that history comfort puts before a plan."""
        histories = [_resample_history(scene) for scene in self.scenes]
        lengths = [len(history) for history in histories]
        groups = [
            [index for index, history_length in enumerate(lengths) if history_length == length]
            for length in set(lengths)
        ]
        return [(group, self.to_tensor(np.array([histories[index] for index in group]))) for group in groups]


def _resample_history(scene: NavsimScene) -> Array:
    """Resample the ego's history at 10 Hz.

    NAVSIM drops the last step before time 0. That leaves 14 states, or 15 if timestamp jitter lengthens the 1.5 s.
    """
    assert scene.past is not None and scene.past_times is not None
    first, last = np.round(scene.past_times[[0, -1]] * 1e6)
    states = resample(to_frame(scene.past, scene.start), scene.past_times, np.arange(first, last, _STEP_US)[:-1] / 1e6)
    states[:, YAW_RATE:] = 0  # nuPlan's interpolation does not carry them
    return states
