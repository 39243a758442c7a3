"""The default surprise of a forecaster: the feature error of its forecast of the next sampled frame."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_geometry import FrameGeometry
from wmeval_plugins.forecasting.inference import ForecastingModel, ModelInput, select_forecast_function
from wmeval_plugins.forecasting.intuitive_physics.dataset import Settings
from wmeval_plugins.forecasting.intuitive_physics.scenes import Scene
from wmeval_plugins.forecasting.intuitive_physics.windows import Schedule, Window
from wmeval_plugins.forecasting.uploads import upload_arrays
from wmeval_sdk.geometry import Selection, as_floats, select_frames
from wmeval_sdk.media import Frame
from wmeval_sdk.storage import digest


class _PreparedFrame(NamedTuple):
    encoder_input: Frame
    model_input: Frame


def select_contexts(settings: Settings, model: ForecastingModel) -> dict[int, Selection]:
    """Return the frames that `model` reads and predicts, relative to the target, by the context length that it gets.

    Raises:
        UserError: If the model's constraints do not let it reach the next sampled frame.
    """
    step, constraints = settings.frame_step, model.constraints
    step_count, remainder = divmod(step, constraints.spacing or step)
    if remainder or step_count > (constraints.max_steps or step_count):
        raise wm.UserError(
            f"{model.name} cannot forecast {step} frames ahead with `spacing` {constraints.spacing} and `max_steps` "
            f"{constraints.max_steps}. Pass {wm.format_setting('task.frame_step', constraints.spacing)}."
        )
    selections = (select_frames(range(-length * step, 0, step), 0, constraints) for length in settings.context_lengths)
    return {len(selection.context): selection for selection in selections}


def build_forecast_schedule(settings: Settings, stride: int, model: ForecastingModel) -> Schedule:
    """Return the schedule whose windows end at a target. All context lengths have the same targets."""
    selections = select_contexts(settings, model)
    offsets = {0}.union(*(s.context + (s.future if model.privileged else ()) for s in selections.values()))
    return Schedule(
        offsets=tuple(sorted(offsets)),
        stride=stride,
        context_lengths=tuple(selections),
        crops_to_square=settings.crops_to_square,
    )


@attrs.define(eq=False, kw_only=True)
class ForecastScorer:
    """A `WindowScorer` that encodes each distinct frame once, and forecasts once from each distinct context."""

    job: wm.Job
    scene: Scene
    schedule: Schedule
    selections: Mapping[int, Selection]
    encoder: FeatureEncoder
    geometry: FrameGeometry
    _latents: dict[bytes, Tensor] = attrs.field(init=False, factory=dict)

    @property
    def _model_reads_frames(self) -> bool:
        return isinstance(self.job.model, wm.PixelAdapter) or self.job.model.constraints.joint

    def get_chunk_size(self) -> int:
        """Return a count of targets whose frames fill a batch of the encoder."""
        return self.encoder.get_batch_size(self.geometry.windows)

    def prepare_frame(self, frame: Frame) -> _PreparedFrame:
        """Fit `frame` to the encoder and to the model."""
        resized = self.geometry.windows.fit.apply(frame)
        return _PreparedFrame(resized, self.geometry.pixel_fit.apply(frame) if self.geometry.pixel_fit else resized)

    def _update_latents(self, keys: Sequence[bytes], frames: Mapping[bytes, _PreparedFrame]) -> None:
        """Encode those of `keys` that are new, and evict the frames that are in no current window."""
        self._latents = {key: latents for key, latents in self._latents.items() if key in frames}
        if missing := [key for key in dict.fromkeys(keys) if key not in self._latents]:
            inputs = upload_arrays([frames[key].encoder_input for key in missing], self.job.runtime.device)
            latents = self.encoder.compute_latents(as_floats(inputs), self.geometry.windows)
            self._latents.update(zip(missing, latents, strict=True))

    def _stack_clips(self, clips: Sequence[Sequence[bytes]], frames: Mapping[bytes, _PreparedFrame]) -> Tensor:
        """Return (B, T, ...) frames or latents, whichever the model reads."""
        if self._model_reads_frames:
            inputs = [frames[key].model_input for clip in clips for key in clip]
            return torch.unflatten(upload_arrays(inputs, self.job.runtime.device), 0, (len(clips), -1))
        return torch.stack([torch.stack([self._latents[key] for key in clip]) for clip in clips])

    def _forecast_features(
        self, requests: Sequence[Window], selection: Selection, frames: Mapping[bytes, _PreparedFrame]
    ) -> Tensor:
        """Return (B, windows, h, w, D). The keys of a request are its context, then a privileged model's future."""
        length, clips = len(selection.context), [request.frame_keys for request in requests]
        # An id, and so a seed, depends on the content and not on the video, which would reveal the label.
        ids = [f"{self.scene.id}/{index}/{digest(b''.join(keys).hex())[:8]}" for index, keys in requests]
        samples: list[Any] = [wm.Sample(forecast_id, self.scene) for forecast_id in ids]
        inputs = ModelInput(
            samples=samples,
            horizon=f"context-{length}",
            step_count=selection.steps,
            context=self._stack_clips([clip[:length] for clip in clips], frames),
            future=self._stack_clips([clip[length:] for clip in clips], frames) if self.job.model.privileged else None,
            geometry=self.geometry,
            latent_shape=(len(requests), *next(iter(self._latents.values())).shape),
            memos=[{} for _ in range(len(requests) * len(self.geometry.windows))],
        )
        return self.encoder.compute_features(select_forecast_function(self.job, self.encoder)(inputs)[0])

    def score_windows(
        self, windows: Sequence[Window], frames: Mapping[bytes, _PreparedFrame]
    ) -> list[dict[int, float]]:
        """Return the mean absolute feature error at each window's last frame, by context length."""
        model, target_keys = self.job.model, [window.frame_keys[-1] for window in windows]
        self._update_latents(target_keys if self._model_reads_frames else list(frames), frames)
        targets = self.encoder.compute_features(torch.stack([self._latents[key] for key in target_keys]))
        errors = targets.new_empty(len(windows), len(self.selections))
        batch_size = model.constraints.batch or self.job.runtime.batch_size(cpu=4, gpu=8)
        for column, selection in enumerate(self.selections.values()):
            offsets = selection.context + (selection.future if model.privileged else ())
            key_indices = [self.schedule.offsets.index(offset) for offset in offsets]
            rows_by_request = defaultdict(list)
            for row, (window_index, keys) in enumerate(windows):
                rows_by_request[Window(window_index, tuple(keys[index] for index in key_indices))].append(row)
            for requests in itertools.batched(rows_by_request, batch_size, strict=False):
                for request, predicted in zip(
                    requests, self._forecast_features(requests, selection, frames), strict=True
                ):
                    rows = rows_by_request[request]
                    errors[rows, column] = (predicted - targets[rows]).abs().flatten(1).mean(1)
        return [dict(zip(self.selections, row, strict=True)) for row in errors.tolist()]
