"""The base class of the tasks that have per-pixel ground truth, and predict it from features with a head."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting import heads
from wmeval_plugins.forecasting.clips import Clip, FrameReference, format_head_setting, require_clip_dataset
from wmeval_plugins.forecasting.crops import CropSampler
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_fields import FRAME_FIELDS
from wmeval_plugins.forecasting.frame_geometry import has_aspect_ratio
from wmeval_plugins.forecasting.head_cache import load_or_train_head
from wmeval_plugins.forecasting.inference import ForecastingJob
from wmeval_plugins.forecasting.saved_maps import MapCodec, MapReader, SavedMaps
from wmeval_plugins.forecasting.stream import PRESENT, ForecastBatch, make_thumbnail
from wmeval_plugins.forecasting.task import ForecastingTask
from wmeval_plugins.forecasting.training import Objective, Trainer, Training
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.geometry import Size, resize_labels
from wmeval_sdk.media import Frame
from wmeval_sdk.storage import digest


@attrs.frozen(kw_only=True)
class DenseForecastingTask(ForecastingTask):
    """A forecasting task with ground truth for each pixel."""

    head: Path | None = None
    """The file of a trained head. By default, the run finds a head in the cache or trains one."""
    training: Training = attrs.field(factory=Training)
    """The settings for training a head."""

    version = 3
    allows_half = True
    head_task: ClassVar[str]
    """The task's name in the metadata of a head file."""
    void_value: ClassVar[float]
    """The ground truth of a pixel that is not scored."""
    jitters_scale: ClassVar[bool] = False
    """Whether `training.augment` changes the scale of crops."""

    def read_native_ground_truth(self, clip: Clip, index: int) -> Array:
        """Return the (H, W) ground truth of the frame `index` of `clip`, at its stored size."""
        raise NotImplementedError

    def get_ground_truth_settings(self) -> object:
        """Return the options that change `read_native_ground_truth`, and therefore the head."""
        return None

    def get_classes(self, dataset: wm.Dataset) -> tuple[str, ...]:
        """Return the class names that a head predicts, or nothing for a head with one continuous output."""
        return ()

    def get_max_crop_size(self) -> Size:
        """Return the (H, W) of the largest crop that a head is trained on."""
        raise NotImplementedError

    def build_map_codec(self, dataset: wm.Dataset) -> MapCodec:
        """Return the decoder of saved label or depth maps."""
        raise NotImplementedError

    def _read_matching_ground_truth(self, clip: Clip, index: int, frame_size: Size) -> Array:
        ground_truth = self.read_native_ground_truth(clip, index)
        if not has_aspect_ratio(ground_truth.shape, frame_size):
            raise wm.UserError(
                f"Frame {index} of {clip.id} is {frame_size[0]}x{frame_size[1]}, and its labels are "
                f"{ground_truth.shape[0]}x{ground_truth.shape[1]}. Save both with the same aspect ratio."
            )
        return ground_truth

    @override
    def read_ground_truth(self, clip: Clip, index: int, frame_size: Size, label_size: Size) -> Array:
        return resize_labels(self._read_matching_ground_truth(clip, index, frame_size), label_size)

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        if self.prediction_type != "frames":
            maps = SavedMaps(predictions, accepts_rgb=self.prediction_type == "maps")
            if self.prediction_type == "maps" or maps.has_maps(self.horizons):
                return maps
        return super().read_predictions(predictions)

    @override
    def list_unavailable_fields(self, model: wm.ModelAdapter) -> dict[str, str]:
        if isinstance(model, SavedMaps):
            return dict.fromkeys((self.context_field, *FRAME_FIELDS), "saved maps are scored without frames or a head")
        return super().list_unavailable_fields(model)

    @override
    def weights_for(self, model: wm.ModelAdapter) -> Iterable[wm.Weights]:
        return () if isinstance(model, SavedMaps) else super().weights_for(model)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        unused_keys = ("model_input", "encoder") if isinstance(model, SavedMaps) else ()
        return {key: value for key, value in super().plan(model).items() if key not in unused_keys}

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[wm.Sample]) -> None:
        dataset, frames = recipe.dataset, [(sample.episode, sample.locator) for sample in samples]
        with wm.ErrorCollector() as errors:
            classes = self.get_classes(dataset)
            with errors.catch():
                if isinstance(model, SavedMaps):
                    MapReader(self, model, self.build_map_codec(dataset)).validate(samples)
                elif self.head:
                    heads.read_head(self.head, self._describe_head(classes), len(classes) or 1, torch.device("cpu"))
                else:
                    scored_clips = {clip for clip, _ in frames}
                    frames += (training_frames := _list_training_frames(dataset))
                    _check_disjoint(scored_clips, {clip for clip, _ in training_frames})
            with errors.catch():
                super().validate_input(recipe, model, samples)
            if classes:
                require_clip_dataset(dataset).validate_labels(frames)

    @override
    def prepare(self, job: ForecastingJob) -> wm.Runner:
        if not isinstance(job.model, SavedMaps):
            return super().prepare(job)
        job.record_setup("encoder", "none: maps are scored directly")
        reader = MapReader(self, job.model, self.build_map_codec(job.dataset))
        return functools.partial(reader.read_batches, job.runtime)

    def _describe_head(self, classes: tuple[str, ...]) -> dict[str, str]:
        return {"format": str(heads.FORMAT), "task": self.head_task, "classes": json.dumps(classes)}

    def _build_trainer(self, job: ForecastingJob, encoder: FeatureEncoder, objective: Objective) -> Trainer:
        frames = _list_training_frames(job.dataset)
        schedule = self.training.build_schedule(len(frames))
        sampler = CropSampler(
            frames=frames,
            crop_count=schedule.crop_count,
            geometry_policy=self.build_geometry_policy(job.model),
            max_crop_size=self.get_max_crop_size(),
            read_ground_truth=self._read_matching_ground_truth,
            void_value=self.void_value,
            jitters_colours=schedule.augment,
            jitters_scale=schedule.augment and self.jitters_scale,
            derive_seed=job.seed_of,
        )
        return Trainer(job=job, encoder=encoder, sampler=sampler, schedule=schedule, objective=objective)

    def prepare_head(self, job: ForecastingJob, encoder: FeatureEncoder, objective: Objective) -> heads.Head:
        """Return the head of the option `head`, or else a cached or newly trained one, and record it in the setup."""
        metadata = self._describe_head(self.get_classes(job.dataset))
        signature = job.ranks.run_on_rank_zero(lambda: encoder.signature)
        metadata |= {"encoder": encoder.name, "encoder_signature": signature}
        if self.head:
            head = heads.read_head(self.head, metadata, objective.output_count, job.runtime.device)
            heads.check_probe(self.head, encoder)
        else:
            settings = (self.version, self.short_side, self.get_ground_truth_settings())
            head = load_or_train_head(self._build_trainer(job, encoder, objective), metadata, settings)
        job.record_setup("head", f"{self.head.name if self.head else 'trained'} ({digest(head.to_tensors())[:12]})")
        return head


