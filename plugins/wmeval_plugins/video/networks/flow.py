"""Optical flow estimators: T frames to (T - 1, 2, H, W), the (dx, dy) in pixels from each frame to the next."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

import attrs
import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
lazy from torchvision.models.optical_flow import raft_large

import wmeval_sdk as wm
from wmeval_sdk.media import prefetch
from wmeval_sdk.storage import load_strictly, load_tensors

_DIS_MIN_SIDE = 32
"""OpenCV fails or crashes on some frames that are smaller."""
_RAFT_SOURCE = "https://download.pytorch.org/models/raft_large_C_T_SKHT_V2-ff5fadd5.pth"
_RAFT_SHA256 = "ff5fadd56d26b40647388883af1547351ea17868b765c05b27231e72dd16a322"
_RAFT_MIN_SIDE = 128


def _estimate_dis_flow(first: Any, second: Any) -> Any:
    # An estimator retains settings from its previous frame size, so create one per pair.
    estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return estimator.calc(first, second, None)


@attrs.frozen
class Dis(wm.Extractor):
    """OpenCV's dense inverse search, at its medium preset, on grey frames. It has no weights."""

    span = 2

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        def estimate_flow(frames: Tensor) -> Tensor:
            height, width = frames.shape[2:]
            margins = [(0, max(_DIS_MIN_SIDE - side, 0)) for side in (height, width)]
            images = frames.movedim(1, -1).contiguous().cpu().numpy()
            grey_images = (np.pad(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), margins, "edge") for image in images)
            flows = list(
                prefetch(functools.partial(_estimate_dis_flow, *pair) for pair in itertools.pairwise(grey_images))
            )
            return torch.from_numpy(np.stack(flows)[:, :height, :width]).movedim(-1, 1)

        return estimate_flow


@attrs.frozen(kw_only=True)
class Raft(wm.Extractor):
    """torchvision's large RAFT, with its default weights and 12 updates."""

    checkpoint: Path | None = None
    """A local state dict to use instead of the download."""

    span = 2

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        if self.checkpoint:
            return [wm.Weights(self.checkpoint)]
        return [wm.Weights(_RAFT_SOURCE, _RAFT_SHA256, option="flow_consistency.flow.checkpoint")]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        (weights,) = self.required_weights()
        path, network = weights.fetch(), raft_large()
        load_strictly(network, load_tensors(path), path)
        network.eval().requires_grad_(False).to(runtime.device)

        def estimate_flow(frames: Tensor) -> Tensor:
            height, width = frames.shape[2:]
            row_padding, column_padding = (max(_RAFT_MIN_SIDE - side, -side % 8) for side in (height, width))
            x = pad(
                frames.to(runtime.device) / 127.5 - 1, (0, column_padding, 0, row_padding), "replicate"
            ).contiguous()
            batch_size = runtime.batch_size(cpu=1, gpu=4)
            flows = [network(*pair)[-1] for pair in zip(x[:-1].split(batch_size), x[1:].split(batch_size), strict=True)]
            return torch.cat(flows)[..., :height, :width]

        return estimate_flow
