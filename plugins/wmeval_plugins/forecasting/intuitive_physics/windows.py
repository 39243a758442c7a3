"""Streaming the windows of a scene's videos in lockstep, so that identical frames and windows are computed once."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from wmeval_plugins.forecasting.intuitive_physics.scenes import SampledVideo
from wmeval_sdk.arrays import Array
from wmeval_sdk.media import Frame, prefetch

MINIMUM = "minimum"
"""The name of the curve that has, for each window, the lowest surprise of all context lengths."""

type Curves = dict[str, Array]
"""One video's surprise over time, by context length and for `MINIMUM`."""


class Window(NamedTuple):
    """The index of a window in its video, and the content digest of each of its frames."""

    window_index: int
    frame_keys: tuple[bytes, ...]


@attrs.frozen(kw_only=True)
class Schedule:
    """The frames that a protocol reads.

    Attributes:
        offsets: The ascending offsets of a window's frames, in video frames from a sampled frame.
        stride: The number of sampled frames between two windows.
        context_lengths: The context length of each curve.
        leading_contexts: Shorter contexts, whose surprise in the first window starts the curves of longer ones.
        crops_to_square: Whether frames are cropped to their central square.
    """

    offsets: tuple[int, ...]
    stride: int
    context_lengths: tuple[int, ...]
    leading_contexts: tuple[int, ...] = ()
    crops_to_square: bool

    def list_anchors(self, indices: range) -> list[int]:
        """Return the sampled frames, among `indices`, that `offsets` count from in each complete window."""
        anchors = [i for i in indices if indices[0] <= i + self.offsets[0] and i + self.offsets[-1] <= indices[-1]]
        return anchors[:: self.stride]

    def crop_frame(self, frame: Frame) -> Frame:
        """Return the region of `frame` (H, W, 3) that the model sees."""
        side = min(frame.shape[:2])
        top, left = (frame.shape[0] - side) // 2, (frame.shape[1] - side) // 2
        return frame[top : top + side, left : left + side] if self.crops_to_square else frame

    def build_curves(self, surprises: Sequence[Mapping[int, float]]) -> Curves:
        """Convert the surprise of each window, by context length, to curves."""
        table = np.array([[window[length] for window in surprises] for length in self.context_lengths])
        curves = {
            str(length): np.r_[[surprises[0][shorter] for shorter in self.leading_contexts if shorter < length], row]
            for length, row in zip(self.context_lengths, table, strict=True)
        }
        return curves | {MINIMUM: table.min(0)}


class WindowScorer(Protocol):
    """One definition of surprise, for the videos of one scene."""

    def get_chunk_size(self) -> int:
        """Return the number of consecutive windows of a video to score together."""

    def prepare_frame(self, frame: Frame) -> Any:
        """Resize a cropped frame. It runs in a decoding thread."""

    def score_windows(self, windows: Sequence[Window], frames: Mapping[bytes, Any]) -> Sequence[Mapping[int, float]]:
        """Return the surprise of each window by context length. `frames` has the prepared frames by key."""


def _iterate_windows(
    video: SampledVideo, schedule: Schedule, scorer: WindowScorer
) -> Iterator[tuple[Window, dict[bytes, Any]]]:
    """Yield each window of `video` with its prepared frames, retaining only those that later windows may need."""

    def prepare(decode: Callable[[], Frame]) -> tuple[bytes, Any]:
        frame = np.ascontiguousarray(schedule.crop_frame(decode()))
        return hashlib.sha256(frame.data).digest(), scorer.prepare_frame(frame)

    anchors = schedule.list_anchors(video.indices)
    indices = sorted({anchor + offset for anchor in anchors for offset in schedule.offsets})
    jobs = (functools.partial(prepare, decode) for decode in video.video.decoders(indices))
    decoded = zip(indices, prefetch(jobs), strict=True)
    cache: dict[int, tuple[bytes, Any]] = {}
    for window_index, anchor in enumerate(anchors):
        cache = {index: entry for index, entry in cache.items() if index >= anchor + schedule.offsets[0]}
        while anchor + schedule.offsets[-1] not in cache:
            cache.update([next(decoded)])
        entries = [cache[anchor + offset] for offset in schedule.offsets]
        yield Window(window_index, tuple(key for key, _ in entries)), dict(entries)


def compute_curves(videos: Sequence[SampledVideo], schedule: Schedule, scorer: WindowScorer) -> list[Curves]:
    """Compute the curves of each of `videos`. Equal windows get one value, so that their ties are exact."""
    streams = [_iterate_windows(video, schedule, scorer) for video in videos]
    surprises: list[list[Mapping[int, float]]] = [[] for _ in videos]
    chunk_size = 1 if schedule.leading_contexts else scorer.get_chunk_size()  # the first window has more contexts
    while any(chunks := [dict(itertools.islice(stream, chunk_size)) for stream in streams]):
        frames = {key: frame for chunk in chunks for entries in chunk.values() for key, frame in entries.items()}
        windows = sorted({window for chunk in chunks for window in chunk})
        values = dict(zip(windows, scorer.score_windows(windows, frames), strict=True))
        for video_surprises, chunk in zip(surprises, chunks, strict=True):
            video_surprises.extend(values[window] for window in chunk)
        chunk_size = scorer.get_chunk_size()
    return [schedule.build_curves(video_surprises) for video_surprises in surprises]
