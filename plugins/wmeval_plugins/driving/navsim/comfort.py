"""NAVSIM's comfort: bounds on smoothed signals of the simulated states, and agreement between successive plans."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from wmeval_plugins.driving.motion import COMFORT_BOUNDS
from wmeval_plugins.driving.navsim.scene import (
    AX,
    AXLE_TO_CENTRE,
    AY,
    DT,
    HEADING,
    YAW_ACCELERATION,
    YAW_RATE,
    Version,
)
from wmeval_plugins.driving.navsim.simulator import unwrap_angles
from wmeval_sdk.arrays import Array

BOUNDS = COMFORT_BOUNDS["nuplan"]
_MAX_DIFFERENCES = {"acceleration": 0.7, "jerk": 0.5, "yaw rate": 0.1, "yaw acceleration": 0.1}


@functools.cache
def build_savitzky_golay_matrix(length: int, window: int, order: int, derivative: int) -> Array:
    """Return SciPy's `savgol_filter` as a matrix (length, length), so that it runs on any device."""
    steps = np.arange(length)
    first = np.clip(steps - (window - 1) // 2, 0, length - window)
    # An even window evaluates its polynomial between two samples, except near the ends.
    is_interior = (steps >= window // 2) & (steps < length - window // 2)
    positions = np.where(is_interior, 0, steps - first - (window - 1) / 2)
    fit = np.linalg.pinv(np.vander(np.arange(window) - (window - 1) / 2, order + 1, increasing=True))
    weights = np.polynomial.polynomial.polyval(positions, np.polynomial.polynomial.polyder(fit, derivative, 1 / DT)).T
    matrix = np.zeros((length, length))
    matrix[steps[:, None], first[:, None] + np.arange(window)] = weights
    return matrix


def _apply_filter(signal: Tensor, window: float, order: int = 2, derivative: int = 0) -> Tensor:
    length = signal.shape[-1]
    matrix = signal.new_tensor(build_savitzky_golay_matrix(length, min(window, length), order, derivative))
    # NAVSIM rounds too, which determines the result for a signal that equals a bound.
    return (signal.contiguous() @ matrix.T).round_(decimals=8)


def compute_comfort_signals(states: Tensor, version: Version) -> Tensor:
    """Compute the signals (6, ..., T) that `BOUNDS` limits, from `states` (..., T, 11)."""
    forward, lateral, heading = states[..., AX], states[..., AY], unwrap_angles(states[..., HEADING])
    magnitude = forward.hypot(lateral)
    if version == 2:  # at the centre of the vehicle
        forward = forward + AXLE_TO_CENTRE * (states[..., YAW_RATE].square() + states[..., YAW_ACCELERATION])
    acceleration_window, jerk_window = (8, 15) if version == 2 else (math.inf, math.inf)
    return torch.stack(
        [
            *_apply_filter(torch.stack([forward, lateral]), acceleration_window),
            *_apply_filter(_apply_filter(torch.stack([magnitude, forward]), 8), jerk_window, derivative=1),
            _apply_filter(heading, 5, order=3, derivative=2),
            _apply_filter(heading, 5, derivative=1),
        ]
    )


def is_within_bounds(states: Tensor, version: Version) -> Tensor:
    """Return whether each comfort signal (..., 6) of `states` (..., T, 11) stays strictly within its bounds."""
    signals = compute_comfort_signals(states, version)
    low, high = states.new_tensor(list(BOUNDS.values())).T
    return signals.amin(-1).movedim(0, -1).gt(low) & signals.amax(-1).movedim(0, -1).lt(high)


def compute_extended_comfort(states: Tensor, previous_states: Tensor, step_offset: int = 5) -> Tensor:
    """Return whether `states` (..., T, 11) agree with those planned `step_offset` steps before, where they overlap."""

    def compute_signals(states: Tensor) -> Tensor:
        acceleration, heading = (
            _apply_filter(states[..., AX].hypot(states[..., AY]), 8),
            unwrap_angles(states[..., HEADING]),
        )
        yaw_derivatives = [_apply_filter(heading, 5, derivative=derivative) for derivative in (1, 2)]
        return torch.stack([acceleration, _apply_filter(acceleration, 15, derivative=1), *yaw_derivatives], -2)

    differences = compute_signals(states[..., :-step_offset, :]) - compute_signals(
        previous_states[..., step_offset:, :]
    )
    return (differences.square().mean(-1).sqrt() <= states.new_tensor(list(_MAX_DIFFERENCES.values()))).all(-1)
