"""PDMS and EPDMS: from plans to sub-scores and their total."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.driving.navsim import road
from wmeval_plugins.driving.navsim.collisions import compute_collision_scores
from wmeval_plugins.driving.navsim.comfort import compute_extended_comfort, is_within_bounds
from wmeval_plugins.driving.navsim.scene import DT, HORIZON, STEP_COUNT, NavsimScene
from wmeval_plugins.driving.navsim.scene_batch import SceneBatch
from wmeval_plugins.driving.navsim.simulator import interpolate_plans, resample_poses, track_paths
from wmeval_sdk.arrays import Array

NC, DAC, DDC = "no_at_fault_collisions", "drivable_area_compliance", "driving_direction_compliance"
TLC, EP, TTC = "traffic_light_compliance", "ego_progress", "time_to_collision_within_bound"
LK, COMFORT, HC, EC = "lane_keeping", "comfort", "history_comfort", "two_frame_extended_comfort"

COLUMNS = {1: (NC, DAC, EP, TTC, COMFORT, DDC), 2: (NC, DAC, DDC, TLC, EP, TTC, LK, HC, EC)}
_MULTIPLIERS = {1: (NC, DAC), 2: (NC, DAC, DDC, TLC)}
_WEIGHTS = {1: {EP: 5, TTC: 5, COMFORT: 2}, 2: {EP: 5, TTC: 5, LK: 2, HC: 2, EC: 2}}
# NAVSIM's filter scores the human trajectory alone and without history, so no other sub-score can be 0.
HUMAN_FILTERED = (NC, DAC, DDC, TLC, TTC, LK)
_MIN_PROGRESS = 5.0
_MAX_GAP_US = 550_000
_MAX_SPEED = 60.0
"""Metres per second. A first pose that implies a higher speed indicates a wrong coordinate frame."""
_PLAN_CHUNK_SIZES = {"cpu": 1024, "gpu": 8192}


@attrs.frozen(eq=False)
class PreviousSamples:
    """The previous sample of each of B scenes, for extended comfort."""

    start: Tensor
    """(B, 11) The ego's state at that sample's time 0."""
    path: Tensor
    """(B, 41, 3) The planned path, in that sample's ego frame."""
    steps: Array
    """(B,) The number of 0.1 s steps since that sample, or 0 where there is none."""


def count_steps_between(earlier_us: int, later_us: int) -> int:
    """Return the number of steps between two timestamps, or 0 if extended comfort does not compare them."""
    gap = later_us - earlier_us
    return round(gap / 1e6 / DT) if 0 < gap <= _MAX_GAP_US else 0


def _to_float64(values: Any) -> Tensor:
    return values.detach().double() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))


def _compute_sub_scores(scene_batch: SceneBatch, states: Tensor) -> dict[str, Tensor]:
    """Compute the sub-scores (B, K) that depend on one rollout only, with progress in metres."""
    simulated = road.SimulatedStates(scene_batch, states)
    scores = dict(zip((NC, TTC), compute_collision_scores(simulated), strict=True))
    scores |= {
        DAC: ~simulated.off_road.any(-1),
        DDC: road.score_driving_direction(simulated),
        EP: road.measure_progress(simulated),
    }
    if scene_batch.version == 1:
        return scores | {COMFORT: is_within_bounds(states, 1).all(-1)}
    scores |= {
        TLC: road.score_traffic_lights(simulated),
        LK: road.score_lane_keeping(simulated),
        HC: torch.empty_like(scores[DAC]),
    }
    for group, history in scene_batch.histories:
        with_history = torch.cat([history[:, None].expand(-1, states.shape[1], -1, -1), states[group]], 2)
        scores[HC][group] = is_within_bounds(with_history, 2).all(-1)
    return scores


def _compute_multiplier(scores: Mapping[str, Tensor], version: int) -> Tensor:
    return torch.stack([scores[name] for name in _MULTIPLIERS[version]]).prod(0)


