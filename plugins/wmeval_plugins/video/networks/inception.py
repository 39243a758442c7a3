"""Inception-v3 as FID uses it: the TensorFlow graph of 2015-12-05, up to its global average."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar, Literal, override

import attrs
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, max_pool2d

import wmeval_sdk as wm
from wmeval_plugins.video.networks.layers import Convolutions, resize_like_tensorflow

type Preprocessing = Literal["pytorch-fid", "torch-fidelity", "torchmetrics", "clean-fid"]

_FID_WEIGHTS = wm.Weights(
    (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth",
        "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
        "hf://chaofengc/IQA-PyTorch-Weights/pt_inception-2015-12-05-6726825d.pth",
    ),
    "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    option="fid.checkpoint",
)
_IMAGENET_WEIGHTS = wm.Weights(
    "hf://timm/inception_v3.tv_in1k/model.safetensors",
    "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
)
_SIDE = 299


def preprocess_frames(frames: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Resize uint8 frames (N, 3, H, W) to 299x299 and scale them to [-1, 1], as the named library does."""
    pixels = frames.float()
    if preprocessing == "pytorch-fid":
        return interpolate(pixels, _SIDE, mode="bilinear") / 127.5 - 1
    if preprocessing == "torch-fidelity":
        return resize_like_tensorflow(pixels, _SIDE) / 128 - 1
    mode = "bicubic" if preprocessing == "clean-fid" else "bilinear"
    return interpolate(pixels, _SIDE, mode=mode, antialias=True).clamp_(0, 255) / 128 - 1


@attrs.frozen
class _Network:
    convolutions: Convolutions
    is_tensorflow: bool
    """Whether to follow the TensorFlow graph: averages exclude padding, and the last block uses max pooling."""

    def convolve(self, x: Tensor, name: str, stride: int = 1, is_padded: bool = True) -> Tensor:
        weight, bias = self.convolutions[name]
        padding = [side // 2 if is_padded and stride == 1 else 0 for side in weight.shape[2:]]
        return conv2d(x, weight, bias, stride, padding).relu_()

    def apply_chain(self, x: Tensor, name: str, layer_count: int, last_stride: int = 1) -> Tensor:
        for index in range(1, layer_count + 1):
            x = self.convolve(x, f"{name}_{index}", last_stride if index == layer_count else 1)
        return x

    def apply_fork(self, x: Tensor, name: str) -> list[Tensor]:
        return [self.convolve(x, name + "a"), self.convolve(x, name + "b")]

    def apply_block(self, x: Tensor, name: str, *middle: Tensor) -> Tensor:
        if self.is_tensorflow and name == "Mixed_7c":
            pooled = max_pool2d(x, 3, 1, 1)
        else:
            pooled = avg_pool2d(x, 3, 1, 1, count_include_pad=not self.is_tensorflow)
        return torch.cat(
            [self.convolve(x, f"{name}.branch1x1"), *middle, self.convolve(pooled, f"{name}.branch_pool")], 1
        )

    def __call__(self, x: Tensor) -> Tensor:
        convolve, apply_chain = self.convolve, self.apply_chain
        x = convolve(convolve(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", is_padded=False)
        x = max_pool2d(convolve(x, "Conv2d_2b_3x3"), 3, 2)
        x = max_pool2d(convolve(convolve(x, "Conv2d_3b_1x1"), "Conv2d_4a_3x3", is_padded=False), 3, 2)
        for name in ("Mixed_5b", "Mixed_5c", "Mixed_5d"):
            x = self.apply_block(
                x, name, apply_chain(x, f"{name}.branch5x5", 2), apply_chain(x, f"{name}.branch3x3dbl", 3)
            )
        downsampled = convolve(x, "Mixed_6a.branch3x3", 2), apply_chain(x, "Mixed_6a.branch3x3dbl", 3, 2)
        x = torch.cat([*downsampled, max_pool2d(x, 3, 2)], 1)
        for name in ("Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"):
            x = self.apply_block(
                x, name, apply_chain(x, f"{name}.branch7x7", 3), apply_chain(x, f"{name}.branch7x7dbl", 5)
            )
        downsampled = apply_chain(x, "Mixed_7a.branch3x3", 2, 2), apply_chain(x, "Mixed_7a.branch7x7x3", 4, 2)
        x = torch.cat([*downsampled, max_pool2d(x, 3, 2)], 1)
        for name in ("Mixed_7b", "Mixed_7c"):
            single = self.apply_fork(apply_chain(x, f"{name}.branch3x3", 1), f"{name}.branch3x3_2")
            double = self.apply_fork(apply_chain(x, f"{name}.branch3x3dbl", 2), f"{name}.branch3x3dbl_3")
            x = self.apply_block(x, name, *single, *double)
        return x.mean((2, 3))


@attrs.frozen(kw_only=True)
class Inception(wm.Extractor):
    """The features of FID: (T, 2048) for T frames."""

    preprocessing: Preprocessing = "pytorch-fid"
    """The library whose resizing and scaling to reproduce."""
    checkpoint: Path | None = None
    """A local state dict to use instead of the download."""
    published: bool = False
    """Whether to reject a checkpoint that is not the published file."""

    _tensorflow: ClassVar[bool] = True

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        weights = _FID_WEIGHTS if self._tensorflow else _IMAGENET_WEIGHTS
        if self.checkpoint is None:
            return [weights]
        return [wm.Weights(self.checkpoint, weights.sha256 if self.published else None)]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        (weights,) = self.required_weights()
        network = _Network(Convolutions(weights.fetch(), "conv", 1e-3, runtime.device), self._tensorflow)

        def prepare_input(frames: Tensor) -> Tensor:
            return preprocess_frames(frames, self.preprocessing).contiguous(memory_format=torch.channels_last)

        run_network = runtime.guard_float16(self.name, network, lambda frames: prepare_input(frames[:2]))

        def extract_features(frames: Tensor) -> Tensor:
            batches = frames.to(runtime.device).split(runtime.batch_size(cpu=4, gpu=32))
            return torch.cat([run_network(prepare_input(batch)) for batch in batches])

        return extract_features


@attrs.frozen(kw_only=True)
class ImageNetInception(Inception):
    """Features (T, 2048) of torchvision's Inception-v3 weights. A distance between them is not FID."""

    _tensorflow = False
