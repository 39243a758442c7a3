"""The action-following metrics that supplement the trajectory metrics."""

from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm


@attrs.frozen(kw_only=True)
class PathError(wm.Metric):
    """The sum of the final displacement errors, as a percentage of the total length of the commanded paths."""

    needs = ("plan", "true_trajectory", "start")
    unit, better, reason = "%", "lower", "no commanded path moves"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        ground_truth = batch["true_trajectory"][..., :2]
        steps = np.diff(ground_truth, axis=1, prepend=batch["start"][:, None, :2])
        error = np.linalg.norm(batch["plan"][:, -1, :2] - ground_truth[:, -1], axis=-1)
        length = np.linalg.norm(steps, axis=-1).sum(1)
        is_complete = ~np.isnan(length)
        return {"error": wm.defined(error, where=is_complete), "length": wm.defined(length, where=is_complete)}

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        # A ratio of sums: in a mean of ratios, a nearly stationary clip would dominate.
        return {"": 100 * totals.ratio(totals.sums["error"], totals.sums["length"])}


@attrs.frozen(kw_only=True)
class ReadableSteps(wm.Metric):
    """The percentage of a video's steps for which the extractor estimated the motion."""

    needs = ("readable",)
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return 100 * batch["readable"].mean(1)
