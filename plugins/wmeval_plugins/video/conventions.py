"""Rival conventions of the paired metrics, each under its own name, to match published numbers."""

from collections.abc import Callable
from pathlib import Path
from typing import override

import attrs
import cv2
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import PAIRED
from wmeval_plugins.video.networks.alexnet import AlexNetLayers
from wmeval_plugins.video.networks.vgg import LpipsDistances
from wmeval_plugins.video.paired_metrics import PairedMetric, Psnr
from wmeval_plugins.video.pixels import psnr, ssim


def _convert_to_grey(frames: Tensor) -> Tensor:
    """Convert uint8 RGB (T, 3, H, W) to OpenCV's rounded BT.601 luma (T, 1, H, W)."""
    images = frames.movedim(1, -1).contiguous().cpu().numpy()
    return torch.from_numpy(np.stack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]))[:, None]


@attrs.frozen
class _GreyPsnrOfFrames(wm.Extractor):
    @override
    def load(self, runtime: wm.Runtime) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        return lambda pair: psnr(*map(_convert_to_grey, pair))


@attrs.frozen
class _UniformSsimOfFrames(wm.Extractor):
    is_grey: bool

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        def compute_ssim(pair: tuple[Tensor, Tensor]) -> Tensor:
            first, second = ((_convert_to_grey(side) if self.is_grey else side).to(runtime.device) for side in pair)
            return ssim(first, second, window="uniform")

        return compute_ssim


@attrs.frozen
class PsnrGrey(Psnr):
    """PSNR of greyscale frames, as in IRASim."""

    needs = (wm.Extracted(PAIRED, _GreyPsnrOfFrames()),)
    version = 1


@attrs.frozen
class SsimUniform(PairedMetric):
    """SSIM with scikit-image's defaults: a uniform 7x7 window and sample variances."""

    needs = (wm.Extracted(PAIRED, _UniformSsimOfFrames(is_grey=False)),)
    better = "higher"


@attrs.frozen
class SsimGreyUniform(PairedMetric):
    """SSIM of greyscale frames with scikit-image's defaults, as in IRASim."""

    needs = (wm.Extracted(PAIRED, _UniformSsimOfFrames(is_grey=True)),)
    better = "higher"


@attrs.frozen(kw_only=True)
class LpipsAlex(PairedMetric):
    """LPIPS v0.1 on AlexNet."""

    checkpoint: Path | None = None
    """A local copy of torchvision's alexnet-owt-7be5be79.pth."""

    better = "lower"
    incidental = ("checkpoint",)

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        return (wm.Extracted(PAIRED, LpipsDistances(layers=AlexNetLayers(checkpoint=self.checkpoint))),)
