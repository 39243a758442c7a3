"""Datasets whose episodes have cameras, actions, states and a prompt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, override

import attrs

import wmeval_sdk as wm
from wmeval_sdk import media
from wmeval_sdk.media import ArrayLayout, Axes, Recording, ValueRange


@attrs.frozen(eq=False)
class RecordingEpisode(wm.Episode):
    """An episode with all of its cameras, which intervals resample together."""

    recording: Recording

    @classmethod
    def from_recording(cls, recording: Recording) -> RecordingEpisode:
        """Return the episode with the id and the tags of `recording`."""
        return cls(recording.id, recording, tags=recording.tags)

    @override
    def validate(self) -> None:
        for video in self.recording.cameras.values():
            for _ in video.frames():
                pass


@attrs.frozen(kw_only=True)
class LeRobot(wm.Dataset):
    """A LeRobot dataset, in the format v2.1 or v3.0."""

    root: Path | None = None
    """The directory that contains `meta/info.json`."""
    cameras: tuple[str, ...] | None = None
    """Camera keys, in full or by their last component, such as `top`. By default, all colour cameras."""
    split: str | None = None
    """The name of a split, or half-open ranges of episode indices such as `0:10,20:30`. By default, all episodes."""
    action_keys: tuple[str, ...] | None = None
    """The features to concatenate as actions. By default, `action` or `actions`."""
    state_keys: tuple[str, ...] | None = None
    """The features to concatenate as states. By default, `observation.state`, `state` or `states`."""

    @override
    def episodes(self) -> Iterator[RecordingEpisode]:
        root = self.location()
        recordings = media.find_recordings(
            root, cameras=self.cameras, split=self.split, action_keys=self.action_keys, state_keys=self.state_keys
        )
        return map(RecordingEpisode.from_recording, recordings)


@attrs.frozen(kw_only=True, eq=False)
class TorchDataset(wm.Dataset):
    """A map-style dataset, each of whose items is one episode."""

    incidental: ClassVar[tuple[str, ...]] = ("dataset",)

    dataset: Any = None
    """An object with `__len__` and `__getitem__`, which returns the same item at every call."""
    frames_key: Any = None
    """The key or index of the frames in an item, or a list with one key for each camera. By default, inferred."""
    condition_keys: Any = None
    """The item key for each of `actions`, `states` and `prompt`, as a dict. By default, the keys with those names."""
    value_range: ValueRange | None = None
    """The value range of the frames. By default, 0..255 for integers and 0..1 for floats."""
    axes: Axes | None = None
    """The axis order of the frames, such as `TCHW`. By default, inferred from the shape."""

    @override
    def episodes(self) -> Iterator[RecordingEpisode]:
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            raise wm.UserError(
                f"`dataset` must have __len__ and __getitem__, got {type(self.dataset).__name__}. "
                'Pass a map-style dataset, not a DataLoader, as wm.dataset("torch", dataset=...).'
            )
        recordings = media.read_dataset_recordings(
            self.dataset,
            frames_key=self.frames_key,
            condition_keys=[self.condition_keys] if isinstance(self.condition_keys, str) else self.condition_keys,
            layout=ArrayLayout(self.value_range, self.axes),
        )
        return map(RecordingEpisode.from_recording, recordings)
