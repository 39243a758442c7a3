"""Driving episodes and their samples. A sample is one ego at one time, with a time window of its scene."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import TIME_TOLERANCE, fill_yaw, resample, to_states
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, RoadMap, Scene
from wmeval_sdk.storage import Deferred

SCENE_CACHE_SIZE = 64
"""The number of cached scenes, which is also the maximum number in one batch."""
TOO_SHORT_REASON = "the ego is recorded for less than the horizon"
_SAMPLE_CHUNK_SIZE = 1024
_TRACK_CHUNK_SIZE = 64

type ListedItem = wm.Sample | wm.Skip | wm.Note


def build_time_grid(first: float, last: float, interval: float) -> Array:
    """Return the multiples of `interval` from `first` to `last`, inclusive."""
    return (
        np.arange(np.ceil(first / interval - TIME_TOLERANCE), np.floor(last / interval + TIME_TOLERANCE) + 1) * interval
    )


@attrs.frozen
class SampleLocator:
    """The `locator` of a sample in its scene."""

    ego: str | None
    """The id of the ego's track, or None for `Scene.ego`."""
    now: float
    """Seconds on the scene's clock."""


@attrs.frozen(eq=False, kw_only=True)
class SceneWindows:
    """B samples at T times, in map coordinates. A state is x, y, yaw, speed; NaN marks an absent value."""

    now: Array
    """(B,) Seconds on each scene's clock."""
    ego: Array
    """(B, T, 4)"""
    ego_size: Array
    """(B, 2)"""
    agents: Array
    """(B, A, T, 4) The agents that are present at any of the times, then padding."""
    agent_sizes: Array
    """(B, A, 2)"""
    agent_kinds: Array
    """(B, A)"""
    agent_ids: Array
    """(B, A) Strings, empty for padding."""
    seen: Array = attrs.field()
    """(B, A) False where the labels give the agent a low camera visibility up to `now`."""
    sensed: Array = attrs.field()
    """(B, A, T) False where the labels say that no LiDAR point hit the box."""

    @seen.default
    def _mark_all_seen(self) -> Array:
        return np.ones(self.agents.shape[:2], bool)

    @sensed.default
    def _mark_all_sensed(self) -> Array:
        return np.ones(self.agents.shape[:3], bool)

    def select_agents(self, agent_indices: Array) -> SceneWindows:
        """Return the windows with the agents at `agent_indices` (B, A), in that order."""
        rows = np.arange(len(agent_indices))[:, None]
        names = ("agents", "agent_sizes", "agent_kinds", "agent_ids", "seen", "sensed")
        return attrs.evolve(self, **{name: getattr(self, name)[rows, agent_indices] for name in names})


def _concatenate_windows(windows: Sequence[SceneWindows]) -> SceneWindows:
    if len(windows) == 1:
        return windows[0]
    agent_count = max(piece.agents.shape[1] for piece in windows)
    fields = {}
    for field in attrs.fields(SceneWindows):
        arrays = [getattr(piece, field.name) for piece in windows]
        if field.name in ("now", "ego", "ego_size"):
            fields[field.name] = np.concatenate(arrays)
            continue
        padding = {"f": np.nan, "O": ""}.get(arrays[0].dtype.kind, 0)
        padded = np.full((sum(map(len, arrays)), agent_count, *arrays[0].shape[2:]), padding, arrays[0].dtype)
        for array, end in zip(arrays, itertools.accumulate(map(len, arrays)), strict=True):
            padded[end - len(array) : end, : array.shape[1]] = array
        fields[field.name] = padded
    return SceneWindows(**fields)


def compact_agent_mask(is_selected: Array) -> tuple[Array, Array]:
    """Compact a mask (B, tracks) to padded track indices (B, A), and a mask (B, A) that is false for padding."""
    tracks = np.argsort(~is_selected, axis=1, kind="stable")[:, : is_selected.sum(1).max()]
    return tracks, np.take_along_axis(is_selected, tracks, 1)


