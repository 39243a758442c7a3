"""Pixel generation: fitting the input, calling the model, validating its output and inverting the fit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

from wmeval_sdk.contracts.forecasters import Past, PixelAdapter
from wmeval_sdk.errors import UserError
from wmeval_sdk.geometry.conditions import advance_conditions, select_conditions
from wmeval_sdk.geometry.fit import Fit, Size
from wmeval_sdk.media.images import Frame

if TYPE_CHECKING:
    from wmeval_sdk.contracts.job import Job

type Clips = Sequence[Sequence[Frame]] | Tensor
"""For each sample its uint8 (H, W, 3) frames, or one uint8 tensor (B, T, H, W, 3) of frames that are already fitted."""

_MAX_OVERSHOOT = 0.5
"""The distance from [0, 1] beyond which a model's output is rejected as having another value range."""


def as_floats(frames: Tensor) -> Tensor:
    """Convert decoded frames to the layout and value range that models receive.

    Args:
        frames: uint8 (..., H, W, 3).

    Returns:
        float32 (..., 3, H, W) in [0, 1].
    """
    return frames.movedim(-1, -3).contiguous() / 255


def validate_forecast(model_name: str, output: Any, past: Past, shape: tuple[int, ...], axes: str) -> Tensor:
    """Validate the output of a model's `forecast`. Without this check, an argmax would turn NaN into a class.

    Args:
        model_name: The adapter's name, for error messages.
        output: The value that `forecast` returned.
        past: The input of that call.
        shape: The expected shape, whose first axis is the batch.
        axes: The names of its axes, such as `(B, h, w, C)`, for error messages.

    Returns:
        `output`, unchanged.

    Raises:
        UserError: If `output` is not a tensor of `shape`, or is not finite.
    """
    if not isinstance(output, Tensor) or output.shape != shape:
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"`forecast` of {model_name} must return a tensor of shape {axes} = {shape}, got {actual}.")
    if output.is_floating_point() and not (is_finite := output.isfinite().flatten(1).all(1)).all():
        sample_id = past.ids[int(is_finite.int().argmin())]
        raise UserError(f"The model {model_name} forecast NaN or infinity for {sample_id}.")
    return output


def _has_other_range(frames: Tensor, low: float, high: float) -> bool:
    """Return whether too many values lie outside [0, 1] to be overshoot, as in a bright video in [-1, 1]."""
    if low < -_MAX_OVERSHOOT or high > 1 + _MAX_OVERSHOOT:
        return True
    if low >= -0.05 and high <= 1.25:
        return False
    outlier_count = ((frames < -0.25) | (frames > 1.25)).count_nonzero()
    return bool(outlier_count > 0.01 * frames.numel() or (frames < -0.05).count_nonzero() > 0.1 * frames.numel())


def generate_frames(model: PixelAdapter, past: Past, steps: int) -> Tensor:
    """Call a pixel model on a prepared `Past`, and validate its output.

    Args:
        model: The loaded adapter.
        past: Its input, with `frames` already fitted.
        steps: The number of frames to generate.

    Returns:
        (B, steps, 3, H, W) float32 in [0, 1], on the device of `past.frames`. It is a copy of the model's output.

    Raises:
        UserError: If the output has another shape or value range, or is not finite.
    """
    shape = (len(past.ids), steps, 3, *past.frames.shape[-2:])
    output = validate_forecast(model.name, model.forecast(past, steps), past, shape, "(B, steps, 3, H, W)")
    # The division also copies, so the model may reuse its output buffer.
    frames = output.to(past.frames.device, torch.float32) / (255 if output.dtype == torch.uint8 else 1)
    low, high = torch.stack(frames.aminmax()).tolist()
    if _has_other_range(frames, low, high):
        raise UserError(
            f"The model {model.name} forecast values from {low:.3g} to {high:.3g} for {past.ids[0]}. "
            "Return uint8, or floats scaled and clamped to [0, 1]."
        )
    return frames.clamp_(0, 1)


@attrs.frozen(eq=False)
class Generation:
    """The result of `generate_pixels`. Its methods invert the fit one step at a time, which bounds memory.

    Attributes:
        fit: The fit that was applied to the model's input.
    """

    _frames: Tensor
    fit: Fit

    def restore_step(self, index: int, size: Size) -> Tensor:
        """Return the step `index` without padding at `size`, as float32 (B, 3, H, W) in [0, 1] on the run's device."""
        return self.fit.invert(self._frames[:, index], size)

    def restore_video(self, sample_index: int, size: Size) -> list[Frame]:
        """Return the frames of one sample without padding at `size`, each as a uint8 (H, W, 3) array."""
        frames = (self.fit.invert(frame[None], size)[0] for frame in self._frames[sample_index])
        return [(255 * frame).round().to(torch.uint8).movedim(0, -1).contiguous().cpu().numpy() for frame in frames]


