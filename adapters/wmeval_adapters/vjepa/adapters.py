"""Both V-JEPAs under the forecasting and the intuitive-physics protocols."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, override

import attrs
lazy import torch
lazy from torch.nn.functional import layer_norm

import wmeval_sdk as wm
from wmeval_adapters.dinov2 import normalize_imagenet
from wmeval_adapters.vjepa.constants import PATCH, TUBELET
lazy from wmeval_adapters.vjepa.version1 import extend_positions, read_vjepa1
lazy from wmeval_adapters.vjepa.version2 import read_vjepa2

if TYPE_CHECKING:
    from torch import Tensor

_FILE_STEMS = {"large": "vitl16", "huge": "vith16", "huge-384": "vith16-384"}
_REPOSITORIES = {
    "large": "vjepa2-vitl-fpc64-256",
    "huge": "vjepa2-vith-fpc64-256",
    "giant": "vjepa2-vitg-fpc64-256",
    "giant-384": "vjepa2-vitg-fpc64-384",
}
# The revision on the Hub, and the SHA-256 of its model.safetensors.
_PINS = {
    "large": (
        "b3c1679b7c34d3255ef3547f27c7b226aefab26f",
        "25466aef85727d16546c6cf8c99f12fcfad9cbca8225d45f23685e2e025b786b",
    ),
}


@attrs.define(kw_only=True, eq=False)
class _Jepa(wm.LatentAdapter, wm.SurpriseAdapter):
    """The encoders map normalized clips (B, T, 3, H, W) to tokens (B, T / 2, h, w, C), which the predictor extends."""

    copy_last: bool = False
    """Whether to predict the last context frame's features: the baseline in this model's feature space."""

    _online: Any = attrs.field(init=False, default=None, repr=False)
    _target: Any = attrs.field(init=False, default=None, repr=False)
    _predictor: Any = attrs.field(init=False, default=None, repr=False)

    frame_multiple = TUBELET

    @property
    @override
    def constraints(self) -> wm.Constraints:
        if self.copy_last:
            return wm.Constraints(context=1, patch=PATCH)
        return wm.Constraints(context_multiple=TUBELET, patch=PATCH, joint=True)

    @override
    def encode(self, frames: Tensor) -> Tensor:
        tokens = self._target(normalize_imagenet(frames)[:, None].expand(-1, TUBELET, -1, -1, -1))[:, 0]
        return layer_norm(tokens, tokens.shape[-1:])  # as the predictor's training targets are

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        if self.copy_last:
            return past.latents[:, -1]
        tubelets: Tensor = self._predictor(past.once(self._encode_context), math.ceil(steps / TUBELET))
        return tubelets[:, -1]

    def _encode_context(self, frames: Tensor) -> Tensor:
        complete_tubelets = frames[:, frames.shape[1] % TUBELET :]  # the convolution would drop the newest frame
        context: Tensor = self._online(normalize_imagenet(complete_tubelets))
        return context

    @property
    @override
    def surprise_protocol(self) -> str | None:
        return None if self.copy_last else "masked"

    def _span_window(self, network: Any, tubelet_count: int) -> Callable[..., Tensor]:
        """Return `network` with positions for `tubelet_count` tubelets. Rotary positions have no limit."""
        function: Callable[..., Tensor] = network
        return function

    @override
    def measure_surprise(self, windows: wm.SurpriseInput) -> Tensor:
        clips = normalize_imagenet(windows.frames)
        tubelet_count = clips.shape[1] // TUBELET
        online, target, predictor = (
            self._span_window(network, tubelet_count) for network in (self._online, self._target, self._predictor)
        )
        targets = target(clips)
        targets, errors = layer_norm(targets, targets.shape[-1:]), []
        for length in windows.context_lengths:
            contexts = [keys[:length] for keys in windows.frame_keys]
            distinct = list(dict.fromkeys(contexts))
            encoded = online(clips[[contexts.index(context) for context in distinct], :length])
            predicted = predictor(encoded, tubelet_count - length // TUBELET)[list(map(distinct.index, contexts))]
            errors.append((predicted - targets[:, length // TUBELET :]).abs().flatten(1).mean(1))
        return torch.stack(errors, dim=1)


@attrs.define(kw_only=True, eq=False)
class VJepa(_Jepa):
    """V-JEPA 1. Heads read the target encoder, and forecasts use the online encoder and the predictor."""

    size: Literal["large", "huge", "huge-384"] = "large"
    """The published model."""
    checkpoint: Path | None = None
    """A training checkpoint that replaces the published one."""
    heads: int | None = attrs.field(default=None, validator=attrs.validators.optional(attrs.validators.ge(1)))
    """The attention head count of all three networks, which no file records. By default 16 for ViT-L and ViT-H."""
    clip_frames: int = attrs.field(default=16, validator=attrs.validators.ge(2 * TUBELET))
    """The length of the clips that it was trained on. A value that its position table contradicts is rejected."""
    mask_token: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    """The index of the predictor's mask token."""

    @property
    @override
    def encoder_name(self) -> str:
        return f"vjepa-{self.checkpoint.name.removesuffix('.pth.tar') if self.checkpoint else _FILE_STEMS[self.size]}"

    @override
    def encoder_state(self) -> object:
        return self._target, self.heads, self.clip_frames

    @property
    @override
    def surprise_resolution(self) -> int:
        return int(self._target.architecture.grid[1] * PATCH)

    @override
    def _span_window(self, network: Any, tubelet_count: int) -> Callable[..., Tensor]:
        return extend_positions(network, tubelet_count)

    @override
    def required_weights(self) -> list[wm.Weights]:
        name = _FILE_STEMS[self.size]
        url = f"https://dl.fbaipublicfiles.com/jepa/{name}/{name}.pth.tar"
        return [wm.Weights(self.checkpoint) if self.checkpoint else wm.Weights(url, option="model.checkpoint")]

    @override
    def load(self, runtime: wm.Runtime) -> None:
        (weights,) = self.required_weights()
        self._online, self._target, self._predictor = read_vjepa1(
            weights.fetch(),
            head_count=self.heads,
            tubelet_count=self.clip_frames // TUBELET,
            mask_token=self.mask_token,
        )


@attrs.define(kw_only=True, eq=False)
class VJepa2(_Jepa):
    """V-JEPA 2. The transformers checkpoints have no target encoder, so heads read the online encoder."""

    size: Literal["large", "huge", "giant", "giant-384"] = "large"
    """The published model."""
    checkpoint: Path | None = None
    """A directory with config.json and model.safetensors that replaces the published one."""

    @property
    @override
    def encoder_name(self) -> str:
        return self.checkpoint.resolve().name if self.checkpoint else _REPOSITORIES[self.size]

    @override
    def encoder_state(self) -> object:
        return self._target, self._target.settings

    @property
    @override
    def surprise_resolution(self) -> int:
        return int(self._target.network.config.crop_size)

    @override
    def required_weights(self) -> list[wm.Weights]:
        if self.checkpoint:
            return [wm.Weights(self.checkpoint / name) for name in ("config.json", "model.safetensors")]
        revision, sha256 = _PINS.get(self.size, ("main", None))
        repository = f"hf://facebook/{_REPOSITORIES[self.size]}@{revision}"
        return [
            wm.Weights(f"{repository}/config.json", option="model.checkpoint"),
            wm.Weights(f"{repository}/model.safetensors", sha256, option="model.checkpoint"),
        ]

    @override
    def load(self, runtime: wm.Runtime) -> None:
        self._online, self._predictor = read_vjepa2(*(weights.fetch() for weights in self.required_weights()))
        self._target = self._online
