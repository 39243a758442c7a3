"""DINO-Foresight under the forecasting protocol."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, override

import attrs
lazy import torch

import wmeval_sdk as wm
from wmeval_adapters.dinov2 import DinoV2
lazy from wmeval_adapters.dino_foresight.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from wmeval_adapters.dino_foresight.networks import Encoder, Predictor

_HUB = "hf://Sta8is/DINO-Foresight@9174a31e86c0ccd4df68c8c51f92ccce3313657a"
_SIZES = {"highres": (448, 896), "lowres": (224, 448)}
_logger = logging.getLogger("wmeval")


@functools.lru_cache(maxsize=16)
def _read_training_size(path: Path, change_time_ns: int) -> tuple[int, int]:
    return Checkpoint.read(path).training_size


@attrs.frozen
class _PublishedCheckpoint(wm.Weights):
    """A checkpoint whose `fetch` also fetches the published PCA or backbone, if the file has none."""

    adapter: DinoForesight = attrs.field(kw_only=True, eq=False, repr=False)

    @override
    def fetch(self) -> Path:
        path = super().fetch()
        pca, backbone = self.adapter._select_pca_and_backbone(Checkpoint.read(path))
        for weights in filter(None, (pca, *(backbone.required_weights() if backbone else ()))):
            weights.fetch()
        return path


@attrs.define(kw_only=True, eq=False)
class DinoForesight(wm.LatentAdapter):
    """Predicts the principal components of DINOv2 features autoregressively.

    The latents are the components. With `head_features="raw"`, the last layer's features are appended to them.
    """

    variant: Literal["highres", "lowres"] = "highres"
    """The published model: 448x896 or 224x448."""
    checkpoint: Path | None = None
    """A Lightning checkpoint that replaces the published one."""
    size: tuple[int, int] | None = None
    """(H, W) of the input frames. By default, the checkpoint's training size."""
    context: int = attrs.field(default=4, validator=attrs.validators.ge(1))
    """The number of context frames, which must match the checkpoint."""
    head_features: Literal["pca", "raw"] = "pca"
    """Whether heads train on DINOv2's last layer after the round trip through the PCA, or unmodified."""
    pca: Path | None = None
    """The PCA file, for a checkpoint without a PCA."""
    backbone: DinoV2 | None = attrs.field(default=None, converter=attrs.converters.optional(wm.extractor))
    """A DINOv2 that replaces the checkpoint's, or supplies a missing one."""
    backbone_heads: int | None = attrs.field(default=None, validator=attrs.validators.optional(attrs.validators.ge(1)))
    """The backbone's attention head count, which no file records. By default width / 64, as in published DINOv2."""
    copy_last: bool = False
    """Whether to predict the last context frame's features: the baseline in this model's feature space."""

    version = 2

    _encoder: Encoder = attrs.field(init=False, default=None, repr=False)
    _predictor: Predictor = attrs.field(init=False, default=None, repr=False)

    @property
    @override
    def constraints(self) -> wm.Constraints:
        size = self.size
        if size is None and self.checkpoint and (path := self.checkpoint.expanduser().absolute()).is_file():
            size = _read_training_size(path, path.stat().st_ctime_ns)
        # A batch of 8 is 80,000 tokens, and a larger one exceeds the grid limit of CUDA's attention kernels.
        context, size = 1 if self.copy_last else self.context, size or _SIZES[self.variant]
        return wm.Constraints(context=context, size=size, resizable=True, patch=DinoV2.patch, batch=8)

    @property
    @override
    def encoder_name(self) -> str:
        width = self._encoder.width if self._encoder else 768
        backbone = {384: DinoV2(size="small").encoder_name, 768: DinoV2().encoder_name}.get(width, f"dinov2-{width}")
        return backbone if self.head_features == "raw" else f"{backbone}+pca"

    @override
    def encoder_state(self) -> object:
        return self._encoder, self._encoder.layers, self.backbone_heads, self.head_features

    def _get_checkpoint_weights(self) -> wm.Weights:
        if self.checkpoint:
            return wm.Weights(self.checkpoint)
        return _PublishedCheckpoint(f"{_HUB}/dinof_{self.variant}.ckpt", option="model.checkpoint", adapter=self)

    def _select_pca_and_backbone(self, checkpoint: Checkpoint) -> tuple[wm.Weights | None, DinoV2 | None]:
        """Return the PCA and the backbone to load separately. None selects the checkpoint's."""
        pca, backbone = wm.Weights(self.pca) if self.pca else None, self.backbone
        if not self.checkpoint:  # a user's checkpoint may have been trained on any PCA and backbone
            if not (pca or checkpoint.has_pca):
                pca = wm.Weights(f"{_HUB}/dinov2_pca_448_l[2_5_8_11]_1152.pth", option="model.pca")
            if not (backbone or checkpoint.has_backbone):
                backbone = DinoV2()
        return pca, backbone

    @override
    def required_weights(self) -> Iterator[wm.Weights]:
        yield self._get_checkpoint_weights()
        yield from [wm.Weights(self.pca)] if self.pca else ()
        yield from self.backbone.required_weights() if self.backbone else ()

    @override
    def load(self, runtime: wm.Runtime) -> None:
        weights = self._get_checkpoint_weights()
        checkpoint = Checkpoint.read(weights.fetch())
        pca, backbone = self._select_pca_and_backbone(checkpoint)
        if pca:
            checkpoint = checkpoint.add_pca(pca.fetch())
        self._encoder = checkpoint.build_encoder(
            backbone.build_network() if backbone else checkpoint.build_backbone(self.backbone_heads)
        )
        self._predictor = checkpoint.build_predictor()

        if (frame_count := self._predictor.grid[0] - 1) != self.context:
            raise wm.UserError(
                f"{weights.name} reads {frame_count} frames, not {self.context}. "
                f"Set {wm.format_setting('model.context', frame_count)}."
            )
        if checkpoint.training_size != self.constraints.size:
            _logger.warning(
                "%s was trained at %dx%d, so its positions are interpolated for %s.",
                weights.name, *checkpoint.training_size, wm.format_setting("model.size", self.constraints.size),
            )  # fmt: skip

    @override
    def encode(self, frames: Tensor) -> Tensor:
        layers = self._encoder.extract_layer_features(frames)
        components = self._encoder.project(layers)
        if self.head_features == "pca":
            return components
        return torch.cat([components, layers[..., -self._encoder.width :]], dim=-1)

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        if self.copy_last:
            return past.latents[:, -1]
        context, components = past.latents[..., : len(self._encoder.pca_components)], past.once(self._predict_next)
        for _ in range(steps - 1):  # each prediction replaces the oldest frame
            context = torch.cat([context[:, 1:], components[:, None]], dim=1)
            components = self._predict_next(context)
        if self.head_features == "pca":
            return components
        return torch.cat([components, self._encoder.restore(components, self._encoder.width)], dim=-1)

    def _predict_next(self, context: Tensor) -> Tensor:
        components: Tensor = self._predictor(context[..., : len(self._encoder.pca_components)])
        return components

    @override
    def features(self, latents: Tensor) -> Tensor:
        width = self._encoder.width
        return self._encoder.restore(latents, width) if self.head_features == "pca" else latents[..., -width:]
