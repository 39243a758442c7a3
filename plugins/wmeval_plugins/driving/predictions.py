"""Plans that were saved to a file, and the checks that every plan passes before it is scored."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import coordinate_frames
from wmeval_plugins.driving.episodes import SampleLocator, extract_windows
from wmeval_plugins.driving.motion import TIME_TOLERANCE, prepend_start, resample
from wmeval_plugins.driving.readers import plausibility
from wmeval_plugins.driving.readers.argoverse import ForecastingScenario
from wmeval_plugins.driving.readers.chunked_input import to_float_array
from wmeval_plugins.driving.readers.files import read_arrow
from wmeval_plugins.driving.readers.probabilities import is_distribution
from wmeval_plugins.driving.readers.samples import CutSamples
from wmeval_plugins.driving.readers.trajectories import Trajectories, read_trajectories
from wmeval_plugins.driving.timing import find_timing_error
from wmeval_sdk.arrays import Array
from wmeval_sdk.storage import digest

if TYPE_CHECKING:
    from wmeval_plugins.driving.tasks import PlanInputTask

_TIMING_SAMPLE_COUNT = 48


def _reject_samples(is_invalid: Any, ids: Sequence[str], source: object, problem: str, remedy: str) -> None:
    if is_invalid.any():
        names = wm.first_few(ids[row] for row in np.flatnonzero(is_invalid).tolist())
        raise wm.UserError(f"{source}: {problem} for {names}. {remedy}")


def _check_values(poses: Array, probabilities: Array | None, ids: Sequence[str], source: object) -> None:
    """Reject plans that are not finite, and probabilities that are not a distribution."""
    magnitudes = np.maximum(poses.max((1, 2, 3)), -poses.min((1, 2, 3)))
    is_finite, limit = np.isfinite(magnitudes), plausibility.MAX_COORDINATE
    with wm.ErrorCollector() as errors:
        with errors.catch():
            _reject_samples(
                ~is_finite, ids, source, "NaN, infinity or a missing step", "Give every step of every mode."
            )
        with errors.catch():
            _reject_samples(
                is_finite & (magnitudes > limit), ids, source, f"a coordinate is above {limit:g}", "Give metres."
            )
        if probabilities is not None:
            if probabilities.shape != poses.shape[:2]:
                raise wm.UserError(
                    f"{source}: the probabilities are {probabilities.shape}. Give one a mode: {poses.shape[:2]}."
                )
            problem = "the probabilities are not from 0 to 1 with a sum above 0 and at most 1"
            _reject_samples(
                ~is_distribution(probabilities), ids, source, problem, "Turn scores into probabilities by softmax."
            )


def check_precision(values: Any, source: object) -> None:
    """Reject a model's positions if their dtype cannot resolve them to 1 cm.

    Args:
        values: An array or a tensor (..., 2 or more) as the model returned it, with x and y first. NaN is allowed.
        source: The model, for the error message.
    """
    poses = to_float_array(values)
    remedy = "Predict offsets from the ego, and add them to its position in float64."
    paths = poses if poses.ndim > 2 else poses.reshape(-1, 1, poses.shape[-1])
    plausibility.check_resolution(paths, plausibility.get_dtype_name(values), source, remedy)


def validate_plans(output: Any, ids: Sequence[str], step_count: int, source: object) -> wm.Plans:
    """Validate a planner's output.

    Args:
        output: `wm.Plans`, or an array or tensor (B, T, 2 or 3) or (B, K, T, 2 or 3).
        ids: The B sample ids, for error messages.
        step_count: T.
        source: The planner, for error messages.

    Returns:
        A float64 copy with poses (B, K, T, 2 or 3).

    Raises:
        UserError: If the shape is wrong, a value is not finite, or the dtype is too imprecise.
    """
    plans = output if isinstance(output, wm.Plans) else wm.Plans(output)
    remedy = f"Return ({len(ids)}, {step_count}, 2), with 3 for a yaw, or wm.Plans."
    try:
        actual = to_float_array(plans.poses).copy()
        probabilities = None if plans.probabilities is None else to_float_array(plans.probabilities).copy()
    except TypeError, ValueError:
        raise wm.UserError(
            f"{source} returned a {type(plans.poses).__name__} that is not an array of real numbers. {remedy}"
        ) from None
    poses = actual[:, None] if actual.ndim == 3 else actual
    if (
        poses.shape[:1] + poses.shape[2:] not in ((len(ids), step_count, 2), (len(ids), step_count, 3))
        or not poses.size
    ):
        raise wm.UserError(f"{source} returned the shape {actual.shape}. {remedy}")
    _check_values(poses, probabilities, ids, source)
    check_precision(plans.poses, source)
    return wm.Plans(poses, probabilities)


def select_most_likely_mode(plans: wm.Plans) -> Array:
    """Return the poses (B, T, 2 or 3) of each sample's most likely mode, the first of any that tie."""
    mode_indices = 0 if plans.probabilities is None else plans.probabilities.argmax(1)
    return np.asarray(plans.poses[np.arange(len(plans.poses)), mode_indices])


