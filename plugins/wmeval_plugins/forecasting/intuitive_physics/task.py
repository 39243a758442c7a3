"""The task that computes surprise curves for pairs of possible and impossible videos."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder, provides_encoder
from wmeval_plugins.forecasting.frame_geometry import GeometryPolicy
from wmeval_plugins.forecasting.intuitive_physics.adapter_surprise import AdapterScorer, build_window_schedule
from wmeval_plugins.forecasting.intuitive_physics.dataset import Benchmark, PhysicsPairs, Settings
from wmeval_plugins.forecasting.intuitive_physics.forecast_surprise import (
    ForecastScorer,
    build_forecast_schedule,
    select_contexts,
)
from wmeval_plugins.forecasting.intuitive_physics.rendering import render_vanishing_pair
from wmeval_plugins.forecasting.intuitive_physics.scenes import PairSample, Scene
from wmeval_plugins.forecasting.intuitive_physics.windows import Schedule, WindowScorer, compute_curves
from wmeval_sdk.geometry import select_conditions

FORECAST = "forecast"
_FORECAST_RESOLUTION = 224
_MAX_SETTING = 4096
_IN_RANGE: Any = attrs.validators.optional([attrs.validators.ge(1), attrs.validators.le(_MAX_SETTING)])


def _find_benchmark(dataset: wm.Dataset) -> Benchmark | None:
    return match[0] if isinstance(dataset, PhysicsPairs) and (match := dataset.find_benchmark()) else None


@attrs.frozen(kw_only=True)
class Surprise(wm.Task):
    """Measure surprise along both videos of each pair. An option that is None has the benchmark's published value.

    The fields have one dict per pair, with a curve for each context length and for `minimum`. The name of the
    protocol is the part of the batch, and so prefixes every score key.
    """

    protocol: Literal["auto", "forecast"] = "auto"
    """`auto` uses the adapter's own surprise if it has one, and otherwise the feature error of its forecast."""
    frame_step: int | None = attrs.field(default=None, validator=_IN_RANGE)
    """The number of video frames between two sampled frames."""
    window: int | None = attrs.field(default=None, validator=_IN_RANGE)
    """The number of sampled frames in a window of an adapter's own surprise."""
    context_lengths: tuple[int, ...] | None = None
    """The number of context frames of each curve. A forecaster that declares its `context` has that one only."""
    stride: int | None = attrs.field(default=None, validator=_IN_RANGE)
    """The number of sampled frames between two windows: by default 2, and 1 for `forecast`."""
    crops_to_square: bool | None = None
    """Whether frames are cropped to their central square."""
    resolution: int | None = attrs.field(default=None, validator=_IN_RANGE)
    """The side of a frame in pixels, and for `forecast` its short side. By default the model's, or else 224."""
    encoder: Any = attrs.field(factory=lambda: wm.extractor("dinov2"), converter=wm.extractor)
    """The `wm.Encoder` for forecasters that provide none."""

    accepts = (wm.SurpriseAdapter, wm.PixelAdapter, wm.LatentAdapter)
    fields = ("possible_surprise", "impossible_surprise")
    model_options = ("protocol", "window", "context_lengths", "stride", "resolution", "encoder")

    def __attrs_post_init__(self) -> None:
        lengths = self.context_lengths
        if lengths is not None and not (lengths and min(lengths) >= 1 and max(lengths) <= _MAX_SETTING):
            name = wm.format_setting("task.context_lengths")
            raise wm.UserError(f"{name} must have one or more values from 1 to {_MAX_SETTING}, got {lengths}.")
        if not isinstance(self.encoder, wm.Encoder):
            raise wm.UserError(f"{wm.format_setting('task.encoder')} must be a wm.Encoder, got {self.encoder.name}.")

    def _select_protocol(self, model: wm.ModelAdapter) -> str:
        if self.protocol == "auto" and isinstance(model, wm.SurpriseAdapter) and model.surprise_protocol:
            if model.surprise_protocol == FORECAST or "/" in model.surprise_protocol:
                raise wm.UserError(f"`surprise_protocol` of {model.name} must not be '{FORECAST}' or contain '/'.")
            return model.surprise_protocol
        if not isinstance(model, wm.PixelAdapter | wm.LatentAdapter):
            raise wm.UserError(
                f"The protocol '{FORECAST}' needs a PixelAdapter or a LatentAdapter, and {model.name} is neither. "
                f"Pass {wm.format_setting('task.protocol', 'auto')}, with a `surprise_protocol` in the adapter."
            )
        return FORECAST

    def _resolve_settings(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Settings:
        benchmark = _find_benchmark(dataset)
        published = benchmark.model_settings.get(model.name, benchmark.settings) if benchmark else Settings()
        options = {name: getattr(self, name, None) for name in attrs.fields_dict(Settings)}
        settings = attrs.evolve(published, **{name: value for name, value in options.items() if value is not None})
        return attrs.evolve(settings, context_lengths=tuple(sorted(set(settings.context_lengths))))

    def _build_schedule(self, settings: Settings, model: Any) -> Schedule:
        if self._select_protocol(model) == FORECAST:
            return build_forecast_schedule(settings, self.stride or 1, model)
        return build_window_schedule(settings, self.stride or 2, model)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        settings, pair_count = self._resolve_settings(dataset, model), 0
        schedule = self._build_schedule(settings, model)
        span = schedule.offsets[-1] - schedule.offsets[0] + 1
        with wm.ErrorCollector() as errors:
            for scene in dataset.episodes():
                if not isinstance(scene, Scene):
                    raise wm.UserError(f"The dataset {dataset.name} has no pairs of videos. Use physics-pairs.")
                with errors.catch():
                    for pair in scene.list_pairs(settings.frame_step):
                        if isinstance(pair, wm.Skip):
                            yield pair
                            continue
                        pair_count += 1
                        window_counts = [len(schedule.list_anchors(video.indices)) for video in pair.videos]
                        if 0 in window_counts:
                            yield wm.Skip(pair.impossible.name, f"too short for a window of {span} video frames")
                            continue
                        yield wm.Sample(pair.impossible.name, scene, pair, cost=sum(window_counts))
                        if len(set(window_counts)) > 1:
                            yield wm.Note("pairs whose videos differ in length, and are each scored completely")
        if (benchmark := _find_benchmark(dataset)) and pair_count and pair_count != benchmark.pair_count:
            yield wm.Note(f"pairs in the data, where {benchmark.name} publishes {benchmark.pair_count}", pair_count)

    @override
    def validate_input(self, recipe: wm.Recipe, model: Any, samples: Sequence[wm.Sample]) -> None:
        scenes = {sample.episode.id: sample.episode for sample in samples}
        with wm.ErrorCollector() as errors:
            for scene in scenes.values():
                with errors.catch():
                    scene.validate()
            if self._select_protocol(model) == FORECAST:
                select_conditions(model, list(scenes), [scene.tags for scene in scenes.values()])

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 2, 8  # a pair takes seconds or minutes, and those of one scene share windows

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {"protocol": self._select_protocol(model)}

    @override
    def weights_for(self, model: wm.ModelAdapter) -> Iterable[wm.Weights]:
        uses_encoder = self._select_protocol(model) == FORECAST and not provides_encoder(model)
        return self.encoder.required_weights() if uses_encoder else ()

    def _prepare_adapter(self, job: wm.Job, schedule: Schedule) -> Callable[[Scene], WindowScorer]:
        resolution = self.resolution or job.model.surprise_resolution
        job.record_setup("window", len(schedule.offsets))
        job.record_setup("fit", f"stretch to {resolution}x{resolution}")
        scorer = AdapterScorer(model=job.model, schedule=schedule, resolution=resolution, runtime=job.runtime)
        return lambda scene: scorer

    def _prepare_forecast(self, job: wm.Job, schedule: Schedule, settings: Settings) -> Callable[[Scene], WindowScorer]:
        encoder, selections = (
            FeatureEncoder.load(job.model, self.encoder, job.runtime),
            select_contexts(settings, job.model),
        )
        policy = GeometryPolicy(
            constraints=job.model.constraints,
            generates_pixels=isinstance(job.model, wm.PixelAdapter),
            patch=encoder.patch,
            short_side=self.resolution or _FORECAST_RESOLUTION,
            overrides_resizable=self.resolution is not None,
        )
        job.record_setup("encoder", encoder.name)
        job.record_setup("fit", policy.format_fit().replace("the protocol's", f"short side {policy.short_side}"))

        def build_scorer(scene: Scene) -> ForecastScorer:
            height, width, _ = schedule.crop_frame(
                np.empty((*next(iter(scene.possible.values())).size, 0), np.uint8)
            ).shape
            geometry = policy.compute_geometry((height, width))
            return ForecastScorer(
                job=job, scene=scene, schedule=schedule, selections=selections, encoder=encoder, geometry=geometry
            )

        return build_scorer

    @override
    def prepare(self, job: wm.Job) -> wm.Runner:
        protocol, settings = self._select_protocol(job.model), self._resolve_settings(job.dataset, job.model)
        schedule = self._build_schedule(settings, job.model)
        if benchmark := _find_benchmark(job.dataset):
            job.record_setup("benchmark", benchmark.name)
        job.record_setup("protocol", protocol)
        job.record_setup("frame_step", settings.frame_step)
        job.record_setup("context_lengths", ", ".join(map(str, schedule.context_lengths)))
        if protocol == FORECAST:
            build_scorer = self._prepare_forecast(job, schedule, settings)
        else:
            build_scorer = self._prepare_adapter(job, schedule)

        def run(samples: Sequence[PairSample]) -> Iterator[wm.Batch]:
            for scene, group in itertools.groupby(samples, key=lambda sample: sample.episode):
                scene_samples = list(group)
                videos = [video for sample in scene_samples for video in sample.locator.videos]
                curves = compute_curves(videos, schedule, build_scorer(scene))
                fields = {"possible_surprise": curves[::2], "impossible_surprise": curves[1::2]}
                yield wm.Batch(scene_samples, fields, protocol)

        return run

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterator[wm.Example]:
        # The frame step is the other forecasting tasks' spacing, and the videos are longer than any model's context.
        dataset = PhysicsPairs(root={f"ball-{seed}": render_vanishing_pair(seed, 192, 64) for seed in range(2)})
        task = cls(frame_step=3, window=8, context_lengths=(4,), stride=30, resolution=64, encoder=PatchColour())
        yield wm.Example(dataset, task, wm.adapter("copy-last"))
