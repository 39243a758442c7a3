"""LPIPS v0.1 on VGG16, in two steps, so that a frame passes the network once however many distances read it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import safetensors
import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

import wmeval_sdk as wm
from wmeval_plugins.video.networks.winograd import build_winograd_convolution
from wmeval_sdk.storage import load_tensors

type Layers = Sequence[Tensor]
"""One frame's five layers, each (pixels, channels)."""

_SOURCE = "hf://timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f/model.safetensors"
_SHA256 = "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""The convolutions in `features`. LPIPS reads the last of each stage."""
_MIN_SIDE = 16


def load_channel_gains(filename: str, device: torch.device) -> list[Tensor]:
    """Return the square roots of LPIPS's channel weights for each layer, from a file in this package."""
    channels = load_tensors(Path(__file__).with_name(filename))
    return [channels[f"layer{index}"].sqrt().to(device) for index in range(len(channels))]


def build_input_scaler(device: torch.device, min_side: int) -> Callable[[Tensor], Tensor]:
    """Return the function that converts uint8 frames (T, 3, H, W), at least `min_side` a side, to LPIPS's input."""
    shift, scale = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]], device=device)[..., None, None]

    def scale_input(frames: Tensor) -> Tensor:
        if min(size := frames.shape[-2:]) < min_side:
            raise wm.UserError(
                f"LPIPS requires frames of at least {min_side}x{min_side} pixels, got {size[0]}x{size[1]}."
            )
        return (frames.to(device).contiguous(memory_format=torch.channels_last) / 127.5 - 1 - shift) / scale

    return scale_input


def split_layers(activations: Sequence[Tensor], gains: Sequence[Tensor]) -> list[Layers]:
    """Overwrite `activations`, each (T, C, H, W), with unit vectors times `gains`, and split them by frame."""
    layers = [activation.movedim(1, -1).flatten(1, 2) for activation in activations]
    for vectors, gain in zip(layers, gains, strict=True):
        vectors.div_(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-10).mul_(gain)
    return list(zip(*layers, strict=True))


@attrs.frozen(kw_only=True)
class VggLayers(wm.Extractor):
    """Each frame's `Layers`, scaled so that LPIPS is their squared distance."""

    checkpoint: Path | None = None
    """A local copy of the published weights."""
    option: str = attrs.field(default="lpips_temporal.checkpoint", eq=False)
    """The setting that provides `checkpoint`, for error messages."""

    incidental = ("option",)

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return [wm.Weights(self.checkpoint or _SOURCE, _SHA256, option=self.option)]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], list[Layers]]:
        (weights,) = self.required_weights()
        device = runtime.device
        with safetensors.safe_open(weights.fetch(), "pt") as file:  # skips the classifier, 90% of the file

            def load_convolution(index: int) -> Callable[[Tensor], Tensor]:
                weight, bias = (file.get_tensor(f"features.{index}.{key}").to(device) for key in ("weight", "bias"))
                if weight.is_cpu and weight.shape[1] >= 128:  # cuDNN makes this choice itself, and oneDNN does not
                    return build_winograd_convolution(weight, bias)
                weight = weight.contiguous(memory_format=torch.channels_last)
                return lambda x: conv2d(x, weight, bias, padding=1)

            stages = [[load_convolution(index) for index in stage] for stage in _STAGES]
        gains = load_channel_gains("lpips_channels.safetensors", device)
        scale_input = build_input_scaler(device, _MIN_SIDE)

        def compute_activations(x: Tensor) -> list[Tensor]:
            activations: list[Tensor] = []
            for stage in stages:
                x = max_pool2d(x, 2) if activations else x
                for convolve in stage:
                    x = convolve(x).relu_()
                activations.append(x)
            return activations

        run_network = runtime.guard_float16("vgg16", compute_activations, lambda frames: scale_input(frames[:2]))
        return lambda frames: split_layers(run_network(scale_input(frames)), gains)


def compute_lpips(first: Sequence[Layers], second: Sequence[Layers]) -> Tensor:
    """Return LPIPS (T,) between the frames at equal indices."""
    if not first:
        return torch.empty(0)
    # A GPU is limited by the number of kernel launches, and a CPU by the copy that stacking frames needs.
    chunk_size = 1 if first[0][0].is_cpu else len(first)

    def compute_chunk(start: int) -> Tensor:
        layers = (zip(*side[start : start + chunk_size], strict=True) for side in (first, second))
        pairs = ([frames[0][None] if chunk_size == 1 else torch.stack(frames) for frames in side] for side in layers)
        return torch.stack([(a - b).square_().sum((1, 2)) / a.shape[1] for a, b in zip(*pairs, strict=True)]).sum(0)

    return torch.cat(list(map(compute_chunk, range(0, len(first), chunk_size))))


@attrs.frozen(kw_only=True)
class LpipsDistances(wm.Extractor):
    """LPIPS (T - lag,) from each frame to a later one or, with `lag` 0, (T,) between the frames of a pair."""

    lag: int = 0
    layers: wm.Extractor = VggLayers()

    @property
    @override
    def span(self) -> int:
        return self.lag + 1

    @property
    @override
    def source(self) -> wm.Extractor:
        return self.layers

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Any], Tensor]:
        runtime.extractor(self.layers)
        if self.lag:
            return lambda frames: compute_lpips(frames[: -self.lag], frames[self.lag :])
        return lambda pair: compute_lpips(*pair)
