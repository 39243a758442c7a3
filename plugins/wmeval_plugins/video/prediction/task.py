"""The task that scores predicted clips against the recorded ones. docs/video-prediction.md lists its fields."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from attrs.validators import and_, deep_iterable, ge, le, optional

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import GENERATED, PAIRED, REFERENCE
from wmeval_plugins.video.export import ExportEntry, write_export
from wmeval_plugins.video.prediction import clips
from wmeval_plugins.video.prediction.clips import Clip, ClipSample
from wmeval_plugins.video.prediction.futures import generate_futures
from wmeval_plugins.video.prediction.latents import LatentScorer, find_latent_errors, has_encoder
from wmeval_plugins.video.prediction.metrics import COUNTERFACTUAL_PSNR, PIXEL_VARIANCE, SAMPLE_COUNT
from wmeval_plugins.video.prediction.saved import SavedFutures, list_future_names
from wmeval_plugins.video.prediction.scoring import ClipScorer, accepts_futures, reads_field
from wmeval_plugins.video.recordings import TorchDataset
from wmeval_sdk.geometry import select_conditions
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange
from wmeval_sdk.synthetic import Camera, Drive

_SIZE_VALIDATOR: Any = optional(deep_iterable([ge(1), le(8192)]))
_COUNT_VALIDATOR: Any = and_(ge(1), le(1000))


@attrs.frozen(kw_only=True)
class VideoPrediction(wm.Task):
    """Cuts episodes into clips, and scores the frames that a model predicts from each clip's context and actions."""

    context_frames: int = attrs.field(default=1, validator=ge(1))
    """The frames at the start of a clip that a model may read. They are never scored."""
    frames: int = attrs.field(default=16, validator=ge(1))
    """The number of predicted frames."""
    frame_stride: int = attrs.field(default=1, validator=ge(1))
    """The distance between the frames of a clip, in frames of the episode."""
    clip_stride: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The distance between the starts of clips, in frames of the episode. By default, clips do not overlap."""
    sample_count: int = attrs.field(default=1, validator=_COUNT_VALIDATOR)
    """The number of futures of each clip, each with another seed."""
    size: tuple[int, int] | None = attrs.field(default=None, validator=_SIZE_VALIDATOR)
    """(H, W) in pixels, to which the frames are stretched before a model reads them."""
    generated_context_frames: int | None = attrs.field(default=None, validator=optional(ge(0)))
    """Leading frames to drop from saved predictions. By default, they must contain exactly the predicted frames."""
    value_range: ValueRange | None = None
    """The value range of saved arrays. By default, 0..255 for integers and 0..1 for floats."""
    axes: Axes | None = None
    """The axis order of saved arrays, such as `THWC`. By default, inferred from the shape."""

    # An adapter with several capabilities, such as copy-last, takes the last one listed.
    accepts = (wm.LatentAdapter, wm.PixelAdapter, SavedFutures)
    model_options = ("generated_context_frames", "value_range", "axes")
    protocol_setup = ("encoder",)
    fields = (
        GENERATED, REFERENCE, PAIRED, COUNTERFACTUAL_PSNR, PIXEL_VARIANCE, SAMPLE_COUNT,
        "frame_size", "frame_count", "fps",
    )  # fmt: skip

    @property
    def _clip_length(self) -> int:
        """The number of episode frames from the first frame of a clip to its last."""
        return (self.context_frames + self.frames - 1) * self.frame_stride + 1

    def _count_context_frames(self, model: wm.ModelAdapter) -> int:
        """Return how many of the most recent context frames `model` reads."""
        if not isinstance(model, wm.PixelAdapter | wm.LatentAdapter):
            return self.context_frames
        constraints = model.constraints
        count = constraints.context or self.context_frames
        count = max(count - count % constraints.context_multiple, constraints.context_multiple)
        with wm.ErrorCollector() as errors:
            if count > self.context_frames:
                errors.add(
                    f"{model.name} reads {count} frames, but context_frames is {self.context_frames}. "
                    f"Use {wm.format_setting('task.context_frames', count)}."
                )
            if constraints.spacing not in (None, self.frame_stride):
                errors.add(
                    f"{model.name} steps {constraints.spacing} frames at a time, but frame_stride is "
                    f"{self.frame_stride}. Use {wm.format_setting('task.frame_stride', constraints.spacing)}."
                )
        return count

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        layout = ArrayLayout(self.value_range, self.axes, "task")
        return SavedFutures(source=predictions, layout=layout, options=self.options())

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        max_steps = model.constraints.max_steps if isinstance(model, wm.PixelAdapter | wm.LatentAdapter) else None
        return {
            "context_frames": self._count_context_frames(model),
            "frames": self.frames,
            "frame_stride": self.frame_stride,
            "clip_stride": self.clip_stride or self._clip_length,
            "rollout_chunks": -(-self.frames // (max_steps or self.frames)),
            "sample_count": self.sample_count,
        }

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return max(32 // self.sample_count, 1), max(128 // self.sample_count, 1)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Skip]:
        context_count, episodes = self._count_context_frames(model), clips.list_episodes(dataset)
        parts = clips.name_camera_parts(episodes)
        substitutes = clips.SubstituteSelector(episodes, self.frames * self.frame_stride)
        skip_reason = f"the episode is shorter than a clip of {self._clip_length} frames (see task.frames)"
        with wm.ErrorCollector() as errors:
            for episode in episodes:
                recording = episode.recording
                for camera, (name, video) in zip(recording.cameras, recording.videos.items(), strict=True):
                    with errors.catch():
                        if len(video) < self._clip_length:
                            yield wm.Skip(name, skip_reason)
                        for start in range(
                            0, len(video) - self._clip_length + 1, self.clip_stride or self._clip_length
                        ):
                            indices = range(start, start + self._clip_length, self.frame_stride)
                            context, future = indices[: self.context_frames], indices[self.context_frames :]
                            substitute = substitutes.select(recording, start)
                            clip = Clip(recording, camera, context[-context_count:], future, parts[camera], substitute)
                            yield wm.Sample(f"{name}/{start:06}", episode, clip)

    def _find_metric_errors(self, metrics: Sequence[wm.Metric], samples: Sequence[ClipSample]) -> Iterator[str]:
        for metric in metrics:
            if not accepts_futures(metric, self.sample_count):
                yield (
                    f"The metric {metric.name} reads one future for each clip, and sample_count is {self.sample_count}."
                    f" Use {wm.format_setting('task.sample_count', 1)}, or add '{SAMPLE_COUNT}' to its `needs` and "
                    "read a first axis of futures."
                )
        if reads_field(metrics, COUNTERFACTUAL_PSNR):
            episode_ids = dict.fromkeys(sample.episode.id for sample in samples if sample.locator.substitute is None)
            if episode_ids:
                yield (
                    f"delta_psnr needs the actions of {wm.first_few(episode_ids)} and of another episode with as many "
                    f"dimensions and over {self.frames * self.frame_stride} frames. Add them, or remove the metric."
                )

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[ClipSample]) -> None:
        with wm.ErrorCollector() as errors:
            errors.messages += self._find_metric_errors(recipe.metrics, samples)
            if isinstance(model, wm.LatentAdapter):
                metrics = [m for m in recipe.metrics if self.sample_count > 1 or PIXEL_VARIANCE not in m.needs]
                errors.messages += find_latent_errors(model, metrics, self.frames)
            if isinstance(model, SavedFutures):  # which videos it must contain depends on the metrics
                has_counterfactual = reads_field(recipe.metrics, COUNTERFACTUAL_PSNR)
                errors.messages += model.find_errors(samples, has_counterfactual=has_counterfactual)
            elif isinstance(model, wm.PixelAdapter | wm.LatentAdapter):
                episode_clips = {sample.episode.id: sample.locator for sample in samples}
                available = [dict.fromkeys(clip.build_conditions(None)) for clip in episode_clips.values()]
                select_conditions(model, list(episode_clips), available)

    @override
    def export(self, samples: Sequence[ClipSample], model: wm.ModelAdapter, out: Path) -> None:
        def build_entry(sample: ClipSample) -> ExportEntry:
            clip = sample.locator
            conditions, outputs = clip.build_conditions(None), {"predictions": list_names(sample.id)}
            if clip.substitute:
                conditions["counterfactual_actions"] = clip.build_conditions((), is_counterfactual=True)["actions"]
                outputs["counterfactual_predictions"] = list_names(sample.id, is_counterfactual=True)
            return ExportEntry(sample.id, clip.video, clip.context, self.size, self.frames, conditions, outputs)

        list_names = functools.partial(list_future_names, sample_count=self.sample_count)
        write_export(map(build_entry, samples), out)

    @override
    def prepare(self, job: wm.Job) -> wm.Runner:
        model, has_counterfactual = job.model, reads_field(job.metrics, COUNTERFACTUAL_PSNR)
        if isinstance(model, wm.LatentAdapter):
            if has_encoder(model):
                job.record_setup("encoder", model.encoder_name)
            latent_scorer = LatentScorer(job, self.sample_count)
            return lambda samples: latent_scorer.score(clips.decode_clips(samples, self.size))
        predict = (
            functools.partial(model.read_futures, model.index_videos(job.samples))
            if isinstance(model, SavedFutures)
            else functools.partial(generate_futures, job, sample_count=self.sample_count)
        )
        has_overlap = (self.clip_stride or self._clip_length) < self.frames * self.frame_stride
        scorer = ClipScorer(job, self.sample_count, has_overlap=has_overlap)
        return lambda samples: scorer.score(
            predict(clips.decode_clips(samples, self.size), has_counterfactual=has_counterfactual)
        )

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterable[wm.Example]:
        drives = (Drive(seed, Camera((32, 48), focal=30)) for seed in range(3))
        videos = [np.stack([drive.view(frame).frame for frame in range(6)]) for drive in drives]
        items = [{"frames": video, "actions": np.full((6, 2), index)} for index, video in enumerate(videos)]
        dataset, model = TorchDataset(dataset=items, frames_key="frames"), wm.adapter("copy-last").adapt_to(cls.accepts)
        # One context frame suits few models. The forecasting examples check the same capabilities.
        yield wm.Example(dataset, cls(frames=4), model, metrics=["psnr", "delta_psnr"], checks_adapters=False)
        yield wm.Example(
            dataset, cls(frames=4, sample_count=2), model, metrics=["psnr", "diversity"], checks_adapters=False
        )
