"""Forecasting the depth of each pixel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np
from PIL import Image
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip
from wmeval_plugins.forecasting.dense import DenseForecastingTask, build_dense_batch
from wmeval_plugins.forecasting.examples import SHORT_TRAINING, build_street_example
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_fields import FRAME_FIELDS
from wmeval_plugins.forecasting.frame_geometry import FrameGeometry, GeometryPolicy
from wmeval_plugins.forecasting.inference import ForecastingJob
from wmeval_plugins.forecasting.saved_maps import MapCodec
from wmeval_plugins.forecasting.stream import ForecastBatch
from wmeval_plugins.forecasting.task import Readout
from wmeval_plugins.forecasting.training import POSITIVE_OR_NONE, Objective
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size, resize_labels
from wmeval_sdk.media import Frame

MIN_DEPTH = 1e-3
_TYPICAL_DEPTH = 15.0
_INTEGER_DEPTH_SCALE = 256
"""KITTI's 16-bit maps store metres x 256."""
_MAX_STORED_DEPTH = 1e4
_MAX_SCALE_ERROR = 2


def mask_out_of_range(depth: Array, max_depth: float = 80) -> Array:
    """Return the ground truth `depth` with 0 where it is not strictly between `MIN_DEPTH` and `max_depth` metres."""
    return np.where((depth > MIN_DEPTH) & (depth < max_depth), depth, 0).astype(np.float32)


def clamp_depth(predicted: Tensor, max_depth: float = 80) -> Tensor:
    """Clamp `predicted` to the scored range, from `MIN_DEPTH` to `max_depth` metres."""
    return predicted.clamp(MIN_DEPTH, max_depth)


def _compute_squared_error(predicted: Tensor, ground_truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss of `predicted` (..., 1), and the number of pixels that have a depth."""
    is_valid = ground_truth > 0
    return ((predicted[..., 0] - ground_truth) * is_valid).square().sum(), is_valid.sum()


def _colourize_depth(depth: Array) -> Frame:
    """Map depth from yellow (near) to blue (far) on a logarithmic scale, and 0 to black."""
    colour_map = np.array([[253, 231, 37], [53, 183, 121], [49, 104, 142], [68, 1, 84]])
    knots = np.geomspace(3, 80, len(colour_map))
    colours = np.stack([np.interp(depth, knots, channel) for channel in colour_map.T], axis=-1)
    return np.where(depth[..., None] > 0, colours, 0).astype(np.uint8)


@attrs.frozen
class DepthCodec(MapCodec):
    """Saved depth maps.

    Attributes:
        scale: The task's `depth_scale`.
        max_depth: The depth in metres that predictions are clamped to.
    """

    scale: float | None
    max_depth: float

    @override
    def decode(self, stored: Array, forecast_id: str, source_size: Size, size: Size) -> Array:
        if np.isnan(stored).any():
            raise wm.UserError(f"The depth map {forecast_id} contains NaN. Save a depth for every pixel.")
        scale = self.scale or (1 if stored.dtype.kind == "f" else _INTEGER_DEPTH_SCALE)
        # An infinite depth, as of the sky, would become NaN in the interpolation.
        depth = (stored.astype(np.float32) / np.float32(scale)).clip(0, _MAX_STORED_DEPTH)
        if depth.shape not in (source_size, size):
            depth = np.asarray(Image.fromarray(depth).resize(source_size[::-1], Image.Resampling.BILINEAR))
        return resize_labels(depth, size)

    @override
    def check_encoding(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        ratios = []
        for stored, ground_truth in pairs:
            if (is_valid := ground_truth > 0).any():
                depth = self.decode(stored, "", ground_truth.shape[:2], ground_truth.shape[:2])
                ratios.append(np.median(depth[is_valid] / ground_truth[is_valid]))
        if self.scale is None and ratios and not 1 / _MAX_SCALE_ERROR <= np.median(ratios) <= _MAX_SCALE_ERROR:
            raise wm.UserError(
                f"The depth maps are {np.median(ratios):.3g} times the ground truth at the median, if floats are "
                f"metres and integers are metres x {_INTEGER_DEPTH_SCALE}. Pass the stored value of one metre, such as "
                f"{wm.format_setting('task.depth_scale', 1000)} for millimetres. If the predictions are greyscale "
                f"frames, pass {wm.format_setting('task.prediction_type', 'frames')}."
            )

    @override
    def build_fields(self, predicted: Array, ground_truth: Array) -> tuple[dict[str, Array], list[wm.Note]]:
        return {"predicted_depth": predicted.clip(MIN_DEPTH, self.max_depth), "true_depth": ground_truth}, []

    @override
    def colourize(self, values: Array) -> Frame:
        return _colourize_depth(values)


@attrs.frozen(kw_only=True)
class Depth(DenseForecastingTask):
    """Forecast the depth of each pixel, from full frames that are padded to a multiple of the patch.

    The defaults are those of KITTI.
    """

    window: int = 14
    spacing: int = attrs.field(default=2, validator=attrs.validators.ge(1))
    frame_rate: float | None = attrs.field(default=10.0, validator=POSITIVE_OR_NONE)
    short_side: int | None = None
    typical_size: tuple[int, int] = (352, 1216)
    max_depth: float = attrs.field(default=80.0, validator=attrs.validators.gt(MIN_DEPTH))
    """In metres. Ground truth at or above it is not scored, and predictions are clamped to it."""
    crop: tuple[int, int] = (352, 704)
    """The (H, W) of a training crop."""
    depth_scale: float | None = attrs.field(default=None, validator=POSITIVE_OR_NONE)
    """The value that saved depth maps store for one metre. The default is 256 for integers and 1 for floats; it is
    an error if the ground truth contradicts that."""

    fields = ("predicted_depth", "true_depth", "context_depth", *FRAME_FIELDS)
    context_field = "context_depth"
    head_task = "depth"
    void_value = 0

    @override
    def build_geometry_policy(self, model: wm.ModelAdapter) -> GeometryPolicy:
        return attrs.evolve(super().build_geometry_policy(model), overrides_resizable=True)

    @override
    def read_native_ground_truth(self, clip: Clip, index: int) -> Array:
        return mask_out_of_range(clip.depth(index), self.max_depth)

    @override
    def get_ground_truth_settings(self) -> float:
        return self.max_depth

    @override
    def get_max_crop_size(self) -> Size:
        return self.crop

    @override
    def build_map_codec(self, dataset: wm.Dataset) -> MapCodec:
        return DepthCodec(self.depth_scale, self.max_depth)

    @override
    def build_readout(self, job: ForecastingJob, encoder: FeatureEncoder) -> Readout:
        objective = Objective(output_count=1, compute_loss=_compute_squared_error, initial_output=_TYPICAL_DEPTH)
        head = self.prepare_head(job, encoder, objective)

        def predict_depth(features: Tensor, geometry: FrameGeometry) -> Tensor:
            return clamp_depth(geometry.windows.merge(head(features), geometry.label_size)[..., 0], self.max_depth)

        def read_depth(forecasts: ForecastBatch) -> Iterator[wm.Batch]:
            fields = {
                "predicted_depth": predict_depth(forecasts.predicted_features, forecasts.geometry),
                "true_depth": forecasts.upload_ground_truth(),
            }
            if forecasts.context_features is not None:
                fields["context_depth"] = predict_depth(forecasts.context_features, forecasts.geometry)
            yield build_dense_batch(forecasts, fields, _colourize_depth)

        return read_depth

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        yield build_street_example(cls, training=SHORT_TRAINING)
