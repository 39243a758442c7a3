"""DINOv2 with registers: patch tokens for the forecasting protocol, and the class token for Fréchet distances."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, override

import attrs
lazy import numpy as np
lazy import timm
lazy import torch
lazy from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.storage import load_strictly, load_tensors

if TYPE_CHECKING:
    from torch import Tensor

type Size = Literal["small", "base", "large", "giant"]

_POOLED_INPUT_SIZE = (224, 224)
# The revision on the Hub, and the SHA-256 of its model.safetensors.
_PINS: dict[str, tuple[str, str | None]] = {
    "small": (
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d",
    ),
    "base": (
        "3b06466a5548c52b8b98822e1390987695fcbf82",
        "c24ecfb4a1d8ca79193f6b9efcffc461872a09ddac43a0931357e4802931a006",
    ),
    "large": (
        "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
        "c893d72294d4c327e631ff92f428dbc14c4f93cb5581b6c5f9d89bb5d17def27",
    ),
    "giant": ("main", None),  # not pinned; a run records the checksum of the file that it read
}


def normalize_imagenet(frames: Tensor) -> Tensor:
    """Normalize `frames` (..., 3, H, W) in [0, 1] with ImageNet's mean and standard deviation."""
    mean, std = frames.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return frames.sub(mean).div_(std)


def _guard_tokens(name: str, network: Any, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
    """Return the function from normalized frames to all tokens, in float16 on a GPU where that is accurate."""
    return runtime.guard_float16(name, network.forward_features, lambda frames: normalize_imagenet(frames[:2] / 255))


@attrs.frozen(kw_only=True)
class DinoV2(wm.Encoder):
    """Maps frames (N, 3, H, W) to the last layer's patch tokens (N, H / 14, W / 14, C), after the final norm."""

    size: Size = "base"
    """ViT-S, ViT-B, ViT-L or ViT-g."""
    checkpoint: Path | None = None
    """A file in timm's layout that replaces the published weights."""

    patch = 14

    @property
    def _architecture(self) -> str:
        return f"vit_{self.size}_patch14_reg4_dinov2"

    @property
    @override
    def encoder_name(self) -> str:
        return f"{self._architecture}.lvd142m"

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        if self.checkpoint:
            return [wm.Weights(self.checkpoint)]
        revision, sha256 = _PINS[self.size]
        source = f"hf://timm/{self.encoder_name}@{revision}/model.safetensors"
        return [wm.Weights(source, sha256, option="task.encoder.checkpoint")]

    def build_network(self) -> Any:
        """Return the frozen timm network with its weights, on the CPU."""
        (weights,) = self.required_weights()
        path = weights.fetch()
        with torch.device("meta"):  # skips random initialization, which takes a second
            network = timm.create_model(self._architecture, num_classes=0, dynamic_img_size=True)
        load_strictly(network, load_tensors(path), path)
        return network.eval().requires_grad_(False)

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        network = self.build_network().to(runtime.device)
        compute_tokens = _guard_tokens(self.name, network, runtime)
        uses_autocast = runtime.device.type != "cuda"
        if uses_autocast:
            for module in network.modules():
                if isinstance(module, torch.nn.Linear):  # autocast would otherwise cast them on every call
                    module.to(runtime.dtype)

        def encode(frames: Tensor) -> Tensor:
            frames = frames.to(runtime.device)
            frames = frames / 255 if frames.dtype == torch.uint8 else frames
            with runtime.autocast() if uses_autocast else contextlib.nullcontext():
                tokens = compute_tokens(normalize_imagenet(frames))
            patches = tokens[:, network.num_prefix_tokens :].float()
            return torch.unflatten(patches, 1, (frames.shape[-2] // self.patch, -1))

        return encode


@attrs.frozen(kw_only=True)
class PooledDinoV2(wm.Extractor):
    """Maps T frames to (T, C) class tokens after the final norm. Pillow resizes them bicubically to 224x224."""

    size: Size = "base"
    """ViT-S, ViT-B, ViT-L or ViT-g."""
    checkpoint: Path | None = None
    """A file in timm's layout that replaces the published weights."""

    @property
    def _encoder(self) -> DinoV2:
        return DinoV2(size=self.size, checkpoint=self.checkpoint)

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        option = "frechet_distance.extractor.checkpoint"
        return [attrs.evolve(weights, option=option) for weights in self._encoder.required_weights()]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        network = self._encoder.build_network().to(runtime.device)
        compute_tokens = _guard_tokens(self.name, network, runtime)

        def extract_features(frames: Tensor) -> Tensor:
            images = map(Image.fromarray, frames.movedim(1, -1).cpu().numpy())
            resized = np.array([image.resize(_POOLED_INPUT_SIZE, Image.Resampling.BICUBIC) for image in images])
            pixels = torch.from_numpy(resized).to(runtime.device).movedim(-1, 1) / 255
            return compute_tokens(normalize_imagenet(pixels))[:, 0].clone()

        return extract_features