@attrs.frozen(eq=False, kw_only=True)
class AnnotatedScene(Scene):
    """A scene with what its reader reports about the file."""

    skipped_egos: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """By track id, why a vehicle cannot be the ego."""
    notes: tuple[wm.Note, ...] = attrs.field(default=(), repr=False)


@attrs.frozen(eq=False)
class DrivingEpisode(wm.Episode):
    """An episode of the dataset `scenes`: a recorded scene, or pre-extracted samples."""

    caveat: ClassVar[str] = ""
    """A warning that any task which reads boxes must report."""

    @property
    def default_times(self) -> Array:
        """The history and future times of the format's benchmark, in seconds from the current time."""
        return _DEFAULT_TIMES

    @property
    def source(self) -> object:
        """A key that is equal for episodes whose samples one call of `get_windows` can extract."""
        return self

    def samples(self, *, future: float, stride: float | None) -> Iterator[ListedItem]:
        """List the episode's samples.

        Args:
            future: The seconds of recording that must follow a sample.
            stride: The seconds between samples. None selects the format's default, and infinity one for each ego.
        """
        raise NotImplementedError

    def get_windows(self, locators: Sequence[Any], times: Array, *, agents: bool) -> SceneWindows:
        """Extract the states around samples.

        Args:
            locators: The locators of B samples.
            times: (T,) Seconds from each sample's current time.
            agents: Whether to include the other road users.
        """
        raise NotImplementedError

    def get_causal_windows(self, locators: Sequence[Any], times: Array, *, agents: bool) -> SceneWindows:
        """Return `get_windows`, with NaN for each yaw that only a later step determines."""
        return self.get_windows(locators, times, agents=agents)

    def scene(self, *, with_map: bool = True) -> Scene:
        """Return the complete recording, read-only and cached."""
        raise wm.UserError(
            "The data has pre-extracted samples, but this task needs a whole scene. "
            f"Pass scenes with {wm.format_setting('data', 'PATH')}, or use the recipe trajectory."
        )

    def get_road_map(self) -> RoadMap | None:
        """Return the map, in the coordinate frame of `get_windows`."""
        return None


_DEFAULT_TIMES = build_time_grid(-2, 3, 0.1)


@attrs.frozen(eq=False)
class SceneEpisode(DrivingEpisode):
    """A recorded scene. A format implements `read`, and `read_map` if the map is a separate file."""

    default_stride: ClassVar[float] = 1.0

    def read(self) -> Scene:
        """Read the scene from its files."""
        raise NotImplementedError

    def read_map(self) -> RoadMap | None:
        """Read the map from its files."""
        return _load_scene(self)[0].map

    @override
    def validate(self) -> None:
        self.scene()

    @override
    def scene(self, *, with_map: bool = True) -> Scene:
        scene, _ = _load_scene(self)
        return attrs.evolve(scene, map=self.get_road_map()) if with_map else scene

    @override
    def get_road_map(self) -> RoadMap | None:
        return _load_road_map(self)

    def format_sample_id(self, ego: str, step: int) -> str:
        """Return the id of the sample of the track `ego` at `step`, which is its key in saved predictions."""
        return f"{self.id}/{ego}/{step}"

    def list_ego_indices(self) -> list[int]:
        """List the indices of the ego tracks: that of `Scene.ego` if it is set, otherwise every vehicle's."""
        scene, _ = _load_scene(self)
        if scene.ego is not None:
            return [scene.tracks.ids.index(scene.ego)]
        return np.flatnonzero(scene.tracks.kinds == Kind.VEHICLE).tolist()

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[ListedItem]:
        (scene, _), skipped_egos = _load_scene(self), dict[str, str]()
        if isinstance(scene, AnnotatedScene):
            skipped_egos |= scene.skipped_egos
            yield from scene.notes
        tracks, stride = scene.tracks, stride or self.default_stride
        for egos in itertools.batched(self.list_ego_indices(), _TRACK_CHUNK_SIZE, strict=False):
            is_start = _find_start_steps(tracks.states[list(egos)], tracks.times, future, stride)
            for ego, ego_starts in zip(egos, is_start, strict=True):
                name, start_steps = tracks.ids[ego], ego_starts.nonzero()[0].tolist()
                if name in skipped_egos or not start_steps:
                    reason = skipped_egos.get(name, TOO_SHORT_REASON)
                    yield wm.Skip(f"{self.id}/{name}", reason)
                    continue
                for step in start_steps:
                    yield wm.Sample(
                        self.format_sample_id(name, step), self, SampleLocator(name, float(tracks.times[step]))
                    )

    @override
    def get_windows(self, locators: Sequence[SampleLocator], times: Array, *, agents: bool) -> SceneWindows:
        return _extract_scene_windows(_load_scene(self)[0], locators, times, agents=agents)

    @override
    def get_causal_windows(self, locators: Sequence[SampleLocator], times: Array, *, agents: bool) -> SceneWindows:
        scene, recorded = _load_scene(self)
        if scene is recorded:
            return self.get_windows(locators, times, agents=agents)
        return _extract_scene_windows(recorded, locators, times, agents=agents)


