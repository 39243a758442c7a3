"""The Original and Verified Physics-IQ scores."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.dataset import VIEW_COUNT
from wmeval_plugins.video.physics_iq.measurement import Agreement
from wmeval_sdk.arrays import Array

GENERATED, SECOND_TAKE, FROZEN = "generated_agreement", "second_take_agreement", "frozen_agreement"
COMPONENTS = ("spatial_iou", "spatiotemporal_iou", "weighted_spatial_iou", "mse")
"""The last axis of every array in this module."""
_VARIANCE_DECIMALS = (5, 4, 4, 4)
_EPSILON = 1e-8
_ZERO_VARIANCE = "an IoU between the two takes is 0 in every view"


def _average_rounded(frame_values: Array) -> float:
    # `np.round` scales before it rounds, so it resolves some ties differently from upstream.
    return statistics.fmean(round(value, 4) for value in frame_values.tolist())


def average_over_frames(agreements: Sequence[Agreement]) -> Array:
    """Return the components (B, 4) of each view. Per-frame values are rounded to 4 decimals first, as upstream does."""
    return np.array(
        [
            [
                item.spatial_iou,
                _average_rounded(item.frame_ious),
                item.weighted_spatial_iou,
                _average_rounded(item.frame_mses),
            ]
            for item in agreements
        ]
    )


def compute_verified_components(values: Array, variances: Array) -> Array:
    """Return each view's ratios (B, 4) to the physical variance, clipped to [0, 1]. Lower MSE gives a higher ratio."""
    ratios = values / (variances + _EPSILON)
    ratios[:, 3] = 1 / np.maximum(ratios[:, 3], 1)
    return ratios.clip(0, 1)


def compute_original_components(values: Array, variances: Array) -> Array:
    """Return three IoU ratios and the excess MSE (R, 4), from means over the views."""
    return np.column_stack([wm.Totals.ratio(values[:, :3], variances[:, :3]), values[:, 3] - variances[:, 3]])


def _compute_original_score(values: Array, variances: Array) -> Array:
    components = compute_original_components(values, variances)
    return (100 * (components[:, :3].mean(1) - components[:, 3])).clip(0, 100)


def _build_columns(agreements: Sequence[Agreement], second_takes: Sequence[Agreement]) -> dict[str, Array]:
    values, variances = average_over_frames(agreements), average_over_frames(second_takes)
    return {"values": values, "variances": variances, "verified": compute_verified_components(values, variances)}


def _count_views(totals: wm.Totals) -> int:
    """Return the number of views in the first set of `totals`, which is the complete run."""
    return int(totals.counts["values"].flat[0])


def _format_partial_warning(view_count: int) -> str | None:
    if view_count in (0, VIEW_COUNT):
        return None
    return f"Partial Physics-IQ: {view_count} of {VIEW_COUNT} views. Not comparable with published scores."


def _pool_scores(totals: wm.Totals) -> tuple[Array, Array]:
    """Return the Verified and the Original score, each (R,)."""
    variances = totals.mean("variances")
    rounded = np.column_stack(
        [variances[:, index].round(decimals) for index, decimals in enumerate(_VARIANCE_DECIMALS)]
    )
    return 100 * totals.mean("verified").mean(1), _compute_original_score(totals.mean("values"), rounded).round(2)


@attrs.frozen
class PhysicsIq(wm.Metric):
    """The Verified and Original scores from 0 to 100, their components, and the physical variance."""

    needs = (GENERATED, SECOND_TAKE)
    better = "higher"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Array]:
        return _build_columns(batch[GENERATED], batch[SECOND_TAKE])

    @override
    def pool(self, totals: wm.Totals) -> Mapping[str, Any]:
        values, variances, view_count = totals.mean("values"), totals.mean("variances"), _count_views(totals)
        partial_warning = _format_partial_warning(view_count)
        verified, original = _pool_scores(totals)
        unrounded = _compute_original_score(values, variances)
        scores = {
            "verified": wm.Quantity(verified, warning=partial_warning),
            "original": wm.Quantity(original, n=view_count, reason=_ZERO_VARIANCE, warning=partial_warning),
            "original/unrounded": wm.Quantity(unrounded, n=view_count, reason=_ZERO_VARIANCE),
        }
        for name, ratio in zip(COMPONENTS, totals.mean("verified").T, strict=True):
            scores[f"verified/{name}"] = wm.Quantity(100 * ratio)
        *ratios, excess_mse = compute_original_components(values, variances).T
        for name, ratio in zip(COMPONENTS[:3], ratios, strict=True):
            scores[f"original/{name}"] = wm.Quantity(100 * ratio, n=view_count, reason=_ZERO_VARIANCE)
        scores["original/excess_mse"] = wm.Quantity(100 * excess_mse, better="lower")
        for name, variance in zip(COMPONENTS, variances.T, strict=True):
            scores[f"variance/{name}"] = wm.Quantity(variance, better="neither")
        return scores


@attrs.frozen
class PhysicsIqFrozen(wm.Metric):
    """The two scores of a video that repeats the last conditioning frame. They exceed 0, since empty masks match."""

    needs = (FROZEN, SECOND_TAKE)
    reason = "the dataset has no conditioning videos at this frame rate or at 30 fps"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        frozen, second_takes = batch[FROZEN], batch[SECOND_TAKE]
        is_defined = np.array([item is not None for item in frozen])
        columns = _build_columns([item or take for item, take in zip(frozen, second_takes, strict=True)], second_takes)
        return {name: wm.defined(column, where=is_defined) for name, column in columns.items()}

    @override
    def pool(self, totals: wm.Totals) -> Mapping[str, Any]:
        (verified, original), view_count = _pool_scores(totals), _count_views(totals)
        reason = _ZERO_VARIANCE if view_count else None
        warning = _format_partial_warning(view_count)
        return {
            "verified": wm.Quantity(verified, warning=warning),
            "original": wm.Quantity(original, n=view_count, reason=reason, warning=warning),
        }
