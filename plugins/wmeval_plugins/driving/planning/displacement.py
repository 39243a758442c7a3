"""Displacement errors, in the conventions of Argoverse and of nuScenes."""

from typing import Any

import numpy as np

from wmeval_plugins.driving.motion import as_floats, compute_travel_direction, wrap_angle
from wmeval_sdk.arrays import Array

MISS_DISTANCE = 2.0
_POINT_CHUNK_SIZE = 1 << 15  # the differences of one chunk fit in the CPU cache


def displacement_errors(predicted: Any, ground_truth: Any) -> Array:
    """Compute the distance of each predicted mode from the ground truth at each step.

    Args:
        predicted: (N, K, T, 2 or more) The modes, with x and y in metres first.
        ground_truth: (N, T, 2 or more) NaN where a step is missing.

    Returns:
        (N, K, T) Distances in metres, NaN where the ground truth is missing.
    """
    predicted, ground_truth = as_floats(predicted), as_floats(ground_truth)
    if predicted.ndim != 4 or ground_truth.shape[:-1] != (len(predicted), predicted.shape[2]):
        raise ValueError(
            "`predicted` and `ground_truth` must have shapes (N, K, T, 2) and (N, T, 2), "
            f"got {predicted.shape} and {ground_truth.shape}."
        )
    errors = np.empty(predicted.shape[:-1])
    chunk_size = max(_POINT_CHUNK_SIZE // max(errors[:1].size, 1), 1)
    for start in range(0, len(errors), chunk_size):
        chunk = slice(start, start + chunk_size)
        dx, dy = (predicted[chunk, ..., axis] - ground_truth[chunk, None, :, axis] for axis in (0, 1))
        dx *= dx
        dx += np.square(dy, out=dy)
        np.sqrt(dx, out=errors[chunk])
    return errors


def average_steps(values: Array) -> Array:
    """Average `values` (..., T) over the steps that are not NaN. The result is NaN if all are."""
    sums, counts = np.einsum("...t->...", values), values.shape[-1]  # 3x faster than `sum` on short rows
    if np.isnan(sums).any():
        is_missing = np.isnan(values)
        sums, counts = np.einsum("...t->...", np.where(is_missing, 0, values)), counts - is_missing.sum(-1)
    return np.asarray(sums / np.where(counts, counts, np.nan))


def _rank_modes(probabilities: Array, *, later_first: bool) -> Array:
    """Return mode indices (N, K) by descending probability, or in input order where probabilities are NaN."""
    if not later_first:
        return np.argsort(-probabilities, axis=1, kind="stable")
    sort_keys = np.where(np.isnan(probabilities), -np.arange(probabilities.shape[1]), probabilities)
    return np.argsort(sort_keys, axis=1, kind="stable")[:, ::-1]


def _convert_probabilities(errors: Array, probabilities: Any) -> Array:
    return np.full(errors.shape[:2], np.nan) if probabilities is None else as_floats(probabilities)


def find_most_likely_mode(probabilities: Array) -> Array:
    """Return the index (N,) of the first mode with the highest of `probabilities` (N, K)."""
    return _rank_modes(probabilities, later_first=False)[:, 0]


def argoverse_scores(errors: Array, probabilities: Any = None, *, top: int = 6) -> dict[str, Array]:
    """Compute Argoverse's scores, all of the one mode with the lowest final error among the `top` most likely.

    Args:
        errors: (N, K, T) The result of `displacement_errors`.
        probabilities: (N, K) In [0, 1]. Without them, modes rank in input order and the Brier scores are NaN.
        top: The number of modes to consider.

    Returns:
        `min_ade`, `min_fde`, `miss_rate`, `brier_min_ade` and `brier_min_fde`, each (N,), NaN where the ground
        truth's last step is missing.
    """
    probabilities = _convert_probabilities(errors, probabilities)
    if ((probabilities < 0) | (probabilities > 1)).any():
        raise ValueError(
            f"`probabilities` must be in [0, 1], got [{np.nanmin(probabilities):g}, {np.nanmax(probabilities):g}]."
        )
    rows = np.arange(len(errors))
    modes = _rank_modes(probabilities, later_first=False)[:, :top]
    best_mode = modes[rows, errors[rows[:, None], modes, -1].argmin(1)]
    fde, penalty = errors[rows, best_mode, -1], (1 - probabilities[rows, best_mode]) ** 2
    ade = np.where(np.isnan(fde), np.nan, average_steps(errors[rows, best_mode]))
    return {
        "min_ade": ade,
        "min_fde": fde,
        "miss_rate": np.where(np.isnan(fde), np.nan, fde > MISS_DISTANCE),
        "brier_min_ade": ade + penalty,
        "brier_min_fde": fde + penalty,
    }


def nuscenes_scores(errors: Array, probabilities: Any = None, *, top: int = 5) -> dict[str, Array]:
    """Compute the nuScenes scores, each minimised separately over the `top` most likely modes.

    Args:
        errors: (N, K, T) The result of `displacement_errors`.
        probabilities: (N, K) Without them, modes rank in input order.
        top: The number of modes to consider.

    Returns:
        `min_ade`, `min_fde` and `miss_rate`, each (N,). A mode is a miss if its error is 2 m or more at any step.
    """
    modes = _rank_modes(_convert_probabilities(errors, probabilities), later_first=True)[:, :top]

    def minimize_over_modes(values: Array) -> Array:
        return np.asarray(np.take_along_axis(values, modes, 1).min(1))

    max_error = minimize_over_modes(np.fmax.reduce(errors, -1))
    return {
        "min_ade": minimize_over_modes(average_steps(errors)),
        "min_fde": minimize_over_modes(errors[..., -1]),
        "miss_rate": np.where(np.isnan(max_error), np.nan, max_error >= MISS_DISTANCE),
    }


def compute_heading_errors(predicted: Any, ground_truth: Any, times: Any) -> Array:
    """Return radians (..., T) between the directions of travel of two paths, NaN where either is below 0.5 m/s."""
    predicted_direction, true_direction = (
        compute_travel_direction(as_floats(path), as_floats(times)) for path in (predicted, ground_truth)
    )
    return np.asarray(np.abs(wrap_angle(predicted_direction - true_direction)))
