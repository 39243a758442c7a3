"""Clips from episodes that have several cameras or conditions, such as those of a LeRobot dataset."""

from collections.abc import Iterator
from typing import Any, Protocol, override, runtime_checkable

import attrs

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip, ClipDataset, require_clip_dataset
from wmeval_sdk.media import Recording


@runtime_checkable
class _RecordedEpisode(Protocol):
    recording: Recording


@attrs.frozen(eq=False, slots=False, kw_only=True)
class CameraClip(Clip):
    """One camera of a recording. All cameras have the recording's `id`, so that intervals resample them together.

    Attributes:
        recording: The episode. A run digests one clip for each `id`, which must therefore have all of its data.
    """

    recording: Recording
    _name: str

    @property
    @override
    def name(self) -> str:
        return self._name

    @override
    def read_condition(self, name: str) -> Any:
        recording = self.recording
        return {"actions": recording.actions, "states": recording.states, "prompt": recording.prompt}[name]


def list_camera_clips(recording: Recording) -> list[Clip]:
    """Return a clip for each camera of `recording`."""
    return [
        CameraClip(recording.id, tags=recording.tags, video=video, recording=recording, name=name)
        for name, video in recording.videos.items()
    ]


def list_clips(dataset: wm.Dataset) -> Iterator[Clip]:
    """List the clips of a `ClipDataset`, or of a dataset whose episodes have a `recording`."""
    if isinstance(dataset, ClipDataset):
        yield from dataset.episodes()
        return
    for episode in dataset.episodes():
        if isinstance(episode, _RecordedEpisode):
            yield from list_camera_clips(episode.recording)
        else:
            require_clip_dataset(dataset)
