"""Sources of generated videos: saved predictions, or a model."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.content_checks import find_content_errors
from wmeval_plugins.video.layout_checks import find_layout_errors, list_pairs
from wmeval_plugins.video.streaming import Side
from wmeval_plugins.video.video_slices import VideoSlice, get_readable_videos
from wmeval_sdk import media
from wmeval_sdk.geometry import Fit, cut_conditions, generate_pixels
from wmeval_sdk.storage import digest


@attrs.frozen(kw_only=True, eq=False)
class GeneratedVideos(media.SavedVideos):
    """Videos that a model generated elsewhere."""

    def is_image_set(self, real_names: Collection[str], *, is_real_image_set: bool) -> bool:
        """Return whether the source is a flat directory whose images are separate samples."""
        if is_real_image_set:
            return bool(media.list_flat_images(self._source))
        # Against one real video, unrelated frames are a poor prediction of it.
        return len(real_names) > 1 and media.is_image_set(self._source) and not self._contains_clips_of(real_names)

    def _contains_clips_of(self, real_names: Collection[str]) -> bool:
        stem = media.list_flat_images(self._source)[0].stem
        return any(stem.startswith((f"{name}_", f"{name}-")) for name in real_names)

    def list_videos(self, real_names: Collection[str], *, is_image_set: bool = False) -> media.VideoListing:
        """List the videos. A path to a single video pairs with a single real video, regardless of their names."""
        source = self._source
        listing = media.list_videos(source, self._layout, expected_names=real_names, is_image_set=is_image_set)
        is_single_video = isinstance(source, Path) and list(listing.videos) in ([source.stem], [source.resolve().name])
        if is_single_video and len(real_names) == 1:
            return attrs.evolve(listing, videos=dict(zip(real_names, listing.videos.values(), strict=True)))
        return listing

    @override
    def validate(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        """Reject the input that would make any metric wrong. The task rejects what depends on the metrics."""
        options: dict[str, Any] = task.options()
        is_confirmed = options["generated_context_frames"] is not None
        videos = {
            sample.id: {side: video for side, video in get_readable_videos(sample).items() if len(video)}
            for sample in samples
        }
        with wm.ErrorCollector() as errors:
            errors.messages += find_layout_errors(list_pairs(samples), is_context_confirmed=is_confirmed)
            context_count = options["context_frames"] or 0
            errors.messages += find_content_errors(videos, context_count, is_context_confirmed=is_confirmed)

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        return digest([sample.locator for sample in samples])[:16]


def count_generated_frames(model: wm.PixelAdapter, real: VideoSlice) -> int:
    """Return the number of frames that `model` generates for the real video: one call's, or else `task.frames`."""
    return min(len(real), real.count or model.constraints.max_steps or len(real))


def select_context(model: wm.PixelAdapter, real: VideoSlice) -> range:
    """Return the indices in `real.video` of the frames that `model` reads."""
    context_count = model.constraints.context or real.start
    return range(real.start - context_count + context_count % model.constraints.context_multiple, real.start)


def build_conditions(
    model: wm.PixelAdapter, sample: wm.Sample, real: VideoSlice, names: Collection[str] | None
) -> dict[str, Any]:
    """Return the tags of a sample, and the conditions in `names` (by default, all) of its continuation."""
    future = range(real.start, real.start + count_generated_frames(model, real))
    conditions = cut_conditions(real.video.conditions, select_context(model, real), future, names)
    return {**sample.episode.tags, **real.video.tags, **conditions}


def generate_continuation(job: wm.Job[wm.PixelAdapter], sample: wm.Sample, real: VideoSlice) -> dict[Side, media.Video]:
    """Continue the frames before `real` with the model, and return both sides at the real frame size."""
    model = job.model
    constraints = model.constraints
    context_count = len(select_context(model, real))
    step_count = count_generated_frames(model, real)
    # A privileged model's future is decoded once, for it and for the metrics.
    model_input = VideoSlice(
        real.video, real.start - context_count, context_count + (len(real) if model.privileged else 0), real.stretch
    )
    frames = list(model_input.frames())
    size = frames[0].shape[:2] if frames else real.size
    generation = generate_pixels(
        job,
        [sample.id],
        [frames[:context_count]],
        step_count,
        future=[frames[context_count : context_count + step_count]],
        conditions=[build_conditions(model, sample, real, constraints.conditions)],
        fit=Fit.of(size, constraints),
    )
    reference = media.ArrayVideo(frames[context_count:], real.fps) if model.privileged else real
    return {"generated": media.ArrayVideo(generation.restore_video(0, size), real.fps), "reference": reference}