def _fit_clips(clips: Clips, fit: Fit, device: torch.device) -> Tensor:
    if not isinstance(clips, Tensor):
        fitted = np.array([[fit.apply(frame) for frame in clip] for clip in clips], np.uint8)
        clips = torch.from_numpy(fitted.reshape(len(clips), len(clips[0]), *fit.size, 3))
    return as_floats(clips.to(device))


def format_future_id(forecast_id: str, index: int) -> str:
    """Return the id of the future `index` among several of one context. Each id gives a forecast another seed.

    The first future has `forecast_id` itself, so that it does not depend on how many are drawn.
    """
    return f"{forecast_id}/{index}" if index else forecast_id


def roll_out(
    job: Job,
    ids: Sequence[str],
    context: Tensor,
    step_count: int,
    predict: Callable[[Past, int], Tensor],
    *,
    future: Tensor | None = None,
    conditions: Sequence[Mapping[str, Any]] | None = None,
    seed_names: Sequence[str] | None = None,
    is_latent: bool = False,
) -> Tensor:
    """Predict `step_count` frames in calls of at most the model's `max_steps`, each of which continues the last.

    The context keeps its length, and advances over the model's own output. Each call has other seeds.

    Args:
        job: A job whose model is a `Forecaster`.
        ids: The id of each forecast.
        context: (B, T, ...) The frames or latents that the first call reads.
        step_count: The number of frames to predict.
        predict: Calls the model with a `Past` and a step count, and returns a copy of its output, (B, steps, ...).
        future: (B, step_count, ...) The ground truth, for a privileged model.
        conditions: For each sample, the conditions of the entire forecast; see `cut_conditions`.
        seed_names: The names that the seeds derive from. Defaults to `ids`.
        is_latent: Whether the context is passed as `Past.latents` instead of `Past.frames`.

    Returns:
        (B, step_count, ...) The concatenated outputs.
    """
    chunk_size, conditions = job.model.constraints.max_steps or step_count, conditions or [{}] * len(ids)
    states: list[dict[str, Any]] = [{} for _ in ids]
    outputs: list[Tensor] = []
    for offset in range(0, step_count, chunk_size):
        if outputs:
            context = torch.cat([context, outputs[-1]], 1)[:, chunk_size:]
        count = min(chunk_size, step_count - offset)
        # The model may edit its input, which the next call still needs.
        inputs: dict[str, Any] = {"latents" if is_latent else "frames": context.clone(), "states": states}
        inputs["future"] = None if future is None else future[:, offset : offset + count]
        advanced = conditions if count == step_count else [advance_conditions(c, offset, count) for c in conditions]
        past = Past(
            ids=list(ids),
            seeds=[job.seed_of(f"{name}/after {offset}" if offset else name) for name in seed_names or ids],
            conditions=select_conditions(job.model, ids, advanced, context.device),
            **inputs,
        )
        outputs.append(predict(past, count))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def generate_pixels(
    job: Job,
    ids: Sequence[str],
    context: Clips,
    step_count: int,
    *,
    future: Clips | None = None,
    conditions: Sequence[Mapping[str, Any]] | None = None,
    seed_names: Sequence[str] | None = None,
    fit: Fit | None = None,
) -> Generation:
    """Generate the frames that follow `context` with the job's pixel model.

    Args:
        job: A job whose model is a `PixelAdapter`.
        ids: The id of each forecast.
        context: The frames that the model reads.
        step_count: The number of frames to generate. More than the model's `max_steps` are rolled out; see `roll_out`.
        future: The ground-truth frames, which only a privileged model receives.
        conditions: For each sample, the conditions that the data provides; see `select_conditions`.
        seed_names: The names that the seeds derive from. Defaults to `ids`.
        fit: Defaults to the model's fit of the first context frame. Required if `context` is a tensor or has no frame.

    Returns:
        A copy of the model's output, with the inverse fit.

    Raises:
        UserError: If a required condition is missing, or the model's output is invalid.
    """
    model, device = job.model, job.runtime.device
    if not isinstance(model, PixelAdapter):
        raise TypeError(f"`job.model` must be a PixelAdapter, got {type(model).__name__}.")
    fit = fit or Fit.of((context[0][0].shape[0], context[0][0].shape[1]), model.constraints)
    frames = roll_out(
        job,
        ids,
        _fit_clips(context, fit, device),
        step_count,
        functools.partial(generate_frames, model),
        future=_fit_clips(future, fit, device) if model.privileged and future is not None else None,
        conditions=conditions,
        seed_names=seed_names,
    )
    return Generation(frames, fit)
