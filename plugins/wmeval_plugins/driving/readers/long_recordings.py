"""Long recordings of short tracks, as in NGSIM or highD, stored as one row for each state."""

import itertools
from collections.abc import Iterator, Sequence
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import LoadedScene, SampleLocator, SceneEpisode, SceneWindows, extract_windows
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, RoadMap, Scene, Tracks

MAX_DENSE_STATES = 1 << 22
"""The maximum track count times step count of a dense scene that is cropped from a sparse one."""
_MIN_SPARSE_STATES = 1 << 20
_MIN_OCCUPANCY = 0.25
_SAMPLE_CHUNK_SIZE = 16


@attrs.frozen(eq=False, kw_only=True)
class SparseScene:
    """A scene with R states of A tracks at T times, sorted by track and then by time."""

    id: str
    ego: str | None
    ids: tuple[str, ...]
    kinds: Array
    """(A,)"""
    sizes: Array
    """(A, 2)"""
    times: Array
    """(T,)"""
    offsets: Array
    """(A + 1,) The first row of each track, and R."""
    steps: Array
    """(R,) Indices into `times`."""
    states: Array
    """(R, 4)"""

    @property
    def is_mostly_empty(self) -> bool:
        """Whether a dense array of its states would be large, and much larger than its rows."""
        return len(self.ids) * len(self.times) > max(_MIN_SPARSE_STATES, len(self.steps) / _MIN_OCCUPANCY)

    def crop(self, tracks: Array, start: int, stop: int) -> Scene:
        """Return the dense scene of the track indices `tracks` over the steps from `start` to before `stop`."""
        if len(tracks) * (stop - start) > max(MAX_DENSE_STATES, len(self.steps) / _MIN_OCCUPANCY):
            raise wm.UserError(
                f"The task needs {len(tracks):,} tracks of the scene {self.id} over {stop - start:,} steps in memory, "
                f"and the limit is {MAX_DENSE_STATES:,} states. Split the recording with a `scene` column."
            )
        states = np.full((len(tracks), stop - start, 4), np.nan)
        for dense, track in zip(states, tracks.tolist(), strict=True):
            first, last = self.offsets[track : track + 2]
            rows = slice(*(first + np.searchsorted(self.steps[first:last], [start, stop])))
            dense[self.steps[rows] - start] = self.states[rows]
        ids, times = tuple(self.ids[track] for track in tracks.tolist()), self.times[start:stop]
        cropped = Tracks(ids=ids, kinds=self.kinds[tracks], sizes=self.sizes[tracks], times=times, states=states)
        return Scene(id=self.id, tracks=cropped, ego=self.ego if self.ego in ids else None)

    def to_dense(self) -> Scene:
        """Return the complete scene."""
        return self.crop(np.arange(len(self.ids)), 0, len(self.times))


@attrs.frozen(eq=False)
class LongRecording(SceneEpisode):
    """A sparse scene, of which only the tracks and steps around each sample are expanded."""

    content: SparseScene

    @override
    def read(self) -> Scene:
        return self.content.to_dense()

    @override
    def read_map(self) -> RoadMap | None:
        return None

    @override
    def validate(self) -> None:
        """The rows were validated when they were read."""

    @override
    def list_ego_indices(self) -> list[int]:
        scene = self.content
        if scene.ego is not None:
            return [scene.ids.index(scene.ego)]
        return np.flatnonzero(scene.kinds == Kind.VEHICLE).tolist()

    def _get_spans(self) -> tuple[Array, Array]:
        """Return (A,) the first step of each track, and the step after its last."""
        scene = self.content
        return scene.steps[scene.offsets[:-1]], scene.steps[scene.offsets[1:] - 1] + 1

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        starts, stops = self._get_spans()
        for ego in self.list_ego_indices():
            track = LoadedScene(self.id, self.content.crop(np.array([ego]), starts[ego], stops[ego]))
            for item in track.samples(future=future, stride=stride):
                if isinstance(item, wm.Sample):
                    step = int(np.searchsorted(self.content.times, item.locator.now))
                    yield wm.Sample(self.format_sample_id(item.locator.ego, step), self, item.locator)
                else:
                    yield item

    @override
    def get_windows(self, locators: Sequence[SampleLocator], times: Array, *, agents: bool) -> SceneWindows:
        return extract_windows(self._crop_samples(locators, times, agents), times, agents=agents)

    @override
    def get_causal_windows(self, locators: Sequence[SampleLocator], times: Array, *, agents: bool) -> SceneWindows:
        return extract_windows(self._crop_samples(locators, times, agents), times, agents=agents, causal=True)

    def _crop_samples(self, locators: Sequence[SampleLocator], times: Array, agents: bool) -> list[wm.Sample]:
        """Return a sample for each of `locators`, in a dense scene of only the tracks and steps of its window."""
        scene, (starts, stops) = self.content, self._get_spans()
        has_missing_yaw = np.logical_or.reduceat(np.isnan(scene.states[:, 2]), scene.offsets[:-1])
        samples: list[wm.Sample] = []
        for name, ego_locators in itertools.groupby(locators, lambda locator: locator.ego or scene.ego):
            ego = scene.ids.index(name)
            for chunk in itertools.batched(ego_locators, _SAMPLE_CHUNK_SIZE, strict=False):
                start_times = [locator.now for locator in chunk]
                # Two steps of margin, to interpolate and to derive the first speed.
                start = int(np.searchsorted(scene.times, min(start_times) + times[0])) - 2
                stop = int(np.searchsorted(scene.times, max(start_times) + times[-1])) + 2
                is_needed = (starts < stop) & (stops > start) & agents
                is_needed[ego] = True
                needs_all_steps = is_needed & has_missing_yaw  # a missing yaw depends on the rest of the track
                start = max(starts[needs_all_steps].min(initial=start), 0)
                stop = min(stops[needs_all_steps].max(initial=stop), len(scene.times))
                episode = LoadedScene(self.id, scene.crop(np.flatnonzero(is_needed), start, stop))
                samples += (wm.Sample(self.id, episode, locator) for locator in chunk)
        return samples
