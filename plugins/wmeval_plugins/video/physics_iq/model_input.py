"""What a model receives: conditioning frames or the switch frame, and the prompt."""

import csv
from pathlib import Path
from typing import Literal

import numpy as np
lazy import torch

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.dataset import View
from wmeval_plugins.video.physics_iq.resampling import open_at_rate
from wmeval_sdk import geometry
from wmeval_sdk.media import ArrayVideo, ImageSequence, ResampledVideo, Video

type Conditioning = Literal["video", "image"]

CONDITIONING_DURATION = 3


def read_prompts(path: Path) -> dict[str, str]:
    """Read a descriptions file, and return each non-empty `description` by the id that starts its `scenario`."""
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeDecodeError) as error:
        raise wm.UserError(f"Cannot read the descriptions {path} as UTF-8 text: {error}.") from error
    for delimiter in ",;\t":
        rows = csv.reader(lines, delimiter=delimiter)
        headers = ([cell.strip().lower() for cell in row] for row in rows)
        if header := next((row for row in headers if {"scenario", "description"} <= set(row)), None):
            break
    else:
        raise wm.UserError(f"{path} must have the columns `scenario` and `description`, as the benchmark's file has.")
    prompts: dict[str, str] = {}
    for row in rows:
        if any(row[len(header) :]):
            raise wm.UserError(f"Line {rows.line_num} of {path} has more cells than the header. Quote its description.")
        cells = dict(zip(header, row, strict=False))
        view_id, prompt = cells.get("scenario", "").strip()[:4], cells.get("description", "").strip()
        if view_id and prompt and prompts.setdefault(view_id, prompt) != prompt:
            raise wm.UserError(f"{path} has two descriptions for the id {view_id}. Remove one.")
    return prompts


def open_context(view: View, fps: float, model: wm.PixelAdapter, conditioning: Conditioning) -> Video:
    """Return the frames that `model` reads, or raise `UserError` if the dataset lacks them."""
    constraints = model.constraints
    video: Video | None
    if conditioning == "image":
        video = None if view.switch_frame is None else ImageSequence([view.switch_frame])
        location = "switch-frames"
    else:
        video = open_at_rate(view.first_take.conditioning, fps, CONDITIONING_DURATION)
        location = f"split-videos/conditioning, at {fps:g} or 30 fps"
    if video is None:
        raise wm.UserError(f"The model's input for the view {view.id} is missing from {location}. Download it.")
    frame_count = constraints.context or len(video)
    frame_count -= frame_count % constraints.context_multiple
    if not 1 <= frame_count <= len(video):
        raise wm.UserError(
            f"{model.name} reads {frame_count or constraints.context_multiple} frames, and the conditioning "
            f"{conditioning} has {len(video)}. Reduce `context` in its constraints, or raise the frame rate with "
            f"{wm.format_setting('task.fps', 'FPS')} and {wm.format_setting('task.conditioning', 'video')}."
        )
    return ResampledVideo(video, range(len(video) - frame_count, len(video)), fps)


def generate_video(
    job: wm.Job[wm.PixelAdapter],
    view_id: str,
    context: Video,
    future: Video,
    *,
    prompt: str | None,
    size: geometry.Size | None,
) -> Video:
    """Continue `context` with the job's model.

    Args:
        job: The run.
        view_id: The sample's id.
        context: The frames that the model reads.
        future: Take 1, which sets the number of frames. Only a privileged model receives it.
        prompt: The view's description, if there is one.
        size: The (H, W) of the frames for a model that declares none. Defaults to the size of `context`.

    Returns:
        The frames at the model's own resolution, on which the masks depend, without padding.
    """
    constraints = job.model.constraints
    fit = geometry.Fit.of(size if size and not constraints.size else context.size, constraints)

    def fit_video(video: Video) -> torch.Tensor:
        # Fit while decoding: 3 s of the original frames take 2 GB.
        return torch.from_numpy(np.stack([fit.apply(decode()) for decode in video.decoders(range(len(video)))]))[None]

    generation = geometry.generate_pixels(
        job,
        [view_id],
        fit_video(context),
        len(future),
        future=fit_video(future) if job.model.privileged else None,
        conditions=[{} if prompt is None else {"prompt": prompt}],
        fit=fit,
    )
    return ArrayVideo(generation.restore_video(0, fit.content))
