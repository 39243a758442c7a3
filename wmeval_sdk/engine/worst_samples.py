"""Selecting and drawing the worst and the fixed samples while the model's output is still in memory."""

import base64
import functools
import heapq
import io
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import attrs
import numpy as np
lazy import av
lazy from PIL import Image

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.batch import Batch, Picture
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.rows import Column, Ragged
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.results.evaluation_data import WORST_SAMPLE_COUNT, select_worst_per_part
from wmeval_sdk.results.scores import format_score_key, is_additive, score_each_sample

_FIXED_SAMPLE_COUNT = 3
_VIDEO_FPS = 8


@attrs.frozen(kw_only=True)
class Candidate:
    """A sample that may be among the worst, and is not drawn yet. The other fields are stored with its picture."""

    sample: str
    part: str
    score: str
    value: float
    badness: float
    """`value`, negated if higher is better."""
    draw: Callable[[], Picture]


@attrs.frozen(kw_only=True)
class FixedSample:
    """A sample that every run draws, and that is not drawn yet. It has a value if a metric ranks its batch."""

    sample: str
    part: str
    score: str = ""
    value: float | None = None
    is_fixed: bool = True
    draw: Callable[[], Picture]


def select_fixed_ids(samples: Sequence[Sample]) -> set[str]:
    """Select the ids with the smallest checksums, which depend on neither the model nor the seed."""
    ids = (sample.id for sample in samples)
    return set(heapq.nsmallest(_FIXED_SAMPLE_COUNT, ids, key=lambda name: zlib.crc32(ascii(name).encode())))


def find_fixed_samples(
    batch: Batch, fixed_ids: Collection[str], metric: Metric | None, columns: Mapping[str, Column]
) -> list[FixedSample]:
    """Return the samples of `batch` among `fixed_ids`, with their values by the `columns` that `metric` measured."""
    indices = [index for index, sample in enumerate(batch.samples) if sample.id in fixed_ids]
    if batch.draw is None or not indices:
        return []
    key, values = "", np.full(len(batch), np.nan)
    if metric and _can_rank(columns):
        detail, values, _ = score_each_sample(metric, columns)
        key = format_score_key(batch.part, metric.name, detail)
    return [
        FixedSample(
            sample=batch.samples[index].id, part=batch.part, score=key,
            value=float(values[index]) if np.isfinite(values[index]) else None,
            draw=functools.partial(batch.draw, index),
        )
        for index in indices
    ]  # fmt: skip


def _can_rank(columns: Mapping[str, Column]) -> bool:
    return bool(columns) and not any(isinstance(column, Ragged) for column in columns.values())


def select_ranking_metric(metrics: Iterable[Metric]) -> Metric | None:
    """Return the first metric that has a direction and a score for each sample."""
    return next((metric for metric in metrics if metric.better != "neither" and is_additive(metric)), None)


def find_candidates(batch: Batch, metric: Metric, columns: Mapping[str, Column]) -> list[Candidate]:
    """Return the worst samples of `batch`, by the `columns` that `metric` measured."""
    if batch.draw is None or not _can_rank(columns):
        return []
    detail, values, better = score_each_sample(metric, columns)
    badness = values if better == "lower" else -values
    return [
        Candidate(
            sample=batch.samples[index].id, part=batch.part, score=format_score_key(batch.part, metric.name, detail),
            value=float(values[index]), badness=float(badness[index]), draw=functools.partial(batch.draw, index),
        )
        for index in np.argsort(-badness, kind="stable")[:WORST_SAMPLE_COUNT].tolist()
        if np.isfinite(badness[index])
    ]  # fmt: skip


def select_worst_samples(candidates: list[Candidate]) -> list[Candidate]:
    """Return the worst candidates of each part. Dropping the others frees the frames that they reference."""
    return select_worst_per_part(candidates, attrgetter("part"), attrgetter("badness"))


def _encode_video(frames: Array) -> bytes:
    """Encode uint8 RGB `frames` (T, H, W, 3) as WebM, with equal bytes for equal frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="webm", options={"fflags": "+bitexact"}) as container:
        options = {"crf": "32", "b": "0", "deadline": "realtime", "cpu-used": "6", "threads": "1"}
        stream: Any = container.add_stream("libvpx-vp9", rate=_VIDEO_FPS, options=options)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def _encode_panel(content: Any) -> Any:
    if isinstance(content, Mapping):
        return {"legend": {str(name): [int(channel) for channel in colour] for name, colour in content.items()}}
    if not isinstance(content, np.ndarray):
        return content
    if content.ndim == 4:
        return {"video": base64.b64encode(_encode_video(content)).decode()}
    buffer = io.BytesIO()
    Image.fromarray(content).save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


def draw_picture(sample: Candidate | FixedSample) -> dict[str, Any]:
    """Draw `sample`, and return its picture in the stored form."""
    panels = {caption: _encode_panel(content) for caption, content in sample.draw().items()}
    return attrs.asdict(sample, filter=attrs.filters.exclude("draw")) | {"panels": panels}


class WorstSampleTracker:
    """Tracks the badness of this rank's worst samples, so that only a worse sample is drawn."""

    def __init__(self) -> None:
        self._heaps: dict[str, list[float]] = {}

    def draw_pictures(self, candidates: Iterable[Candidate]) -> list[dict[str, Any]]:
        """Return the pictures of the candidates that are among the worst so far."""
        pictures = []
        for candidate in candidates:
            heap = self._heaps.setdefault(candidate.part, [-np.inf] * WORST_SAMPLE_COUNT)
            if candidate.badness > heap[0]:
                heapq.heapreplace(heap, candidate.badness)
                pictures.append(draw_picture(candidate))
        return pictures
