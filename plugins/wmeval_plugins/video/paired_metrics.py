"""Frame-by-frame similarity of generated videos to the real future."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, override

import attrs
import numpy as np
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import PAIRED
from wmeval_plugins.video.networks.vgg import LpipsDistances, VggLayers
from wmeval_plugins.video.pixels import psnr, ssim

_MAX_CURVE_LENGTH = 300
"""Each point of a curve is a score with an interval, so curves stop here. The mean covers every frame."""
MAX_PSNR = 100.0
"""In dB: a floor of 1e-10 on the MSE of values in [0, 1]."""


@attrs.frozen
class _PsnrOfFrames(wm.Extractor):
    @override
    def load(self, runtime: wm.Runtime) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        return lambda pair: psnr(*pair)


@attrs.frozen
class _SsimOfFrames(wm.Extractor):
    @override
    def load(self, runtime: wm.Runtime) -> Callable[[tuple[Tensor, Tensor]], Tensor]:
        return lambda pair: ssim(*(frames.to(runtime.device) for frames in pair))


class PairedMetric(wm.Metric):
    """The mean over each video's frames and then over the videos, and the mean at each frame.

    Of K futures, these are the means over all. `best` takes for each video the future with the best mean.
    """

    reason = "no generated video has the relative name of a real one"
    has_best: ClassVar[bool] = True

    def get_frame_scores(self, batch: wm.Batch) -> list[Tensor]:
        """Return the scores of each sample's frames: (T,), or (K, T) for K futures."""
        return list(batch[self.needs[0]])

    @override
    def measure(self, batch: wm.Batch) -> Any:
        videos = [np.atleast_2d(scores.cpu().double().numpy()) for scores in self.get_frame_scores(batch)]
        lengths = np.array([video.shape[1] for video in videos])
        is_scored = np.arange(lengths.max()) < lengths[:, None]
        scores = np.zeros(is_scored.shape)
        scores[is_scored] = np.concatenate([video.mean(0) for video in videos])
        columns = {
            "": wm.defined(scores.sum(1) / np.maximum(lengths, 1), where=lengths > 0),
            "curve": wm.defined(scores[:, :_MAX_CURVE_LENGTH], where=is_scored[:, :_MAX_CURVE_LENGTH]),
        }
        if self.has_best and len(videos[0]) > 1:
            select_best = np.max if self.better == "higher" else np.min
            return columns | {"best": np.array([select_best(video.mean(1)) for video in videos])}
        return columns

    @override
    def pool(self, totals: wm.Totals) -> dict[str, wm.Quantity]:
        title = f"{self.name.upper()} by predicted frame"
        points = enumerate(totals.mean("curve").T, 1)
        curve = {f"frame_{frame}": wm.Quantity(value, series=(title, frame)) for frame, value in points}
        return {column: wm.Quantity(totals.mean(column)) for column in ("", "best") if column in totals.sums} | curve


@attrs.frozen
class Psnr(PairedMetric):
    """The peak signal-to-noise ratio, capped at 100 dB so that an identical frame has the best finite score."""

    needs = (wm.Extracted(PAIRED, _PsnrOfFrames()),)
    better = "higher"
    unit = "dB"
    version = 2
    column_style = wm.ColumnStyle("PSNR", decimals=2)

    @override
    def get_frame_scores(self, batch: wm.Batch) -> list[Tensor]:
        return [scores.clamp(max=MAX_PSNR) for scores in batch[self.needs[0]]]

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return super().measure(batch) | {"identical": [int(video.isinf().sum()) for video in batch[self.needs[0]]]}

    @override
    def pool(self, totals: wm.Totals) -> dict[str, wm.Quantity]:
        identical = wm.Quantity(totals.sums["identical"], "", "neither", exact=True)
        return super().pool(totals) | {"identical_frames": identical}


@attrs.frozen
class Ssim(PairedMetric):
    """The standard structural similarity."""

    needs = (wm.Extracted(PAIRED, _SsimOfFrames()),)
    better = "higher"
    column_style = wm.ColumnStyle("SSIM", decimals=3)


@attrs.frozen(kw_only=True)
class Lpips(PairedMetric):
    """LPIPS v0.1 on VGG16."""

    checkpoint: Path | None = None
    """A local copy of the published VGG16."""

    better = "lower"
    incidental = ("checkpoint",)
    column_style = wm.ColumnStyle("LPIPS", decimals=3)

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        layers = VggLayers(checkpoint=self.checkpoint, option="lpips.checkpoint")
        return (wm.Extracted(PAIRED, LpipsDistances(layers=layers)),)
