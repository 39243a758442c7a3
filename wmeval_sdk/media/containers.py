"""Video files, which FFmpeg decodes."""

import contextlib
import functools
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import attrs
import numpy as np
lazy import av

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError
from wmeval_sdk.media.images import Frame
from wmeval_sdk.media.limits import check_length, check_size
from wmeval_sdk.media.truncation import is_truncated
from wmeval_sdk.media.videos import Video

VIDEO_SUFFIXES = frozenset({".mp4", ".mkv", ".webm", ".gif", ".mov", ".avi", ".m4v"})
_ALLOWED_FORMATS = "mov,matroska,gif,avi"
"""FFmpeg detects the format from the content, and would otherwise follow a playlist to other files."""
_MAX_DURATION_RATIO = 1.75
"""The maximum ratio of the longest to the shortest frame at a constant rate. Containers round timestamps."""
MIN_GIF_DELAY = 2
"""In hundredths of a second, the unit of GIF delays. Viewers do not honour a shorter one."""


def _count_gif_repeats(delays: Sequence[int]) -> list[int]:
    """Return how many frame periods each delay spans. Pillow and gifsicle merge equal consecutive frames."""
    shortest_delay = min(delays)
    period = statistics.fmean(delay for delay in delays if delay <= shortest_delay + 1)
    for divisor in range(1, int(period / MIN_GIF_DELAY) + 1):
        repeats = [round(delay * divisor / period) for delay in delays]
        # An encoder rounds each period to the unit of the delays.
        if all(abs(delay - count * period / divisor) <= count for delay, count in zip(delays, repeats, strict=True)):
            return repeats
    return [max(round(delay / period), 1) for delay in delays]


def _may_be_frameless(packet: Any, codec: str) -> bool:
    """Detect Xvid's placeholders (at most 19 bytes, by FFmpeg's rule) and VP8's invisible reference frames."""
    return bool(packet.size <= 19 if codec == "mpeg4" else codec == "vp8" and not memoryview(packet)[0] & 0x10)


def _is_mirrored(frame: Any) -> bool:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return matrix is not None and bool(np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0)


def _to_rgb(frame: Any, is_mirrored: bool) -> Frame:
    rgb = frame.to_ndarray(format="rgb24", threads=1)  # frames are already converted in parallel
    # For a mirrored video, FFmpeg reports the rotation that follows a vertical flip.
    return np.ascontiguousarray(np.rot90(rgb[::-1] if is_mirrored else rgb, round(frame.rotation / 90)))


def _select_frames(pending: deque[int], frames: Iterator[tuple[int, Any]]) -> Iterator[Callable[[], Frame]]:
    """Pop each index from `pending` and yield its decoder, until `pending` is empty or `frames` skips one."""
    is_mirrored = None
    for index, frame in frames:
        is_mirrored = _is_mirrored(frame) if is_mirrored is None else is_mirrored
        job: Callable[[], Frame] = functools.partial(_to_rgb, frame, is_mirrored)
        if len(pending) > 1 and pending[1] == index:
            job = job().copy  # conversion temporarily mutates the frame, so it is not thread-safe
        while pending and pending[0] == index:
            pending.popleft()
            yield job
        if not pending or pending[0] < index:
            return


@attrs.frozen
class _StreamInfo:
    frame_count: int
    fps: float | None
    variable_rate: bool
    times: Any
    """The sorted presentation timestamps, or None if they are not reliable for seeking."""
    time_base: float = 0.0
    """Seconds per unit of `times`."""
    stored_indices: Array | None = None
    """For a GIF, the index of the stored frame that is displayed in each frame period."""


