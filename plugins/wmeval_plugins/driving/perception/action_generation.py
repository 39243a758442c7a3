"""Generates a pixel model's video for a commanded path."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import infer_yaw, prepend_start, resample
from wmeval_plugins.driving.observations import derive_commands
from wmeval_plugins.driving.perception.action_dataset import CommandedClip, is_readable
from wmeval_plugins.driving.perception.action_videos import FrameSequence, count_path_steps
from wmeval_sdk.geometry import Selection, generate_pixels, resize, select_conditions, select_frames
from wmeval_sdk.media import ArrayVideo


def _build_conditions(clip: CommandedClip, fps: float) -> dict[str, Any]:
    """Return every condition that a clip provides to a model that generates at `fps`."""
    times = np.arange(1, count_path_steps(clip, fps) + 1) / fps
    path, path_times = prepend_start(clip.path, clip.times, np.zeros(3))
    return {
        "actions": resample(infer_yaw(path, path_times), path_times, times.clip(max=path_times[-1])),
        "command": derive_commands(path[None], np.zeros((1, 3)))[0],
        **({"prompt": clip.prompt} if clip.prompt else {}),
    }


def _select_model_frames(model: wm.PixelAdapter, clip: CommandedClip, context_count: int) -> tuple[Selection, float]:
    """Return the frames that the model reads and predicts, and their rate."""
    spacing = model.constraints.spacing or 1
    constraints, fps = attrs.evolve(model.constraints, spacing=spacing), clip.fps / spacing
    step_count = count_path_steps(clip, fps)
    if constraints.max_steps and step_count > constraints.max_steps:
        raise wm.UserError(
            f"The path of {clip.id} takes {step_count} frames, and {model.name} predicts {constraints.max_steps}. "
            f"Use {wm.format_setting('task.horizon', round(constraints.max_steps / fps, 6))}."
        )
    available = range(clip.start + 1 - max(context_count, constraints.context_multiple), clip.start + 1)
    return select_frames(available, clip.start + step_count * spacing, constraints), fps


def _select_real_frames(model: wm.PixelAdapter, clip: CommandedClip, selection: Selection) -> FrameSequence:
    indices = selection.context + (selection.future if model.privileged else ())
    if clip.video is None or indices[0] < 0 or indices[-1] >= len(clip.video):
        raise wm.UserError(
            f"{model.name} reads frames {indices[0]} to {indices[-1]} of the real video of {clip.id}, which has "
            f"{len(clip.video or ())}. Check the directory `videos`, and the column `start` of clips.csv."
        )
    return FrameSequence(clip.video, indices, clip.fps)


def validate_clips(model: wm.PixelAdapter, clips: Sequence[CommandedClip], context_count: int) -> None:
    """Raise one `UserError` for all of `clips` that lack a condition or a frame that `model` reads."""
    with wm.ErrorCollector() as errors:
        with errors.catch():
            conditions = [dict.fromkeys(_build_conditions(clip, clip.fps)) for clip in clips]
            select_conditions(model, [clip.id for clip in clips], conditions)
        for clip in clips:
            with errors.catch():
                selection, _ = _select_model_frames(model, clip, context_count)
                if clip.video is None or is_readable(clip.video):
                    _select_real_frames(model, clip, selection)


def generate_video(job: wm.Job, model: wm.PixelAdapter, clip: CommandedClip, context_count: int) -> FrameSequence:
    """Return the last context frame and the generated frames, at the model's size without letterbox padding."""
    selection, fps = _select_model_frames(model, clip, context_count)
    real_frames, input_count = list(_select_real_frames(model, clip, selection).decode()), len(selection.context)
    height, width = real_frames[0].shape[:2]
    if not clip.camera.matches_aspect_ratio((height, width)):
        raise wm.UserError(
            f"The real video is {height}x{width}, whose aspect ratio differs from its camera's. "
            "Correct the size in clips.csv."
        )
    conditions = [_build_conditions(clip, fps)]
    generation = generate_pixels(
        job,
        [clip.id],
        [real_frames[:input_count]],
        selection.steps,
        future=[real_frames[input_count:]],
        conditions=conditions,
    )
    size = generation.fit.content
    frames = [resize(real_frames[input_count - 1], size), *generation.restore_video(0, size)]
    return FrameSequence(ArrayVideo(frames), range(len(frames)), fps)
