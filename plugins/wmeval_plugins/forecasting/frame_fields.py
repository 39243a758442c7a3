"""The fields with a pixel model's target frame, in the form that the metrics of video quality read."""

from collections.abc import Collection, Iterable
from typing import Any

import attrs
import torch

import wmeval_sdk as wm
from wmeval_plugins.forecasting.stream import ForecastBatch

GENERATED, REFERENCE, PAIRED = FRAME_FIELDS = ("generated_frames", "reference_frames", "paired_frames")


def list_needed_fields(metrics: Iterable[wm.Metric]) -> dict[str, str]:
    """Map each field that one of `metrics` needs, directly or through an extractor, to that metric's name."""
    return {need if isinstance(need, str) else need.field: metric.name for metric in metrics for need in metric.needs}


def add_frame_fields(batch: wm.Batch, forecasts: ForecastBatch, needed_fields: Collection[str]) -> wm.Batch:
    """Add those of `FRAME_FIELDS` that are needed. An entry is uint8 (1, 3, H, W) at the clip's size, or a pair."""
    if forecasts.generation is None or not any(field in needed_fields for field in FRAME_FIELDS):
        return batch
    sizes = [sample.episode.size for sample in forecasts.samples]
    restored = {size: (255 * forecasts.generation.restore_step(-1, size)).round().byte() for size in set(sizes)}
    generated = [restored[size][index, None] for index, size in enumerate(sizes)]
    fields: dict[Any, Any] = {GENERATED: generated}
    if REFERENCE in needed_fields or PAIRED in needed_fields:
        device = generated[0].device
        real = [torch.tensor(target.frame, device=device).movedim(-1, 0)[None] for target in forecasts.targets]
        fields |= {REFERENCE: real, PAIRED: list(zip(generated, real, strict=True))}
    return attrs.evolve(batch, fields={**batch.fields, **fields})
