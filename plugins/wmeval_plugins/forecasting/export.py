"""Writing the context frames of a run, for a model that runs elsewhere."""

import functools
import io
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import ClipSample
from wmeval_plugins.forecasting.conditions import CONDITION_SOURCES, read_conditions
from wmeval_plugins.forecasting.inference import format_forecast_id
from wmeval_plugins.forecasting.timeline import Timeline
from wmeval_sdk.geometry import Fit, Selection
from wmeval_sdk.media import prefetch
from wmeval_sdk.storage import write_atomic

FORMAT = 1
MANIFEST = "manifest.json"


def export_contexts(
    samples: Sequence[ClipSample],
    horizons: Mapping[str, Selection],
    timeline: Timeline,
    constraints: wm.Constraints,
    output_directory: Path,
) -> None:
    """Write the context of each horizon of each sample as PNG files, its conditions, and then the manifest.

    Args:
        samples: The samples of the run.
        horizons: The window indices of the model's context, by horizon.
        timeline: The mapping from window indices to frames.
        constraints: The model's constraints, which the frames are fitted to.
        output_directory: The export's directory.
    """
    omission_reasons: dict[str, str] = {}

    def write_conditions(sample: ClipSample, horizon: str) -> dict[str, Any]:
        conditions = {}
        for name in CONDITION_SOURCES:
            try:
                conditions[name] = read_conditions(sample, horizons[horizon], timeline, [name]).get(name)
            except wm.UserError as error:
                if name in constraints.conditions:
                    raise
                omission_reasons.setdefault(name, str(error))
        entry: dict[str, Any] = {
            "conditions": {name: text for name, text in conditions.items() if isinstance(text, str)}
        }
        if arrays := {name: values for name, values in conditions.items() if isinstance(values, np.ndarray)}:
            entry["arrays"], buffer = f"conditions/{format_forecast_id(sample, horizon)}.npz", io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            write_atomic(output_directory / entry["arrays"], buffer.getvalue())
        return entry

    def write_context(sample: ClipSample, horizon: str) -> dict[str, Any]:
        clip, selection, forecast_id = sample.episode, horizons[horizon], format_forecast_id(sample, horizon)
        if ".." in Path(forecast_id).parts or Path(forecast_id).is_absolute():
            raise wm.UserError(f"The sample {sample.id} would be written outside {output_directory}. Rename its video.")
        fit = Fit.of(clip.size, constraints)
        files, video_frames = [], timeline.locate_frames(clip, sample.locator, selection.context)
        for index, decode in enumerate(clip.video.decoders(video_frames)):
            buffer = io.BytesIO()
            Image.fromarray(fit.apply(decode())).save(buffer, "PNG", compress_level=1)
            files.append(f"context/{forecast_id}/{index:03}.png")
            write_atomic(output_directory / files[-1], buffer.getvalue())
        return {
            "id": forecast_id,
            "context": files,
            "steps": selection.steps,
            "prediction": f"predictions/{forecast_id}",
            "size": fit.size,
            "pad": fit.pad,
            "frames": selection.context,
            "video_frames": video_frames,
            **write_conditions(sample, horizon),
        }

    writers = (functools.partial(write_context, sample, horizon) for sample in samples for horizon in horizons)
    manifest = {
        "format": FORMAT,
        "instructions": "For each forecast, save at least `steps` generated frames at `prediction`: as a directory of "
        "images, or with the suffix of a video or an array. If the model also returns its context, set "
        "`skip_frames` to the number of frames before the first generated one.",
        "skip_frames": None,
        "constraints": attrs.asdict(constraints),
        "forecasts": list(prefetch(writers)),
    }
    for name, reason in omission_reasons.items():
        logging.getLogger("wmeval").warning("Some forecasts are exported without '%s'. %s", name, reason)
    (output_directory / "predictions").mkdir(exist_ok=True)
    write_atomic(output_directory / MANIFEST, json.dumps(manifest, indent=1).encode())
