"""Scoring a latent model by the distance to the features of the real frames."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.video.prediction.clips import DecodedClip
from wmeval_plugins.video.prediction.futures import FutureRequest, batch_requests
from wmeval_plugins.video.prediction.metrics import FeatureError, FrameFeatures, compute_feature_errors
from wmeval_plugins.video.prediction.scoring import build_batches, stack_futures
from wmeval_plugins.video.streaming import stack_frames
from wmeval_sdk.arrays import copy_arrays
from wmeval_sdk.geometry import Fit, as_floats, roll_out, validate_forecast
from wmeval_sdk.media import Frame


def has_encoder(model: wm.LatentAdapter) -> bool:
    """Return whether `model` implements `encode`, and so does not use the encoder of `feature_error`."""
    return type(model).encode is not wm.LatentAdapter.encode


def find_latent_errors(model: wm.LatentAdapter, metrics: Sequence[wm.Metric], step_count: int) -> Iterator[str]:
    """Yield the reasons that `model` cannot be scored with `metrics` on `step_count` frames."""
    constraints = model.constraints
    if names := [metric.name for metric in metrics if not isinstance(metric, FeatureError)]:
        yield (
            f"{model.name} predicts features, so it has no frames for {wm.first_few(names, 10)}. "
            f"Use {wm.format_setting('metrics', ['feature_error'])}."
        )
    elif not has_encoder(model) and any(metric.needs != metrics[0].needs for metric in metrics):
        yield f"{model.name} predicts the features of one encoder. Give every feature_error the same `encoder`."
    if constraints.joint and step_count > (constraints.max_steps or step_count):
        yield (
            f"{model.name} reads frames and predicts features, so it cannot continue its own output. "
            f"Use {wm.format_setting('task.frames', constraints.max_steps)}."
        )


@attrs.frozen(eq=False)
class LatentScorer:
    """Calls the job's latent model for each step of each future."""

    job: wm.Job[wm.LatentAdapter]
    sample_count: int

    def _fit_frames(self, frames: Sequence[Frame]) -> Tensor:
        fit = Fit.of(frames[0].shape[:2], self.job.model.constraints)
        return as_floats(torch.from_numpy(np.stack([fit.apply(frame) for frame in frames])).to(self.job.runtime.device))

    @functools.cached_property
    def _default_features(self) -> FrameFeatures:
        return FrameFeatures(self.job.metrics[0].options()["encoder"])

    def _encode(self, frames: Sequence[Frame]) -> Tensor:
        model, runtime = self.job.model, self.job.runtime
        if not has_encoder(model):
            return torch.as_tensor(runtime.extractor(self._default_features)(stack_frames(frames)))
        latents = model.encode(self._fit_frames(frames))
        if not isinstance(latents, Tensor) or latents.ndim != 4 or len(latents) != len(frames):
            actual = tuple(latents.shape) if isinstance(latents, Tensor) else type(latents).__name__
            raise wm.UserError(
                f"`encode` of {model.name} must return (N, h, w, C) with N = {len(frames)}, got {actual}."
            )
        return latents.clone()  # the model may reuse its output buffer

    def _encode_distinct(
        self, frames: Iterable[Frame], previous: dict[int, tuple[Frame, Tensor]]
    ) -> dict[int, tuple[Frame, Tensor]]:
        """Return each frame and its latents by its `id`. Overlapping clips share frames, which are encoded once."""
        distinct = {id(frame): frame for frame in frames}
        encoded = {key: previous[key] for key in distinct if key in previous}
        batch_size = min(self.job.runtime.batch_size(cpu=8, gpu=32), self.job.model.constraints.batch or len(distinct))
        for batch in itertools.batched(
            (f for key, f in distinct.items() if key not in previous), batch_size, strict=False
        ):
            encoded |= {id(frame): (frame, latents) for frame, latents in zip(batch, self._encode(batch), strict=True)}
        return encoded

    def _predict_steps(self, latent_shape: Sequence[int], past: wm.Past, step_count: int) -> Tensor:
        model, outputs = self.job.model, []
        for steps in range(1, step_count + 1):
            conditions = dict(past.conditions)
            if isinstance(actions := conditions.get("actions"), Tensor):
                conditions["actions"] = actions[:, :steps]
            elif actions is not None:
                conditions["actions"] = [entry if entry is None else entry[:steps] for entry in actions]
            future = None if past.future is None else past.future[:, :steps]
            inputs: dict[str, Any] = {
                "frames": past.frames,
                "latents": past.latents,
                "conditions": conditions,
                "future": future,
            }
            output = model.forecast(attrs.evolve(past, **copy_arrays(inputs)), steps)
            shape = (len(past.ids), *latent_shape)
            outputs.append(validate_forecast(model.name, output, past, shape, "(B, h, w, C)").clone())
        return torch.stack(outputs, 1).to(self.job.runtime.device)

    def _compute_errors(self, clips: Iterable[DecodedClip]) -> Iterator[tuple[DecodedClip, Tensor]]:
        """Yield the errors (T, 3) of each future."""
        model = self.job.model
        is_joint = model.constraints.joint
        encoded: dict[int, tuple[Frame, Tensor]] = {}

        def stack_input(requests: list[FutureRequest], *, is_context: bool, is_latent: bool) -> Tensor:
            videos = [request.clip.context if is_context else request.clip.future for request in requests]
            if is_latent:
                return torch.stack([torch.stack([encoded[id(frame)][1] for frame in video]) for video in videos])
            return torch.stack(list(map(self._fit_frames, videos)))

        for requests in batch_requests(self.job, clips, self.sample_count):
            frames = (f for r in requests for f in (*(() if is_joint else r.clip.context), *r.clip.future))
            encoded = self._encode_distinct(frames, encoded)
            real = stack_input(requests, is_context=False, is_latent=True)
            predicted = roll_out(
                self.job,
                [request.id for request in requests],
                stack_input(requests, is_context=True, is_latent=not is_joint),
                real.shape[1],
                functools.partial(self._predict_steps, real.shape[2:]),
                future=stack_input(requests, is_context=False, is_latent=not is_joint) if model.privileged else None,
                conditions=[request.conditions for request in requests],
                is_latent=not is_joint,
            )
            for request, *pair in zip(requests, predicted, real, strict=True):
                features = [model.features(latents).clone() if has_encoder(model) else latents for latents in pair]
                yield request.clip, compute_feature_errors(*features).cpu()

    def score(self, clips: Iterable[DecodedClip]) -> Iterator[wm.Batch]:
        """Yield the batches of each of `clips`."""
        for clip, futures in itertools.groupby(self._compute_errors(clips), key=lambda pair: pair[0]):
            errors = stack_futures([future_errors for _, future_errors in futures])
            fields = {metric.needs[0]: errors for metric in self.job.metrics}
            yield from build_batches(clip.sample, fields, self.sample_count)