def _find_start_steps(states: Array, clock: Array, future: float, stride: float) -> Array:
    """Return a mask (A, T) of the steps of `states` (A, T, 4) at which a sample starts."""
    states = to_states(states, clock)
    last = np.where(np.isnan(states[..., 0]), -np.inf, clock).max(1, initial=-np.inf)[:, None]
    # A sample starts once the speed is known, which without a recorded one takes two steps.
    is_usable = ~np.isnan(states[..., [0, 3]]).any(-1) & (clock < last) & (clock + future <= last + TIME_TOLERANCE)
    jitter = np.diff(clock).min(initial=np.inf) / 4
    strides = np.where(is_usable, (clock - clock[is_usable.argmax(1), None] + jitter) // stride, -1)
    return np.asarray(strides > np.maximum.accumulate(np.insert(strides[:, :-1], 0, -1, 1), 1))  # first of each stride


def _extract_scene_windows(
    scene: Scene, locators: Sequence[SampleLocator], times: Array, *, agents: bool
) -> SceneWindows:
    tracks, track_indices = scene.tracks, {name: track_index for track_index, name in enumerate(scene.tracks.ids)}
    egos = np.array([track_indices[locator.ego or scene.ego or ""] for locator in locators])
    now = np.array([locator.now for locator in locators])
    start_times, start_index = np.unique(now, return_inverse=True)
    window_times, is_read = start_times[:, None] + times, np.zeros(len(track_indices), bool)
    if agents:
        window_steps = np.unique((np.searchsorted(tracks.times, window_times + TIME_TOLERANCE, "right") - 1).clip(0))
        is_read |= ~np.isnan(tracks.states[:, window_steps, 0]).all(1)
    is_read[egos] = True
    read_tracks = np.flatnonzero(is_read)
    # In chunks, since a long recording has many tracks that each span few of its steps.
    chunks = np.split(read_tracks, range(_TRACK_CHUNK_SIZE, len(read_tracks), _TRACK_CHUNK_SIZE))
    states = np.concatenate(
        [resample(to_states(tracks.states[chunk], tracks.times), tracks.times, window_times) for chunk in chunks]
    )
    present = np.asarray(~np.isnan(states[..., 0]).all(-1))
    agent_indices, is_used = compact_agent_mask(present.T[start_index] & (read_tracks != egos[:, None]) & agents)
    agent_tracks = read_tracks[agent_indices]
    return SceneWindows(
        now=now,
        ego=states[np.searchsorted(read_tracks, egos), start_index],
        ego_size=tracks.sizes[egos],
        agents=np.where(is_used[..., None, None], states[agent_indices, start_index[:, None]], np.nan),
        agent_sizes=np.where(is_used[..., None], tracks.sizes[agent_tracks], np.nan),
        agent_kinds=np.where(is_used, tracks.kinds[agent_tracks], 0),
        agent_ids=np.where(is_used, np.array(tracks.ids, object)[agent_tracks], ""),
    )


@functools.lru_cache(SCENE_CACHE_SIZE)
def _load_scene(episode: SceneEpisode) -> tuple[Scene, Scene]:
    """Return the scene with a yaw for every box, and as it was recorded. They are one object if no yaw is missing."""
    recorded = episode.read()
    recorded = attrs.evolve(recorded, tracks=recorded.tracks.to_read_only())
    states, times = recorded.tracks.states, recorded.tracks.times
    incomplete = np.flatnonzero((np.isnan(states[..., 2]) & ~np.isnan(states[..., 0])).any(1))
    if not len(incomplete):
        return recorded, recorded
    # A box without a yaw would collide with nothing. Until it first moves, it is scored facing the way that it will.
    states = states.astype(np.float64)
    for track in incomplete:
        states[track, :, 2] = fill_yaw(to_states(states[track], times), times)[:, 2]
    return attrs.evolve(recorded, tracks=attrs.evolve(recorded.tracks, states=states).to_read_only()), recorded


@functools.lru_cache(SCENE_CACHE_SIZE)
def _load_road_map(episode: SceneEpisode) -> RoadMap | None:
    return episode.read_map()


@attrs.frozen(eq=False)
class LoadedScene(SceneEpisode):
    """A scene that is identified by its content instead of a file. It is in memory, or built on demand."""

    content: Scene | Deferred[Scene]

    @override
    def read(self) -> Scene:
        return self.content.load() if isinstance(self.content, Deferred) else self.content


def get_episode(sample: wm.Sample[Any, DrivingEpisode]) -> DrivingEpisode:
    """Return the episode of `sample`."""
    return sample.episode


def require_driving_episode(episode: wm.Episode) -> DrivingEpisode:
    """Return `episode`, or raise `UserError` if it is not a `DrivingEpisode`."""
    if not isinstance(episode, DrivingEpisode):
        raise wm.UserError(f"{episode.id} is not a driving scene. Use the dataset 'scenes'.")
    return episode


def _group_by_source(samples: Sequence[wm.Sample]) -> Iterator[list[wm.Sample]]:
    return (list(group) for _, group in itertools.groupby(samples, operator.attrgetter("episode.source")))


def extract_windows(
    samples: Sequence[wm.Sample], times: Array, *, agents: bool = True, causal: bool = False
) -> SceneWindows:
    """Return the ego and the agents at `times` seconds from each sample's current time.

    Args:
        samples: Samples that driving episodes listed.
        times: (T,) Increasing.
        agents: Whether to include the other road users.
        causal: Whether to leave a yaw NaN if only a later step determines it, as an observation must.
    """
    windows = []
    for group in _group_by_source(samples):
        episode = get_episode(group[0])
        get_windows = episode.get_causal_windows if causal else episode.get_windows
        windows.append(get_windows([sample.locator for sample in group], times, agents=agents))
    return _concatenate_windows(windows)


def list_samples(
    dataset: wm.Dataset, list_episode: Callable[[wm.Episode], Iterable[ListedItem]]
) -> Iterator[ListedItem]:
    """Yield what `list_episode` lists for each episode of `dataset`.

    Raises:
        UserError: With the problems of all episodes. Nothing is yielded after the first, so a limit cannot hide it.
    """
    with wm.ErrorCollector() as errors:
        for episode in dataset.episodes():
            with errors.catch():
                items = list(list_episode(episode))
            if not errors.messages:
                yield from items


def iterate_batches(
    samples: Sequence[wm.Sample], batch_size: int = _SAMPLE_CHUNK_SIZE
) -> Iterator[Sequence[wm.Sample]]:
    """Yield consecutive batches of at most `batch_size` samples, whose scenes all fit in the scene cache."""
    groups = _group_by_source(samples)
    while chunk := [sample for group in itertools.islice(groups, SCENE_CACHE_SIZE) for sample in group]:
        yield from (chunk[start : start + batch_size] for start in range(0, len(chunk), batch_size))
