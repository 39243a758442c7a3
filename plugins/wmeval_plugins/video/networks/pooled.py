"""Average pooling of any extractor's outputs to one vector each."""

from collections.abc import Callable
from typing import Any, override

import attrs
import torch
from torch.nn.functional import interpolate

import wmeval_sdk as wm

_ENCODER_SIDE = 224


@attrs.frozen
class Pooled(wm.Extractor):
    """Averages outputs (N, ..., C) over their middle axes. An `Encoder` gets frames stretched to 224 a side."""

    extractor: wm.Extractor

    @property
    @override
    def span(self) -> int:
        return self.extractor.span

    @property
    @override
    def step(self) -> int:
        return self.extractor.step

    @property
    @override
    def source(self) -> wm.Extractor | None:
        return self.extractor.source

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Any], torch.Tensor]:
        extract = runtime.extractor(self.extractor)

        def extract_pooled(frames: Any) -> torch.Tensor:
            if isinstance(self.extractor, wm.Encoder):
                side = _ENCODER_SIDE + -_ENCODER_SIDE % self.extractor.patch
                frames = interpolate(frames.to(runtime.device) / 255, (side, side), mode="bilinear", antialias=True)
            output = extract(frames)
            output = torch.stack(list(map(torch.as_tensor, output))) if isinstance(output, list) else output
            features = torch.as_tensor(output).float()
            return features.reshape(len(features), -1, features.shape[-1] if features.ndim > 1 else 1).mean(1)

        return extract_pooled
