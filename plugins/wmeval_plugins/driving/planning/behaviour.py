"""Metrics of driving behaviour: smoothness, comfort and similarity to the expert."""

from collections.abc import Callable
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.planning.accuracy import mask_missing
from wmeval_plugins.driving.planning.displacement import average_steps
from wmeval_sdk.arrays import Array


@attrs.frozen(kw_only=True)
class SmoothedMetric(wm.Metric):
    """Base class of the metrics of a path's smoothed derivatives."""

    window: float = attrs.field(default=motion.SMOOTHING_WINDOW, validator=attrs.validators.gt(0.0))
    """The duration in seconds of the window that each derivative is fitted to."""

    reason = "jerk needs a path of at least 4 points"


@attrs.frozen(kw_only=True)
class Smoothness(SmoothedMetric):
    """The root mean square of the most likely mode's acceleration, jerk and yaw rate."""

    needs = ("plan", "start", "times")
    better = "lower"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        signals = motion.compute_kinematics(
            *motion.prepend_start(batch["plan"], batch["times"], batch["start"]), window=self.window
        )
        return {
            name: mask_missing(np.sqrt(average_steps(getattr(signals, name) ** 2)))
            for name in ("acceleration", "jerk", "yaw_rate")
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        units = {"acceleration": "m/s²", "jerk": "m/s³", "yaw_rate": "rad/s"}
        return {name: wm.Quantity(totals.mean(name), unit=unit) for name, unit in units.items()}


@attrs.frozen(kw_only=True)
class ComfortRate(SmoothedMetric):
    """Percentage of plans within the comfort bounds at every step, and the same for the recorded trajectories."""

    bounds: motion.BoundsName = "open-loop"
    """The set of comfort bounds: `open-loop`, `closed-loop` or `nuplan`."""

    needs = ("plan", "true_trajectory", "start", "times")
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        def compute_rate(field: str) -> Any:
            path, times = motion.prepend_start(batch[field], batch["times"], batch["start"])
            return mask_missing(100 * motion.comfortable(path, times, self.bounds, window=self.window))

        return {"": compute_rate("plan"), "expert": compute_rate("true_trajectory")}

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        return {"": totals.mean(""), "expert": wm.Quantity(totals.mean("expert"), better="neither")}


def compute_kinematic_embedding(paths: Array, times: Array) -> Array:
    """Embed speed and longitudinal and lateral acceleration at 8 times, as Gaussian radial basis features.

    The cosine of two embeddings is the mean of exp(-(difference / scale)² / 2), on scales of 2 m/s and 1 m/s².
    Unlike the cosine of the raw signals, it depends on their magnitude and is defined for a stationary vehicle.

    Args:
        paths: (B, T, 2 or more) Positions in metres.
        times: (T,) Times in seconds.

    Returns:
        (B, D) The embeddings.
    """
    signals = motion.compute_kinematics(paths[..., :2], times)
    sample_times = times[0] + (times[-1] - times[0]) * (np.arange(8) + 0.5) / 8
    features = []
    for signal, scale, low, high in (
        (signals.speed, 2.0, 0, 30),
        (signals.longitudinal_acceleration, 1.0, -10, 10),
        (signals.lateral_acceleration, 1.0, -10, 10),
    ):
        value = (motion.resample(signal[..., None], times, sample_times) / scale).clip(low, high)
        features.append(np.exp(-np.minimum((value - np.arange(low - 3, high + 3.5, 0.5)) ** 2, 50)))
    return np.concatenate(features, -1).reshape(len(paths), -1)


@attrs.frozen(kw_only=True)
class KinematicEncoder(wm.Extractor):
    """The default behaviour encoder, which has no weights."""

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Array, Array], Array]:
        return compute_kinematic_embedding


@attrs.frozen(kw_only=True)
class ExpertSimilarity(wm.Metric):
    """Cosine similarity between the behaviour encoder's embeddings of the plan and of the ground truth."""

    needs = ("plan_embedding", "true_embedding")
    better, reason = "higher", "no sample has a complete recorded trajectory of 3 or more points"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        plan, ground_truth = batch["plan_embedding"], batch["true_embedding"]
        norm_products = np.linalg.norm(plan, axis=1) * np.linalg.norm(ground_truth, axis=1)
        if (norm_products == 0).any():
            raise wm.UserError(
                "`task.encoder` returned a zero vector, whose cosine is undefined. Add a constant feature."
            )
        return mask_missing((plan * ground_truth).sum(1) / norm_products)
