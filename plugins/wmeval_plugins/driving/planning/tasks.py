"""The open-loop tasks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.coordinate_frames import CoordinateFrame, from_map
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import DrivingEpisode, extract_windows
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.motion import as_floats, infer_yaw, prepend_start, to_frame
from wmeval_plugins.driving.planning.fields import TRAJECTORY_FIELDS, trajectory_fields
from wmeval_plugins.driving.planning.protocols import CENTRE_AHEAD, START, VAD, Surroundings
from wmeval_plugins.driving.readers.nuscenes import NuScenesEpisode
from wmeval_plugins.driving.readers.samples import CutSamples
from wmeval_plugins.driving.tasks import PlanBatch, PlanningTask
from wmeval_plugins.driving.visualization import sketch_plan
from wmeval_sdk.arrays import Array


def _make_draw_function(
    samples: Sequence[wm.Sample], ground_truth: Array, modes: Array, seconds: float = 0
) -> Callable[[int], wm.Picture]:
    caption = f"plan and ground truth, among the agents at {seconds:g} s"
    return lambda index: {caption: sketch_plan(samples[index], ground_truth[index], modes[index], seconds=seconds)}


def _compute_embeddings(encode: Callable[..., Any], fields: dict[str, Array], times: Array) -> dict[str, Array]:
    """Encode each plan and its ground truth in the frame of the start pose. NaN if the ground truth has gaps."""
    start, path_pairs = fields["start"], np.stack([fields["plan"], fields["true_trajectory"]])[..., :2]
    is_complete, has_start = ~np.isnan(path_pairs).any((0, 2, 3)), ~np.isnan(start[:, 0])
    groups = []
    for rows, (paths, seconds) in (
        (has_start, prepend_start(path_pairs, times, start)),
        (~has_start, (path_pairs, times)),
    ):
        if len(seconds) < 3 or not (rows := rows & is_complete).any():
            continue
        origin = infer_yaw(paths[1, rows], seconds)[:, 0]
        origin[:, 2] = np.where(np.isnan(start[rows, 2]), origin[:, 2], start[rows, 2])
        encoded = as_floats(encode(np.concatenate(to_frame(paths[:, rows], origin[:, None])), seconds.copy())).copy()
        if encoded.ndim != 2 or len(encoded) != 2 * rows.sum() or not np.isfinite(encoded).all():
            raise wm.UserError(
                f"`task.encoder` must return finite values of shape ({2 * rows.sum()}, D), one vector per path; "
                f"got shape {encoded.shape} with {np.count_nonzero(~np.isfinite(encoded))} non-finite values."
            )
        groups.append((rows, encoded.reshape(2, -1, encoded.shape[1])))
    embeddings = np.full((2, len(start), max((vectors.shape[-1] for _, vectors in groups), default=1)), np.nan)
    for rows, vectors in groups:  # D may depend on the step count; zero padding preserves the cosine
        embeddings[:, rows] = np.pad(vectors, [(0, 0), (0, 0), (0, embeddings.shape[-1] - vectors.shape[-1])])
    return {"plan_embedding": embeddings[0], "true_embedding": embeddings[1]}


@attrs.frozen(kw_only=True)
class Trajectory(PlanningTask):
    """Pairs each plan with the recorded trajectory."""

    encoder: wm.Extractor | None = attrs.field(default=None, converter=attrs.converters.optional(wm.extractor))
    """A behaviour encoder: its function maps paths (B, T, 2) in the ego's frame and their times (T,) to (B, D)."""

    reads_boxes = False

    @property
    @override
    def fields(self) -> Collection[str]:
        return (*TRAJECTORY_FIELDS, *(("plan_embedding", "true_embedding") if self.encoder else ()))

    @override
    def score(self, plan_batch: PlanBatch, job: wm.Job) -> Iterator[wm.Batch | wm.Skip]:
        samples, plans = plan_batch.samples, plan_batch.plans
        fields = trajectory_fields(plans.poses, plan_batch.ground_truth, plan_batch.start, plans.probabilities)
        if (is_unrecorded := np.asarray(np.isnan(plan_batch.ground_truth[..., 0]).all(1))).any():
            yield from (
                wm.Skip(sample.id, "no step of its future is recorded") for sample in compress(samples, is_unrecorded)
            )
            samples = list(compress(samples, ~is_unrecorded))
            fields = {name: values[~is_unrecorded] for name, values in fields.items()}
        if samples:
            if self.encoder:
                fields |= _compute_embeddings(job.runtime.extractor(self.encoder), fields, plan_batch.times)
            draw = _make_draw_function(samples, fields["true_trajectory"], fields["trajectories"])
            yield wm.Batch(samples, {**fields}, shared={"times": plan_batch.times}, draw=draw)

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        scenes = Scenes(root=[bend(seconds=5), bend("fast", seconds=5, speed=14)])
        yield wm.Example(scenes, cls(encoder="kinematic"), wm.adapter("constant-velocity"))


