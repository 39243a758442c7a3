"""Reading and validating the frames that a model generated elsewhere."""

import functools
import json
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipSample
from wmeval_plugins.forecasting.export import FORMAT, MANIFEST
from wmeval_plugins.forecasting.frame_geometry import has_aspect_ratio
from wmeval_plugins.forecasting.inference import format_forecast_id
from wmeval_plugins.forecasting.timeline import Timeline
from wmeval_sdk.geometry import Fit, Selection, resize
from wmeval_sdk.media import ArrayLayout, Frame, Video, find_videos, is_macroblock_rounding, prefetch
from wmeval_sdk.storage import check_format, digest

if TYPE_CHECKING:
    from wmeval_plugins.forecasting.task import ForecastingTask

_INSPECTED_COUNT = 16
_MAX_LABEL_COLOURS = 32


def select_evenly[T](items: Sequence[T]) -> Sequence[T]:
    """Return a few evenly spaced `items`, for a check of the encoding that they have in common."""
    return items[:: -(-len(items) // _INSPECTED_COUNT) or 1]


def run_checks[T](check: Callable[[T], object], items: Iterable[T]) -> None:
    """Run `check` on each of `items` in the decoding threads.

    Raises:
        UserError: With the errors of all the calls.
    """

    def collect_errors(item: T) -> list[str]:
        errors = wm.ErrorCollector()
        with errors.catch():
            check(item)
        return errors.messages

    with wm.ErrorCollector() as errors:
        for messages in prefetch(functools.partial(collect_errors, item) for item in items):
            errors.messages += messages


@attrs.frozen(eq=False)
class ForecastRequest:
    """One forecast that a run needs.

    Attributes:
        sample: The sample whose target it predicts.
        horizon: The name of the horizon.
        selection: The window indices of its context and its future.
    """

    sample: ClipSample
    horizon: str
    selection: Selection

    @property
    def id(self) -> str:
        """The forecast's id, which is its path below the directory of predictions, without a suffix."""
        return format_forecast_id(self.sample, self.horizon)

    @property
    def clip(self) -> Clip:
        """The clip of its sample."""
        return self.sample.episode

    def locate_frames(self, timeline: Timeline, window_indices: Iterable[int]) -> list[int]:
        """Return the clip's frame index for each of `window_indices`."""
        return timeline.locate_frames(self.clip, self.sample.locator, window_indices)


def _decode_frame(video: Video, index: int) -> Frame:
    return next(video.decoders([index]))()


def _count_colours(frame: Frame) -> int:
    return len(np.unique(frame.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)))


def _resembles_map(predicted: Frame, real: Frame) -> bool:
    """Return whether `predicted` is grey or has few colours, unlike `real`. A constant frame is a valid forecast."""
    colour_count = _count_colours(predicted)
    is_grey = np.ptp(predicted, axis=-1).max() <= 2 and np.ptp(real, axis=-1).max() > 16
    return colour_count > 1 and bool(is_grey or colour_count <= _MAX_LABEL_COLOURS < _count_colours(real) / 4)


class SavedForecasts(wm.SavedPredictions, wm.PixelAdapter):
    """Generated frames that were saved. The export's manifest, beside or above them, specifies how to read them.

    Args:
        directory: The export's directory, or the directory of the predictions.
        layout: The axes and the value range of arrays.
    """

    incidental = ("directory", "layout")  # the predictions are identified by their content, and the layout by the task

    def __init__(self, directory: Path, layout: ArrayLayout | None = None) -> None:
        if not isinstance(directory, str | os.PathLike) or not Path(directory).expanduser().is_dir():
            actual = directory if isinstance(directory, str | os.PathLike) else f"a {type(directory).__name__}"
            raise wm.UserError(f"{wm.format_setting('predictions')} must be a directory of forecasts; got {actual}.")
        directory = Path(directory).expanduser().resolve()
        self._directory = directory / "predictions" if (directory / "predictions").is_dir() else directory
        self._layout = layout or ArrayLayout()
        candidates = (self._directory / MANIFEST, self._directory.parent / MANIFEST)
        self._manifest = next(filter(Path.exists, candidates), None)
        self._videos: dict[str, Video] = {}
        self._exported_forecasts: dict[str, Any] = {}
        self._constraints = wm.Constraints()
        self.skip_frames: int | None = None
        if self._manifest:
            self._read_manifest(self._manifest)

    def _read_manifest(self, path: Path) -> None:
        try:
            manifest = json.loads(path.read_bytes())
            check_format(manifest["format"], FORMAT, path)
            fields: Any = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in manifest["constraints"].items()
            }
            self._constraints = wm.Constraints(**fields | {"conditions": (), "max_steps": None})  # it has already run
            self._exported_forecasts = {forecast["id"]: forecast for forecast in manifest["forecasts"]}
            if manifest["skip_frames"] is not None:  # `range` rejects anything but an integer from 0
                self.skip_frames = range(manifest["skip_frames"] + 1)[-1]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise wm.UserError(f"{path} is not a valid manifest ({error!r}). Export again.") from error

    @property
    @override
    def name(self) -> str:
        return (self._directory.parent if self._directory.name == "predictions" else self._directory).name

    @property
    @override
    def constraints(self) -> wm.Constraints:
        return self._constraints

    def index_videos(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        """Find the saved videos that `task` needs for `samples`, unless that has been done."""
        ids = [request.id for request in self.list_requests(task, samples)]
        if not self._videos.keys() >= set(ids) and any(entry.name != MANIFEST for entry in self._directory.iterdir()):
            self._videos = find_videos(self._directory, self._layout, expected_names=ids)

    def list_requests(self, task: wm.Task, samples: Sequence[wm.Sample]) -> list[ForecastRequest]:
        """Return the forecasts that `task` needs for `samples`, ordered by sample and then by horizon."""
        horizons = cast("ForecastingTask", task).select_horizon_frames(self)
        return [ForecastRequest(sample, name, selection) for sample in samples for name, selection in horizons.items()]

    def _check_listing(
        self, task: ForecastingTask, requests: Sequence[ForecastRequest], saved_ids: Collection[str]
    ) -> None:
        """Check that each request has a prediction, and that the export contains this run's context."""

        def has_other_context(request: ForecastRequest) -> bool:
            exported, indices = self._exported_forecasts.get(request.id, {}), request.selection.context
            # An export without `video_frames` counted each video's frames regardless of time.
            untimed_frames = request.locate_frames(attrs.evolve(task.timeline, frame_rate=None), indices)
            expected = list(indices), request.locate_frames(task.timeline, indices)
            return (exported.get("frames"), exported.get("video_frames", untimed_frames)) != expected

        with wm.ErrorCollector() as errors:
            if missing_ids := [request.id for request in requests if request.id not in saved_ids]:
                errors.add(
                    f"{self._directory} is missing {len(missing_ids)} of {len(requests)} predictions: "
                    f"{wm.first_few(missing_ids)}. Generate those, or pass the export's {wm.format_setting('limit')}, "
                    f"{wm.format_setting('seed')} and task options."
                )
            saved_requests = [request for request in requests if request.id in saved_ids]
            if self._manifest and (ids := [request.id for request in saved_requests if has_other_context(request)]):
                errors.add(
                    f"{self._manifest} has another context for {wm.first_few(ids)}. Pass the export's task options, "
                    f"with {wm.format_setting('task.frame_rate', None)} if the manifest has no `video_frames`."
                )

    def _find_target_index(self, request: ForecastRequest, frame_count: int) -> int:
        required_count = (self.skip_frames or 0) + request.selection.steps
        if frame_count < required_count:
            raise wm.UserError(
                f"The prediction {request.id} has {frame_count} frames, and needs {required_count}. Generate more."
            )
        if frame_count > required_count and not self._manifest:
            raise wm.UserError(
                f"The prediction {request.id} has {frame_count} frames, so its target frame is ambiguous. Copy the "
                f"export's {MANIFEST} into {self._directory}, or save only the first {required_count} generated frames."
            )
        return required_count - 1

    def _may_include_context(self, request: ForecastRequest, frame_count: int) -> bool:
        return self.skip_frames is None and frame_count >= len(request.selection.context) + request.selection.steps

    def _build_context_error(self, request: ForecastRequest) -> wm.UserError:
        return wm.UserError(
            f"The prediction {request.id} appears to start with its context. Set skip_frames in {self._manifest} "
            f"to {len(request.selection.context)} if it does, or to 0 if it does not."
        )

    def _check_video(self, timeline: Timeline, request: ForecastRequest) -> None:
        video, fit = self._videos[request.id], Fit.of(request.clip.size, self.constraints)
        self._find_target_index(request, len(video))
        size = video.size
        if not has_aspect_ratio(size, fit.size) and not is_macroblock_rounding(size, fit.size):
            raise wm.UserError(
                f"The prediction {request.id} is {size[0]}x{size[1]}, and its context {fit.size[0]}x{fit.size[1]}. "
                f"Save it with the context's aspect ratio, padding included, beside the export's {MANIFEST}."
            )
        if self._may_include_context(request, len(video)):
            first_frame = resize(_decode_frame(video, 0), fit.size).astype(np.float32)
            context = request.selection.context
            oldest_error, newest_error = (
                np.square(first_frame - fit.apply(_decode_frame(request.clip.video, index))).mean()
                for index in request.locate_frames(timeline, (context[0], context[-1]))
            )
            if oldest_error < newest_error / 2:
                raise self._build_context_error(request)

    def _check_content(self, requests: Sequence[ForecastRequest]) -> None:
        """Check that the predictions are frames, and not black images or rendered maps."""
        pairs = []
        for request in select_evenly(requests):
            video = self._videos[request.id]
            predicted = _decode_frame(video, min(len(video), (self.skip_frames or 0) + request.selection.steps) - 1)
            pairs.append((predicted, _decode_frame(request.clip.video, request.sample.locator)))
        remedy = f"To score them as frames, pass {wm.format_setting('task.prediction_type', 'frames')}."
        if pairs and all(predicted.max() <= 1 and real.max() > 16 for predicted, real in pairs):
            raise wm.UserError(
                f"The predictions, such as {requests[0].id}, are black (at most 1 of 255) and the real frames are "
                f"not, so they may have been scaled twice. Save them as uint8 from 0 to 255. {remedy}"
            )
        if pairs and all(_resembles_map(*pair) for pair in pairs):
            raise wm.UserError(
                f"The predictions, such as {requests[0].id}, are grey or have few colours, unlike the real frames. "
                f"If they are label or depth maps, save their values as single-channel PNG or npy files. {remedy}"
            )

    @override
    def validate(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        self.index_videos(task, samples)
        forecasting_task, requests = cast("ForecastingTask", task), self.list_requests(task, samples)
        saved_requests = [request for request in requests if request.id in self._videos]
        with wm.ErrorCollector() as errors:
            with errors.catch():
                self._check_listing(forecasting_task, requests, self._videos)
            with errors.catch():
                run_checks(functools.partial(self._check_video, forecasting_task.timeline), saved_requests)
            if forecasting_task.prediction_type is None:
                self._check_content(saved_requests)

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        return digest([self._videos[request.id] for request in self.list_requests(task, samples)])[:16]

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        size, start = (past.frames.shape[-2], past.frames.shape[-1]), self.skip_frames or 0
        videos = [self._videos[forecast_id] for forecast_id in past.ids]
        clips = [[resize(frame, size) for frame in video.frames(range(start, start + steps))] for video in videos]
        return torch.from_numpy(np.array(clips)).movedim(-1, 2)
