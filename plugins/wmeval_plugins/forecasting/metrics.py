"""Metrics of dense forecasts. The functions take tensors whose first axis is the sample."""

from collections.abc import Mapping
from typing import Any, Literal, override

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import require_clip_dataset
from wmeval_sdk.arrays import Array

Rule = Literal["union", "labelled"]


def class_counts(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Count the pixels of each class in each sample.

    Args:
        predicted: (B, ...) Class indices. Any other value is void, and counts as a miss.
        truth: (B, ...) Class indices. Any other value is void, and is ignored.
        classes: The number of classes.

    Returns:
        (B, 3, classes) The numbers of correct, labelled and predicted pixels.
    """
    bin_count = classes + 1

    def to_bins(labels: Tensor) -> Tensor:
        return torch.as_tensor(labels).flatten(1).int().clamp(-1, classes).remainder_(bin_count)

    cells = to_bins(truth) * bin_count + to_bins(predicted)
    cells += bin_count**2 * torch.arange(len(cells), dtype=cells.dtype, device=cells.device)[:, None]
    confusion = torch.bincount(cells.flatten(), minlength=len(cells) * bin_count**2)
    confusion = confusion.view(-1, bin_count, bin_count)[:, :classes]
    counts = [confusion.diagonal(dim1=1, dim2=2), confusion.sum(2), confusion.sum(1)[:, :classes]]
    return torch.stack(counts, dim=1).int()


def class_iou(counts: Array) -> Array:
    """Compute the intersection over union of each class.

    Args:
        counts: (..., 3, classes) The result of `class_counts`, summed over samples.

    Returns:
        (..., classes) IoU from 0 to 1, or NaN for a class that is neither labelled nor predicted.
    """
    correct, labelled, predicted = np.moveaxis(counts, -2, 0)
    return wm.Totals.ratio(correct, labelled + predicted - correct)


def mean_iou(counts: Array, rule: Rule) -> Array:
    """Compute the mean IoU over classes.

    Args:
        counts: (..., 3, classes) The result of `class_counts`, summed over samples.
        rule: `union` averages the classes that are labelled or predicted (Cityscapes), and `labelled` those that are
            labelled (VSPW).

    Returns:
        (...) The mean, from 0 to 1.
    """
    iou = class_iou(counts)
    is_included = ~np.isnan(iou) if rule == "union" else counts[..., 1, :] > 0
    return wm.Totals.ratio(np.sum(iou, axis=-1, where=is_included), is_included.sum(-1))


def weighted_iou(counts: Array) -> Array:
    """Compute the mean IoU, with each class weighted by its fraction of the labelled pixels.

    Args:
        counts: (..., 3, classes) The result of `class_counts`, summed over samples.

    Returns:
        (...) The weighted mean, from 0 to 1.
    """
    labelled = counts[..., 1, :]
    return wm.Totals.ratio(np.sum(class_iou(counts) * labelled, axis=-1, where=labelled > 0), labelled.sum(-1))


@attrs.frozen(kw_only=True)
class MeanIou(wm.Metric):
    """IoU in percent, from pixel counts that are pooled over all samples. The dataset sets the options that are None.

    Attributes:
        rule: Which classes are averaged; see `mean_iou`.
        classes: The class names, in the order of their indices.
        movable: The classes that `miou/movable` averages.
    """

    rule: Rule | None = None
    classes: tuple[str, ...] | None = None
    movable: tuple[str, ...] | None = None

    needs = ("predicted_labels", "true_labels")
    unit = "%"
    better = "higher"
    reason = "no pixel of its classes is labelled"
    column_style = wm.ColumnStyle("mIoU", decimals=1)

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> wm.Metric:
        if self.rule and self.classes and self.movable is not None:
            return self
        dataset = require_clip_dataset(dataset)
        classes, movable = self.classes or dataset.classes(), dataset.movable if self.movable is None else self.movable
        if len(classes) != len(dataset.classes()):
            raise wm.UserError(
                f"{wm.format_setting('miou.classes')} names {len(classes)} classes, "
                f"and the data has {len(dataset.classes())}."
            )
        if unknown_names := [name for name in movable if name not in classes]:
            raise wm.unknown("movable class", unknown_names[0], classes)
        return attrs.evolve(self, rule=self.rule or dataset.miou_rule, classes=classes, movable=movable)

    @override
    def measure(self, batch: wm.Batch) -> Mapping[str, Tensor]:
        return {"counts": class_counts(batch["predicted_labels"], batch["true_labels"], len(self.classes or ()))}

    @override
    def pool(self, totals: wm.Totals) -> Mapping[str, Any]:
        counts, classes, rule = totals.sums["counts"], self.classes or (), self.rule or "union"
        scores: dict[str, Any] = {"": 100 * mean_iou(counts, rule), "weighted": 100 * weighted_iou(counts)}
        if self.movable:
            scores["movable"] = 100 * mean_iou(counts[..., [classes.index(name) for name in self.movable]], rule)
        for name, iou in zip(classes, 100 * class_iou(counts).T, strict=True):
            reason = "the class is neither labelled nor predicted"
            scores[f"class/{name}"] = wm.Quantity(iou, reason=reason, series=("IoU by class", name))
        return scores


def _average_valid_pixels(values: Tensor, truth: Tensor) -> Tensor:
    """Return each image's mean over the pixels whose true depth is above 0, or NaN if there is none."""
    is_valid = (truth > 0).flatten(1)
    dtype = torch.float32 if values.is_mps else torch.float64  # MPS does not support float64
    return torch.where(is_valid, values.flatten(1), 0).sum(1, dtype=dtype) / is_valid.sum(1)


def image_rmse(predicted: Tensor, truth: Tensor) -> Tensor:
    """Compute the root mean squared error of each depth map.

    Args:
        predicted: (B, H, W) Depth in metres.
        truth: (B, H, W) Depth in metres. Pixels of 0 are not scored.

    Returns:
        (B,) Metres, or NaN for a map with no scored pixel.
    """
    return _average_valid_pixels((predicted - truth).square(), truth).sqrt()


def image_abs_rel(predicted: Tensor, truth: Tensor) -> Tensor:
    """Compute the mean absolute error of each depth map, relative to the true depth.

    Args:
        predicted: (B, H, W) Depth in metres.
        truth: (B, H, W) Depth in metres. Pixels of 0 are not scored.

    Returns:
        (B,) A ratio, or NaN for a map with no scored pixel.
    """
    return _average_valid_pixels((predicted - truth).abs() / truth, truth)


def image_delta1(predicted: Tensor, truth: Tensor) -> Tensor:
    """Compute the fraction of each depth map that is within a factor of 1.25 of the true depth.

    Args:
        predicted: (B, H, W) Depth in metres.
        truth: (B, H, W) Depth in metres. Pixels of 0 are not scored.

    Returns:
        (B,) From 0 to 1, or NaN for a map with no scored pixel.
    """
    return _average_valid_pixels((predicted < 1.25 * truth) & (truth < 1.25 * predicted), truth)


class _DepthMetric(wm.Metric):
    needs = ("predicted_depth", "true_depth")
    reason = "no pixel has a true depth"


class Rmse(_DepthMetric):
    """The RMSE in metres: averaged over images, as published, and `pooled` over all pixels."""

    unit = "m"
    better = "lower"
    column_style = wm.ColumnStyle("RMSE", decimals=3)

    @override
    def measure(self, batch: wm.Batch) -> Mapping[str, Any]:
        truth = batch["true_depth"]
        pixel_counts = (truth > 0).flatten(1).sum(1)
        rmse = image_rmse(batch["predicted_depth"], truth)
        squared_error_sums = wm.defined(rmse.square() * pixel_counts, where=pixel_counts > 0)
        return {"": wm.defined(rmse, where=pixel_counts > 0), "squares": squared_error_sums, "pixels": pixel_counts}

    @override
    def pool(self, totals: wm.Totals) -> Mapping[str, Any]:
        return {"": totals.mean(""), "pooled": np.sqrt(totals.ratio(totals.sums["squares"], totals.sums["pixels"]))}


class AbsRel(_DepthMetric):
    """The mean absolute relative error of an image, averaged over images."""

    better = "lower"
    column_style = wm.ColumnStyle("AbsRel", decimals=3, headline=())

    @override
    def measure(self, batch: wm.Batch) -> Any:
        truth = batch["true_depth"]
        return wm.defined(image_abs_rel(batch["predicted_depth"], truth), where=(truth > 0).flatten(1).any(1))


class Delta1(_DepthMetric):
    """The percentage of an image's depths that are within a factor of 1.25, averaged over images."""

    unit = "%"
    better = "higher"
    column_style = wm.ColumnStyle("δ₁", decimals=1, headline=())

    @override
    def measure(self, batch: wm.Batch) -> Any:
        truth = batch["true_depth"]
        return wm.defined(100 * image_delta1(batch["predicted_depth"], truth), where=(truth > 0).flatten(1).any(1))


def feature_distances(predicted: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Compute the distances between predicted and true features.

    Args:
        predicted: (B, ..., D) Features.
        truth: (B, ..., D) Features.

    Returns:
        (B,) for each key: `cosine` is 1 - cosine similarity, averaged over tokens; `l1` and `mse` average all values.
    """
    difference = (predicted - truth).flatten(1)
    cosine = 1 - torch.nn.functional.cosine_similarity(predicted, truth, dim=-1)
    return {"cosine": cosine.flatten(1).mean(1), "l1": difference.abs().mean(1), "mse": difference.square().mean(1)}


class FeatureDistance(wm.Metric):
    """The cosine, L1 and squared distances to the true features. They are comparable only for one encoder."""

    needs = ("predicted_features", "true_features")
    better = "lower"
    column_style = wm.ColumnStyle("Distance", headline=("cosine",))

    @override
    def measure(self, batch: wm.Batch) -> Mapping[str, Tensor]:
        return feature_distances(batch["predicted_features"], batch["true_features"])
