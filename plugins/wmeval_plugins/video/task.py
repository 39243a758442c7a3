"""The task that scores generated videos against real ones. docs/video.md lists the fields of its batches.

A sample is a video name from either set. The generated video is scored in the part `""`. The real one is scored by
the same metrics in the part `reference`, where the field `generated_frames` contains it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from attrs.validators import and_, deep_iterable, ge, le, optional

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import GENERATED, PAIRED, REFERENCE, BatchBuilder, has_paired_metric
from wmeval_plugins.video.comparison_keys import build_comparison_keys
from wmeval_plugins.video.dataset import VideoEpisode, Videos
from wmeval_plugins.video.export import ExportEntry, write_export
from wmeval_plugins.video.input_warnings import count_length_notes, list_input_notes, list_rate_notes
from wmeval_plugins.video.layout_checks import find_pairing_errors, list_pairs
from wmeval_plugins.video.listing import list_video_sets
from wmeval_plugins.video.pairing import align_pair
from wmeval_plugins.video.sources import (
    GeneratedVideos,
    build_conditions,
    count_generated_frames,
    generate_continuation,
    select_context,
)
from wmeval_plugins.video.streaming import Side
from wmeval_plugins.video.video_slices import VideoSlice, get_readable_videos, get_videos
from wmeval_sdk import media
from wmeval_sdk.geometry import select_conditions
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange, Video, prefetch
from wmeval_sdk.synthetic import Camera, Drive

_SIZE_VALIDATOR: Any = deep_iterable([ge(1), le(8192)])
_FPS_VALIDATOR: Any = and_(ge(0.01), le(10_000.0))


def _validate_crop(task: object, field: object, crop: tuple[int, int, int, int] | None) -> None:
    if crop is not None and (min(crop[:2]) < 0 or min(crop[2:]) < 1):
        raise ValueError(f"generated_crop must be TOP,LEFT,HEIGHT,WIDTH with a positive size, got {crop}")


@attrs.frozen(kw_only=True)
class VideoGeneration(wm.Task):
    """Scores saved videos, or a pixel model's continuation of each real one."""

    context_frames: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """Leading frames to drop from the real videos, and to pass to a model. By default, those that the model reads."""
    generated_context_frames: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """Leading frames to drop from the saved generated videos. By default, `context_frames`."""
    frames: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The maximum number of frames to score after the context. A model is rolled out to it, beyond `max_steps`."""
    size: tuple[int, int] | None = attrs.field(default=None, validator=optional(_SIZE_VALIDATOR))
    """(H, W) in pixels, to which both sides are resized before scoring."""
    generated_crop: tuple[int, int, int, int] | None = attrs.field(default=None, validator=_validate_crop)
    """(top, left, height, width) The prediction within a saved side-by-side or bordered frame."""
    generated_fps: float | None = attrs.field(default=None, validator=optional(_FPS_VALIDATOR))
    """The frame rate of the saved generated videos, overriding the one that they state."""
    value_range: ValueRange | None = None
    """The value range of generated arrays. By default, 0..255 for integers and 0..1 for floats."""
    axes: Axes | None = None
    """The axis order of generated arrays, such as `THWC`. By default, inferred from the shape."""

    version = 2
    accepts = (wm.PixelAdapter, GeneratedVideos)
    reads_ahead = True
    # The comparison keys contain the effective context, so a model's default compares with an explicit option.
    model_options = (
        "context_frames", "generated_context_frames", "generated_crop", "generated_fps", "value_range", "axes",
    )  # fmt: skip
    fields = (
        GENERATED, REFERENCE, PAIRED, "frame_size", "frame_count", "fps", "context_frames", "generated_context_frames",
    )  # fmt: skip

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        return GeneratedVideos(source=predictions, layout=ArrayLayout(self.value_range, self.axes, "task"))

    def _get_context_count(self, model: wm.ModelAdapter) -> int:
        if not isinstance(model, wm.PixelAdapter):
            return self.context_frames or 0
        constraints = model.constraints
        if constraints.spacing not in (None, 1):
            raise wm.UserError(
                f"{model.name} steps {constraints.spacing} frames at a time, and this task compares every frame. "
                "Subsample the real videos to the model's rate, and set its spacing to 1."
            )
        if self.context_frames is None:
            return constraints.context or (0 if model.privileged else constraints.context_multiple)
        if self.context_frames < (constraints.context or 0):
            raise wm.UserError(
                f"{model.name} reads {constraints.context} frames, but context_frames is {self.context_frames}. "
                f"Use {wm.format_setting('task.context_frames', constraints.context)}."
            )
        return self.context_frames

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {
            "context_frames": self._get_context_count(model),
            "frames": self.frames,
            "size": self.size and list(self.size),
        }

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 4, 4

    def _get_generated_context_count(self, model: wm.ModelAdapter) -> int:
        is_stated = self.generated_context_frames is not None and isinstance(model, GeneratedVideos)
        return (self.generated_context_frames or 0) if is_stated else self._get_context_count(model)

    def _build_sample(
        self, model: wm.ModelAdapter, name: str, episode: VideoEpisode, generated_video: Video | None
    ) -> wm.Sample:
        """Slice the videos of one name to the scored frames, and align them if there are two."""
        real = (
            None
            if episode.video is None
            else VideoSlice(episode.video, self._get_context_count(model), self.frames, self.size)
        )
        generated = None
        if generated_video is not None:
            start = self._get_generated_context_count(model)
            generated = VideoSlice(generated_video, start, self.frames, self.size, self.generated_crop)
            with contextlib.suppress(wm.UserError):  # `validate_input` reports an unreadable video
                if self.generated_fps:
                    video = media.expand_still_gif(generated_video, self.generated_fps)
                    video = media.ResampledVideo(video, range(len(video)), self.generated_fps)
                    generated = attrs.evolve(generated, video=video)
                if real is not None:
                    real, generated = align_pair(real, generated, is_rate_confirmed=self.generated_fps is not None)
        sample = wm.Sample(name, attrs.evolve(episode, video=real), generated)
        return attrs.evolve(sample, cost=sum(map(len, get_readable_videos(sample).values())))

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Note]:
        sides = list_video_sets(dataset, model)
        if sides.is_image_set and (self._get_context_count(model) or self._get_generated_context_count(model)):
            raise wm.UserError(
                "The input is a set of unrelated images, which has no context frames. If the images are the frames "
                f"of a video, use {wm.format_setting('dataset.image_set', False)}."
            )
        real, generated = sides.real.videos, media.expand_merged_gifs(sides.generated.videos)
        arguments = ((name, sides.build_episode(name), generated.get(name)) for name in real | generated)
        samples = list(prefetch(functools.partial(self._build_sample, model, *values) for values in arguments))
        videos = {sample.id: get_readable_videos(sample) for sample in samples}
        # Unreadable videos go first, so that a run fails early. Then generated ones, whose scores are listed first.
        yield from sorted(samples, key=lambda sample: (bool(videos[sample.id]), sample.locator is None))
        yield from list_input_notes(sides, videos)
        yield from list_rate_notes(videos)

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[wm.Sample]) -> None:
        with wm.ErrorCollector() as errors:
            unreadable_samples = [sample for sample in samples if not get_readable_videos(sample)]
            if len(unreadable_samples) > recipe.allow_failures * len(samples) + 1e-9:
                for video in (video for sample in unreadable_samples for video in get_videos(sample).values()):
                    with errors.catch():
                        _ = len(video), video.size
            if isinstance(model, wm.PixelAdapter):
                available = {}
                for sample in samples if model.constraints.conditions else ():
                    if real := get_readable_videos(sample).get("reference"):
                        with errors.catch():
                            conditions = build_conditions(model, sample, real, model.constraints.conditions)
                            available[sample.id] = dict.fromkeys(conditions)
                select_conditions(model, list(available), list(available.values()))
            elif has_paired_metric(recipe.metrics):
                is_confirmed = self.generated_context_frames is not None
                errors.messages += find_pairing_errors(list_pairs(samples), is_context_confirmed=is_confirmed)

    @override
    def export(self, samples: Sequence[wm.Sample], model: wm.ModelAdapter, out: Path) -> None:
        if not isinstance(model, wm.PixelAdapter):
            raise wm.UserError(f"{model.name} does not generate frames. Export for a pixel model, such as external.")

        def build_entry(sample: wm.Sample) -> ExportEntry:
            real = sample.episode.video
            context, step_count = select_context(model, real), count_generated_frames(model, real)
            conditions, outputs = build_conditions(model, sample, real, None), {"predictions": [sample.id]}
            return ExportEntry(sample.id, real.video, context, self.size, step_count, conditions, outputs)

        write_export((build_entry(sample) for sample in samples if len(sample.episode.video)), out)

    @override
    def get_comparison_keys(self, job: wm.Job) -> dict[str, str]:
        """Return the video counts, lengths and sizes, which bias the scores. Generated names may differ."""
        return {"context frames": str(self._get_context_count(job.model))} | build_comparison_keys(job)

    @override
    def prepare(self, job: wm.Job) -> wm.Runner:
        context_counts = {
            "context_frames": self._get_context_count(job.model),
            "generated_context_frames": self._get_generated_context_count(job.model),
        }
        builder = BatchBuilder(job.metrics, job.runtime, context_counts)
        length_notes = count_length_notes(
            {sample.id: get_readable_videos(sample) for sample in job.samples}, job.metrics
        )

        def generate_batches(sample: wm.Sample, videos: Mapping[Side, VideoSlice]) -> Iterator[wm.Batch | wm.Note]:
            # A generator, so that the model is not called until the sample is scored.
            yield from builder.start_batches(sample, generate_continuation(job, sample, videos["reference"]))

        start_batches = generate_batches if isinstance(job.model, wm.PixelAdapter) else builder.start_batches

        def start_sample(sample: wm.Sample) -> Iterator[wm.Batch | wm.Skip | wm.Note]:
            notes = [wm.Note(*note) for note in length_notes.get(sample.id, {}).items()]
            if not (videos := {side: video for side, video in get_videos(sample).items() if len(video)}):
                return iter([*notes, wm.Skip(sample.id, "no frame to score")])
            return itertools.chain(notes, start_batches(sample, videos))

        def run_samples(samples: Sequence[wm.Sample]) -> Iterator[wm.Batch | wm.Skip | wm.Note]:
            started = itertools.chain([start_sample(samples[0])], map(start_sample, samples[1:]), [iter(())])
            # Start decoding each sample before its predecessor is scored, so that a GPU does not wait for frames.
            return (item for current, _ in itertools.pairwise(started) for item in current)

        return run_samples

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterable[wm.Example]:
        drive = Drive(0, Camera((32, 48), focal=30))
        frames = np.stack([drive.view(frame).frame for frame in range(19)])
        real, generated = ({f"drive{i}": frames[i + offset : i + offset + 16] for i in range(3)} for offset in (0, 1))
        task = cls()
        yield wm.Example(Videos(root=real), task, task.read_predictions(generated), metrics=["psnr"])
