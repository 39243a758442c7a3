"""Forecasting the class of each pixel."""

import colorsys
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, override

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import (
    INVALID_LABEL,
    MIN_IGNORE_VALUE,
    VOID,
    Clip,
    decode_labels,
    require_clip_dataset,
)
from wmeval_plugins.forecasting.dense import DenseForecastingTask, build_dense_batch
from wmeval_plugins.forecasting.examples import SHORT_TRAINING, build_street_example
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_fields import FRAME_FIELDS
from wmeval_plugins.forecasting.frame_geometry import FrameGeometry, GeometryPolicy
from wmeval_plugins.forecasting.inference import ForecastingJob
from wmeval_plugins.forecasting.saved_maps import MapCodec
from wmeval_plugins.forecasting.stream import PRESENT, ForecastBatch
from wmeval_plugins.forecasting.task import Readout
from wmeval_plugins.forecasting.training import Objective
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size, resize_labels
from wmeval_sdk.media import Frame

# Hues that are a golden angle apart stay distinct for any number of classes. Void is black.
_PALETTE = np.array(
    [colorsys.hsv_to_rgb(0.58 + 0.382 * i, 0.45 + 0.2 * (i % 3), 235 - 45 * (i % 2)) for i in range(256)]
)
_PALETTE[INVALID_LABEL:] = 0


def _colourize_labels(labels: Array) -> Frame:
    return _PALETTE[labels].astype(np.uint8)


def _draw_legend(classes: Sequence[str], predicted: Array, ground_truth: Array) -> wm.Picture:
    """Return the colour of each class that occurs in either (H, W) map."""
    labels = np.union1d(predicted, ground_truth)
    names = [classes[label] if label < len(classes) else "void" for label in labels.tolist()]
    return {"classes": dict(zip(names, map(tuple, _colourize_labels(labels).tolist()), strict=True))}


def _replace_invalid_labels(labels: Array, class_count: int) -> tuple[Array, list[wm.Note]]:
    is_invalid = (labels >= class_count) & (labels != VOID)
    if not is_invalid.any():
        return labels, []
    note = wm.Note("label pixels with a stray value, scored as void", int(is_invalid.sum()))
    return np.where(is_invalid, np.uint8(VOID), labels), [note]


