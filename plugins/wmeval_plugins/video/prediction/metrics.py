"""The metrics that only video prediction has: feature error, controllability and diversity."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, override

import attrs
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import PAIRED
from wmeval_plugins.video.paired_metrics import MAX_PSNR, PairedMetric, Psnr

COUNTERFACTUAL_PSNR, PIXEL_VARIANCE, SAMPLE_COUNT = "counterfactual_psnr", "pixel_variance", "sample_count"
_ENCODER_SIDE = 224
_DISTANCES = ("cosine", "l1", "mse")


def compute_feature_errors(predicted: Tensor, real: Tensor) -> Tensor:
    """Return the distances (N, 3) of `_DISTANCES` between features (N, h, w, D), averaged over the tokens."""
    predicted, real = predicted.float(), real.float()
    cosine, difference = 1 - cosine_similarity(predicted, real, dim=-1), predicted - real
    return torch.stack([errors.flatten(1).mean(1) for errors in (cosine, difference.abs(), difference.square())], 1)


@attrs.frozen
class FrameFeatures(wm.Extractor):
    """The features (T, h, w, D) of an encoder, on frames stretched to 224 a side or the next multiple of its patch."""

    encoder: wm.Encoder

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        files = self.encoder.required_weights()  # their option is named for the tasks that have an encoder
        return [attrs.evolve(file, option=file.option.replace("task.", "feature_error.")) for file in files]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        encode, side = runtime.extractor(self.encoder), _ENCODER_SIDE + -_ENCODER_SIDE % self.encoder.patch
        return lambda frames: encode(
            interpolate(frames.to(runtime.device) / 255, (side, side), mode="bilinear", antialias=True)
        )


@attrs.frozen
class _FeatureErrorsOfFrames(wm.Extractor):
    features: FrameFeatures

    @property
    @override
    def source(self) -> wm.Extractor:
        return self.features

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Sequence[list[Tensor]]], Tensor]:
        runtime.extractor(self.features)
        return lambda pair: compute_feature_errors(*map(torch.stack, pair))


def _build_encoder(source: Any) -> wm.Encoder:
    if not isinstance(encoder := wm.extractor(source), wm.Encoder):
        raise wm.UserError(f"`encoder` of feature_error must be a wm.Encoder, got the extractor {encoder.name}.")
    return encoder


@attrs.frozen(kw_only=True)
class FeatureError(PairedMetric):
    """The distance between the features of each predicted and real frame. It is comparable only for one encoder."""

    encoder: wm.Encoder = attrs.field(
        factory=lambda: _build_encoder({"use": "dinov2", "size": "small"}), converter=_build_encoder
    )
    """The encoder for models that provide none."""
    distance: Literal["cosine", "l1", "mse"] = "cosine"
    """1 minus the cosine similarity of each token, or the mean absolute or squared difference."""

    better = "lower"

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        return (wm.Extracted(PAIRED, _FeatureErrorsOfFrames(FrameFeatures(self.encoder))),)

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return FrameFeatures(self.encoder).required_weights()

    @override
    def get_frame_scores(self, batch: wm.Batch) -> list[Tensor]:
        return [errors[..., _DISTANCES.index(self.distance)] for errors in batch[self.needs[0]]]


@attrs.frozen
class DeltaPsnr(PairedMetric):
    """The PSNR with the true actions minus that with another episode's, from the same context and seed."""

    needs = (*Psnr().needs, COUNTERFACTUAL_PSNR)
    better = "higher"
    unit = "dB"
    has_best = False

    @override
    def get_frame_scores(self, batch: wm.Batch) -> list[Tensor]:
        pairs = zip(batch[self.needs[0]], batch[COUNTERFACTUAL_PSNR], strict=True)
        return [factual.clamp(max=MAX_PSNR) - counterfactual.clamp(max=MAX_PSNR) for factual, counterfactual in pairs]


@attrs.frozen
class Diversity(PairedMetric):
    """The root mean squared difference, on 0 to 1, between the frames of two different futures of one context."""

    needs = (PIXEL_VARIANCE,)

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> wm.Metric:
        if task.options().get("sample_count", 1) < 2:
            raise wm.Inapplicable(
                f"{self.name} needs several futures. Use {wm.format_setting('task.sample_count', 8)}."
            )
        return self

    @override
    def get_frame_scores(self, batch: wm.Batch) -> list[Tensor]:
        # The mean squared difference over all pairs is twice the unbiased variance.
        return [(2 * variance).sqrt() for variance in batch[PIXEL_VARIANCE]]