def check_start(poses: Array, seconds: float, ego: Array, ids: Sequence[str]) -> None:
    """Reject a plan if the ego can reach the first point of none of its modes.

    Args:
        poses: (B, K, 2 or more) The first point of each mode, in metres in the map's frame.
        seconds: The time of that point.
        ego: (B, 4) The ego's x, y, yaw and speed at time 0.
        ids: The sample ids, for the error message.
    """
    distance = np.hypot(poses[..., 0] - ego[:, :1], poses[..., 1] - ego[:, 1:2]).min(1)
    if (is_unreachable := distance > coordinate_frames.compute_max_displacement(ego[:, 3], seconds)).any():
        row = is_unreachable.argmax()
        raise wm.UserError(
            f"The plan for {ids[row]} starts {distance[row]:.1f} m from the ego, which suggests a wrong coordinate "
            "frame or unit. A planner must return metres in the map's frame; for a file, set "
            f"{wm.format_setting('task.frame', 'FRAME')} to map, x-forward or y-forward. {_describe_override()}"
        )


def _describe_override() -> str:
    return f"If the plans are correct, set {wm.format_setting('task.check_frame', False)}."


def _read_focal_track(sample: wm.Sample) -> str | None:
    if not isinstance(sample.episode, ForecastingScenario):
        return None
    return str(read_arrow(sample.episode.file, ["focal_track_id"])["focal_track_id"][0].as_py())