def _list_training_frames(dataset: wm.Dataset) -> list[FrameReference]:
    frames = [
        (clip, index)
        for clip in require_clip_dataset(dataset).training_clips()
        for index in (range(len(clip.video)) if clip.targets is None else clip.targets)
    ]
    if not frames:
        raise wm.UserError(f"The training set of {dataset.name} is empty. Add clips, or pass {format_head_setting()}.")
    return frames


def _check_disjoint(scored_clips: Iterable[Clip], training_clips: Iterable[Clip]) -> None:
    training_sources = {clip.identify_source() for clip in training_clips} - {None}
    if overlapping_ids := sorted(clip.id for clip in scored_clips if clip.identify_source() in training_sources):
        raise wm.UserError(
            f"The head would be trained on videos that it is scored on: {wm.first_few(overlapping_ids)}. Remove them "
            f"from the training list or the scored list, or pass a head trained elsewhere with {format_head_setting()}."
        )


def build_dense_batch(
    forecasts: ForecastBatch,
    fields: Mapping[str, Tensor],
    colourize: Callable[[Array], Frame],
    draw_legend: Callable[[Array, Array], wm.Picture] = lambda *maps: {},
) -> wm.Batch:
    """Build a batch that can draw its samples.

    Args:
        forecasts: The forecasts that `fields` derive from.
        fields: (B, H, W) maps, of which the first is the prediction and the second the ground truth.
        colourize: Converts one (H, W) map to an RGB image.
        draw_legend: Returns further panels for one prediction and its ground truth.

    Returns:
        The batch of the forecasts' horizon. It retains only thumbnails for drawing.
    """
    if forecasts.horizon == PRESENT:
        return wm.Batch(forecasts.samples, fields, PRESENT)
    predicted, ground_truth = (make_thumbnail(maps.movedim(0, -1)).clone() for maps in [*fields.values()][:2])
    context_frames, target_frames = forecasts.context_thumbnails, [target.thumbnail for target in forecasts.targets]
    generated = None
    if forecasts.generation:
        thumbnail_size = (predicted.shape[0], predicted.shape[1])
        generated = (255 * forecasts.generation.restore_step(-1, thumbnail_size)).byte().permute(2, 3, 1, 0)

    def draw_sample(index: int) -> wm.Picture:
        maps = to_numpy(predicted[..., index]), to_numpy(ground_truth[..., index])
        panels = {
            "last frame seen": context_frames[index],
            "target frame": target_frames[index],
            "generated frame": None if generated is None else to_numpy(generated[..., index]),
            "prediction": colourize(maps[0]),
            "truth": colourize(maps[1]),
        }
        images = {caption: np.ascontiguousarray(panel) for caption, panel in panels.items() if panel is not None}
        return {**images, **draw_legend(*maps)}

    return wm.Batch(forecasts.samples, fields, forecasts.horizon, draw=draw_sample)
