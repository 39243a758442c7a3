"""The layers of LPIPS v0.1 on AlexNet, which is the default of the lpips package."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import override

import attrs
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

import wmeval_sdk as wm
from wmeval_plugins.video.networks.vgg import Layers, build_input_scaler, load_channel_gains, split_layers
from wmeval_sdk.storage import load_tensors

_SOURCE = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
_SHA256 = "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02"
_CONVOLUTIONS = ((0, 4, 2), (3, 1, 2), (6, 1, 1), (8, 1, 1), (10, 1, 1))
"""The index in `features`, the stride and the padding. A max pool follows the first two."""
_MIN_SIDE = 31


@attrs.frozen(kw_only=True)
class AlexNetLayers(wm.Extractor):
    """Each frame's `Layers`, scaled so that LPIPS is their squared distance."""

    checkpoint: Path | None = None
    """A local copy of the published weights."""

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return [wm.Weights(self.checkpoint or _SOURCE, _SHA256, option="lpips_alex.checkpoint")]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], list[Layers]]:
        (weights,), device = self.required_weights(), runtime.device
        state = load_tensors(weights.fetch())
        parameters = [
            [state[f"features.{index}.{key}"].to(device) for key in ("weight", "bias")] for index, _, _ in _CONVOLUTIONS
        ]
        gains = load_channel_gains("lpips_alex_channels.safetensors", device)
        scale_input = build_input_scaler(device, _MIN_SIDE)

        def extract_layers(frames: Tensor) -> list[Layers]:
            x, activations = scale_input(frames), []
            for layer, ((weight, bias), (_, stride, padding)) in enumerate(zip(parameters, _CONVOLUTIONS, strict=True)):
                x = conv2d(max_pool2d(x, 3, 2) if layer in (1, 2) else x, weight, bias, stride, padding).relu_()
                activations.append(x)
            return split_layers(activations, gains)

        return extract_layers
