"""nuScenes scenes. Key frames count as 0.5 s apart, as in every benchmark, and the ego's point is its LiDAR."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import (
    SampleLocator,
    SceneEpisode,
    SceneWindows,
    build_time_grid,
    compact_agent_mask,
)
from wmeval_plugins.driving.motion import TIME_TOLERANCE, resample, resize_channels, to_states
from wmeval_plugins.driving.readers.files import encode_labels, read_json
from wmeval_plugins.driving.readers.nuscenes_tables import read_index, unpack_strings
from wmeval_plugins.driving.readers.poses import project_to_ground
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Scene, Tracks

EGO_SIZE = (4.084, 1.85)
STEP = 0.5
_PREDICTION_TIMES = build_time_grid(-2, 6, STEP)
_VISIBILITY_STEP_COUNT = 3  # ST-P3 labels the agents that are visible in any of its 3 input frames
_VALIDATION_RANGES = (
    (3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332), (344, 346), (519, 524),
    (552, 565), (625, 627), (629, 630), (632, 638), (770, 771), (775, 775), (777, 778), (780, 784), (794, 800),
    (802, 802), (904, 917), (919, 931), (962, 963), (966, 969), (971, 972), (1059, 1073),
)  # fmt: skip
VALIDATION_SCENES = frozenset(
    f"scene-{number:04}" for first, last in _VALIDATION_RANGES for number in range(first, last + 1)
)
_MINI_VALIDATION_SCENES = frozenset({"scene-0103", "scene-0916"})


@attrs.frozen(eq=False)
class NuScenesEpisode(SceneEpisode):
    """One scene, in the global frame."""

    tokens: tuple[str, ...]
    """(T,) Each key frame's sample token."""
    lidar: Array
    """(T, 3, 4) The LiDAR's rotation and position."""
    first_speed: float
    """The speed in m/s at the first key frame, from the pose of an earlier sensor reading. NaN without one."""
    instances: tuple[str, ...]
    kinds: Array
    boxes: Array
    """(boxes, 12) Instance, step, centre (3), forward direction (3), length, width, visibility, LiDAR points."""
    targets: tuple[str, ...] | None = None
    """The prediction challenge's `INSTANCE_SAMPLE` tokens, which replace the ego's samples."""

    default_stride = STEP

    @property
    @override
    def default_times(self) -> Array:
        return _PREDICTION_TIMES

    def _build_dense_boxes(self) -> tuple[Array, Array, Array]:
        """Return `boxes[:, 2:]` by track and step (A, T, 10), sizes (A, 2) and kinds (A,). Track 0 is the ego."""
        dense = np.full((1 + len(self.instances), len(self.tokens), 10), np.nan)
        dense[0, :, :3], dense[0, :, 3:6], dense[0, :, 6:8] = self.lidar[..., 3], self.lidar[..., 1], EGO_SIZE
        dense[1 + self.boxes[:, 0].astype(int), self.boxes[:, 1].astype(int)] = self.boxes[:, 2:]
        sizes = dense[np.arange(len(dense)), np.isnan(dense[..., 6]).argmin(1), 6:8]  # the first recorded size
        return dense, sizes, np.concatenate([[Kind.VEHICLE], self.kinds]).astype(int)

    @override
    def read(self) -> Scene:
        dense, sizes, kinds = self._build_dense_boxes()
        states = resize_channels(project_to_ground(dense[..., :3], dense[..., 3:6]), 4)
        states[0, 0, 3] = self.first_speed
        times = np.arange(len(self.tokens)) * STEP
        tracks = Tracks(ids=("ego", *self.instances), kinds=kinds, sizes=sizes, times=times, states=states)
        return Scene(id=self.id, tracks=tracks, ego="ego")

    @override
    def format_sample_id(self, ego: str, step: int) -> str:
        return self.tokens[step]

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        if self.targets is None:
            return super().samples(future=future, stride=stride)
        pairs = ((target, *target.split("_")) for target in self.targets)
        return (
            wm.Sample(name, self, SampleLocator(track, self.tokens.index(token) * STEP)) for name, track, token in pairs
        )

    def to_lidar_frame(self) -> LidarEpisode:
        """Return the scene with each sample in its LiDAR's frame, as planning papers evaluate it."""
        return LidarEpisode(**attrs.asdict(self, recurse=False))


