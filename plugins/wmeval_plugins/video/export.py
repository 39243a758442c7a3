"""Writing the context frames and conditions of each forecast, for a model that runs elsewhere."""

import functools
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.geometry import Size, resize
from wmeval_sdk.media import Video, prefetch
from wmeval_sdk.storage import write_atomic

_FORMAT_VERSION = 1
_INSTRUCTIONS = (
    "For each forecast, save the `steps` frames that follow `context` under each name in `predictions`, in one "
    "directory: as a directory of images, or with the suffix of a video or an array."
)


@attrs.frozen(eq=False)
class ExportEntry:
    """The input of one forecast.

    Attributes:
        id: The sample's id.
        video: The real video.
        context: The indices of the frames that the model reads.
        size: The (H, W) to stretch them to, if any.
        step_count: The number of frames to predict.
        conditions: Arrays, which are written to one npz file, and strings, which are written to the manifest.
        outputs: By manifest key, the names to save the model's videos under.
    """

    id: str
    video: Video
    context: Sequence[int]
    size: Size | None
    step_count: int
    conditions: Mapping[str, Any]
    outputs: Mapping[str, Sequence[str]]


def _write_entry(entry: ExportEntry, output_directory: Path) -> dict[str, Any]:
    if ".." in Path(entry.id).parts or Path(entry.id).is_absolute():
        raise wm.UserError(f"The sample {entry.id} would be written outside {output_directory}. Rename its video.")
    files = [f"context/{entry.id}/{index:03}.png" for index in range(len(entry.context))]
    for file, decode in zip(files, entry.video.decoders(entry.context), strict=True):
        frame, buffer = decode(), io.BytesIO()
        Image.fromarray(resize(frame, entry.size or frame.shape[:2])).save(buffer, "PNG", compress_level=1)
        write_atomic(output_directory / file, buffer.getvalue())
    arrays: dict[str, Any] = {name: value for name, value in entry.conditions.items() if isinstance(value, np.ndarray)}
    description = {"id": entry.id, "context": files, "video_frames": list(entry.context), "steps": entry.step_count}
    if arrays:
        np.savez(buffer := io.BytesIO(), **arrays)
        write_atomic(output_directory / (file := f"conditions/{entry.id}.npz"), buffer.getvalue())
        description["arrays"] = file
    texts = {name: value for name, value in entry.conditions.items() if name not in arrays}
    return {**description, "conditions": texts, **entry.outputs}


def write_export(entries: Iterable[ExportEntry], output_directory: Path) -> None:
    """Write the files of `entries`, and then manifest.json."""
    forecasts = list(prefetch(functools.partial(_write_entry, entry, output_directory) for entry in entries))
    manifest = {"format": _FORMAT_VERSION, "instructions": _INSTRUCTIONS, "forecasts": forecasts}
    write_atomic(output_directory / "manifest.json", json.dumps(manifest, indent=1).encode())
