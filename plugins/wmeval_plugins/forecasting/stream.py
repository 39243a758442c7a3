"""Streaming a work unit through the model. Each frame is decoded and encoded once, and cached while it is needed."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipSample
from wmeval_plugins.forecasting.conditions import read_conditions
from wmeval_plugins.forecasting.feature_cache import FeatureCache
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.frame_geometry import FrameGeometry, GeometryPolicy
from wmeval_plugins.forecasting.inference import ForecastFunction, ForecastingJob, ModelInput
from wmeval_plugins.forecasting.timeline import Timeline
from wmeval_plugins.forecasting.uploads import upload_arrays
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Generation, Selection, Size, resize
from wmeval_sdk.media import Frame, prefetch

PRESENT = "present"
_THUMBNAIL_SIDE = 300
type FrameKey = tuple[str, int]
"""The name of a clip, and the index of a frame in it."""
type ContextKey = tuple[FrameKey, ...]


@attrs.frozen(eq=False)
class Target:
    """The frame that a sample is scored on.

    Attributes:
        sample: The sample.
        ground_truth: (H, W) on the scored grid, or None if the task has none.
        thumbnail: The subsampled frame.
        frame: The frame at the clip's size, if a metric needs it.
    """

    sample: ClipSample
    ground_truth: Any
    thumbnail: Frame
    frame: Frame | None


@attrs.frozen(eq=False, kw_only=True)
class _DecodedFrame:
    """One frame, in the forms that the samples need."""

    key: FrameKey
    geometry: FrameGeometry
    encoder_input: Frame | None
    feature_key: str | None
    model_input: Frame | None
    thumbnail: Frame
    target: Target | None


@attrs.frozen(eq=False, kw_only=True)
class ForecastBatch:
    """The features of B samples at one horizon.

    Attributes:
        horizon: The name of the horizon, or `PRESENT` for the target frames themselves.
        targets: The target of each sample.
        geometry: The geometry of the samples' frames.
        predicted_features: (B, windows, h, w, D)
        true_features: (B, windows, h, w, D)
        context_thumbnails: The last context frame of each sample, subsampled.
        context_features: (B, windows, h, w, D) of the last context frame, if a metric needs them.
        generation: A pixel model's output.
    """

    horizon: str
    targets: Sequence[Target]
    geometry: FrameGeometry
    predicted_features: Tensor
    true_features: Tensor
    context_thumbnails: Sequence[Frame] = ()
    context_features: Tensor | None = None
    generation: Generation | None = None

    @property
    def samples(self) -> list[ClipSample]:
        """The B samples."""
        return [target.sample for target in self.targets]

    def upload_ground_truth(self) -> Tensor:
        """Return the (B, H, W) ground truth of the targets, on the device."""
        return upload_arrays([target.ground_truth for target in self.targets], self.true_features.device)


@attrs.define(eq=False)
class _FrameCache:
    """The data of frames and contexts, retained until the last sample that needs them is scored."""

    latents: dict[FrameKey, Tensor] = attrs.field(factory=dict)
    frames: dict[FrameKey, Tensor] = attrs.field(factory=dict)
    thumbnails: dict[FrameKey, Frame] = attrs.field(factory=dict)
    memos: dict[ContextKey, dict[int, dict[Any, Tensor]]] = attrs.field(
        factory=lambda: defaultdict(lambda: defaultdict(dict))
    )
    """The caches of `Past.once`, by context and by window index."""

    def evict(self, is_expired: Callable[[FrameKey | ContextKey], bool]) -> None:
        """Delete the entries whose key `is_expired`."""
        for entries in attrs.astuple(self, recurse=False):
            for key in list(filter(is_expired, entries)):
                del entries[key]


def make_thumbnail(image: Any) -> Any:
    """Return a strided view of the array or tensor `image` (H, W, ...), for a report's picture."""
    stride = -(-max(image.shape[:2]) // _THUMBNAIL_SIDE)
    return image[::stride, ::stride]


@attrs.frozen(eq=False, kw_only=True)
class ForecastStream:
    """Converts samples to forecasts.

    Attributes:
        job: The run.
        encoder: The encoder whose features are scored.
        feature_cache: Encodes the real frames.
        timeline: The mapping from window indices to frames.
        horizons: The window indices of the model's context and future, by horizon.
        geometry_policy: The source of each clip's geometry.
        forecast: Calls the model.
        read_ground_truth: Returns the ground truth for a clip, a frame index, the frame's size and the label size.
        needs_context: Whether to compute `ForecastBatch.context_features`.
        needs_target_frames: Whether to retain `Target.frame`.
    """

    job: ForecastingJob
    encoder: FeatureEncoder
    feature_cache: FeatureCache
    timeline: Timeline
    horizons: Mapping[str, Selection]
    geometry_policy: GeometryPolicy
    forecast: ForecastFunction
    read_ground_truth: Callable[[Clip, int, Size, Size], Array | None]
    needs_context: bool
    needs_target_frames: bool

    def __call__(self, samples: Sequence[ClipSample]) -> Iterator[ForecastBatch]:
        """Start decoding the frames of `samples` immediately, and compute their forecasts when iterated."""
        prefetch_depth = None if self.job.runtime.device.type == "cpu" else 128
        return self._stream_forecasts(samples, prefetch(self._list_decoders(samples), prefetch_depth))

    @property
    def _model_reads_frames(self) -> bool:
        model = self.job.model
        return not isinstance(model, wm.LatentAdapter) or model.constraints.joint

    def _get_keys(self, sample: ClipSample, window_indices: Iterable[int]) -> ContextKey:
        frame_indices = self.timeline.locate_frames(sample.episode, sample.locator, window_indices)
        return tuple((sample.episode.name, index) for index in frame_indices)

    def _get_input_keys(self, sample: ClipSample) -> set[FrameKey]:
        """Return the frames that the model receives for `sample`."""
        indices = [index for selection in self.horizons.values() for index in selection.context]
        if self.job.model.privileged:
            indices += [index for selection in self.horizons.values() for index in selection.future]
        return set(self._get_keys(sample, indices))

    def _list_encoded(self, sample: ClipSample) -> list[int]:
        """Return the indices of the frames whose latents `sample` needs."""
        last_indices = [selection.context[-1] for selection in self.horizons.values() if self.needs_context]
        keys = self._get_keys(sample, last_indices) if self._model_reads_frames else self._get_input_keys(sample)
        return [sample.locator, *(index for _, index in keys)]

    def _get_cache_keys(self, sample: ClipSample) -> list[FrameKey | ContextKey]:
        """Return the frames and the contexts that must stay cached until `sample` is scored."""
        contexts = [self._get_keys(sample, selection.context) for selection in self.horizons.values()]
        return [(sample.episode.name, sample.locator), *self._get_input_keys(sample), *contexts]

    def _decode_frame(
        self,
        clip: Clip,
        index: int,
        decode: Callable[[], Frame],
        sample: ClipSample | None,
        *,
        is_input: bool,
        is_encoded: bool,
    ) -> _DecodedFrame:
        geometry, frame = self.geometry_policy.compute_geometry(clip.size), decode()
        resized = geometry.windows.fit.apply(frame) if is_encoded or not geometry.pixel_fit else frame
        model_input, target, thumbnail = None, None, make_thumbnail(frame).copy()
        if is_input and self._model_reads_frames:
            model_input = geometry.pixel_fit.apply(frame) if geometry.pixel_fit else resized
        if sample:
            frame_size = (frame.shape[0], frame.shape[1])
            ground_truth = self.read_ground_truth(clip, index, frame_size, geometry.label_size)
            target = Target(
                sample, ground_truth, thumbnail, resize(frame, clip.size) if self.needs_target_frames else None
            )
        return _DecodedFrame(
            key=(clip.name, index),
            geometry=geometry,
            encoder_input=resized if is_encoded else None,
            feature_key=self.feature_cache.compute_key(resized, geometry.windows) if is_encoded else None,
            model_input=model_input,
            thumbnail=thumbnail,
            target=target,
        )

    def _list_decoders(self, samples: Sequence[ClipSample]) -> Iterator[Callable[[], _DecodedFrame]]:
        for clip, clip_samples in itertools.groupby(samples, key=lambda sample: sample.episode):
            samples_by_target = {sample.locator: sample for sample in clip_samples}
            input_indices = {key[1] for sample in samples_by_target.values() for key in self._get_input_keys(sample)}
            indices = sorted(input_indices | samples_by_target.keys())
            encoded_indices = {index for sample in samples_by_target.values() for index in self._list_encoded(sample)}
            for index, decode in zip(indices, clip.video.decoders(indices), strict=True):
                uses = {"is_input": index in input_indices, "is_encoded": index in encoded_indices}
                yield functools.partial(self._decode_frame, clip, index, decode, samples_by_target.get(index), **uses)

    def _batch_frames(self, frames: Iterator[_DecodedFrame]) -> Iterator[tuple[_DecodedFrame, ...]]:
        """Group frames of one geometry, across clips, into batches that saturate the device."""
        for geometry, group in itertools.groupby(frames, key=lambda frame: frame.geometry):
            batch_size = max(self.encoder.get_batch_size(geometry.windows) // len(geometry.windows), 1)
            yield from itertools.batched(group, batch_size, strict=False)

    def _cache_frames(self, batch: Sequence[_DecodedFrame], cache: _FrameCache) -> None:
        cache.thumbnails |= {frame.key: frame.thumbnail for frame in batch}
        if inputs := {frame.key: frame.encoder_input for frame in batch if frame.encoder_input is not None}:
            feature_keys = [frame.feature_key for frame in batch if frame.key in inputs]
            latents = self.feature_cache.encode_frames(list(inputs.values()), feature_keys, batch[0].geometry.windows)
            cache.latents.update(zip(inputs, latents, strict=True))
        if inputs := {frame.key: frame.model_input for frame in batch if frame.model_input is not None}:
            cache.frames.update(zip(inputs, upload_arrays(list(inputs.values()), self.job.runtime.device), strict=True))

    def _stream_forecasts(
        self, samples: Sequence[ClipSample], frames: Iterator[_DecodedFrame]
    ) -> Iterator[ForecastBatch]:
        last_consumers = {key: sample for sample in samples for key in self._get_cache_keys(sample)}
        cache, scored_samples = _FrameCache(), set[ClipSample]()
        for batch in self._batch_frames(frames):
            self._cache_frames(batch, cache)
            # A target is the last frame that its sample needs.
            if targets := [frame.target for frame in batch if frame.target]:
                yield from self._forecast_targets(targets, batch[0].geometry, cache)
                scored_samples.update(target.sample for target in targets)
                cache.evict(lambda key: last_consumers[key] in scored_samples)
        self.feature_cache.flush()

    def _compute_context_features(self, contexts: Sequence[ContextKey], cache: _FrameCache) -> Tensor:
        return self.encoder.compute_features(torch.stack([cache.latents[context[-1]] for context in contexts]))

    def _stack_clips(self, samples: Sequence[ClipSample], window_indices: Sequence[int], cache: _FrameCache) -> Tensor:
        """Return (B, T, ...) frames or latents, whichever the model reads."""
        entries = cache.frames if self._model_reads_frames else cache.latents
        frames = torch.stack([entries[key] for sample in samples for key in self._get_keys(sample, window_indices)])
        return torch.unflatten(frames, 0, (len(samples), -1))

    def _forecast_targets(
        self, targets: Sequence[Target], geometry: FrameGeometry, cache: _FrameCache
    ) -> Iterator[ForecastBatch]:
        model, runtime = self.job.model, self.job.runtime
        true_latents = torch.stack([cache.latents[t.sample.episode.name, t.sample.locator] for t in targets])
        true_features = self.encoder.compute_features(true_latents)
        yield ForecastBatch(
            horizon=PRESENT,
            targets=targets,
            geometry=geometry,
            predicted_features=true_features,
            true_features=true_features,
        )
        batch_size = model.constraints.batch or runtime.batch_size(cpu=4, gpu=8 if self._model_reads_frames else 32)
        for start in range(0, len(targets), batch_size):
            rows = slice(start, start + batch_size)
            samples = [target.sample for target in targets[rows]]
            for horizon, selection in self.horizons.items():
                contexts = [self._get_keys(sample, selection.context) for sample in samples]
                inputs = ModelInput(
                    samples=samples,
                    horizon=horizon,
                    step_count=selection.steps,
                    context=self._stack_clips(samples, selection.context, cache),
                    future=self._stack_clips(samples, selection.future, cache) if model.privileged else None,
                    conditions=[
                        read_conditions(s, selection, self.timeline, model.constraints.conditions) for s in samples
                    ],
                    geometry=geometry,
                    latent_shape=true_latents[rows].shape,
                    memos=[cache.memos[key][index] for key in contexts for index in range(len(geometry.windows))],
                )
                latents, generation = self.forecast(inputs)
                yield ForecastBatch(
                    horizon=horizon,
                    targets=targets[rows],
                    geometry=geometry,
                    predicted_features=self.encoder.compute_features(latents),
                    true_features=true_features[rows],
                    context_thumbnails=[cache.thumbnails[context[-1]] for context in contexts],
                    context_features=self._compute_context_features(contexts, cache) if self.needs_context else None,
                    generation=generation,
                )