@attrs.frozen(eq=False)
class LidarEpisode(NuScenesEpisode):
    """A scene whose every key frame is a sample in its LiDAR's frame, tilt included: x right, y forward."""

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        step_stride = max(round(min((stride or STEP) / STEP, len(self.tokens))), 1)
        for step in range(0, len(self.tokens), step_stride):
            yield wm.Sample(self.tokens[step], self, SampleLocator(None, step * STEP))

    @override
    def get_windows(self, locators: Sequence[SampleLocator], times: Array, *, agents: bool) -> SceneWindows:
        dense, sizes, kinds = self._build_dense_boxes()
        now = np.array([locator.now for locator in locators])
        step = np.rint(now / STEP).astype(int)
        # One extra past step gives the first speed.
        step_offsets = np.arange(
            np.floor(times[0] / STEP + TIME_TOLERANCE) - 1, np.ceil(times[-1] / STEP - TIME_TOLERANCE) + 1
        )
        window_steps = step[:, None] + step_offsets.astype(int)
        is_in_scene = (window_steps >= 0) & (window_steps < len(self.tokens))
        window_steps = window_steps.clip(0, len(self.tokens) - 1)
        is_present = (~np.isnan(dense[:, window_steps[:, 1:], 0]) & is_in_scene[:, 1:]).any(-1).T
        tracks, is_used = compact_agent_mask((is_present & agents) | (np.arange(len(dense)) == 0))
        window_boxes = np.where(
            (is_used[..., None] & is_in_scene[:, None])[..., None],
            dense[tracks[..., None], window_steps[:, None]],
            np.nan,
        )
        rotation, position = self.lidar[step, None, :, :3], self.lidar[step, None, None, :, 3]
        poses = resize_channels(
            project_to_ground((window_boxes[..., :3] - position) @ rotation, window_boxes[..., 3:6] @ rotation), 4
        )
        poses[:, 0, :, 3] = np.where(is_in_scene & (window_steps == 0), self.first_speed, np.nan)
        states = resample(to_states(poses, step_offsets * STEP), step_offsets * STEP, times)
        recent_steps = (step[:, None] - np.arange(_VISIBILITY_STEP_COUNT)).clip(0)
        agent_tracks, is_used = tracks[:, 1:], is_used[:, 1:]
        return SceneWindows(
            now=now,
            ego=states[:, 0],
            ego_size=sizes[tracks[:, 0]],
            agents=states[:, 1:],
            agent_sizes=np.where(is_used[..., None], sizes[agent_tracks], np.nan),
            agent_kinds=np.where(is_used, kinds[agent_tracks], 0),
            agent_ids=np.where(is_used, np.array(("ego", *self.instances), object)[agent_tracks], ""),
            seen=(dense[agent_tracks[..., None], recent_steps[:, None], 8] > 1).any(-1),
            sensed=resample(window_boxes[:, 1:, :, 9:], step_offsets * STEP, times)[..., 0] > 0,
        )


def _is_in_split(name: str, directory: Path, split: str | None) -> bool:
    if split == "all" or (split is None and not directory.name.endswith("trainval")):
        return True
    return (name in (_MINI_VALIDATION_SCENES if directory.name.endswith("mini") else VALIDATION_SCENES)) != (
        split == "train"
    )


def list_nuscenes_episodes(directory: Path, *, split: str | None, challenge: bool) -> Iterator[NuScenesEpisode]:
    """Yield the scenes of a nuScenes version.

    Args:
        directory: The directory of its JSON tables.
        split: `train`, `val` or `all`. None selects `val` of `v1.0-trainval`, and `all` of any other version.
        challenge: Whether the samples are the prediction challenge's agents, and not the ego.
    """
    directory = directory.resolve()
    index = read_index(directory)
    if not len(index["boxes"]):
        raise wm.UserError(f"{directory} has no annotations, like v1.0-test. Use tables that have them.")
    targets = read_json(directory.parent / "maps/prediction/prediction_scenes.json") if challenge else None
    tokens, instances, ends = unpack_strings(index["tokens"]), unpack_strings(index["instances"]), index["ends"]
    box_ends = np.searchsorted(index["boxes"][:, 1], ends)
    for scene_index, line in enumerate(unpack_strings(index["scenes"])):
        name, location = line.split("\t")
        if _is_in_split(name, directory, split):
            boxes, frames = (
                index["boxes"][box_ends[scene_index] : box_ends[scene_index + 1]].copy(),
                slice(*ends[scene_index:][:2]),
            )
            instance_indices, boxes[:, 0] = encode_labels(boxes[:, 0].astype(int).tolist())
            boxes[:, 1] -= frames.start
            yield NuScenesEpisode(
                name,
                tuple(tokens[frames]),
                index["lidar"][frames],
                float(index["first_speeds"][scene_index]),
                tuple(instances[instance_index] for instance_index in instance_indices),
                index["kinds"][instance_indices],
                boxes,
                None if targets is None else tuple(targets.get(name, ())),
                tags={"location": location},
            )