@attrs.frozen(kw_only=True)
class NuScenesPlanning(PlanningTask):
    """Six waypoints over 3 s among the recorded agents. Its fields have x right of the ego and y forward."""

    horizon: float | None = attrs.field(default=3.0, validator=attrs.validators.in_([3.0]))
    """Seconds to plan. The protocols fix it at 3."""
    interval: float | None = attrs.field(default=0.5, validator=attrs.validators.in_([0.5]))
    """Seconds between waypoints. The protocols fix it at 0.5."""
    frame: CoordinateFrame = "y-forward"
    """The coordinate frame of saved predictions."""

    fields = (*TRAJECTORY_FIELDS, "surroundings")

    @override
    def adapt_episode(self, episode: DrivingEpisode) -> DrivingEpisode:
        if isinstance(episode, CutSamples) and not episode.has_agents:
            raise wm.UserError("The samples have no `agents` to collide with. Add them, or use the recipe trajectory.")
        if not isinstance(episode, NuScenesEpisode):
            return episode
        if episode.targets is not None:
            setting = wm.format_setting("dataset.challenge", True)
            raise wm.UserError(f"This task plans for the ego. For {setting}, use the recipe trajectory.")
        return episode.to_lidar_frame()

    @override
    def prepare(self, job: wm.Job) -> wm.Runner:
        episode, has_vad = job.samples[0].episode, any(isinstance(metric, VAD) for metric in job.metrics)
        if has_vad and isinstance(episode, CutSamples) and episode.is_missing_current_agents:
            raise wm.UserError(
                "The samples have no agent at time 0, and vad collides only with those. "
                "Add that step to `times`, `trajectories` and `agents`, or leave vad out with "
                f"{wm.format_setting('metrics', ['exact', 'uniad', 'stp3', 'sparsedrive'])}."
            )
        return super().prepare(job)

    @override
    def score(self, plan_batch: PlanBatch, job: wm.Job) -> Iterator[wm.Batch]:
        samples, start = plan_batch.samples, plan_batch.start
        if np.isnan(start[:, :3]).any():
            raise wm.UserError(
                "The ego's pose at time 0 is unknown. Give it in the data, or if the data is in the ego's frame, "
                f"pass {wm.format_setting('dataset.frame', 'y-forward')} (or x-forward)."
            )

        def to_ego_frame(poses: Array) -> Array:
            ego = start.reshape(len(start), *[1] * (poses.ndim - 2), -1)
            # Round, so that the transform's floating-point error cannot move a point across a cell boundary.
            return np.round(from_map(poses[..., :3], "y-forward", ego), 9)

        windows = extract_windows(samples, np.concatenate([[0], plan_batch.times]))
        is_lidar_origin = [isinstance(sample.episode, NuScenesEpisode | CutSamples) for sample in samples]
        surroundings = Surroundings(
            ego_box=np.column_stack([windows.ego_size, np.where(is_lidar_origin, CENTRE_AHEAD, 0)]),
            poses=to_ego_frame(windows.agents[:, :, 1:]),
            sizes=windows.agent_sizes,
            kinds=windows.agent_kinds,
            present=~np.isnan(windows.agents[:, :, 0, 0]),
            seen=windows.seen,
            sensed=windows.sensed[..., 1:],
        )
        modes, ground_truth = to_ego_frame(plan_batch.plans.poses), to_ego_frame(plan_batch.ground_truth)
        fields = trajectory_fields(
            modes, ground_truth, np.tile(START, (len(samples), 1)), plan_batch.plans.probabilities
        )
        draw = _make_draw_function(samples, plan_batch.ground_truth, plan_batch.plans.poses, plan_batch.times[-1])
        yield wm.Batch(samples, {**fields, "surroundings": surroundings}, shared={"times": plan_batch.times}, draw=draw)

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        scenes = Scenes(root=[bend(seconds=5), bend("fast", seconds=5, speed=14)])
        yield wm.Example(scenes, cls(), wm.adapter("constant-velocity"))
