"""Episodes with their cameras, actions, states and prompt."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, copy_arrays
from wmeval_sdk.errors import ErrorCollector, UserError, first_few, format_setting, unknown
from wmeval_sdk.media.arrays import extract_frames, read_item, split_videos
from wmeval_sdk.media.conditions import CONDITION_ALIASES, ConditionedVideo, Conditions
from wmeval_sdk.media.directories import join_names
from wmeval_sdk.media.find import INFERRED_LAYOUT, list_selected_videos
from wmeval_sdk.media.layout import ArrayLayout
from wmeval_sdk.media.lerobot import Selection
from wmeval_sdk.media.videos import Video
from wmeval_sdk.storage.lazy import Deferred

type ItemKey = str | int
"""A key of a dataset's dict items, or an index of its tuple items."""


@attrs.frozen(eq=False)
class Recording:
    """One episode of T frames in each camera.

    Attributes:
        id: The episode's name, unique in its source.
        cameras: The video of each camera, by name. A plain video is the camera `""`.
        actions: Read-only float32 (T, A), or None. Row t is the action taken at frame t, which leads to frame t + 1.
        states: Read-only float32 (T, S), or None. Row t is the state at frame t.
        prompt: The text of the task, or None.
        tags: Attributes that `Result.by` slices on.
    """

    id: str
    cameras: Mapping[str, Video]
    actions: Array | None = None
    states: Array | None = None
    prompt: str | None = None
    tags: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def videos(self) -> dict[str, Video]:
        """The cameras by the names that `find_videos` gives them: `ID/CAMERA`, or `ID` for a plain video."""
        return {join_names(self.id, camera): video for camera, video in self.cameras.items()}


def group_recordings(videos: Mapping[str, Video]) -> list[Recording]:
    """Group videos into episodes, and read their conditions.

    Args:
        videos: The videos by name, as `find_videos` returns them.

    Raises:
        UserError: With every condition that is unreadable, or whose row count differs from the frame count.
    """
    episodes: dict[str, dict[str, Video]] = defaultdict(dict)
    for name, video in videos.items():
        episodes[video.episode_id or name][video.camera] = video
    recordings = []
    with ErrorCollector() as errors:
        for episode_id, cameras in episodes.items():
            video = next(iter(cameras.values()))
            tags = {key: value for key, value in video.tags.items() if key != "camera"}
            with errors.catch():
                recordings.append(Recording(episode_id, cameras, **video.conditions, tags=tags))
        for name in ("actions", "states"):
            ids = {values.shape[1]: item.id for item in recordings if (values := getattr(item, name)) is not None}
            if len(ids) > 1:
                widths = first_few(f"{width} in {episode_id}" for width, episode_id in ids.items())
                errors.add(f"The {name} must have equally many components in every episode, got {widths}.")
    return recordings


def find_recordings(
    source: Any,
    *,
    cameras: Sequence[str] | None = None,
    split: str | None = None,
    action_keys: Sequence[str] | None = None,
    state_keys: Sequence[str] | None = None,
    layout: ArrayLayout = INFERRED_LAYOUT,
) -> list[Recording]:
    """Find the episodes of a LeRobot dataset, or of videos with side files. No frame is decoded.

    Args:
        source: A LeRobot directory, or any source that `find_videos` accepts.
        cameras: LeRobot camera keys, in full or by their last component. By default, all colour cameras.
        split: The name of a LeRobot split, or half-open ranges of episode indices such as `0:10,20:30`.
        action_keys: The LeRobot features to concatenate as actions. By default, `action` or `actions`.
        state_keys: The same for states. By default, `observation.state`, `state` or `states`.
        layout: How to read arrays.

    Raises:
        UserError: With every file that is unreadable, missing or inconsistent.
    """
    cameras, action_keys, state_keys = ([v] if isinstance(v, str) else v for v in (cameras, action_keys, state_keys))
    selection = Selection(cameras=cameras, split=split, action_keys=action_keys, state_keys=state_keys)
    listing = list_selected_videos(source, layout, selection, side_files=True)
    listing.log_ignored()
    return group_recordings(listing.videos)


