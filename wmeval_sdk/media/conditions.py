"""The actions, states and prompt of a video, and the video that carries them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.errors import UserError
from wmeval_sdk.media.condition_files import ArrayMember, SideFiles, read_prompt, read_vectors
from wmeval_sdk.media.images import Frame
from wmeval_sdk.media.videos import Video

CONDITION_ALIASES = {
    "actions": ("action", "actions"),
    "states": ("observation.state", "state", "states"),
    "prompt": ("prompt", "caption", "instruction", "task", "text"),
}
"""The keys under which datasets store each condition, in order of preference."""


def _validate_vectors(values: Any, name: str, frame_count: int, label: str) -> Array:
    """Return `values` as a read-only float32 (T, A) array."""
    try:
        vectors = np.array(to_numpy(values), np.float32, ndmin=1)
    except (ValueError, TypeError) as error:
        raise UserError(f"The {name} of {label} must be numbers, equally many for each frame ({error}).") from error
    # No frame shows the effect of the last action, so it may be absent or undefined.
    used_row_count = frame_count - (name == "actions")
    if len(vectors) not in (used_row_count, frame_count) or not vectors.size:
        raise UserError(
            f"The {name} of {label} have the shape {vectors.shape}, but the video has {frame_count} frames. "
            "Store one row for each frame."
        )
    vectors = vectors.reshape(len(vectors), -1)
    is_finite = np.isfinite(vectors).all(axis=1)
    if not is_finite[:used_row_count].all():
        raise UserError(f"The {name} of {label} are missing or not finite at frame {is_finite.argmin()}. Correct them.")
    vectors = np.pad(vectors[is_finite], ((0, frame_count - int(is_finite.sum())), (0, 0)))
    vectors.flags.writeable = False
    return vectors


@attrs.frozen(eq=False)
class Conditions(Mapping[str, Any]):
    """Conditions that are read and validated on access, so that an unused one cannot fail a run."""

    sources: Mapping[str, Any]
    """By name: the value, or the `SideFiles` or `ArrayMember` that store it."""
    _video: Video
    _label: str

    @override
    def __getitem__(self, name: str) -> Any:
        if isinstance(source := self.sources[name], SideFiles):
            source = source.get_path(name, self._label)
        if name == "prompt":
            return read_prompt(source) if isinstance(source, Path) else source
        if isinstance(source, Path | ArrayMember):
            return _validate_vectors(read_vectors(source, len(self._video)), name, len(self._video), str(source))
        return _validate_vectors(source, name, len(self._video), self._label)

    @override
    def __contains__(self, name: object) -> bool:
        return name in self.sources

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    @override
    def __len__(self) -> int:
        return len(self.sources)


@attrs.frozen(eq=False)
class ConditionedVideo(Video):
    """A video with the conditions of its episode. The fields after `video` override the attributes of `Video`."""

    video: Video
    conditions: Mapping[str, Any]
    episode_id: str | None = None
    camera: str = ""
    tags: Mapping[str, str] = attrs.field(factory=dict)

    @override
    def __len__(self) -> int:
        return len(self.video)

    @property
    @override
    def fps(self) -> float | None:
        return self.video.fps

    @property
    @override
    def timestamps(self) -> Array | None:
        return self.video.timestamps

    @property
    @override
    def is_lossy(self) -> bool:
        return self.video.is_lossy

    @property
    @override
    def variable_rate(self) -> bool:
        return self.video.variable_rate

    @property
    @override
    def cacheable(self) -> bool:
        return self.video.cacheable

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self.video.size

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        return self.video.decoders(indices)


def attach_conditions(video: Video, sources: Mapping[str, Any], label: str) -> Video:
    """Return `video` with the conditions in `sources`, or unchanged if there are none."""
    return ConditionedVideo(video, Conditions(sources, video, label)) if sources else video
