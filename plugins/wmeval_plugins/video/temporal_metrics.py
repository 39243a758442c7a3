"""Temporal consistency metrics. A frozen video has perfect scores, so flow magnitude is always reported with them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import GENERATED
from wmeval_plugins.video.networks.flow import Dis
from wmeval_plugins.video.networks.vgg import LpipsDistances, VggLayers
from wmeval_plugins.video.pixels import warp_errors


def _average_steps(outputs: Sequence[Any], select: Callable[[Any], Any] = lambda steps: steps) -> Any:
    """Return each video's mean over its steps, undefined for a video without steps."""
    means = [float(select(steps).cpu().double().mean()) if len(steps) else 0.0 for steps in outputs]
    return wm.defined(np.array(means), where=[len(steps) > 0 for steps in outputs])


@attrs.frozen
class WarpErrors(wm.Extractor):
    """`warp_errors` under an estimator's flow, which is not retained."""

    flow: wm.Extractor
    occlusions: bool

    span = 2

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        estimate = runtime.extractor(self.flow)

        def estimate_valid_flow(frames: Tensor) -> Tensor:
            flow = torch.as_tensor(estimate(frames)).float()  # validate before the transfer, to avoid a GPU sync
            if flow.shape != (expected := (len(frames) - 1, 2, *frames.shape[2:])) or not flow.sum().isfinite():
                raise wm.UserError(
                    f"The flow of {self.flow.name} has the shape {tuple(flow.shape)} or is not finite. "
                    f"Return (T - 1, 2, H, W), here {expected}, as (dx, dy) in pixels."
                )
            return flow.to(runtime.device).contiguous()

        def compute_errors(frames: Tensor) -> Tensor:
            if len(frames) < 2:
                return torch.empty(0, 4)
            forward = estimate_valid_flow(frames)
            backward = estimate_valid_flow(frames.flip(0)).flip(0) if self.occlusions else None
            return warp_errors(frames.to(runtime.device), forward, backward)

        return compute_errors


@attrs.frozen(kw_only=True)
class _FlowMetric(wm.Metric):
    flow: wm.Extractor = attrs.field(default=Dis(), converter=wm.extractor)
    """The estimator: T frames to (T - 1, 2, H, W), as (dx, dy) in pixels."""
    occlusions: bool = False
    """Whether to exclude occluded pixels from the L1 error. This doubles the flow computation."""

    reason = "no video has two frames"

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        return (wm.Extracted(GENERATED, WarpErrors(self.flow, self.occlusions)),)


@attrs.frozen(kw_only=True)
class FlowMagnitude(_FlowMetric):
    """The mean length of the optical flow between consecutive frames, in pixels."""

    unit = "px"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return _average_steps(batch[self.needs[0]], lambda steps: steps[:, 3])


@attrs.frozen(kw_only=True)
class FlowConsistency(_FlowMetric):
    """The score alpha (1 - L1) + (1 - alpha) SSIM between each frame and its successor warped along the flow."""

    alpha: float = attrs.field(default=0.5, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    """The weight of the L1 term."""

    better = "higher"

    @property
    @override
    def companions(self) -> tuple[wm.Metric]:
        return (FlowMagnitude(flow=self.flow, occlusions=self.occlusions),)

    @override
    def measure(self, batch: wm.Batch) -> Any:
        outputs = batch[self.needs[0]]
        return {
            "l1": _average_steps(outputs, lambda steps: steps[:, 0]),
            "ssim": _average_steps(outputs, lambda steps: steps[:, 1]),
            "kept": _average_steps(outputs, lambda steps: steps[:, 2]),
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        l1, ssim = totals.mean("l1"), totals.mean("ssim")
        return {
            "": self.alpha * (1 - l1) + (1 - self.alpha) * ssim,
            "l1": wm.Quantity(l1, better="lower"),
            "ssim": ssim,
            "kept": wm.Quantity(100 * totals.mean("kept"), unit="%", better="neither"),
        }


@attrs.frozen(kw_only=True)
class LpipsTemporal(wm.Metric):
    """LPIPS from each frame to a later one, averaged within each video and then over the videos."""

    lag: int = attrs.field(default=1, validator=attrs.validators.ge(1))
    """The distance in frames. 1 measures flicker, and larger values measure drift."""
    checkpoint: Path | None = None
    """A local copy of the published VGG16."""
    name: str = "lpips_temporal"
    """The score key, to distinguish several instances in a run."""

    better = "lower"
    incidental = ("checkpoint",)
    reason = "no video has more frames than the lag"

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        return (wm.Extracted(GENERATED, LpipsDistances(lag=self.lag, layers=VggLayers(checkpoint=self.checkpoint))),)

    @property
    @override
    def companions(self) -> tuple[wm.Metric]:
        return (FlowMagnitude(),)

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return _average_steps(batch[self.needs[0]])
