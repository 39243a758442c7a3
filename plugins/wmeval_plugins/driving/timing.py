"""Detecting saved plans whose times or lengths are not in the units that they are read in.

A bad plan must still be scored, so a file is rejected only if another interpretation fits the ground truth far better.
"""

from collections.abc import Callable, Iterator

import numpy as np

from wmeval_plugins.driving.motion import TIME_TOLERANCE
from wmeval_plugins.driving.readers.columns import METRES_PER_FOOT
from wmeval_sdk.arrays import Array

_MIN_SPEED = 1.0
_ERROR_RATIO = 3
_MIN_AGREEMENT = 0.8
_MIN_SAMPLE_COUNT = 5
"""The number of moving samples required to reject a file whose times are plausible."""
_STEP_INDICES = "the times look like step indices. Give seconds, or name them `step`."


def _list_interpretations(saved_times: Array, times: Array) -> Iterator[tuple[Array, int, str]]:
    """Yield other times that the steps could be at, the minimum sample count, and the problem if they fit."""
    if not (saved_times % 1).any():
        yield saved_times * times[0], 1, _STEP_INDICES
        yield (saved_times + 1) * times[0], 1, _STEP_INDICES
    if len(saved_times) == len(times):
        yield (
            times,
            1,
            f"the plans fit the times {times[0]:g} to {times[-1]:g} s, and not the saved times. Correct those.",
        )
    if len(saved_times) > 1:
        interval = saved_times[1] - saved_times[0]
        problem = "each plan's first point looks like the position at time 0. Leave it out, or save `times` from 0."
        yield saved_times - interval, _MIN_SAMPLE_COUNT, problem
        problem = f"each point looks {interval:g} s later than its time. Give seconds from the last observed step."
        yield saved_times + interval, _MIN_SAMPLE_COUNT, problem
    # Near the start, a path in feet is one in metres that is driven 3.3 times as fast.
    problem = "the lengths look like feet. Convert them to metres, or name the unit, as in `x (ft)`."
    yield saved_times / METRES_PER_FOOT, _MIN_SAMPLE_COUNT, problem


def find_timing_error(
    predict: Callable[[Array], Array], ground_truth: Array, saved_times: Array, times: Array
) -> str | None:
    """Return how the ground truth contradicts the times of saved plans, with a remedy, or None if it does not.

    Args:
        predict: Maps the times of the saved steps to the plans (B, K, 2, 2 or more) at the task's first two times.
        ground_truth: (B, 3, 4) The recorded states at time 0 and at those two.
        saved_times: The times that the saved steps are read at.
        times: The task's future times.
    """
    if len(times) < 2:
        return None
    travel = ground_truth[:, 2, :2] - ground_truth[:, 1, :2]
    distances = np.hypot(*travel.T)
    is_moving = distances > _MIN_SPEED * (times[1] - times[0])
    if not is_moving.any():
        is_indices = len(saved_times) == len(times) and not (saved_times % 1).any()
        return _STEP_INDICES if is_indices and np.abs(saved_times - times).max() > TIME_TOLERANCE else None

    def compute_errors(candidate_times: Array) -> Array:
        """Return (M,) the best mode's error along the direction of travel, in steps."""
        offsets = predict(candidate_times)[is_moving, ..., :2] - ground_truth[is_moving, None, 1:, :2]
        longitudinal_errors = np.abs(
            np.einsum("bktc,bc->bkt", offsets, travel[is_moving] / distances[is_moving, None] ** 2)
        )
        return np.asarray(np.fmax.reduce(longitudinal_errors, 2).min(1))

    errors = compute_errors(saved_times)
    problems: list[tuple[float, int, str]] = []
    for candidate_times, min_count, problem in _list_interpretations(saved_times, times):
        candidate_errors = compute_errors(candidate_times)
        fits_better = (errors > 0.25) & (_ERROR_RATIO * candidate_errors < errors)
        if len(errors) >= min_count and fits_better.mean() >= _MIN_AGREEMENT:
            problems.append((candidate_errors[fits_better].mean().round(6), len(problems), problem))
    return min(problems)[-1] if problems else None