class SavedPlans(wm.SavedPredictions):
    """Saved plans by sample id.

    Args:
        source: A path, `Trajectories`, or a dict or list in the layout of an npz or JSON file.
    """

    name = "predictions"
    version = 2

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._saved = saved = source if isinstance(source, Trajectories) else read_trajectories(source)
        self._file_name = Path(saved.source).name
        self._rows = {name: row for row, name in enumerate(saved.ids)}
        self._tracks: dict[str, list[str]] = {}
        """Of an Argoverse 2 submission: the tracks of each scenario."""
        self._track_rows: dict[str, int] = {}
        """The row of each `SCENARIO/TRACK`."""
        for row, (name, track) in enumerate(zip(saved.ids, saved.extras.get("tracks", ()), strict=False)):
            self._tracks.setdefault(name, []).append(track)
            self._track_rows[f"{name}/{track}"] = row

    @override
    def options(self) -> dict[str, Any]:
        return {"file": self._file_name}

    def __contains__(self, sample_id: str) -> bool:
        return sample_id in self._rows

    def __len__(self) -> int:
        return len(self._rows)

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        saved = self._saved
        content = "\n".join(saved.ids), saved.poses, saved.probabilities, saved.times
        tracks = saved.extras["tracks"] if len(self._rows) < len(saved.ids) else None
        layout = saved.mode_counts, saved.steps, saved.frame, tracks
        return digest(content if all(item is None for item in layout) else (*content, *layout))[:16]

    @override
    def validate(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        task, saved = cast("PlanInputTask", task), self._saved
        ids, times = task.list_required_plans(samples)
        with wm.ErrorCollector() as errors:
            with errors.catch():
                _check_values(saved.poses, saved.probabilities, saved.ids, saved.source)
            with errors.catch():
                self._check_coverage(ids)
            with errors.catch():
                self._check_tracks(samples)
            saved_times = self.resolve_times(times, task.prediction_interval)
            if task.check_frame and not errors.messages:
                self._check_conventions(task, samples, saved_times, times)

    def _check_coverage(self, ids: Sequence[str]) -> None:
        if missing := [name for name in ids if name not in self._rows]:
            example = f" Its ids look like '{self._saved.ids[0]}'." if len(missing) == len(ids) else ""
            raise wm.UserError(
                f"{self._saved.source} lacks {len(missing)} of the {len(ids)} samples: {wm.first_few(missing)}."
                f"{example} Add them, or score the rest with {wm.format_setting('task.partial', True)}."
            )

    def _check_tracks(self, samples: Sequence[wm.Sample]) -> None:
        with wm.ErrorCollector() as errors:
            for sample in (sample for sample in samples if sample.id in self._tracks):
                tracks, focal_track = self._tracks[sample.id], _read_focal_track(sample)
                prefix = f"{self._saved.source} has the tracks {wm.first_few(tracks)} of {sample.id}"
                if focal_track is None and len(tracks) > 1:
                    errors.add(f"{prefix}, and the data names no focal track. Keep the rows of one track.")
                elif focal_track is not None and focal_track not in tracks:
                    errors.add(f"{prefix}, and not its focal track {focal_track}. Add the rows of that track.")

    def list_keys(self, samples: Sequence[wm.Sample]) -> list[str]:
        """Return the key of each sample for a lookup: its id, with its focal track if the file has several."""
        return [
            f"{sample.id}/{_read_focal_track(sample)}" if len(self._tracks.get(sample.id, ())) > 1 else sample.id
            for sample in samples
        ]

    def _list_rows(self, keys: Sequence[str]) -> list[int]:
        return [self._rows[key] if key in self._rows else self._track_rows[key] for key in keys]

    def partition(self, samples: Sequence[wm.Sample]) -> Iterator[Sequence[wm.Sample]]:
        """Split `samples` into consecutive groups whose plans have the same number of modes."""
        if self._saved.mode_counts is None:
            yield samples
            return
        mode_counts = self._saved.mode_counts[self._list_rows(self.list_keys(samples))].tolist()
        for _, group in itertools.groupby(zip(mode_counts, samples, strict=True), lambda pair: pair[0]):
            yield [sample for _, sample in group]

    def resolve_times(self, times: Array, interval: float | None) -> Array:
        """Return the seconds ahead of the saved steps, which must reach as far as `times`.

        Args:
            times: (T,) The task's future times.
            interval: The seconds between the saved steps, if the file has no times and they are not the task's.
        """
        saved = self._saved
        saved_times = saved.times if saved.times is not None else self._infer_times(times, interval)
        if saved_times[-1] < times[-1] - TIME_TOLERANCE:
            raise wm.UserError(
                f"{saved.source}: the plans end at {saved_times[-1]:g} s, short of the horizon of {times[-1]:g} s. "
                "Plan further, or score a shorter horizon."
            )
        if (first := saved_times[saved_times > TIME_TOLERANCE][0]) > times[-1] + TIME_TOLERANCE:
            raise wm.UserError(
                f"{saved.source}: the first step is at {first:g} s, beyond the horizon of {times[-1]:g} s. "
                "Give the times in seconds from now, or name their unit, as in `t (ms)` or `times_ms`."
            )
        return saved_times

    def _infer_times(self, times: Array, interval: float | None) -> Array:
        saved, step_count = self._saved, self._saved.poses.shape[2]
        steps = saved.steps
        if steps is None or (steps[0] >= 0 and step_count == len(times) and (np.diff(steps) == 1).all()):
            # Consecutive indices only order the steps. A plan with one step more may start with the origin.
            starts_now = step_count == len(times) + 1 and interval is None and not saved.poses[:, :, 0, :2].any()
            steps = np.arange(step_count) + (not starts_now)
        if interval is not None:
            return steps * interval
        if not np.array_equal(steps[steps > 0], np.arange(1, len(times) + 1)):
            raise wm.UserError(
                f"{saved.source}: the plans have {step_count} steps, and the task asks for {len(times)}, "
                f"from {times[0]:g} to {times[-1]:g} s. Save `times` with them, or set "
                f"{wm.format_setting('task.prediction_interval', 'SECONDS')}."
            )
        return np.concatenate([steps[steps <= 0] * times[0], times])

    def _get_convention(
        self, frame: coordinate_frames.CoordinateFrame, offsets: bool
    ) -> tuple[coordinate_frames.CoordinateFrame, bool]:
        return (frame, offsets) if self._saved.frame is None else (self._saved.frame, False)

    def _check_conventions(
        self, task: PlanInputTask, samples: Sequence[wm.Sample], saved_times: Array, times: Array
    ) -> None:
        """Reject a file that contradicts the data, `task.frame` or `task.offsets`."""
        saved, (frame, offsets) = self._saved, self._get_convention(task.frame, task.offsets)
        first_modes = saved.poses[:, 0, saved_times > TIME_TOLERANCE]
        positions = (
            np.concatenate([first_modes[..., :2].cumsum(1), first_modes[..., 2:]], 2) if offsets else first_modes
        )
        with wm.ErrorCollector() as errors:
            with errors.catch():
                remedy = f"Save them in float64, or in float32 in the ego's frame. {_describe_override()}"
                plausibility.check_resolution(saved.poses, saved.dtype_name, saved.source, remedy)
            with errors.catch():
                plausibility.check_yaw(positions, saved.source)
            if frame != "map":
                coordinate_frames.check_axes(positions[:, -1], frame, saved.source, "task.frame")
                coordinate_frames.check_offsets(
                    first_modes[:, [0, -1], :2], saved_times[saved_times > TIME_TOLERANCE], offsets, saved.source
                )
            # NAVSIM's samples have no recorded future here.
            samples = [
                sample
                for sample in samples
                if isinstance(sample.locator, SampleLocator) or isinstance(sample.episode, CutSamples)
            ]
            samples = samples[:: len(samples) // _TIMING_SAMPLE_COUNT + 1]
            ground_truth = (
                extract_windows(samples, np.concatenate([[0], times[:2]]), agents=False).ego
                if samples
                else np.empty((0, 3, 4))
            )
            rows = self._list_rows(self.list_keys(samples))

            def predict(candidate_times: Array) -> Array:
                return self._transform(
                    saved.poses[rows], ground_truth[:, 0], candidate_times, times[:2], frame, offsets
                )

            if problem := find_timing_error(predict, ground_truth, saved_times, times):
                errors.add(f"{saved.source}: {problem} {_describe_override()}")

    @staticmethod
    def _transform(
        poses: Array,
        start: Array,
        saved_times: Array,
        times: Array,
        frame: coordinate_frames.CoordinateFrame,
        offsets: bool,
    ) -> Array:
        """Return `poses`, which it may overwrite, on the map at `times`. An unknown start gives NaN."""
        if offsets:
            poses[:, :, saved_times <= TIME_TOLERANCE, :2] = 0  # offsets up to time 0 are history
            poses[..., :2] = poses[..., :2].cumsum(2) + (start[:, None, None, :2] if frame == "map" else 0)
        poses = coordinate_frames.to_map(poses, frame, start[:, None, None])
        if saved_times.shape == times.shape and np.abs(saved_times - times).max() <= TIME_TOLERANCE:
            return poses
        if saved_times[0] > TIME_TOLERANCE:
            origin = np.repeat(start[:, None, :3], poses.shape[1], 1)
            if poses.shape[-1] == 3:
                origin[..., 2] = np.where(np.isnan(origin[..., 2]), poses[:, :, 0, 2], origin[..., 2])
            poses, saved_times = prepend_start(poses, saved_times, origin)
        return resample(poses, saved_times, times)

    def get_plans(
        self,
        keys: Sequence[str],
        start: Array,
        saved_times: Array,
        times: Array,
        frame: coordinate_frames.CoordinateFrame,
        offsets: bool,
    ) -> wm.Plans:
        """Return plans (B, K, T, 2 or 3) in the map's frame.

        Args:
            keys: From `list_keys`.
            start: (B, 3 or more) Each ego's pose at time 0.
            saved_times: From `resolve_times`.
            times: (T,) The seconds ahead to interpolate them to.
            frame: The frame of the file, unless its layout defines one.
            offsets: Whether the file has offsets between steps, unless its layout defines that.
        """
        saved, rows = self._saved, self._list_rows(keys)
        modes = slice(None if saved.mode_counts is None else saved.mode_counts[rows].max())
        poses = self._transform(
            saved.poses[rows, modes], start, saved_times, times, *self._get_convention(frame, offsets)
        )
        if np.isnan(start[:, :3]).any():
            setting = wm.format_setting("dataset.frame", "FRAME")
            remedy = (
                f"Give it in the data, or set {setting} to x-forward or y-forward if the data is in the ego's frame."
            )
            _reject_samples(
                np.isnan(poses).any((1, 2, 3)), keys, "The data", "the ego's pose at time 0 is unknown", remedy
            )
        return wm.Plans(poses, None if saved.probabilities is None else saved.probabilities[rows, modes])
