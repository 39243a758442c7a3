"""Conversion of the futures of clips to metric batches."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import PAIRED, BatchBuilder, draw_thumbnails
from wmeval_plugins.video.paired_metrics import PairedMetric
from wmeval_plugins.video.pixels import psnr
from wmeval_plugins.video.prediction.clips import Clip, ClipSample, DecodedClip
from wmeval_plugins.video.prediction.futures import Future
from wmeval_plugins.video.prediction.metrics import COUNTERFACTUAL_PSNR, PIXEL_VARIANCE, SAMPLE_COUNT
from wmeval_plugins.video.set_metrics import SetDistance
from wmeval_plugins.video.streaming import Side, SourceOutputs, stack_frames
from wmeval_sdk.arrays import Array
from wmeval_sdk.media import ArrayVideo, Frame, Video

_MAX_PREVIEW_FRAME_COUNT = 16
_MAX_RETAINED_PIXEL_COUNT = 24 * 256 * 256
"""The largest real clip whose network outputs are retained for its next future or clip. VGG's then take 770 MB."""


def reads_field(metrics: Iterable[wm.Metric], field: str) -> bool:
    """Return whether any of `metrics` needs `field`."""
    return any(field in metric.needs for metric in metrics)


def accepts_futures(metric: wm.Metric, sample_count: int) -> bool:
    """Return whether `metric` can read the entries of `sample_count` futures; see `stack_futures`."""
    return sample_count == 1 or isinstance(metric, PairedMetric | SetDistance) or SAMPLE_COUNT in metric.needs


def stack_futures(outputs: Sequence[Any]) -> Any:
    """Return the output of a single future unchanged, and those of K futures along a new first axis."""
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], torch.Tensor):
        return torch.stack(list(outputs))
    return np.stack(outputs) if isinstance(outputs[0], np.ndarray) else list(outputs)


def build_batches(
    sample: ClipSample, fields: Mapping[Any, Any], sample_count: int, suffix: str = "", draw: Any = None
) -> Iterator[wm.Batch]:
    """Yield the entries `fields` of one sample for the overall scores, and again for those of its camera."""
    columns: dict[Any, Any] = {name: [entry] for name, entry in fields.items()}
    shared = {SAMPLE_COUNT: sample_count}
    columns |= {name: np.array(columns[name]) for name in ("frame_size", "frame_count") if name in columns}
    yield wm.Batch([sample], columns, suffix, shared, draw)
    if part := sample.locator.part:
        yield wm.Batch([sample], columns, f"{part}/{suffix}" if suffix else part, shared)


class _PixelVariance:
    """Accumulates the exact variance among futures, without retaining them."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Any = 0
        self._squares: Any = 0

    def add(self, frames: Sequence[Frame]) -> None:
        values = np.array(frames, np.int32).reshape(len(frames), -1)
        self._count += 1
        self._sums += values
        self._squares += np.square(values).sum(1, np.int64)

    def compute(self) -> torch.Tensor:
        """Return the unbiased variance (T,) of values in [0, 1], averaged over each frame."""
        deviations: Array = self._count * self._squares - np.square(self._sums, dtype=np.int64).sum(1)
        return torch.from_numpy(deviations / (self._count * (self._count - 1) * self._sums.shape[1] * 255**2))


def _carry_outputs(retained: SourceOutputs, previous: Clip, clip: Clip) -> SourceOutputs:
    """Reindex the outputs on the real frames of `previous` for `clip`, and drop those that it does not share."""
    if previous.video is not clip.video:
        return {}
    return {
        source: {
            clip.future.index(previous.future[index]): output
            for index, output in outputs.items()
            if previous.future[index] in clip.future
        }
        for source, outputs in retained.items()
    }


class ClipScorer:
    """Computes the fields of a run's metrics. A real frame passes each network once for all futures and clips.

    Args:
        job: The run.
        sample_count: The number of futures of each clip.
        has_overlap: Whether consecutive clips share scored frames.
    """

    def __init__(self, job: wm.Job, sample_count: int, *, has_overlap: bool) -> None:
        self._builder = BatchBuilder([m for m in job.metrics if accepts_futures(m, sample_count)], job.runtime, {})
        self._sample_count, self._reuses_real_frames = sample_count, has_overlap or sample_count > 1
        self._needs_variance = reads_field(job.metrics, PIXEL_VARIANCE)

    def score(self, futures: Iterable[Future]) -> Iterator[wm.Batch]:
        """Yield the batches of each clip, whose futures are consecutive."""
        retained: SourceOutputs = {}
        previous = None
        for clip, clip_futures in itertools.groupby(futures, key=lambda future: future.clip):
            locator, (height, width) = clip.sample.locator, clip.size
            retained, previous = _carry_outputs(retained, previous or locator, locator), locator
            is_retained = self._reuses_real_frames and len(clip.future) * height * width <= _MAX_RETAINED_PIXEL_COUNT
            yield from self._score_clip(clip, clip_futures, retained if is_retained else None)

    def _score_clip(
        self, clip: DecodedClip, futures: Iterable[Future], retained: SourceOutputs | None
    ) -> Iterator[wm.Batch]:
        locator = clip.sample.locator
        fps = locator.video.fps and locator.video.fps / locator.future.step
        real, variance = ArrayVideo(clip.future, fps), _PixelVariance()
        outputs: list[dict[Any, Any]] = []
        previews: dict[str, Sequence[Frame]] = {}
        for future in futures:
            videos: dict[Side, Video] = {"generated": ArrayVideo(future.frames, fps), "reference": real}
            outputs.append(self._builder.compute_outputs(videos, "generated", retained))
            if future.counterfactual is not None:
                outputs[-1][COUNTERFACTUAL_PSNR] = psnr(stack_frames(future.counterfactual), stack_frames(clip.future))
            if self._needs_variance:
                variance.add(future.frames)
            previews = previews or {"generated": future.frames, "reference": clip.future}
        fields = {need: stack_futures([output[need] for output in outputs]) for need in outputs[0]}
        if PAIRED in fields:
            fields[PAIRED] = fields[PAIRED].unbind(-4)
        if self._needs_variance:
            fields[PIXEL_VARIANCE] = variance.compute()
        common = {"frame_size": clip.size, "frame_count": len(real), "fps": fps}
        stride = -(-len(real) // _MAX_PREVIEW_FRAME_COUNT)
        draw = functools.partial(_draw_previews, {side: v[::stride] for side, v in previews.items()})
        yield from build_batches(clip.sample, fields | common, self._sample_count, draw=draw)
        if real_fields := self._builder.compute_outputs({"reference": real}, "reference", retained):
            yield from build_batches(clip.sample, real_fields | common, 1, "reference")


def _draw_previews(previews: Mapping[str, Sequence[Frame]], index: int) -> dict[str, Array]:
    return {side: draw_thumbnails(stack_frames(frames)) for side, frames in previews.items()}
