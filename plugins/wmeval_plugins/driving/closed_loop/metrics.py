"""The closed-loop metrics, other than the traffic rules."""

from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.planning.behaviour import SmoothedMetric
from wmeval_plugins.driving.rules.drives import Violation
from wmeval_plugins.driving.rules.records import build_violation_records


@attrs.frozen(kw_only=True)
class Success(wm.Metric):
    """The percentage of rollouts that reach the goal in time, with no collision on the way."""

    needs = ("arrived",)
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return 100.0 * batch["arrived"]


@attrs.frozen(kw_only=True)
class CollisionFree(wm.Metric):
    """The percentage of rollouts with no collision, in the world model's traffic and in the recorded traffic."""

    needs = ("collision_time", "collided_with", "log_collision_time", "drives")
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        drives, seconds = batch["drives"], batch["collision_time"]
        collisions = [
            Violation(
                drive=row,
                time=drives.times[row, 0] + seconds[row],
                measured="contact",
                limit="no contact",
                details={"other": batch["collided_with"][row]},
            )
            for row in np.flatnonzero(~np.isnan(seconds)).tolist()
        ]
        return {
            "": 100.0 * np.isnan(seconds),
            "log": 100.0 * np.isnan(batch["log_collision_time"]),
            "records": build_violation_records("collision", drives, collisions),
        }


@attrs.frozen(kw_only=True)
class Progress(wm.Metric):
    """The mean percentage of the route to the goal that a rollout covers."""

    needs = ("progress",)
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return 100 * batch["progress"]


@attrs.frozen(kw_only=True)
class Comfort(SmoothedMetric):
    """The percentage of rollouts within the comfort bounds at every step."""

    bounds: motion.BoundsName = "closed-loop"
    """The name of the comfort bounds."""

    needs = ("drives", "times")
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        is_comfortable = motion.comfortable(batch["drives"].states, batch["times"], self.bounds, window=self.window)
        return wm.defined(100 * is_comfortable, where=~np.isnan(is_comfortable))


@attrs.frozen(kw_only=True)
class Drift(wm.Metric):
    """The mean and the final distance between the world model's ego and a kinematic bicycle with the same actions."""

    needs = ("drift",)
    unit, better = "m", "lower"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        drift = batch["drift"]
        step_counts = np.isfinite(drift).sum(1)
        return {"": np.nansum(drift, axis=1) / step_counts, "final": drift[np.arange(len(drift)), step_counts - 1]}