@attrs.frozen
class VideoFile(Video):
    """An mp4, mov, mkv, webm, avi or gif file, which is opened at first use.

    Its display rotation and mirroring are applied. A frame that a GIF displays for several frame periods is repeated.
    A truncated or damaged file raises `UserError`.

    Attributes:
        path: The file.
    """

    path: Path

    cacheable = True
    max_frame_count: ClassVar[int | None] = None

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        try:
            with av.open(f"file:{self.path}", container_options={"format_whitelist": _ALLOWED_FORMATS}) as container:
                if (stream := container.streams.best("video")) is None or stream.cctx is None:
                    raise UserError(f"{self.path} has no video stream that can be decoded. Replace or remove it.")
                yield container, stream
        except av.FFmpegError as error:
            cause = error.strerror or error
            raise UserError(
                f"{self.path} is truncated, damaged or not a video ({cause}). Replace or remove it."
            ) from error

    @functools.cached_property
    def _stream_info(self) -> _StreamInfo:
        """The frame count and timing, from the packets, because headers often state no count or a wrong one."""
        with self._open_stream() as (container, stream):
            check_size(stream.cctx.height, stream.cctx.width, self.path)
            format_name, codec = container.format.name, stream.cctx.codec.name
            rate = stream.average_rate or stream.guessed_rate
            time_base = float(stream.time_base)
            times, durations, must_decode = [], [], False
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:
                    times.append(packet.pts)
                    durations.append(packet.duration or 1)
                    must_decode |= _may_be_frameless(packet, codec)
                    check_length(len(times), self.path, self.max_frame_count)
        if not times or is_truncated(self.path, format_name):
            raise UserError(f"{self.path} is truncated after {len(times)} frames. Copy or generate it again.")
        if must_decode:
            with self._open_stream() as (container, stream):
                times = [frame.pts for frame in container.decode(stream)]
        if format_name == "gif":  # each frame is drawn over the previous one, so it cannot seek
            repeats = _count_gif_repeats(durations)
            check_length(frame_count := sum(repeats), self.path)
            stored_indices = np.repeat(np.arange(len(repeats)), repeats)
            gif_rate = frame_count / time_base / sum(durations)
            return _StreamInfo(frame_count, gif_rate, False, None, stored_indices=stored_indices)
        # AVI has no presentation timestamps.
        has_timestamps = format_name != "avi" and len(set(times) - {None}) == len(times)
        gaps = np.diff(np.sort(times) if has_timestamps else [0])
        is_variable = len(gaps) > 1 and np.max(gaps) > _MAX_DURATION_RATIO * np.min(gaps)
        fps = float(rate) if rate else None
        return _StreamInfo(len(times), fps, bool(is_variable), np.sort(times) if has_timestamps else None, time_base)

    @override
    def __len__(self) -> int:
        return self._stream_info.frame_count

    @property
    @override
    def fps(self) -> float | None:
        return self._stream_info.fps

    @property
    @override
    def variable_rate(self) -> bool:
        return self._stream_info.variable_rate

    @property
    @override
    def timestamps(self) -> Array | None:
        stream = self._stream_info
        return (stream.times - stream.times[0]) * stream.time_base if stream.variable_rate else super().timestamps

    @property
    def presentation_times(self) -> Array:
        """The float64 (T,) times in seconds that the container stores, which need not start at 0."""
        stream = self._stream_info
        times = np.arange(len(self)) / (self.fps or 1) if stream.times is None else stream.times * stream.time_base
        return np.asarray(times)

    @property
    def is_gif(self) -> bool:
        """Whether the file is a GIF, whose frame rate is inferred from its delays."""
        return self._stream_info.stored_indices is not None

    @property
    @override
    def is_lossy(self) -> bool:
        return not self.is_gif

    @functools.cached_property
    def _size(self) -> tuple[int, int]:
        return self.read_frame(0).shape[:2]

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self._size

    def _decode_from(self, start: int, *, use_threads: bool) -> Iterator[tuple[int, Any]]:
        """Yield (index, frame) pairs, from a key frame near `start`."""
        times = self._stream_info.times
        with self._open_stream() as (container, stream), contextlib.ExitStack() as stack:
            if use_threads:
                # A threaded decoder can return a frame before marking it as corrupt, so make every error fatal.
                stream.cctx.thread_type, stream.cctx.options = "AUTO", {"err_detect": "explode"}
                # Avoids a deadlock: PyAV may free the decoder with the GIL, which its threads need for logging.
                stack.callback(stream.cctx.flush_buffers)
            if start and times is not None:
                container.seek(int(times[start]), stream=stream)
            for frame_count, frame in enumerate(container.decode(stream)):
                index = frame_count if times is None else int(np.searchsorted(times, frame.pts))
                if frame.is_corrupt and index >= start:  # FFmpeg would conceal the error
                    raise UserError(f"{self.path} is damaged at frame {index}. Replace or remove it.")
                yield index, frame

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return self.decode_segment(indices, 0)

    def decode_segment(self, indices: Sequence[int], start: int) -> Iterator[Callable[[], Frame]]:
        """Return the `decoders` of `indices`, for a segment that begins at frame `start` and needs no earlier frame."""
        stored_indices = self._stream_info.stored_indices
        pending = deque(indices if stored_indices is None else stored_indices[list(indices)].tolist())
        if pending:
            with contextlib.suppress(UserError):
                yield from _select_frames(pending, self._decode_from(pending[0], use_threads=True))
        # The error may be harmless, or the seek overshot. Decoding sequentially from `start` handles both.
        if pending:
            yield from _select_frames(pending, self._decode_from(start, use_threads=False))
        if pending:
            raise UserError(f"{self.path} is damaged: frame {pending[0]} does not decode. Replace or remove it.")
