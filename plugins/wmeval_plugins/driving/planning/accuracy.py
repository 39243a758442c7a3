"""Metrics of the distance between a prediction and the ground truth. `fields` describes their inputs."""

from typing import Any, ClassVar, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import prepend_start, resize_channels, wrap_angle
from wmeval_plugins.driving.planning import displacement, warping
from wmeval_plugins.driving.planning.displacement import average_steps, find_most_likely_mode
from wmeval_sdk.arrays import Array

_NO_FINAL_STEP = "no sample's ground truth reaches the horizon"


def mask_missing(values: Array) -> Any:
    """Return a column that is undefined where `values` is NaN, which marks missing ground truth.

    Tasks reject NaN in a prediction before any metric runs, so this cannot hide a model's failure.
    """
    return wm.defined(values, where=~np.isnan(values))


def _reduce_modes(values: Array, batch: wm.Batch) -> dict[str, Any]:
    """Reduce per-mode `values` (B, K) to the columns for the most likely mode and the mean of all modes."""
    most_likely_values = values[np.arange(len(batch)), find_most_likely_mode(batch["probabilities"])]
    return {"": mask_missing(most_likely_values), "mean_of_modes": mask_missing(values.mean(1))}


@attrs.frozen(kw_only=True)
class Ade(wm.Metric):
    """Average displacement error in metres: of the most likely mode, averaged over modes, and per step."""

    needs = ("errors", "probabilities", "times")
    unit, better = "m", "lower"
    column_style = wm.ColumnStyle("ADE", decimals=2)

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        errors = batch["errors"]
        step_errors = errors[np.arange(len(batch)), find_most_likely_mode(batch["probabilities"])]
        times = np.broadcast_to(batch["times"], step_errors.shape)
        curve = {"steps": mask_missing(step_errors), "times": times, "squared_times": times**2}
        return _reduce_modes(average_steps(errors), batch) | curve

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        # Times can differ between commanded clips. A step is reported only if its time has zero variance.
        mean_times, step_errors = totals.mean("times"), totals.mean("steps")
        has_common_time = np.fmax.reduce(totals.mean("squared_times")) <= np.fmin.reduce(mean_times) ** 2 * (1 + 1e-9)
        times = np.fmax.reduce(mean_times).round(6)
        reported_steps = np.unique(np.linspace(len(times) - 1, -1, 12, endpoint=False).round().clip(0).astype(int))
        curve = {
            f"distance_at_{times[step]:g}s": wm.Quantity(
                step_errors[:, step], series=("Error by seconds ahead", float(times[step]))
            )
            for step in reported_steps[has_common_time[reported_steps]]
        }
        return {"": totals.mean(""), "mean_of_modes": totals.mean("mean_of_modes"), **curve}


@attrs.frozen(kw_only=True)
class Fde(wm.Metric):
    """Final displacement error in metres: of the most likely mode, and averaged over modes."""

    needs = ("errors", "probabilities")
    unit, better, reason = "m", "lower", _NO_FINAL_STEP
    column_style = wm.ColumnStyle("FDE", decimals=2)

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        return _reduce_modes(batch["errors"][..., -1], batch)


@attrs.frozen(kw_only=True)
class _BestOfModes(wm.Metric):
    """Base class of the metrics that report best-of-K scores for each K in `top`."""

    top: tuple[int, ...]

    needs = ("errors", "probabilities")
    unit, better = "m", "lower"
    _compute_scores: ClassVar[Any]

    def __attrs_post_init__(self) -> None:
        if min(self.top, default=0) < 1:
            raise ValueError(f"`top` must list mode counts of at least 1, such as 1,6; got {self.top}.")

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        return {
            f"{name}_{top}": mask_missing(values)
            for top in self.top
            for name, values in self._compute_scores(batch["errors"], batch["probabilities"], top=top).items()
            if top > 1 or not name.startswith("brier")
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        def make_quantity(column: str) -> wm.Quantity:
            if column.startswith("miss_rate"):
                return wm.Quantity(totals.mean(column), unit="", reason=_NO_FINAL_STEP)
            reason_prefix = "the model gives no probabilities, or " if column.startswith("brier") else ""
            return wm.Quantity(totals.mean(column), reason=reason_prefix + _NO_FINAL_STEP)

        return {column: make_quantity(column) for column in totals.sums}


@attrs.frozen(kw_only=True)
class Argoverse(_BestOfModes):
    """Argoverse's minADE, minFDE, miss rate and Brier scores, all of the mode with the lowest final error."""

    top: tuple[int, ...] = (1, 6)
    """The values of K: how many of the most likely modes are considered."""

    _compute_scores = staticmethod(displacement.argoverse_scores)


@attrs.frozen(kw_only=True)
class NuScenes(_BestOfModes):
    """The nuScenes minADE, minFDE and miss rate, each minimised separately over the `top` most likely modes."""

    top: tuple[int, ...] = (1, 5, 10)
    """The values of K: how many of the most likely modes are considered."""

    _compute_scores = staticmethod(displacement.nuscenes_scores)


@attrs.frozen(kw_only=True)
class Dtw(wm.Metric):
    """Mean squared distance in m² between the most likely mode and the ground truth, after dynamic time warping."""

    window: int | None = 10
    """The maximum offset in steps between two matched points, or None for no limit."""

    needs = ("plan", "true_trajectory")
    unit, better = "m²", "lower"
    column_style = wm.ColumnStyle("DTW", decimals=2)

    def __attrs_post_init__(self) -> None:
        if (self.window or 0) < 0:
            raise ValueError(f"`window` must be at least 0 steps, or none for no band; got {self.window}.")

    @override
    def measure(self, batch: wm.Batch) -> Any:
        plan, ground_truth = resize_channels(batch["plan"], 2), resize_channels(batch["true_trajectory"], 2)
        plan[np.isnan(ground_truth)] = np.nan
        return mask_missing(warping.dtw(plan, ground_truth, window=self.window))


@attrs.frozen(kw_only=True)
class HeadingError(wm.Metric):
    """Mean angle in degrees between the directions of travel, and between the yaws where both are available."""

    needs = ("plan", "true_trajectory", "start", "times")
    unit, better = "deg", "lower"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        ground_truth, times = prepend_start(batch["true_trajectory"], batch["times"], batch["start"])
        plan, _ = prepend_start(batch["plan"], batch["times"], batch["start"])
        plan[np.isnan(ground_truth[..., 0])] = np.nan
        angles = {
            "": displacement.compute_heading_errors(plan, ground_truth, times),
            "yaw": np.abs(wrap_angle(plan[..., 2] - ground_truth[..., 2])),
        }
        return {
            name: mask_missing(np.degrees(average_steps(step_angles[:, 1:]))) for name, step_angles in angles.items()
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        return {
            "": wm.Quantity(totals.mean(""), reason="plan and ground truth never move at the same time"),
            "yaw": wm.Quantity(totals.mean("yaw"), reason="the model or the data gives no yaw"),
        }
