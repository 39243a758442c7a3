"""The Physics-IQ protocol. A sample is one view of a scenario."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
from attrs.validators import deep_iterable, ge, le, optional

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.dataset import SOURCE_FPS, VIEW_COUNT, PhysicsIqDataset, Scenario, View
from wmeval_plugins.video.physics_iq.masks import MaskCodec
from wmeval_plugins.video.physics_iq.measurement import DURATION, GroundTruth, measure_view
from wmeval_plugins.video.physics_iq.metrics import FROZEN, GENERATED, SECOND_TAKE
from wmeval_plugins.video.physics_iq.model_input import (
    CONDITIONING_DURATION,
    Conditioning,
    generate_video,
    open_context,
    read_prompts,
)
from wmeval_plugins.video.physics_iq.resampling import open_at_rate
from wmeval_plugins.video.physics_iq.submission import (
    Submission,
    count_scored_frames,
    find_frame_rate,
    validate_lengths,
)
from wmeval_plugins.video.physics_iq.synthetic import write_example
from wmeval_sdk import geometry
from wmeval_sdk.media import ArrayLayout, Axes, ResampledVideo, ValueRange, Video, VideoFile

_SIZE_VALIDATOR: Any = deep_iterable([ge(2), le(8192)])


@attrs.frozen
class ViewLocator:
    """A view at the scored frame rate, with its saved video unless a model generates it."""

    view: View
    fps: float
    generated: Video | None


type ViewSample = wm.Sample[ViewLocator, Scenario]


@attrs.frozen(kw_only=True)
class PhysicsIqTask(wm.Task):
    """Compares 5 s of saved or generated video with two real takes of each view."""

    fps: float | None = None
    """The frame rate. By default, the one that saved videos state, or for a model the dataset's only rate."""
    start_frame: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """The index of the first predicted frame in saved videos that are longer than 5 s."""
    descriptions: Path | None = None
    """The benchmark's descriptions CSV, for a model that takes a prompt."""
    conditioning: Conditioning | None = None
    """Whether a model reads the conditioning video or the switch frame. By default, `image` if its context is 1."""
    size: tuple[int, int] | None = attrs.field(default=None, validator=optional(_SIZE_VALIDATOR))
    """(H, W) in pixels of the frames for a model that declares no size. By default, the dataset's."""
    generated_mask_codec: MaskCodec = "mp4v"
    """The round trip of the generated masks. `lossless` departs from upstream."""
    real_mask_codec: MaskCodec = "mp4v"
    """`mp4v` reads the dataset's masks, and computes missing ones. `lossless` recomputes all, unlike upstream."""
    value_range: ValueRange | None = None
    """The value range of generated arrays. By default, 0..255 for integers and 0..1 for floats."""
    axes: Axes | None = None
    """The axis order of generated arrays, such as `THWC`. By default, inferred from the shape."""

    accepts = (wm.PixelAdapter, Submission)
    fields = (GENERATED, SECOND_TAKE, FROZEN)
    model_options = ("fps", "start_frame", "descriptions", "conditioning", "size", "value_range", "axes")
    protocol_setup = ("frame rate",)

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        return Submission(source=predictions, layout=ArrayLayout(self.value_range, self.axes, "task"))

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 1, 1

    def _get_conditioning(self, model: wm.PixelAdapter) -> Conditioning:
        return self.conditioning or ("image" if model.constraints.context == 1 else "video")

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        conditioning = self._get_conditioning(model) if isinstance(model, wm.PixelAdapter) else None
        return {"conditioning": conditioning, "fps": self.fps, "frames": self.fps and count_scored_frames(self.fps)}

    def _select_frame_rate(self, views: Sequence[View], generated: Mapping[str, Video]) -> float:
        if self.fps is not None:
            return self.fps
        if generated:
            return find_frame_rate(generated)
        rates = sorted({fps for view in views for take in (view.first_take, view.second_take) for fps in take.testing})
        if len(rates) > 1:
            raise wm.UserError(
                f"The dataset has videos at {', '.join(f'{fps:g}' for fps in rates)} fps. "
                f"Pass the model's frame rate with {wm.format_setting('task.fps', 'FPS')}."
            )
        return rates[0]

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ViewSample | wm.Skip | wm.Note]:
        scenarios = [episode for episode in dataset.episodes() if isinstance(episode, Scenario)]
        if not (views := [view for scenario in scenarios for view in scenario.views]):
            raise wm.UserError(f"The task {self.name} needs the dataset physics-iq, got {dataset.name}.")
        is_saved = isinstance(model, Submission)
        generated, unused_count = model.match_views(views) if isinstance(model, Submission) else ({}, 0)
        if is_saved and not generated:
            raise wm.UserError(f"No generated video has the id of a view: {wm.first_few(view.id for view in views)}.")
        yield wm.Note("generated videos of no view in the dataset, not scored", unused_count)
        fps = count_scored_frames(self._select_frame_rate(views, generated)) / DURATION
        for scenario in scenarios:
            scenario = attrs.evolve(scenario, views=tuple(view.select_rate(fps) for view in scenario.views))
            for view in scenario.views:
                if is_saved and view.id not in generated:
                    yield wm.Skip(view.id, "no generated video")
                else:
                    yield wm.Sample(view.id, scenario, ViewLocator(view, fps, generated.get(view.id)))

    def _open_ground_truth(self, locator: ViewLocator, *, with_frozen: bool) -> GroundTruth:
        view, fps = locator.view, locator.fps
        takes = view.first_take, view.second_take
        first, second = (open_at_rate(take.testing, fps, DURATION) for take in takes)
        if first is None or second is None:
            file_id = int(view.id) + VIEW_COUNT * (first is not None)
            raise wm.UserError(
                f"split-videos/testing has no video {file_id:04d} at {fps:g} or {SOURCE_FPS} fps. "
                f"Download both takes of the view {view.id}."
            )
        first_masks, second_masks = (
            VideoFile(take.masks[fps]) if take.masks and self.real_mask_codec == "mp4v" else None for take in takes
        )
        conditioning = open_at_rate(view.first_take.conditioning, fps, CONDITIONING_DURATION) if with_frozen else None
        return GroundTruth(
            takes=(first, second),
            masks=(first_masks, second_masks),
            conditioning=conditioning,
            fps=fps,
            codec=self.real_mask_codec,
        )

    def _read_prompts(self, model: wm.ModelAdapter) -> dict[str, str]:
        if not isinstance(model, wm.PixelAdapter) or "prompt" not in model.constraints.conditions:
            return {}
        if self.descriptions is None:  # even for an optional prompt, whose default would silently lower the score
            raise wm.UserError(
                f"{model.name} takes a prompt. Pass the benchmark's descriptions CSV with "
                f"{wm.format_setting('task.descriptions', 'PATH')}."
            )
        return read_prompts(self.descriptions)

    def _validate_model(self, model: wm.PixelAdapter, locators: Sequence[ViewLocator]) -> None:
        constraints, fps = model.constraints, locators[0].fps
        with wm.ErrorCollector() as errors:
            if constraints.spacing not in (None, 1):
                errors.add(
                    f"{model.name} steps {constraints.spacing} frames at a time, and this task compares every frame. "
                    f"Set its spacing to 1, and pass its frame rate with {wm.format_setting('task.fps', 'FPS')}."
                )
            for locator in locators:
                with errors.catch():
                    open_context(locator.view, fps, model, self._get_conditioning(model))
            ids, prompts = [locator.view.id for locator in locators], self._read_prompts(model)
            if "prompt" in constraints.conditions and (missing_ids := [id_ for id_ in ids if id_ not in prompts]):
                errors.add(f"{self.descriptions} has no description for {wm.first_few(missing_ids)}. Add them.")
            geometry.select_conditions(model, ids, [{"prompt": ""}] * len(ids))

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[ViewSample]) -> None:
        locators = [sample.locator for sample in samples]
        with wm.ErrorCollector() as errors:
            for locator in locators:
                with errors.catch():
                    self._open_ground_truth(locator, with_frozen=False)
                for path in locator.view.first_take.conditioning.values():
                    with errors.catch():
                        len(VideoFile(path))
                for take in (locator.view.first_take, locator.view.second_take):
                    for fps, path in (*take.testing.items(), *take.masks.items()):
                        with errors.catch():
                            if (actual := len(VideoFile(path))) != (expected := round(DURATION * fps)):
                                errors.add(f"{path} has {actual} frames, expected {expected}. Download it again.")
            if isinstance(model, wm.PixelAdapter):
                self._validate_model(model, locators)
            else:
                videos = {item.view.id: item.generated for item in locators if item.generated is not None}
                validate_lengths(videos, locators[0].fps, self.start_frame)

    @override
    def prepare(self, job: wm.Job[Any, ViewSample]) -> wm.Runner:
        job.record_setup("frame rate", f"{job.samples[0].locator.fps:g} fps")
        if isinstance(job.model, wm.PixelAdapter):
            job.record_setup("conditioning", self._get_conditioning(job.model))
        prompts = self._read_prompts(job.model)
        with_frozen = any(FROZEN in metric.needs for metric in job.metrics)

        def run_samples(samples: Sequence[ViewSample]) -> Iterator[wm.Batch | wm.Note]:
            for sample in samples:
                locator = sample.locator
                ground_truth = self._open_ground_truth(locator, with_frozen=with_frozen)
                first_take = ground_truth.takes[0]
                if locator.generated is None:
                    context = open_context(locator.view, locator.fps, job.model, self._get_conditioning(job.model))
                    prompt = prompts.get(sample.id)
                    video = generate_video(job, sample.id, context, first_take, prompt=prompt, size=self.size)
                else:
                    start = self.start_frame or 0
                    video = ResampledVideo(locator.generated, range(start, start + len(first_take)), locator.fps)
                measurement = measure_view(ground_truth, video, self.generated_mask_codec)
                if not all(isinstance(take, VideoFile) for take in ground_truth.takes):
                    yield wm.Note(f"views resampled from {SOURCE_FPS} fps, without upstream's lossy H.264 round trip")
                elif self.real_mask_codec == "mp4v" and any(masks is None for masks in ground_truth.masks):
                    yield wm.Note("views whose real masks are missing from video-masks/real, and were computed")
                names = {GENERATED: "generated", SECOND_TAKE: "second_take", FROZEN: "frozen"}
                fields = {field: [measurement.agreements.get(name)] for field, name in names.items()}
                yield wm.Batch([sample], fields, draw=functools.partial(_get_panels, measurement.panels))

        return run_samples

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterable[wm.Example]:
        dataset_directory, predictions_directory = write_example(directory)
        task = cls()
        yield wm.Example(PhysicsIqDataset(root=dataset_directory), task, task.read_predictions(predictions_directory))


def _get_panels(panels: wm.Picture, sample_index: int) -> wm.Picture:
    return panels
