"""NAVSIM's simulation of a plan: an LQR tracker that controls a kinematic bicycle model.

Speed does not depend on steering. So speed is rolled out first, the steering gains of all steps are computed from it in
one pass, and only the feedback is sequential. Internal tensors have the axes (step, plan).
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from wmeval_plugins.driving.navsim.scene import (
    AX,
    DT,
    HEADING,
    STEERING,
    STEERING_RATE,
    STEP_COUNT,
    VX,
    WHEELBASE,
    YAW_RATE,
)
from wmeval_sdk.arrays import Array

_LOOKAHEAD_STEP_COUNT = 10
_JERK_PENALTY = 1e-4
_CURVATURE_RATE_PENALTY = 1e-2
_FIRST_CURVATURE_PENALTY = 1e-10
_STOPPING_SPEED = 0.2
_STOPPING_GAIN = 0.5
_SPEED_GAIN = 10 / 11
_HEADING_WEIGHT = 10.0
_MAX_STEERING = math.pi / 3
# The fraction of a command that is applied in one step, given first-order lags of 0.2 s and 0.05 s.
_ACCELERATION_LAG_GAIN = DT / (DT + 0.2)
_STEERING_LAG_GAIN = DT / (DT + 0.05)


def wrap_angles(angles: Tensor) -> Tensor:
    """Wrap `angles` to [-pi, pi]."""
    return torch.sub(angles, (angles / math.tau).round_(), alpha=math.tau)


def unwrap_angles(angles: Tensor) -> Tensor:
    """Remove the jumps of 2 pi from `angles` (..., T)."""
    turns = (angles.diff(prepend=angles[..., :1]) / math.tau).round_().cumsum(-1)
    return angles - math.tau * turns


@functools.cache
def _build_interpolation_matrix(pose_count: int) -> Array:
    """Return the linear interpolation matrix (41, pose_count)."""
    positions = np.linspace(0, pose_count - 1, STEP_COUNT + 1)
    return np.asarray(np.maximum(1 - np.abs(positions[:, None] - np.arange(pose_count)), 0))


def resample_poses(poses: Tensor) -> Tensor:
    """Interpolate `poses` (..., T, 3), evenly spaced from 0 to 4 s, to one per step (..., 41, 3)."""
    x, y, heading = poses.unbind(-1)
    return (
        torch.stack([x, y, unwrap_angles(heading)], -2)
        @ poses.new_tensor(_build_interpolation_matrix(poses.shape[-2])).T
    ).mT


def interpolate_plans(plans: Tensor) -> Tensor:
    """Interpolate `plans` (..., T, 3), which omit the pose at time 0, to the tracker's paths (..., 41, 3)."""
    return resample_poses(torch.nn.functional.pad(plans, (0, 0, 1, 0)))


@functools.cache
def _build_speed_fit_matrix() -> Array:
    """Return the regularised least-squares matrix (40, 40) that maps per-step displacements to smooth speeds."""
    # The unknowns are the first speed and 39 accelerations.
    integrate = np.tri(STEP_COUNT) * DT
    integrate[:, 0] = 1
    # nuPlan penalises differences of acceleration. NAVSIM's matrix keeps only the last one, and penalises the
    # other accelerations themselves; its scores depend on that.
    penalty = -np.eye(STEP_COUNT - 2, STEP_COUNT, 1)
    penalty[-1, -1] = 1
    design = integrate * DT
    return np.asarray(integrate @ np.linalg.solve(design.T @ design + _JERK_PENALTY * penalty.T @ penalty, design.T))


def _fit_curvature(distances: Tensor, turns: Tensor) -> Tensor:
    """Fit smooth curvatures (40, N) to each step's heading change over its distance.

    The normal equations are tridiagonal. Eliminating from the end adds only positive terms, so a stationary plan,
    whose system is nearly singular, loses no precision.
    """
    stiffness = _CURVATURE_RATE_PENALTY / DT**2
    rows = torch.stack([distances.square(), distances * turns], 1) / stiffness
    weights, targets = rows.unbind(1)
    weights[0] += _FIRST_CURVATURE_PENALTY / stiffness
    row, weight = rows.unbind(), weights.unbind()
    for step in range(STEP_COUNT - 1, 0, -1):
        row[step - 1].addcdiv_(row[step], weight[step] + 1)
    curvatures, pivots = [targets[0] / weights[0]], weights[1:] + 1
    for target, pivot in zip(targets[1:] / pivots, pivots, strict=True):
        curvatures.append(target.addcdiv(curvatures[-1], pivot))
    return torch.stack(curvatures)