@attrs.frozen
class LabelCodec(MapCodec):
    """Saved label maps.

    Attributes:
        mask_values: The value that the dataset's masks store for each class.
        encoding: The task's `label_encoding`.
        classes: The class names, for the legend.
    """

    mask_values: Sequence[int]
    encoding: Literal["mask", "index"] | None
    classes: Sequence[str]

    @override
    def decode(self, stored: Array, forecast_id: str, source_size: Size, size: Size) -> Array:
        values = range(len(self.mask_values)) if self.encoding == "index" else self.mask_values
        is_valid = ((stored >= 0) & (stored <= max(values))) | ((stored >= MIN_IGNORE_VALUE) & (stored <= VOID))
        if stored.dtype.kind == "f":
            is_valid &= stored == stored.round()
        if not is_valid.all():
            raise wm.UserError(
                f"The label map {forecast_id} contains {stored[~is_valid][0]:g}; expected integers from {min(values)} "
                f"to {max(values)}, or {VOID} for void. If the predictions are greyscale frames, pass "
                f"{wm.format_setting('task.prediction_type', 'frames')}."
            )
        return resize_labels(decode_labels(stored.astype(np.uint8), values, void=range(VOID + 1)), size)

    @override
    def check_encoding(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        if self.encoding or list(self.mask_values) == list(range(len(self.mask_values))):
            return
        mask_match_count = index_match_count = 0
        for stored, ground_truth in pairs:
            resized, is_labelled = (
                resize_labels(stored.astype(np.uint8), ground_truth.shape[:2]),
                ground_truth < INVALID_LABEL,
            )
            mask_match_count += int(
                ((decode_labels(resized, self.mask_values, ()) == ground_truth) & is_labelled).sum()
            )
            index_match_count += int(((resized == ground_truth) & is_labelled).sum())
        if index_match_count > mask_match_count:
            raise wm.UserError(
                f"The label maps match the ground truth on {index_match_count} sampled pixels if they store class "
                f"indices from 0, and on {mask_match_count} if they store the values of the dataset's masks. "
                f"Pass {wm.format_setting('task.label_encoding', 'index')} or "
                f"{wm.format_setting('task.label_encoding', 'mask')}."
            )

    @override
    def build_fields(self, predicted: Array, ground_truth: Array) -> tuple[dict[str, Array], list[wm.Note]]:
        ground_truth, notes = _replace_invalid_labels(ground_truth, len(self.mask_values))
        return {"predicted_labels": predicted, "true_labels": ground_truth}, notes

    @override
    def colourize(self, values: Array) -> Frame:
        return _colourize_labels(values)

    @override
    def draw_legend(self, predicted: Array, ground_truth: Array) -> wm.Picture:
        return _draw_legend(self.classes, predicted, ground_truth)


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss of `logits` (..., classes), and the number of pixels that are not void."""
    indices = labels.flatten().long().clamp(max=INVALID_LABEL)
    loss = cross_entropy(logits.flatten(0, -2), indices, ignore_index=INVALID_LABEL, reduction="sum")
    return loss, (indices != INVALID_LABEL).sum()


def _predict_labels(logits: Tensor, geometry: FrameGeometry) -> Tensor:
    """Return (B, H, W) uint8 class indices from the `logits` of each token, (B, windows, h, w, classes)."""
    # The upsampled logits of a frame can take a gigabyte, whereas a band of rows fits in a CPU's cache. All bands use
    # one buffer, since glibc seldom reuses the memory of a freed tensor for another of the same size.
    size, row_length = geometry.label_size, geometry.label_size[1] * logits.shape[-1]
    row_count = max((2**20 if logits.device.type == "cpu" else 2**27) // row_length, 1)
    buffer = logits.new_empty(min(row_count, len(logits) * size[0]) * row_length)
    return torch.cat([
        torch.cat([band.argmax(-1).byte() for band in geometry.windows.merge_in_bands(chunk, size, buffer)], 1)
        for chunk in logits.split(max(row_count // size[0], 1))
    ])  # fmt: skip


@attrs.frozen(kw_only=True)
class Segmentation(DenseForecastingTask):
    """Forecast the class of each pixel. The logits of sliding windows are upsampled and averaged."""

    crop: int = attrs.field(default=448, validator=attrs.validators.ge(1))
    """The side of a sliding window and of a training crop, in pixels."""
    stride: int = attrs.field(default=300, validator=attrs.validators.ge(1))
    """The distance between sliding windows, in pixels. At most `crop`."""
    label_grid: Literal["resized", "native"] = "resized"
    """Whether to score at `short_side`, or at the stored size of the labels, as Cityscapes' server does."""
    label_encoding: Literal["mask", "index"] | None = None
    """What saved label maps store: the values of the dataset's masks, or class indices from 0. The default is the
    former; it is an error if the latter fits the ground truth better."""

    fields = ("predicted_labels", "true_labels", "context_labels", *FRAME_FIELDS)
    context_field = "context_labels"
    head_task = "segmentation"
    void_value = VOID
    jitters_scale = True

    @stride.validator
    def _validate_stride(self, _: object, stride: int) -> None:
        if stride > self.crop:
            raise wm.UserError(
                f"A stride of {stride} leaves gaps between crops of {self.crop}. "
                f"Pass {wm.format_setting('task.stride', self.crop)} or less."
            )

    @override
    def build_geometry_policy(self, model: wm.ModelAdapter) -> GeometryPolicy:
        return attrs.evolve(
            super().build_geometry_policy(model),
            sliding_window=(self.crop, self.stride),
            has_native_labels=self.label_grid == "native",
        )

    @override
    def read_native_ground_truth(self, clip: Clip, index: int) -> Array:
        return clip.labels(index)

    @override
    def get_classes(self, dataset: wm.Dataset) -> tuple[str, ...]:
        return require_clip_dataset(dataset).classes()

    @override
    def get_max_crop_size(self) -> Size:
        return self.crop, self.crop

    @override
    def build_map_codec(self, dataset: wm.Dataset) -> MapCodec:
        return LabelCodec(
            require_clip_dataset(dataset).get_mask_values(), self.label_encoding, self.get_classes(dataset)
        )

    @override
    def build_readout(self, job: ForecastingJob, encoder: FeatureEncoder) -> Readout:
        class_count = len(self.get_classes(job.dataset))
        objective = Objective(output_count=class_count, compute_loss=_compute_cross_entropy, pixel_stride=4)
        head = self.prepare_head(job, encoder, objective)
        draw_legend = functools.partial(_draw_legend, self.get_classes(job.dataset))

        def read_labels(forecasts: ForecastBatch) -> Iterator[wm.Batch | wm.Note]:
            if forecasts.horizon == PRESENT:
                for target in forecasts.targets:
                    yield from _replace_invalid_labels(target.ground_truth, class_count)[1]
            labels = forecasts.upload_ground_truth()
            fields = {
                "predicted_labels": _predict_labels(head(forecasts.predicted_features), forecasts.geometry),
                "true_labels": labels.masked_fill_(labels >= class_count, VOID),
            }
            if forecasts.context_features is not None:
                fields["context_labels"] = _predict_labels(head(forecasts.context_features), forecasts.geometry)
            yield build_dense_batch(forecasts, fields, _colourize_labels, draw_legend)

        return read_labels

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        yield build_street_example(cls, crop=56, stride=28, training=SHORT_TRAINING)
