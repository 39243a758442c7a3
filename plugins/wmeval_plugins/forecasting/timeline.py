"""Mapping the indices of a window to the frames of a clip, by time where the video states its frame rate."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip

_MAX_ERROR_IN_STEPS = 1 / 8
"""25 ms for a step of 200 ms, which every constant rate of at least 20 fps meets."""
_TIMESTAMP_RESOLUTION = 1e-3
"""Matroska rounds its timestamps to milliseconds."""


def _find_nearest(timestamps: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.intp]:
    later = np.searchsorted(timestamps, times).clip(max=len(timestamps) - 1)
    earlier = (later - 1).clip(min=0)
    return np.where(times - timestamps[earlier] <= timestamps[later] - times, earlier, later)


@attrs.frozen
class Timeline:
    """A window of frames at the protocol's frame rate, whose last index is the target.

    Attributes:
        window: The number of frames in a window.
        spacing: The number of frames in one step.
        frame_rate: The frames per second of the window, or None to count each clip's frames regardless of time.
    """

    window: int
    spacing: int
    frame_rate: float | None

    def _compute_times(self, end: float, indices: Iterable[int]) -> NDArray[np.float64]:
        return end - (self.window - 1 - np.fromiter(indices, np.float64)) / (self.frame_rate or 1)

    def _get_timestamps(self, clip: Clip) -> NDArray[np.float64] | None:
        return None if self.frame_rate is None else clip.timestamps

    @property
    def _tolerance(self) -> float:
        return _MAX_ERROR_IN_STEPS * self.spacing / (self.frame_rate or 1) + _TIMESTAMP_RESOLUTION

    def locate_frames(self, clip: Clip, target: int, indices: Iterable[int]) -> list[int]:
        """Return the frame of `clip` at each index of the window that ends at the frame `target`.

        The clip's first frame replaces any earlier one.
        """
        if (timestamps := self._get_timestamps(clip)) is None:
            return [max(target - (self.window - 1) + index, 0) for index in indices]
        return list(map(int, _find_nearest(timestamps, self._compute_times(timestamps[target], indices))))

    def _has_window(self, clip: Clip, target: int) -> bool:
        if (timestamps := self._get_timestamps(clip)) is None:
            return target >= self.window - 1
        return bool(self._compute_times(timestamps[target], [0])[0] >= -self._tolerance)

    def _has_frames_at(self, clip: Clip, target: int, indices: Iterable[int]) -> bool:
        if (timestamps := self._get_timestamps(clip)) is None:
            return True
        times = self._compute_times(timestamps[target], indices).clip(min=0)
        return bool((np.abs(timestamps[_find_nearest(timestamps, times)] - times) <= self._tolerance).all())

    def _list_targets(self, clip: Clip) -> Sequence[int]:
        if clip.targets is not None:
            return clip.targets
        if (timestamps := self._get_timestamps(clip)) is None or self.frame_rate is None:
            return range(self.window - 1, len(clip.video))
        # A video that is slower than the protocol ends a window at each of its frames.
        ticks = np.floor((timestamps + 2 * _TIMESTAMP_RESOLUTION) * self.frame_rate)
        first_indices = np.unique(ticks, return_index=True)[1]
        return [int(target) for target in first_indices if ticks[target] >= self.window - 1]

    def list_samples(
        self, clip: Clip, protocol_indices: Sequence[int], model_indices: Sequence[int]
    ) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        """List a sample for each window of `clip`, or the reason to skip it.

        Args:
            clip: The video.
            protocol_indices: The window indices that the protocol reads. They decide the skips, for every model.
            model_indices: The window indices that this run's model reads or predicts.

        Raises:
            UserError: If the clip's frame rate leaves no window with a frame at each of those times.
        """
        targets = self._list_targets(clip)
        if not targets:
            yield wm.Note(f"videos too short for a window of {self.window} frames")
        self._check_frame_rate(clip, targets, [*protocol_indices, *model_indices])
        increments = [later - earlier for earlier, later in itertools.pairwise(clip.numbers or ())]
        regular_increment = min(statistics.multimode(increments), default=0)
        for target in targets:
            sample_id = f"{clip.name}/{target if clip.numbers is None else clip.numbers[target]}"
            has_gap = max(increments[max(target - self.window + 1, 0) : target], default=0) > regular_increment
            if not self._has_window(clip, target):
                yield wm.Skip(sample_id, f"fewer than {self.window - 1} frames before the target")
            elif target in clip.unscorable:
                yield wm.Skip(sample_id, clip.unscorable[target])
            elif (has_gap and self.frame_rate) or not self._has_frames_at(clip, target, protocol_indices):
                yield wm.Skip(sample_id, "a frame of the window is missing")
            else:
                yield wm.Sample(sample_id, clip, target, cost=3 if target == targets[0] else 1)
                if has_gap:
                    yield wm.Note("windows that span a missing frame")

    def _check_frame_rate(self, clip: Clip, targets: Sequence[int], indices: Sequence[int]) -> None:
        complete_targets = [target for target in targets if self._has_window(clip, target)]
        if not complete_targets or any(self._has_frames_at(clip, target, indices) for target in complete_targets):
            return
        remedy = f"{wm.format_setting('task.frame_rate', None)} to count its frames regardless of time"
        if clip.video.fps and not clip.video.variable_rate:
            rate = round(clip.video.fps, 3)
            step_ms = 1000 * self.spacing / rate
            remedy = f"{wm.format_setting('task.frame_rate', rate)} for steps of {step_ms:.0f} ms, or {remedy}"
        raise wm.UserError(
            f"The video {clip.name} ({clip.video.fps or 0:.4g} fps) has no frames within "
            f"{1000 * self._tolerance:.0f} ms of the times that this run reads at {self.frame_rate:g} fps. "
            f"Pass {remedy}."
        )