def _normalize_progress(progress: Tensor, multiplier: Tensor, reference: Tensor, version: int) -> Tensor:
    """Normalise each plan's progress by the greater of its own and the reference's, independent of other plans."""
    max_progress = (progress * multiplier).maximum(reference)
    if version == 1:
        return torch.where(
            max_progress > _MIN_PROGRESS, progress * multiplier / max_progress, (multiplier > 0).to(max_progress)
        )
    return torch.where(max_progress > _MIN_PROGRESS, (progress / max_progress).clamp(max=1), 1)


def compute_total(scores: Mapping[str, Tensor], version: int) -> Tensor:
    """Combine sub-scores into PDMS or EPDMS. A sub-score that is NaN has no weight."""
    values = torch.stack([scores[name] for name in _WEIGHTS[version]], -1)
    weights = values.new_tensor(list(_WEIGHTS[version].values())) * ~values.isnan()
    return _compute_multiplier(scores, version) * (values * weights).nansum(-1) / weights.sum(-1)


def _get_reference_paths(scene_batch: SceneBatch, with_human: bool) -> Tensor:
    """Return paths (B, 1 or 2, 41, 3): first the one that normalises progress, and last the human's."""
    paths = []
    for scene in scene_batch.scenes:
        if scene.reference is not None:
            paths.append(resample_poses(_to_float64(scene.reference)))
        if with_human and scene.human is None:
            raise wm.UserError(f"The scene {scene.id} has no `human` trajectory. Pass human_filter=False.")
        if with_human or scene.reference is None:
            paths.append(interpolate_plans(_to_float64(scene.human)))
    return torch.stack(paths).reshape(len(scene_batch), -1, STEP_COUNT + 1, 3).to(scene_batch.device)


