"""Calling a pixel or a latent model for one horizon of a batch of samples."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import ClipSample
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_geometry import FrameGeometry
from wmeval_sdk.geometry import Generation, as_floats, generate_pixels, select_conditions, validate_forecast

type ForecastingModel = wm.PixelAdapter | wm.LatentAdapter
type ForecastingJob = wm.Job[ForecastingModel, ClipSample]


def format_forecast_id(sample: wm.Sample, horizon: str) -> str:
    """Return the id of one forecast, as in `Past.ids` and in an export."""
    return f"{sample.id}/{horizon}"


@attrs.frozen(eq=False, kw_only=True)
class ModelInput:
    """The input for one horizon of B samples.

    Attributes:
        samples: The samples.
        horizon: The name of the horizon.
        step_count: The number of model steps from the last context frame to the target.
        context: uint8 frames (B, T, H, W, 3) for a pixel or a joint model, or else latents (B, T, windows, h, w, C).
        future: The true future in the same form, for a privileged model.
        conditions: For each sample, the conditions that its episode provides. By default, its tags.
        geometry: The geometry of the samples' frames.
        latent_shape: The expected (B, windows, h, w, C) of a forecast.
        memos: The cache of `Past.once` for each window of each sample.
    """

    samples: Sequence[ClipSample]
    horizon: str
    step_count: int
    context: Tensor
    future: Tensor | None
    conditions: Sequence[Mapping[str, Any]] = attrs.Factory(
        lambda self: [sample.episode.tags for sample in self.samples], takes_self=True
    )
    geometry: FrameGeometry
    latent_shape: tuple[int, ...]
    memos: Sequence[dict[Any, Tensor]]


type ForecastFunction = Callable[[ModelInput], tuple[Tensor, Generation | None]]
"""Returns the target's predicted latents (B, windows, h, w, C), and a pixel model's output."""


def select_forecast_function(job: wm.Job, encoder: FeatureEncoder) -> ForecastFunction:
    """Return the function that calls the model of `job`."""
    if isinstance(job.model, wm.PixelAdapter):
        return functools.partial(forecast_pixels, job, encoder)
    return functools.partial(forecast_latents, job)


def _build_past(job: wm.Job[wm.LatentAdapter], inputs: ModelInput) -> wm.Past:
    """Return a `Past` with one batch entry for each window of each sample."""
    windows, is_joint = inputs.geometry.windows, job.model.constraints.joint

    def split_windows(clips: Tensor) -> Tensor:
        if is_joint:
            clips = torch.unflatten(windows.extract_crops(as_floats(clips.flatten(0, 1))), 0, clips.shape[:2])
        return clips.transpose(1, 2).flatten(0, 1)

    samples = [sample for sample in inputs.samples for _ in range(len(windows))]
    ids = [format_forecast_id(sample, inputs.horizon) for sample in samples]
    conditions = [entry for entry in inputs.conditions for _ in range(len(windows))]
    tensors: dict[str, Any] = {"frames" if is_joint else "latents": split_windows(inputs.context)}
    tensors["future"] = None if inputs.future is None else split_windows(inputs.future)
    return wm.Past(
        ids=ids,
        seeds=[job.seed_of(f"{forecast_id}/{index % len(windows)}") for index, forecast_id in enumerate(ids)],
        conditions=select_conditions(job.model, ids, conditions, inputs.context.device),
        **tensors,
    ).attach_caches(inputs.memos)


def forecast_latents(job: wm.Job[wm.LatentAdapter], inputs: ModelInput) -> tuple[Tensor, None]:
    """Call a latent model in batches of its declared size, and validate its output."""
    model, past = job.model, _build_past(job, inputs)
    batch_size = model.constraints.batch or len(past.ids)
    outputs = []
    for start in range(0, len(past.ids), batch_size):
        batch = past.take(slice(start, start + batch_size))
        shape = (len(batch.ids), *inputs.latent_shape[2:])
        output = validate_forecast(model.name, model.forecast(batch, inputs.step_count), batch, shape, "(B, h, w, C)")
        outputs.append(output.clone())  # the model may reuse its output buffer
    return torch.cat(outputs).to(inputs.context.device).reshape(inputs.latent_shape), None


def forecast_pixels(
    job: wm.Job[wm.PixelAdapter], encoder: FeatureEncoder, inputs: ModelInput
) -> tuple[Tensor, Generation]:
    """Call a pixel model, and encode the generated target frame."""
    ids, windows = [format_forecast_id(sample, inputs.horizon) for sample in inputs.samples], inputs.geometry.windows
    generation = generate_pixels(
        job,
        ids,
        inputs.context,
        inputs.step_count,
        future=inputs.future,
        fit=inputs.geometry.pixel_fit,
        conditions=inputs.conditions,
        seed_names=[f"{forecast_id}/0" for forecast_id in ids],
    )
    return encoder.compute_latents(generation.restore_step(-1, windows.fit.size), windows), generation
