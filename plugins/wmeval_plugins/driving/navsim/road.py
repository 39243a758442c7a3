"""The sub-scores that compare the ego with the map. Each is (B, K), for K plans in each of B scenes."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from wmeval_plugins.driving.navsim.grid import Grid
from wmeval_plugins.driving.navsim.scene import AXLE_TO_CENTRE, HEADING, STEP_COUNT, VX, VY, X, Y
from wmeval_plugins.driving.navsim.scene_batch import SceneBatch
from wmeval_sdk.scenes import boxes_overlap

_CELL_SIZE = 0.25
_CORNERS = ((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5))
_WRONG_WAY_STEP_COUNT = 11
_WRONG_WAY_METRES = (2.0, 6.0)
_OFF_CENTRE_METRES = 0.5
_OFF_CENTRE_STEP_COUNT = 20
_DISTANCE_CHUNK_SIZE = 1 << 17


class SimulatedStates:
    """The simulated states of K rollouts in each of B scenes, with the queries that several sub-scores use.

    A state index identifies one step of one rollout: it indexes a flattened (B, K, 41) tensor.

    Args:
        scene_batch: The B scenes.
        states: (B, K, 41, 11) The result of `track_paths`.
    """

    def __init__(self, scene_batch: SceneBatch, states: Tensor) -> None:
        self.scene_batch, self.shape = scene_batch, states.shape[:-1]
        self.radius = scene_batch.ego_sizes.norm(dim=1) / 2
        self.heading = states[..., HEADING].contiguous()
        self.cos, self.sin = self.heading.cos(), self.heading.sin()
        self.speed = states[..., VX].hypot(states[..., VY]).contiguous()
        self.x = states[..., X].add(self.cos, alpha=AXLE_TO_CENTRE).contiguous()
        self.y = states[..., Y].add(self.sin, alpha=AXLE_TO_CENTRE).contiguous()

    def get_poses(self, state_indices: Tensor) -> Tensor:
        """Return the box's centre and heading (M, 3) at `state_indices` (M,)."""
        return torch.stack([values.take(state_indices) for values in (self.x, self.y, self.heading)]).T

    def get_scene_indices(self, state_indices: Tensor) -> Tensor:
        """Return the scene index (M,) of each of `state_indices` (M,)."""
        return state_indices // self.shape[1:].numel()

    def get_ego_sizes(self, state_indices: Tensor) -> Tensor:
        """Return a copy of the ego's length and width (M, 2) at `state_indices` (M,)."""
        return self.scene_batch.ego_sizes[self.get_scene_indices(state_indices)]

    def build_grid(self, x: Tensor, y: Tensor, state_indices: Tensor | None = None) -> Grid:
        """Index points (M, ...) that belong to `state_indices`, or by default points (B, ...) of all states."""
        scene_count = len(self.scene_batch)
        scene = (
            torch.arange(scene_count, device=x.device)
            if state_indices is None
            else self.get_scene_indices(state_indices)
        )
        return Grid(x.reshape(len(scene), -1), y.reshape(len(scene), -1), scene, scene_count, _CELL_SIZE)

    @functools.cached_property
    def centres(self) -> Grid:
        """The grid of the box's centres."""
        return self.build_grid(self.x, self.y)

    def _build_corner_grid(self, state_indices: Tensor | None = None) -> Grid:
        """Index the box's corners: (M, 4) at `state_indices`, or by default (B, 4, K * 41)."""
        sizes = self.scene_batch.ego_sizes if state_indices is None else self.get_ego_sizes(state_indices)
        ahead, left = (sizes[:, None] * sizes.new_tensor(_CORNERS))[..., None].unbind(2)
        x, y, cos, sin = (
            (values if state_indices is None else values.take(state_indices)).view(len(sizes), 1, -1)
            for values in (self.x, self.y, self.cos, self.sin)
        )
        x, y = x.addcmul(ahead, cos).addcmul_(left, sin, value=-1), y.addcmul(ahead, sin).addcmul_(left, cos)
        return self.build_grid(x, y, state_indices)

    @functools.cached_property
    def off_road(self) -> Tensor:
        """(B, K, 41) Whether any corner is outside the drivable area."""
        is_inside = self.scene_batch.drivable.contains(self._build_corner_grid())
        return ~is_inside.view(len(self.scene_batch), 4, *self.shape[1:]).all(1)

    @functools.cached_property
    def in_intersection(self) -> Tensor:
        """(B, K, 41) Whether the centre is in an intersection."""
        return self.scene_batch.intersections.contains(self.centres).view(self.shape)

    def is_off_road_or_between_lanes(self, state_indices: Tensor) -> Tensor:
        """Return whether the ego (M,) is off the road, or has corners in several lanes and not all four in one."""
        lanes = self.scene_batch.lanes
        corner, lane = lanes.find_containing(self._build_corner_grid(state_indices))
        pairs, corner_counts = (corner // 4 * lanes.polygon_count + lane).unique(return_counts=True)
        row, zeros = pairs // lanes.polygon_count, torch.zeros_like(state_indices)
        lane_count = zeros.index_add(0, row, torch.ones_like(row))
        max_corner_count = zeros.scatter_reduce(0, row, corner_counts, "amax")
        return ((lane_count > 1) & (max_corner_count < 4)) | self.off_road.take(state_indices)

    def is_axle_in_intersection(self, state_indices: Tensor) -> Tensor:
        """Return whether the rear axle (M,) is in an intersection."""
        x = self.x.take(state_indices) - AXLE_TO_CENTRE * self.cos.take(state_indices)
        y = self.y.take(state_indices) - AXLE_TO_CENTRE * self.sin.take(state_indices)
        return self.scene_batch.intersections.contains(self.build_grid(x, y, state_indices))


def score_driving_direction(simulated: SimulatedStates) -> Tensor:
    """Return 1, 0.5 or 0, by the maximum distance driven outside the route's lanes in any 11 steps."""
    is_allowed = simulated.scene_batch.route.contains(simulated.centres).view(simulated.shape)
    if simulated.scene_batch.version == 2:
        is_allowed = is_allowed | simulated.in_intersection
    off_route_distances = simulated.x.diff().hypot(simulated.y.diff()).masked_fill_(is_allowed[..., 1:], 0)
    max_distance = off_route_distances.unfold(-1, _WRONG_WAY_STEP_COUNT, 1).sum(-1).amax(-1)
    return (max_distance[..., None] < max_distance.new_tensor(_WRONG_WAY_METRES)).to(max_distance).mean(-1)


def _project_onto_segments(x: Tensor, y: Tensor, segments: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the offset of the nearest point along each segment, and the squared distance to that point."""
    first_x, first_y, cos, sin, length = segments
    dx, dy = x - first_x, y - first_y
    offset = (dx * cos).addcmul_(dy, sin).clamp_(min=0).clamp_(max=length)
    dx, dy = dx.addcmul_(offset, cos, value=-1), dy.addcmul_(offset, sin, value=-1)
    return offset, dx.square_().addcmul_(dy, dy)


def measure_progress(simulated: SimulatedStates) -> Tensor:
    """Return the metres by which the centre advances along the route's centreline, clamped at 0."""
    segments = simulated.scene_batch.centerlines
    segment_starts = segments[-1].cumsum(-1) - segments[-1]
    x, y = (torch.cat([values[:, :1, 0], values[..., -1]], 1)[..., None] for values in (simulated.x, simulated.y))
    # A chunk's distances fit in the CPU cache.
    chunk_size = max(_DISTANCE_CHUNK_SIZE // segment_starts.numel(), 1) if x.is_cpu else x.shape[1]
    chunks = []
    for chunk_x, chunk_y in zip(x.split(chunk_size, 1), y.split(chunk_size, 1), strict=True):
        offset, squared_distance = _project_onto_segments(chunk_x, chunk_y, segments[:, :, None])
        nearest = squared_distance.min(-1).indices
        chunks.append(segment_starts.gather(1, nearest) + offset.gather(2, nearest[..., None])[..., 0])
    arc_length = torch.cat(chunks, 1)
    return (arc_length[:, 1:] - arc_length[:, :1]).clamp_(min=0)


def score_lane_keeping(simulated: SimulatedStates) -> Tensor:
    """Return whether the centre never deviates from the centreline for 2 s. Steps in intersections are ignored."""
    segments, centres = simulated.scene_batch.centerlines, simulated.centres
    scene = torch.arange(len(simulated.scene_batch), device=segments.device).repeat_interleave(segments.shape[-1])
    segments = segments.flatten(1)
    first, last = segments[:2], segments[:2].addcmul(segments[2:4], segments[4])
    low, high = first.minimum(last) - _OFF_CENTRE_METRES, first.maximum(last) + _OFF_CENTRE_METRES
    segment, state_index = centres.query_rectangles(low, high, scene)
    _, squared_distance = _project_onto_segments(
        centres.x.take(state_index), centres.y.take(state_index), (row.take(segment) for row in segments)
    )
    is_near = torch.zeros_like(simulated.in_intersection)
    is_near.view(-1)[state_index[squared_distance <= _OFF_CENTRE_METRES**2]] = True
    is_counted = ~simulated.in_intersection
    deviation_count = (is_counted & ~is_near).cumsum(-1)
    count_at_last_reset = (deviation_count * (is_counted & is_near)).cummax(-1).values
    return (deviation_count - count_at_last_reset).amax(-1) < _OFF_CENTRE_STEP_COUNT


def score_traffic_lights(simulated: SimulatedStates) -> Tensor:
    """Return whether the box never intersects a lane while its light is red."""
    is_compliant = simulated.x.new_ones(simulated.shape[:2], dtype=torch.bool)
    if not any(scene.red_lanes for scene in simulated.scene_batch.scenes):
        return is_compliant
    (lanes, is_red), step_count = simulated.scene_batch.red_lanes, STEP_COUNT + 1
    state_index, lane = lanes.find_containing(simulated.centres)
    is_compliant.view(-1)[state_index[is_red[lane, state_index % step_count]] // step_count] = False

    # A box with its centre outside a lane intersects it only by intersecting an edge, which is a box of zero width.
    first, last, radius = lanes.ends[:2], lanes.ends[2:], simulated.radius[lanes.group]
    edge, state_index = simulated.centres.query_rectangles(
        first.minimum(last) - radius, first.maximum(last) + radius, lanes.group
    )
    is_edge_red = is_red[lanes.polygon[edge], state_index % step_count]
    undecided = (is_edge_red & is_compliant.take(state_index // step_count)).nonzero()[:, 0]
    edge, state_index = edge[undecided], state_index[undecided]
    dx, dy = last - first
    edges = torch.stack([*(first + last) / 2, dy.atan2(dx), dx.hypot(dy), torch.zeros_like(dx)], -1)[edge]
    poses, sizes = simulated.get_poses(state_index), simulated.get_ego_sizes(state_index)
    intersects = boxes_overlap(poses, sizes, edges[:, :3], edges[:, 3:])
    is_compliant.view(-1)[state_index[intersects] // step_count] = False
    return is_compliant