def score_paths(
    scenes: Sequence[NavsimScene],
    paths: Tensor,
    previous: PreviousSamples | None = None,
    human_filter: bool = True,
    *,
    keeps_initial_overlaps: bool = False,
) -> dict[str, Tensor]:
    """Score K paths in each of B scenes.

    Args:
        scenes: B scenes with the same `metric`.
        paths: (B, K, 41, 3) The rear axle's poses at every step, in the ego's frame.
        previous: The previous sample of each scene. Without it, extended comfort is NaN.
        human_filter: In version 2, whether a sub-score becomes 1 where the recorded trajectory scores 0.
        keeps_initial_overlaps: Whether agents that overlap the ego at step 0 stay, as they do in reactive traffic.

    Returns:
        `score` and every sub-score, each (B, K) in [0, 1].
    """
    scene_batch = SceneBatch(scenes, paths.device, keeps_initial_overlaps=keeps_initial_overlaps)
    version, applies_filter = scene_batch.version, human_filter and scene_batch.version == 2
    reference_paths = _get_reference_paths(scene_batch, applies_filter)
    previous_states = None if previous is None or version == 1 else track_paths(previous.start, previous.path)[:, None]

    chunks = []
    all_paths = torch.cat([reference_paths, paths], 1)
    chunk_size = max(_PLAN_CHUNK_SIZES["cpu" if paths.is_cpu else "gpu"] // len(scene_batch), 1)
    for chunk_paths in all_paths.tensor_split(max(math.ceil(paths.shape[1] / chunk_size), 1), 1):
        states = track_paths(scene_batch.starts[:, None], chunk_paths)
        chunk = _compute_sub_scores(scene_batch, states)
        if version == 2:
            chunk[EC] = torch.full_like(chunk[NC], math.nan)
        if previous is not None and previous_states is not None:
            for step_offset in set(previous.steps.tolist()) - {0}:
                group = np.flatnonzero(previous.steps == step_offset).tolist()
                is_comfortable = compute_extended_comfort(states[group], previous_states[group], step_offset)
                chunk[EC][group] = is_comfortable.to(states)
        chunks.append(chunk)
    measured = {name: torch.cat([chunk[name] for chunk in chunks], 1).to(paths) for name in COLUMNS[version]}

    multiplier = _compute_multiplier(measured, version)
    # A recorded trajectory's progress ignores its multipliers: if one were 0, a stationary plan would score 1.
    scale = measured[EP][:, :1] * (1 if scenes[0].reference is None else multiplier[:, :1])
    measured[EP] = _normalize_progress(measured[EP], multiplier, scale, version)
    human_index = reference_paths.shape[1] - 1
    scores = {name: values[:, human_index + 1 :] for name, values in measured.items()}
    if applies_filter:
        scores |= {
            name: scores[name].masked_fill(measured[name][:, human_index, None] == 0, 1) for name in HUMAN_FILTERED
        }
    return {"score": compute_total(scores, version), **scores}


def _validate_plans(plans: Any, step: float, device: str | torch.device | None) -> Tensor:
    """Validate `plans` (N, T, 3), and return them as float64 on `device`."""
    poses = _to_float64(plans).to(device)
    if poses.ndim != 3 or poses.shape[2] != 3:
        raise wm.UserError(f"`plans` must have shape (N, T, 3), with x, y and heading; got shape {tuple(poses.shape)}.")
    if not math.isclose(poses.shape[1] * step, HORIZON):
        raise wm.UserError(
            f"{poses.shape[1]} poses at {step} s span {poses.shape[1] * step:g} s, and NAVSIM scores {HORIZON:g} s. "
            "Pass the interval as `step`, and omit the pose at time 0."
        )
    for is_invalid, problem in (
        (~poses.isfinite().flatten(1).all(1), "contain NaN or infinity"),
        (poses[:, 0, :2].norm(dim=1) > _MAX_SPEED * step, "start far from the ego, as if in the map's frame"),
    ):
        if is_invalid.any():
            raise wm.UserError(f"The plans {wm.first_few(is_invalid.nonzero()[:, 0].tolist())} {problem}.")
    return poses


def simulate(scene: NavsimScene, plans: Any, *, step: float = 0.5) -> Tensor:
    """Simulate the ego as NAVSIM's controller tracks each plan.

    Args:
        scene: The scene that gives the initial state.
        plans: (N, T, 3) As for `score_plans`.
        step: Seconds between the poses of a plan.

    Returns:
        (N, 41, 11) The states that NAVSIM scores, every 0.1 s in the frame of `plans`. The columns are x, y, heading,
        velocity (2), acceleration (2), steering angle, steering rate, yaw rate and yaw acceleration.
    """
    paths = interpolate_plans(_validate_plans(plans, step, None))
    return track_paths(paths.new_tensor(scene.start), paths)


def score_plans(
    scene: NavsimScene,
    plans: Any,
    *,
    step: float = 0.5,
    previous: tuple[NavsimScene, Any] | None = None,
    human_filter: bool = True,
    device: str | torch.device | None = None,
) -> dict[str, Tensor]:
    """Score N plans for one scene, each as if it were submitted alone: PDMS in version 1, EPDMS in version 2.

    Args:
        scene: The scene.
        plans: (N, T, 3) An array or tensor of the rear axle's x (forward) and y (left) in metres and heading in
            radians, every `step` seconds up to 4 s, without the pose at time 0.
        step: Seconds between the poses of a plan.
        previous: The scene 0.5 s earlier and its plan (T, 3). Without it, extended comfort is NaN and has no weight.
        human_filter: In version 2, whether a sub-score becomes 1 where the recorded trajectory scores 0.
        device: The device to compute on. The default is that of `plans`.

    Returns:
        `score` and the sub-scores under NAVSIM's names, each (N,) float64 in [0, 1], on `device`.
    """
    paths = interpolate_plans(_validate_plans(plans, step, device))
    previous_samples = None
    if previous is not None:
        previous_scene, previous_plan = previous
        step_offset = count_steps_between(previous_scene.time_us, scene.time_us)
        if previous_scene.log != scene.log or not step_offset:
            raise wm.UserError(
                f"`previous` must be a scene of the same log, at most {_MAX_GAP_US / 1e6:g} s before {scene.id}; "
                f"got {previous_scene.id}."
            )
        path = interpolate_plans(_validate_plans(previous_plan[None], step, paths.device))
        previous_samples = PreviousSamples(paths.new_tensor(previous_scene.start)[None], path, np.array([step_offset]))
    with torch.inference_mode():
        scores = score_paths([scene], paths[None], previous_samples, human_filter)
    # Clone outside inference mode, so that the scores can be the targets of a loss.
    return {name: values[0].clone() for name, values in scores.items()}