def _roll_out_speed(start: Tensor, target_speeds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return speeds and accelerations (41, N), and the commands and stopping-controller mask (40, N)."""
    speeds, accelerations, commands = [start[VX]], [start[AX]], []
    limit, moving_gain, stopping_gain = target_speeds.new_tensor([_STOPPING_SPEED, _SPEED_GAIN, _STOPPING_GAIN])
    gains_when_slow = torch.where(target_speeds <= limit, stopping_gain, moving_gain)
    for target, slow_gain in zip(target_speeds, gains_when_slow, strict=True):
        commands.append(torch.where(speeds[-1] <= limit, slow_gain, moving_gain).mul_(target - speeds[-1]))
        accelerations.append(accelerations[-1].lerp(commands[-1], _ACCELERATION_LAG_GAIN))
        speeds.append(speeds[-1].add(accelerations[-1], alpha=DT))
    speed = torch.stack(speeds)
    return speed, torch.stack(accelerations), torch.stack(commands), (speed[:-1] <= limit) & (target_speeds <= limit)


def _compute_steering_law(
    path: Tensor, speed: Tensor, command: Tensor, is_stopping: Tensor, curvature: Tensor
) -> list[Tensor]:
    """Compute the steering rate at each step as a linear function of the state and two wrapped heading errors.

    The errors are those at the step and at the end of the lookahead.

    Returns:
        Each error's reference heading and its coefficient of the steering angle, both (40, 2, N); then a constant and
        the gains on x, y, the steering angle and the two errors, each (40, N).
    """
    step_offsets = torch.arange(_LOOKAHEAD_STEP_COUNT, device=speed.device)[:, None]
    seconds = step_offsets[..., None].to(speed) * DT
    distances = torch.addcmul(speed * DT, command, seconds * DT)
    cumulative_distances = distances.cumsum(0)
    # A turn at one step displaces the vehicle laterally in proportion to the remaining distance.
    lever_arms = distances * (cumulative_distances[-1] - cumulative_distances)

    def integrate_errors(curvatures: Tensor) -> tuple[Tensor, Tensor]:
        return (lever_arms * curvatures).sum(0), (distances * curvatures).sum(0)

    upcoming = (step_offsets + torch.arange(STEP_COUNT, device=speed.device)).clamp(max=STEP_COUNT - 1)
    road_shift, road_turn = integrate_errors(curvature[upcoming])
    rate_shift, rate_turn = integrate_errors(seconds / WHEELBASE)
    gain = -_STEERING_LAG_GAIN / (rate_shift.square() + _HEADING_WEIGHT * rate_turn.square() + 1)
    gain.masked_fill_(is_stopping, 0)

    # The lateral error is y cos - x sin, minus that of the path.
    x, y, heading = path
    cos, sin, lookahead_distance = heading.cos(), heading.sin(), cumulative_distances[-1]
    shifts = x * sin - y * cos - road_shift, -sin, cos, lever_arms.sum(0) / WHEELBASE, lookahead_distance
    reference_headings = torch.stack([heading, heading + road_turn], 1)
    steering_coefficients = torch.stack([torch.zeros_like(lookahead_distance), lookahead_distance / WHEELBASE], 1)
    shift_gain, turn_gain = gain * rate_shift, gain * _HEADING_WEIGHT * rate_turn
    return [reference_headings, steering_coefficients, *(shift_gain * shift for shift in shifts), turn_gain]


def track_paths(start: Tensor, paths: Tensor) -> Tensor:
    """Simulate vehicles that track `paths` (..., 41, 3), giving states (..., 41, 11) in the frame of `start`."""
    batch_shape = paths.shape[:-2]
    initial = start.expand(*batch_shape, -1).reshape(-1, start.shape[-1]).T.clone(memory_format=torch.contiguous_format)
    initial[: HEADING + 1] = 0
    path = paths.reshape(-1, STEP_COUNT + 1, 3).permute(2, 1, 0).contiguous()
    (dx, dy, turns), path_heading = path.diff(dim=1), path[HEADING, :-1]
    fitted = paths.new_tensor(_build_speed_fit_matrix()) @ (dx * path_heading.cos() + dy * path_heading.sin())
    target_speeds = torch.cat([fitted[_LOOKAHEAD_STEP_COUNT:], fitted[-1].expand(_LOOKAHEAD_STEP_COUNT, -1)])
    speed, acceleration, command, is_stopping = _roll_out_speed(initial, target_speeds)
    law = _compute_steering_law(
        path[:, :-1], speed[:-1], command, is_stopping, _fit_curvature(fitted * DT, wrap_angles(turns))
    )

    x, y, heading, steering = initial[0], initial[1], initial[HEADING], initial[STEERING]
    rows = [x, y, heading, steering, initial[STEERING_RATE]]
    for distance, reference_headings, steering_coefficients, rate, *gains in zip(speed[:-1] * DT, *law, strict=True):
        errors = wrap_angles((heading - reference_headings).addcmul_(steering, steering_coefficients))
        for gain, value in zip(gains, (x, y, steering, *errors.unbind()), strict=True):
            rate.addcmul_(gain, value)
        x, y = x.addcmul(distance, heading.cos()), y.addcmul(distance, heading.sin())
        heading = heading.addcmul(distance, steering.tan(), value=1 / WHEELBASE)
        steering = steering.add(rate, alpha=DT).clamp_(-_MAX_STEERING, _MAX_STEERING)
        rows += x, y, heading, steering, rate

    x, y, heading, steering, rate = torch.stack(rows).unflatten(0, (STEP_COUNT + 1, -1)).unbind(1)
    yaw_rate = speed * steering.tan() / WHEELBASE
    yaw_rate[0] = initial[YAW_RATE]
    yaw_acceleration, zeros = yaw_rate.diff(dim=0, prepend=yaw_rate[:1]) / DT, torch.zeros_like(x)
    states = torch.stack([x, y, heading, speed, zeros, acceleration, zeros, steering, rate, yaw_rate, yaw_acceleration])
    states[:, 0] = initial
    return states.permute(2, 1, 0).reshape(*batch_shape, STEP_COUNT + 1, len(states))
