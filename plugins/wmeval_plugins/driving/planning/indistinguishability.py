"""A classifier two-sample test (Lopez-Paz and Oquab, 2017) between plans and recorded drives."""

from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.planning.accuracy import mask_missing
from wmeval_plugins.driving.planning.behaviour import SmoothedMetric
from wmeval_sdk.arrays import Array

_DECIMALS = 2
"""Features are rounded to 0.01 m/s or m/s^2, so that floating-point error cannot separate the classes."""
_KNOT_COUNT, _RIDGE = 6, 0.01
_PERMUTATION_COUNT, _PERMUTATION_CHUNK_SIZE = 999, 50


def compute_features(paths: Array, times: Array, window: float = motion.SMOOTHING_WINDOW) -> Array:
    """Summarize the speed and the longitudinal and lateral acceleration of paths.

    Args:
        paths: (..., T, 2) Positions in metres. The first may be NaN.
        times: (T,) Times in seconds.
        window: The smoothing window in seconds.

    Returns:
        (..., 18) Each signal's mean, standard deviation, minimum, maximum, first and last value, from the second
        step on. NaN where one of those steps is missing.
    """
    kinematics = motion.compute_kinematics(paths, times, window=window)
    signals = [kinematics.speed, kinematics.longitudinal_acceleration, kinematics.lateral_acceleration]
    values = np.stack(signals, -1)[..., 1:, :]
    statistics = [function(values, axis=-2) for function in (np.mean, np.std, np.min, np.max)]
    return np.concatenate([*statistics, values[..., 0, :], values[..., -1, :]], -1).round(_DECIMALS)


def _expand_features(features: Array, training_features: Array) -> Array:
    """Map `features` (2, N, D) to a piecewise linear basis of their ranks among `training_features` (2, M, D)."""
    columns = np.sort(training_features.reshape(-1, features.shape[-1]).T)
    ranks = [
        np.searchsorted(column, values, "left") + np.searchsorted(column, values, "right")
        for column, values in zip(columns, np.moveaxis(features, -1, 0), strict=True)
    ]
    positions = np.stack(ranks, -1) * (_KNOT_COUNT - 1) / (2 * columns.shape[1])
    basis = (1 - np.abs(positions[..., None] - np.arange(_KNOT_COUNT))).clip(0)
    return np.asarray(basis.reshape(*features.shape[:2], -1))


def run_two_sample_test(features: Array, logs: Array, fold_count: int) -> tuple[float, float]:
    """Cross-validate a ridge classifier on pairs of feature vectors.

    Args:
        features: (2, N, D) The features of N plans, and of their recorded drives.
        logs: (N,) The log of each pair. There must be at least two, and no log is split between folds.
        fold_count: The maximum number of folds.

    Returns:
        The accuracy on held-out logs in [0, 1], and its p-value when the classes are swapped within random logs.
    """
    unique_logs, log_indices = np.unique(logs, return_inverse=True)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(unique_logs), 1 + _PERMUTATION_COUNT))
    signs[:, 0] = 1
    margins = np.zeros(signs.shape[1])  # correct minus incorrect predictions, for each assignment of the classes
    for fold in range(min(fold_count, len(unique_logs))):
        is_test = log_indices % fold_count == fold
        basis = _expand_features(features, features[:, ~is_test])
        basis -= basis[:, ~is_test].mean((0, 1))
        training, test = basis[:, ~is_test], basis[:, is_test]
        # A swap changes only the sign of a log's term in the normal equations, so one solve serves every permutation.
        differences, pooled = np.zeros((len(unique_logs), basis.shape[-1])), np.concatenate(training)
        np.add.at(differences, log_indices[~is_test], training[0] - training[1])
        gram = pooled.T @ pooled + _RIDGE * len(pooled) * np.eye(basis.shape[-1])
        weights = np.linalg.solve(gram, differences.T @ signs)
        for start in range(0, len(margins), _PERMUTATION_CHUNK_SIZE):
            chunk = slice(start, start + _PERMUTATION_CHUNK_SIZE)
            predictions = np.sign(test @ weights[:, chunk])
            margins[chunk] += ((predictions[0] - predictions[1]) * signs[log_indices[is_test], chunk]).sum(0)
    return float(0.5 + margins[0] / (4 * len(logs))), float((margins >= margins[0]).mean())


@attrs.frozen(kw_only=True)
class ExpertIndistinguishability(SmoothedMetric):
    """The accuracy of a classifier of plans and recorded drives on held-out logs: 50% means indistinguishable."""

    folds: int = attrs.field(default=5, validator=attrs.validators.ge(2))
    """The number of cross-validation folds, or the number of logs if that is smaller."""

    needs = ("plan", "true_trajectory", "start", "times")
    unit, better = "%", "lower"
    reason = "cross-validation needs at least 2 logs with complete recorded trajectories of 3 or more points"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        # The yaw is omitted: whether a model returns one must not identify its plans.
        pairs = np.stack([batch["plan"], batch["true_trajectory"]])[..., :2]
        features = compute_features(*motion.prepend_start(pairs, batch["times"], batch["start"]), self.window)
        return {
            "features": mask_missing(features.swapaxes(0, 1)),
            "is_dependent": np.array([sample.episode.explain_dependence() is not None for sample in batch.samples]),
        }

    @override
    def summarize(self, rows: wm.Rows) -> dict[str, Any]:
        rows = rows.take(np.isfinite(rows["features"]).all((1, 2)))
        accuracy = p_value = warning = None
        log_count = len(np.unique(rows.episodes))
        reason = self.reason if log_count < 2 else None
        if rows["is_dependent"].any():
            reason = "the data does not identify its logs, so one log could be in both the training and the test set"
        if reason is None:
            fraction, p_value = run_two_sample_test(rows["features"].swapaxes(0, 1), rows.episodes, self.folds)
            accuracy = 100 * fraction
            if log_count < 6:
                warning = f"with {log_count} logs, the p-value is at least about {2 ** (1 - log_count):.2g}"
        return {
            "": wm.Quantity(accuracy, n=len(rows), reason=reason),
            "p_value": wm.Quantity(
                p_value, unit="", better="neither", n=len(rows), reason=reason, exact=True, warning=warning
            ),
        }
