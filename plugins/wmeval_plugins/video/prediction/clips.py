"""Cutting episodes into clips, and decoding the frames that overlapping clips share once."""

import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.recordings import RecordingEpisode
from wmeval_plugins.video.video_slices import VideoSlice
from wmeval_sdk.geometry import Size, cut_conditions
from wmeval_sdk.media import Frame, Recording, Video, group_recordings


@attrs.frozen(eq=False)
class Clip:
    """The frames of one camera that a sample reads and scores.

    Attributes:
        recording: The episode.
        camera: A key of `recording.cameras`.
        context: The indices of the context frames that the model reads.
        future: The indices of the scored frames.
        part: The prefix of the camera's scores. It is empty if the dataset has one camera.
        substitute: Another episode, and the index of its first action that replaces the true ones in `delta_psnr`.
    """

    recording: Recording
    camera: str
    context: range
    future: range
    part: str = ""
    substitute: tuple[Recording, int] | None = None

    @property
    def video(self) -> Video:
        """The camera's video of the entire episode."""
        return self.recording.cameras[self.camera]

    def build_conditions(self, names: Collection[str] | None, *, is_counterfactual: bool = False) -> dict[str, Any]:
        """Return the episode's tags, the camera, and the conditions in `names` (by default, all) of this clip."""
        recording = self.recording
        episode = {"actions": recording.actions, "states": recording.states, "prompt": recording.prompt}
        conditions = {**recording.tags, "camera": self.camera}
        conditions |= cut_conditions(episode, self.context, self.future, names)
        if is_counterfactual and self.substitute:
            other, start = self.substitute
            future = [index - self.context[-1] + start for index in self.future]
            conditions |= cut_conditions({"actions": other.actions}, [start], future, ["actions"])
        return conditions


type ClipSample = wm.Sample[Clip, RecordingEpisode]


def list_episodes(dataset: wm.Dataset) -> list[RecordingEpisode]:
    """Return the episodes of a dataset of recordings, or of one whose episodes each have a `video`."""
    episodes = list(dataset.episodes())
    if len(recorded := [e for e in episodes if isinstance(e, RecordingEpisode)]) == len(episodes):
        return recorded
    videos = {episode.id: video for episode in episodes if isinstance(video := getattr(episode, "video", None), Video)}
    if len(videos) < len(episodes):
        raise wm.UserError(f"The episodes of {dataset.name} have no `video`. Use the dataset `lerobot` or `torch`.")
    tags = {episode.id: episode.tags for episode in episodes}
    recordings = (attrs.evolve(r, tags={**r.tags, **tags.get(r.id, {})}) for r in group_recordings(videos))
    return list(map(RecordingEpisode.from_recording, recordings))


def name_camera_parts(episodes: Sequence[RecordingEpisode]) -> dict[str, str]:
    """Return the score prefix of each camera: the last component of its key, unless that is ambiguous."""
    short_names = {camera: camera.rpartition(".")[2] for episode in episodes for camera in episode.recording.cameras}
    if len(short_names) == 1:
        return dict.fromkeys(short_names, "")
    counts = Counter(short_names.values())
    names = {camera: name if counts[name] == 1 else camera for camera, name in short_names.items()}
    return {camera: f"{name}_camera" if name.endswith("reference") else name for camera, name in names.items()}


class SubstituteSelector:
    """Selects `action_count` consecutive actions of another episode, by a hash that no seed or `limit` affects."""

    def __init__(self, episodes: Sequence[RecordingEpisode], action_count: int) -> None:
        self._action_count = action_count
        self._candidates: dict[int, list[Recording]] = {}
        for recording in (episode.recording for episode in episodes):
            if recording.actions is not None and len(recording.actions) > action_count:
                self._candidates.setdefault(recording.actions.shape[1], []).append(recording)

    def select(self, recording: Recording, start: int) -> tuple[Recording, int] | None:
        """Return the substitute for the clip of `recording` at `start`, or None if no other episode has one."""
        candidates = [] if recording.actions is None else self._candidates.get(recording.actions.shape[1], [])
        if len(candidates) < 2:
            return None
        checksum = zlib.crc32(f"{recording.id}/{start}".encode(errors="surrogateescape"))
        quotient, index = divmod(checksum, len(candidates) - 1)
        other = candidates[-1] if candidates[index] is recording else candidates[index]
        # The action of the last frame may be undefined, so it is never selected.
        return other, quotient % (len(other.actions) - self._action_count)  # type: ignore[arg-type]


@attrs.frozen(eq=False)
class DecodedClip:
    """A sample with its frames, each uint8 (H, W, 3)."""

    sample: ClipSample
    context: list[Frame]
    future: list[Frame]

    @property
    def size(self) -> Size:
        """The (H, W) at which the clip is scored."""
        return self.future[0].shape[:2]


def decode_clips(samples: Sequence[ClipSample], size: Size | None) -> Iterator[DecodedClip]:
    """Decode `samples` in one pass over each video, and retain only the frames that later clips may read."""
    for video, group in itertools.groupby(samples, key=lambda sample: sample.locator.video):
        video_samples = list(group)
        indices = sorted({index for s in video_samples for index in (*s.locator.context, *s.locator.future)})
        decoded = zip(indices, VideoSlice(video, stretch=size).frames(indices), strict=True)
        frames: dict[int, Frame] = {}
        for sample in video_samples:
            clip = sample.locator
            while clip.future[-1] not in frames:
                index, frame = next(decoded)
                frames[index] = frame
            frames = {index: frame for index, frame in frames.items() if index >= clip.context[0]}
            if len(sizes := {frame.shape[:2] for frame in frames.values()}) > 1:
                raise wm.UserError(
                    f"The frames of {sample.id} have several sizes: {wm.first_few(sorted(sizes))}. "
                    f"Use {wm.format_setting('task.size', 'H,W')}."
                )
            yield DecodedClip(sample, [frames[i] for i in clip.context], [frames[i] for i in clip.future])