def _resolve_condition_keys(keys: Mapping[str, ItemKey] | Sequence[str]) -> Mapping[str, ItemKey]:
    """Return the item key of each condition."""
    names = {alias: name for name, aliases in CONDITION_ALIASES.items() for alias in aliases}
    pairs = list(keys.items() if isinstance(keys, Mapping) else zip(keys, keys, strict=True))
    for name, _ in pairs:
        if name not in names:
            setting = format_setting("dataset.condition_keys", {"actions": name})
            raise UserError(f"{unknown('condition', name, CONDITION_ALIASES)} Map one to the key, as in {setting}.")
    if len(resolved := {names[name]: key for name, key in pairs}) < len(pairs):
        raise UserError(
            f"The keys {first_few(key for _, key in pairs)} contain one condition twice. "
            f"Select one for each with {format_setting('dataset.condition_keys')}."
        )
    return resolved


def _get_entry(item: Any, key: ItemKey, label: str) -> Any:
    entries = item if isinstance(item, Mapping) else dict(enumerate(item)) if isinstance(item, list | tuple) else {}
    if key not in entries:
        raise UserError(f"The {label} has no key {key!r}. Choose from: {first_few(entries, 20) or '(none)'}.")
    return entries[key]


def read_dataset_recordings(
    dataset: Any,
    *,
    frames_key: ItemKey | Sequence[str] | None = None,
    condition_keys: Mapping[str, ItemKey] | Sequence[str] | None = None,
    layout: ArrayLayout = INFERRED_LAYOUT,
) -> list[Recording]:
    """Read each item of a map-style dataset as an episode. Frames are not retained, but read again at each use.

    Args:
        dataset: An object with `__len__` and `__getitem__`, which returns the same item at every call.
        frames_key: The key of the frames in an item, or one key for each camera. By default, its only array of frames.
        condition_keys: The item key for each of `actions`, `states` and `prompt`, or a list of keys with those names.
            By default, the keys with those names.
        layout: How to read the frames.

    Raises:
        UserError: At the first item that lacks a key, or whose arrays are invalid.
    """
    camera_keys: Mapping[str, ItemKey | None] = (
        {"": frames_key} if isinstance(frames_key, str | int | None) else {str(key): key for key in frames_key}
    )
    aliases = {alias for names in CONDITION_ALIASES.values() for alias in names}
    listed_items: dict[int, Any] = {}  # the item being listed, so that it is loaded once
    checksums: dict[tuple[int, ItemKey | None], int] = {}

    def read_frames(index: int, key: ItemKey | None, label: str) -> Array:
        item = listed_items[index] if index in listed_items else read_item(dataset, index)
        frames = extract_frames(item if key is None else _get_entry(item, key, label), label)
        # With a random window or crop, the frames would not belong to the conditions that were read earlier.
        checksum = zlib.crc32(np.ascontiguousarray(frames).data)
        if checksums.setdefault((index, key), checksum) != checksum:
            raise UserError(
                f"The frames of {label} differ between calls. Disable its random sampling and augmentation."
            )
        return frames

    videos: dict[str, Video] = {}
    for index in range(len(dataset)):
        label = f"item {index} of {type(dataset).__name__}"
        item = listed_items[index] = read_item(dataset, index)
        default_keys = [key for key in item if key in aliases] if isinstance(item, Mapping) else []
        keys = _resolve_condition_keys(default_keys if condition_keys is None else condition_keys)
        sources = copy_arrays({name: _get_entry(item, key, label) for name, key in keys.items()})
        if not isinstance(sources.get("prompt", ""), str):
            raise UserError(
                f"The prompt {keys['prompt']!r} of {label} must be a str, got {type(sources['prompt']).__name__}. "
                f"Select other keys with {format_setting('dataset.condition_keys')}."
            )
        lengths = {}
        for camera, key in camera_keys.items():
            clips = split_videos(Deferred(functools.partial(read_frames, index, key, label)), layout, label)
            if "" not in clips:
                raise UserError(f"The {label} contains {len(clips)} videos. Return each camera under its own key.")
            conditions = Conditions(sources, clips[""], label)
            tags = {"camera": camera} if camera else {}
            videos[join_names(index, camera)] = ConditionedVideo(clips[""], conditions, str(index), camera, tags)
            lengths[camera] = len(clips[""])
        if len(set(lengths.values())) > 1:
            raise UserError(f"The cameras of {label} must have equally many frames, got {lengths}.")
        listed_items.clear()
    return group_recordings(videos)
