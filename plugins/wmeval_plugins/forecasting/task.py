"""The base class of the forecasting tasks: windows, horizons, exports and saved frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, cast, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip
from wmeval_plugins.forecasting.conditions import validate_conditions
from wmeval_plugins.forecasting.export import export_contexts
from wmeval_plugins.forecasting.feature_cache import FeatureCache
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder, provides_encoder
from wmeval_plugins.forecasting.feature_store import read_size_limit
from wmeval_plugins.forecasting.frame_fields import (
    FRAME_FIELDS,
    GENERATED,
    PAIRED,
    REFERENCE,
    add_frame_fields,
    list_needed_fields,
)
from wmeval_plugins.forecasting.frame_geometry import GeometryPolicy
from wmeval_plugins.forecasting.inference import ForecastingJob, ForecastingModel, select_forecast_function
from wmeval_plugins.forecasting.recordings import list_clips
from wmeval_plugins.forecasting.saved_predictions import SavedForecasts
from wmeval_plugins.forecasting.stream import PRESENT, ForecastBatch, ForecastStream
from wmeval_plugins.forecasting.timeline import Timeline
from wmeval_plugins.forecasting.training import POSITIVE_OR_NONE
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Selection, Size, select_frames
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange

type Readout = Callable[[ForecastBatch], Iterable[wm.Batch | wm.Note]]
"""Converts predicted features to the fields that metrics read."""

_AT_LEAST_ONE: Any = attrs.validators.optional(attrs.validators.ge(1))


def _get_constraints(model: wm.ModelAdapter) -> wm.Constraints:
    return cast("ForecastingModel", model).constraints


def _build_encoder(source: Any) -> wm.Encoder:
    encoder = wm.extractor(source)
    if not isinstance(encoder, wm.Encoder):
        raise wm.UserError(
            f"{wm.format_setting('task.encoder')} must be a wm.Encoder, which returns a grid of features; "
            f"got the extractor {encoder.name}."
        )
    return encoder


@attrs.frozen(kw_only=True)
class ForecastingTask(wm.Task):
    """Predict the last frame of a window from evenly spaced frames before it."""

    window: int = attrs.field(default=20, validator=_AT_LEAST_ONE)
    """The number of frames in a sample. The last one is the target."""
    spacing: int = attrs.field(default=3, validator=_AT_LEAST_ONE)
    """The number of frames between two context frames, which is also the length of one step."""
    context: int = attrs.field(default=4, validator=_AT_LEAST_ONE)
    """The number of context frames."""
    horizons: Mapping[str, int] = attrs.field(factory=lambda: {"short": 1, "mid": 3})
    """The number of steps from the last context frame to the target, by the horizon's name."""
    frame_rate: float | None = attrs.field(default=15.0, validator=POSITIVE_OR_NONE)
    """The frames per second that `window` and `spacing` count. A video that states another rate is sampled by time,
    and a window with a missing frame is skipped. None counts each video's frames regardless of time."""
    short_side: int | None = attrs.field(default=448, validator=_AT_LEAST_ONE)
    """The short side, in pixels, that frames and their ground truth are resized to. None disables resizing."""
    encoder: wm.Encoder = attrs.field(factory=lambda: _build_encoder("dinov2"), converter=_build_encoder)
    """The encoder for models that provide none."""
    typical_size: tuple[int, int] = (480, 853)
    """The (H, W) for which `wmeval plan` shows the geometry. A run uses the size of each clip."""
    prediction_type: Literal["frames", "maps"] | None = None
    """The content of saved predictions. By default, those with one channel are label or depth maps."""
    axes: Axes | None = None
    """The axis order of frames that were saved as arrays, where it is ambiguous."""
    value_range: ValueRange | None = None
    """The value range of frames that were saved as arrays, where it is ambiguous."""

    version = 2
    accepts = (wm.PixelAdapter, wm.LatentAdapter)
    model_options: ClassVar[tuple[str, ...]] = (
        "encoder", "head", "training", "prediction_type", "axes", "value_range", "label_encoding", "depth_scale",
    )  # fmt: skip
    incidental = ("typical_size",)
    reads_ahead = True
    context_field: ClassVar[str]
    """The field with the readout of the last context frame."""

    def __attrs_post_init__(self) -> None:
        step_counts = self.horizons.values() if isinstance(self.horizons, Mapping) else [0]
        if not all(isinstance(count, int) and count > 0 for count in step_counts) or PRESENT in self.horizons:
            raise wm.UserError(
                f"{wm.format_setting('task.horizons')} must map names other than '{PRESENT}' to positive steps, "
                f"such as '{{short=1, mid=3}}'; got {self.horizons!r}."
            )
        max_offset = self.spacing * (self.context - 1 + max(step_counts, default=0))
        if max_offset >= self.window:
            raise wm.UserError(
                f"The first context frame is {max_offset} frames before the target, outside the window of "
                f"{self.window}. Pass {wm.format_setting('task.window', max_offset + 1)} or more."
            )

    @property
    def timeline(self) -> Timeline:
        """The mapping from the indices of a window to the frames of a clip."""
        return Timeline(self.window, self.spacing, self.frame_rate)

    def _list_context_indices(self, step_count: int) -> list[int]:
        last_index = self.window - 1 - self.spacing * step_count
        return [last_index - self.spacing * offset for offset in reversed(range(self.context))]

    def select_horizon_frames(self, model: wm.ModelAdapter) -> dict[str, Selection]:
        """Return the window indices that `model` reads and predicts, by horizon."""
        constraints = attrs.evolve(_get_constraints(model), spacing=_get_constraints(model).spacing or self.spacing)
        if isinstance(model, wm.PixelAdapter):  # it is rolled out on its own frames
            constraints = attrs.evolve(constraints, max_steps=None)
        return {
            horizon: select_frames(self._list_context_indices(step_count), self.window - 1, constraints)
            for horizon, step_count in self.horizons.items()
        }

    def build_geometry_policy(self, model: wm.ModelAdapter) -> GeometryPolicy:
        """Return how frames are resized and tiled for `model`."""
        constraints = _get_constraints(model)
        return GeometryPolicy(
            constraints=constraints,
            generates_pixels=isinstance(model, wm.PixelAdapter),
            patch=constraints.patch if provides_encoder(model) else self.encoder.patch,
            short_side=self.short_side,
        )

    def read_ground_truth(self, clip: Clip, index: int, frame_size: Size, label_size: Size) -> Array | None:
        """Read what a target is scored against. It runs in a decoding thread.

        Args:
            clip: The sample's clip.
            index: The index of the target frame.
            frame_size: The (H, W) of that frame.
            label_size: The (H, W) of the scored grid.

        Returns:
            The ground truth at `label_size`, or None if the task has none.
        """
        return None

    def build_readout(self, job: ForecastingJob, encoder: FeatureEncoder) -> Readout:
        """Return the function that converts the predicted features of `encoder` to batches."""
        raise NotImplementedError

    def list_unavailable_fields(self, model: wm.ModelAdapter) -> dict[str, str]:
        """Return the reason for each of `fields` that a run with `model` cannot yield."""
        reason = f"{model.name} predicts features, not frames"
        return {} if isinstance(model, wm.PixelAdapter) else dict.fromkeys(FRAME_FIELDS, reason)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        protocol_indices = [index for count in self.horizons.values() for index in self._list_context_indices(count)]
        selections = self.select_horizon_frames(model).values()
        model_indices = [index for selection in selections for index in selection.context + selection.future]
        with wm.ErrorCollector() as errors:
            for clip in list_clips(dataset):
                with errors.catch():
                    yield from self.timeline.list_samples(clip, protocol_indices, model_indices)

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[wm.Sample]) -> None:
        with wm.ErrorCollector() as errors:
            needed_fields = list_needed_fields(recipe.metrics)
            for field, reason in self.list_unavailable_fields(model).items():
                if field in needed_fields:
                    errors.add(f"The metric {needed_fields[field]} needs the field '{field}', and {reason}. Omit it.")
            if name := list_needed_fields(metric for metric in recipe.metrics if metric.across_parts).get(GENERATED):
                errors.add(f"The metric {name} compares sets of videos. Omit it, or use the recipe video-quality.")
            with errors.catch():
                read_size_limit()
            validate_conditions(
                cast("ForecastingModel", model), samples, self.select_horizon_frames(model), self.timeline
            )

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        # Generated frames are expensive and never reused. Latents are reused, so a video stays in one work unit.
        batch_size = _get_constraints(model).batch or 8
        return (batch_size, batch_size) if isinstance(model, wm.PixelAdapter) else (16, 256)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        geometry, target = self.build_geometry_policy(model).compute_geometry(self.typical_size), self.window - 1
        step_key = "generated_frame" if geometry.pixel_fit else "steps"
        horizons = {
            horizon: {"context": list(selection.context), "target": target, step_key: selection.steps}
            for horizon, selection in self.select_horizon_frames(model).items()
        }
        return {
            "window": self.window,
            "frame_rate": self.frame_rate,
            "horizons": {PRESENT: {"context": [target], "target": target, step_key: 0}} | horizons,
            "frame_size": list(self.typical_size),
            **geometry.describe(model.encoder_name if provides_encoder(model) else self.encoder.encoder_name),
        }

    @override
    def weights_for(self, model: wm.ModelAdapter) -> Iterable[wm.Weights]:
        return () if provides_encoder(model) else self.encoder.required_weights()

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        if self.prediction_type == "maps":
            raise wm.UserError(
                f"The task {self.name} scores frames. Omit {wm.format_setting('task.prediction_type', 'maps')}."
            )
        return SavedForecasts(predictions, ArrayLayout(self.value_range, self.axes, "task"))

    @override
    def export(self, samples: Sequence[wm.Sample], model: wm.ModelAdapter, out: Path) -> None:
        if not isinstance(model, wm.PixelAdapter):
            raise wm.UserError(f"{model.name} does not generate frames. Export for a pixel model, such as external.")
        export_contexts(samples, self.select_horizon_frames(model), self.timeline, model.constraints, out)

    @override
    def prepare(self, job: ForecastingJob) -> wm.Runner:
        horizons, geometry_policy = self.select_horizon_frames(job.model), self.build_geometry_policy(job.model)
        if isinstance(job.model, SavedForecasts):
            job.model.index_videos(self, job.samples)  # only rank 0 has validated them
        encoder = FeatureEncoder.load(job.model, self.encoder, job.runtime)
        job.record_setup("encoder", encoder.name)
        job.record_setup("fit", geometry_policy.format_fit())
        job.record_setup("frames", "; ".join(f"{name} {list(frames.context)}" for name, frames in horizons.items()))
        if rates := sorted({sample.episode.video.fps or 0 for sample in job.samples} - {0}):
            job.record_setup("stated_fps", wm.first_few(dict.fromkeys(f"{rate:.4g}" for rate in rates)))
        readout = self.build_readout(job, encoder)
        needed_fields = list_needed_fields(job.metrics)
        probe_size = geometry_policy.compute_geometry(job.samples[0].episode.size).windows.window
        stream = ForecastStream(
            job=job,
            encoder=encoder,
            feature_cache=FeatureCache.open(job, encoder, probe_size),
            timeline=self.timeline,
            horizons=horizons,
            geometry_policy=geometry_policy,
            forecast=select_forecast_function(job, encoder),
            read_ground_truth=self.read_ground_truth,
            needs_context=self.context_field in needed_fields,
            needs_target_frames=REFERENCE in needed_fields or PAIRED in needed_fields,
        )
        return lambda samples: (
            add_frame_fields(item, forecasts, needed_fields) if isinstance(item, wm.Batch) else item
            for forecasts in stream(samples)
            for item in readout(forecasts)
        )
