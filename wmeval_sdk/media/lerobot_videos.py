"""One camera of one LeRobot episode: a segment of a video file, or images in a parquet file."""

import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError
from wmeval_sdk.media.array_files import get_file_state
from wmeval_sdk.media.containers import VideoFile
from wmeval_sdk.media.images import Frame, read_image
from wmeval_sdk.media.lerobot_metadata import open_parquet
from wmeval_sdk.media.limits import MAX_SHARED_FRAMES
from wmeval_sdk.media.videos import Video
from wmeval_sdk.storage.digests import digest
from wmeval_sdk.storage.lazy import Deferred

_MAX_TIME_ERROR = 0.25
"""In frame periods. LeRobot's own tolerance of 0.1 ms rejects intact files."""


@functools.lru_cache(maxsize=4096)
def _digest_file_once(path: Path, file_state: tuple[int, int] | None) -> str:
    return digest(path)


def defer_digest(path: Path) -> Deferred[str]:
    """Return a field that identifies a shared file, which is then hashed once however many videos are digested."""
    return Deferred(lambda: _digest_file_once(path, get_file_state(path) if path.exists() else None), path=path)


class _LongVideoFile(VideoFile):
    max_frame_count = MAX_SHARED_FRAMES


@attrs.frozen(eq=False)
class EpisodeFile:
    """A video file that the segments of its episodes share, so that it is indexed once."""

    content: Path | Deferred[str]
    """Identifies the file in a digest."""
    frame_count: int
    """The total length of its episodes, according to the metadata."""
    _path: Path
    _video: VideoFile = attrs.field(default=attrs.Factory(lambda self: _LongVideoFile(self._path), takes_self=True))
    _lock: threading.Lock = attrs.field(factory=threading.Lock)

    def open(self) -> VideoFile:
        """Return the file, indexed by the first thread that calls this."""
        with self._lock:
            if not self._path.exists():
                raise UserError(f"{self._path} is missing. Download it again.")
            len(self._video)
        return self._video


@attrs.frozen(eq=False)
class _EpisodeVideo(Video):
    rate: float
    _label: str

    cacheable = True

    @property
    @override
    def fps(self) -> float:
        return self.rate

    @contextlib.contextmanager
    def _annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"Cannot read {self._label}: {error}") from error


@attrs.frozen(eq=False)
class VideoSegment(_EpisodeVideo):
    """The frames of one episode in a video file."""

    file: EpisodeFile
    times: Array
    """(T,) The time of each row in the file, in seconds."""
    preceding_lengths: tuple[int, int]
    """The numbers of episodes and of frames before this episode in the file, according to the metadata."""

    is_lossy = True

    @override
    def __len__(self) -> int:
        return len(self.times)

    @functools.cached_property
    def _frame_indices(self) -> Array:
        """(T,) The index in the file of each row's frame."""
        video = self.file.open()
        episode_count, start = self.preceding_lengths
        # Start times are sums of rounded durations, so they drift. Counting is exact if every frame has a row.
        is_start_plausible = abs(self.times[0] * self.rate - start) <= _MAX_TIME_ERROR * (episode_count + 1)
        if len(video) == self.file.frame_count and is_start_plausible:
            return np.arange(start, start + len(self))
        frame_times = video.presentation_times
        indices = np.searchsorted((frame_times[1:] + frame_times[:-1]) / 2, self.times)
        is_matched = np.abs(frame_times[indices] - self.times) * self.rate <= _MAX_TIME_ERROR
        is_matched[1:] &= np.diff(indices) > 0
        if not is_matched.all():
            row = is_matched.argmin()
            raise UserError(
                f"{video.path} has no frame for row {row}, at {self.times[row]:.3f} s. It has {len(video)} frames, "
                f"and the metadata gives it {self.file.frame_count}. Download or encode it again."
            )
        return indices

    @property
    @override
    def size(self) -> tuple[int, int]:
        with self._annotate_errors():
            _ = self._frame_indices  # tasks validate a video by reading its size
        with contextlib.suppress(UserError):  # the file's first frame may be in another, damaged episode
            return self.file.open().size
        return super().size

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        with self._annotate_errors():
            frame_indices = self._frame_indices
            yield from self.file.open().decode_segment(frame_indices[list(indices)].tolist(), int(frame_indices[0]))


class _EncodedImage(io.BytesIO):
    """The bytes of an image file, with a name for error messages."""

    def __init__(self, content: bytes, label: str) -> None:
        super().__init__(content)
        self._label = label

    def __repr__(self) -> str:
        return self._label


@functools.lru_cache(maxsize=4)  # consecutive episodes may share a row group, in each of several cameras
def _read_row_group(path: Path, column: str, group_index: int, file_state: tuple[int, int]) -> Any:
    with open_parquet(path) as file:
        if column not in file.schema_arrow.names:
            raise UserError(f"{path} has no column {column}. Download it again.")
        return file.read_row_group(group_index, [column]).column(column)


@attrs.frozen(eq=False)
class ParquetImages(_EpisodeVideo):
    """The frames of one episode, as encoded images in a column of a parquet file."""

    content: Path | Deferred[str]
    """Identifies the file in a digest."""
    column: str
    rows: Array
    """(T,) The index in the file of each frame's row."""
    _path: Path
    _group_starts: Array
    """The index of the first row of each row group."""

    @override
    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _size(self) -> tuple[int, int]:
        return self.read_frame(0).shape[:2]

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self._size

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        file_state = get_file_state(self._path)
        for index in indices:
            group_index = int(np.searchsorted(self._group_starts, self.rows[index], "right")) - 1
            with self._annotate_errors():
                images = _read_row_group(self._path, self.column, group_index, file_state)
                image = images[int(self.rows[index] - self._group_starts[group_index])].as_py()
                if not isinstance(image, dict) or not image.get("bytes"):
                    raise UserError(f"{self._path} has no image bytes for frame {index}. Embed the images in it.")
            yield functools.partial(read_image, _EncodedImage(image["bytes"], f"Frame {index} of {self._label}"))
