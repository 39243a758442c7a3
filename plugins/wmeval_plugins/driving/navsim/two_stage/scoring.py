"""The sub-scores of scenes in reactive traffic, and their aggregation over two stages."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim.cache import ReactiveScene
from wmeval_plugins.driving.navsim.comfort import compute_extended_comfort
from wmeval_plugins.driving.navsim.scene import STEP_COUNT, STEP_TIMES, VX, VY, NavsimScene
from wmeval_plugins.driving.navsim.score import (
    COLUMNS,
    EC,
    HUMAN_FILTERED,
    compute_total,
    count_steps_between,
    score_paths,
)
from wmeval_plugins.driving.navsim.simulator import interpolate_plans, track_paths
from wmeval_plugins.driving.navsim.two_stage.maps import LaneMap
from wmeval_plugins.driving.navsim.two_stage.traffic import Placement, place_vehicles, simulate_traffic
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.scenes import Kind, Tracks

_VARIANCE = 0.1
"""Of the Gaussian kernel on the distance from a plan's end to a synthetic scene, in square metres."""
_MIN_WEIGHT_SUM = 1e-8


def place_scene_vehicles(reactive: ReactiveScene, lane_map: LaneMap) -> Placement:
    """Snap the vehicles that are present at step 0 to their lanes."""
    is_vehicle = reactive.current.kinds == Kind.VEHICLE
    states, sizes = reactive.current.states[is_vehicle, 0], reactive.current.sizes[is_vehicle]
    return place_vehicles(states, sizes, reactive.scene.start, lane_map)


def convert_ego_states(states: Array, starts: Array) -> Array:
    """Convert simulated `states` (B, 41, 11) to x, y, heading and speed in the map's frame, given `starts` (B, 11)."""
    return np.dstack([from_frame(states[..., :3], starts[:, None, :3]), np.hypot(states[..., VX], states[..., VY])])


def _replace_vehicles(reactive: ReactiveScene, vehicle_states: Array) -> NavsimScene:
    """Return the scene with simulated vehicles. The other agents replay, but only the current ones exist at step 0."""
    logged, current = reactive.scene.agents, reactive.current
    rows, is_vehicle = np.flatnonzero(logged.kinds != Kind.VEHICLE), current.kinds == Kind.VEHICLE
    ids, states = [logged.ids[row] for row in rows.tolist()], logged.states[rows, : STEP_COUNT + 1]
    states[..., 3] = np.fmax.reduce(states[..., 3], axis=1, keepdims=True)  # only the first speed is stored, and used
    current_rows = {token: row for row, token in enumerate(current.ids)}
    for row, token in enumerate(ids):
        states[row, 0] = current.states[current_rows[token], 0] if token in current_rows else np.nan
    agents = Tracks(
        ids=(*np.array(current.ids, object)[is_vehicle], *ids),
        kinds=np.concatenate([current.kinds[is_vehicle], logged.kinds[rows]]),
        sizes=np.concatenate([current.sizes[is_vehicle], logged.sizes[rows]]),
        times=STEP_TIMES,
        states=np.concatenate([vehicle_states, states]),
    )
    return attrs.evolve(reactive.scene, agents=agents)


def score_scenes(scenes: Sequence[ReactiveScene], maps: Sequence[LaneMap], paths: Tensor) -> dict[str, Array]:
    """Score one plan in each of 2P scenes, with reactive traffic.

    Args:
        scenes: P pairs in turn: a scene, and then the one about 0.5 s before it.
        maps: The map of each scene.
        paths: (2P, 41, 3) The rear axle's planned poses, in the ego's frame.

    Returns:
        `score` and the nine sub-scores, each (2P,) in [0, 1].
    """
    placements = list(map(place_scene_vehicles, scenes, maps, strict=True))
    # The human filter needs another simulation of each original scene, in which the traffic reacts to the human.
    originals = [index for index, reactive in enumerate(scenes) if reactive.scene.human is not None]
    indices = [*range(len(scenes)), *originals]
    human_paths = [interpolate_plans(paths.new_tensor(scenes[index].scene.human))[None] for index in originals]
    paths = torch.cat([paths, *human_paths])
    starts = np.array([scenes[index].scene.start for index in indices])
    states = track_paths(paths.new_tensor(starts), paths)
    traffic = simulate_traffic([placements[index] for index in indices], convert_ego_states(to_numpy(states), starts))
    simulated = [_replace_vehicles(scenes[index], vehicles) for index, vehicles in zip(indices, traffic, strict=True)]
    measured = score_paths(simulated, paths[:, None], human_filter=False, keeps_initial_overlaps=True)

    scores = {name: measured[name][: len(scenes), 0].clone() for name in COLUMNS[2]}
    for name in HUMAN_FILTERED:
        scores[name][originals] = scores[name][originals].masked_fill(measured[name][len(scenes) :, 0] == 0, 1)
    times = [reactive.scene.time_us for reactive in scenes]
    offsets = np.array(list(map(count_steps_between, times[1::2], times[::2], strict=True)))
    for offset in set(offsets.tolist()):
        later = torch.from_numpy(2 * np.flatnonzero(offsets == offset))
        scores[EC][later] = scores[EC][later + 1] = compute_extended_comfort(
            states[later], states[later + 1], offset
        ).to(paths)
    return {name: to_numpy(values) for name, values in {"score": compute_total(scores, 2), **scores}.items()}


def compute_weights(end_points: Array, start_points: Array) -> Array:
    """Weight the P synthetic scenes of both original scenes of a group.

    Args:
        end_points: (2, 2) The last submitted position of each original scene, in the map's frame.
        start_points: (P, 2, 2) The initial position of each member of each pair.

    Returns:
        (P, 2) Weights that sum to 1 over P. As in NAVSIM, they are uniform if no scene is within about 1.92 m.
    """
    weights = np.exp(-np.square(start_points - end_points).sum(-1) / (2 * _VARIANCE))
    weights = np.where(weights.sum(0) > _MIN_WEIGHT_SUM, weights, 1)
    return weights / weights.sum(0)


def aggregate_group(scores: Mapping[str, Array], weights: Array) -> dict[str, float]:
    """Aggregate one group, as means over its two original scenes.

    Args:
        scores: `score` and the sub-scores, each (1 + P, 2): the original pair, and then the synthetic pairs.
        weights: (P, 2) From `compute_weights`.

    Returns:
        `stage_one`, `stage_two`, `combined`, and each sub-score with the suffixes `_stage_one` and `_stage_two`.
    """
    stages = {name: (values[0], (weights * values[1:]).sum(0)) for name, values in scores.items()}
    first, second = stages.pop("score")
    means = {"combined": first * second, "stage_one": first, "stage_two": second}
    for stage, suffix in enumerate(("stage_one", "stage_two")):
        means |= {f"{name}_{suffix}": values[stage] for name, values in stages.items()}
    return {name: float(values.mean()) for name, values in means.items()}
