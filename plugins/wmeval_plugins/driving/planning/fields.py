"""The fields that the trajectory metrics read. Any task with plans and ground truth can yield them.

| Field | Shape | |
|---|---|---|
| `trajectories` | (B, K, T, 2) | Every mode, in the model's order. |
| `probabilities` | (B, K) | NaN if the model gives none. |
| `plan` | (B, T, 3) | The most likely mode: x, y, and a yaw that is NaN if the model gives none. |
| `true_trajectory` | (B, T, 3) | NaN where a step, or a yaw, is missing. |
| `start` | (B, 3) | The pose at time 0, NaN if unknown. |
| `errors` | (B, K, T) | Each mode's distance from the ground truth. |
| `times` | (T,), shared | Seconds ahead, all above 0. |
"""

import numpy as np

from wmeval_plugins.driving.motion import resize_channels
from wmeval_plugins.driving.planning.displacement import displacement_errors, find_most_likely_mode
from wmeval_sdk.arrays import Array

TRAJECTORY_FIELDS = ("trajectories", "probabilities", "plan", "true_trajectory", "start", "errors", "times")


def trajectory_fields(
    modes: Array, ground_truth: Array, start: Array, probabilities: Array | None = None
) -> dict[str, Array]:
    """Build every field of `TRAJECTORY_FIELDS` except `times`.

    Args:
        modes: (B, K, T, 2 or 3) The predicted x and y in metres, and optionally yaw in radians.
        ground_truth: (B, T, 2 or more) The recorded trajectory, NaN where a step is missing.
        start: (B, 2 or more) The pose at time 0.
        probabilities: (B, K) The probability of each mode, if the model gives them.

    Returns:
        The fields by name, with the shapes in this module's table.
    """
    if probabilities is None:
        probabilities = np.full(modes.shape[:2], np.nan)
    return {
        "trajectories": modes[..., :2],
        "probabilities": probabilities,
        "plan": resize_channels(modes[np.arange(len(modes)), find_most_likely_mode(probabilities)], 3),
        "true_trajectory": resize_channels(ground_truth, 3),
        "start": resize_channels(start, 3),
        "errors": displacement_errors(modes, ground_truth),
    }
