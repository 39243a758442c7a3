"""Saved videos as a model adapter."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, override

import attrs

from wmeval_sdk.contracts.predictions import SavedPredictions
from wmeval_sdk.contracts.task import Sample, Task
from wmeval_sdk.media.find import find_videos
from wmeval_sdk.media.layout import ArrayLayout
from wmeval_sdk.media.videos import Video
from wmeval_sdk.storage.digests import digest


@attrs.frozen(kw_only=True, eq=False)
class SavedVideos(SavedPredictions):
    """Videos that were generated beforehand, for a task's `read_predictions` to return.

    A run identifies them by their content, not by their location.

    Args:
        source: Any source that `list_videos` accepts.
        layout: How to read arrays.
    """

    _source: Any
    _layout: ArrayLayout

    @property
    @override
    def name(self) -> str:
        return self._source.resolve().name if isinstance(self._source, Path) else "predictions"

    @override
    def options(self) -> dict[str, Any]:
        return {}

    def find(self, expected_names: Collection[str] = ()) -> dict[str, Video]:
        """List the videos by name. `expected_names` distinguishes them from previews; see `list_videos`."""
        return find_videos(self._source, self._layout, expected_names=expected_names)

    @functools.cached_property
    def _all_videos(self) -> dict[str, Video]:
        return self.find()

    @override
    def compute_digest(self, task: Task, samples: Sequence[Sample]) -> str:
        return digest(self._all_videos)[:16]
