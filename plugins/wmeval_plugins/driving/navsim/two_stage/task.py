"""The two-stage protocol, whose sample is a group of scenes, and its metric."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast, override

import attrs
import numpy as np
lazy import torch

import wmeval_sdk as wm
from wmeval_plugins.driving import coordinate_frames
from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim import cache
from wmeval_plugins.driving.navsim.dataset import NavsimSample
from wmeval_plugins.driving.navsim.plans import PlanSource
from wmeval_plugins.driving.navsim.scene import DT, PLAN_TIMES, STEP_COUNT
from wmeval_plugins.driving.navsim.submissions import read_submission
from wmeval_plugins.driving.navsim.two_stage.dataset import TwoStageLog
from wmeval_plugins.driving.navsim.two_stage.maps import read_map
from wmeval_plugins.driving.predictions import SavedPlans
from wmeval_plugins.driving.tasks import PlanInputTask
from wmeval_sdk.arrays import Array
from wmeval_sdk.media import prefetch
lazy from wmeval_plugins.driving.navsim.two_stage.scoring import aggregate_group, compute_weights, score_scenes

type _Sample = wm.Sample[tuple[NavsimSample, ...], TwoStageLog]


def _list_frames(samples: Sequence[_Sample]) -> list[NavsimSample]:
    return [frame for sample in samples for frame in sample.locator]


def _read_scenes(frames: Sequence[NavsimSample]) -> list[cache.ReactiveScene]:
    paths = [cast(Path, frame.source) for frame in frames]
    return list(
        map(
            cache.parse_reactive_scene,
            paths,
            prefetch(functools.partial(cache.decompress_file, p) for p in paths),
            strict=False,
        )
    )


@attrs.frozen(kw_only=True)
class TwoStageNavsim(PlanInputTask):
    """Scores a plan in each original and synthetic scene of a group, with reactive traffic."""

    frame: coordinate_frames.CoordinateFrame = "x-forward"
    """The coordinate frame of saved predictions, which are rear-axle poses."""

    version = 1
    fields = ("navsim_group_scores", "navsim_group_weights")

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Skip]:
        for log in dataset.episodes():
            if not isinstance(log, TwoStageLog):
                raise wm.UserError(
                    f"The task {self.name} needs the dataset navsim-two-stage-cache, got {dataset.name}."
                )
            for group in log.groups:
                if self.partial and isinstance(model, SavedPlans) and any(frame.token not in model for frame in group):
                    yield wm.Skip(group[0].token, "no prediction for a scene of the group")
                else:
                    yield wm.Sample(group[0].token, log, group, cost=len(group))

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        return ["route", *super().list_privileged_inputs(model)] if isinstance(model, wm.PlannerAdapter) else ()

    @override
    def list_required_plans(self, samples: Sequence[wm.Sample]) -> tuple[Sequence[str], Array]:
        return [frame.token for frame in _list_frames(samples)], PLAN_TIMES

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 12, 12  # about 300 scenes, over which the traffic simulation is vectorized

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        is_pickle = isinstance(predictions, Path) and predictions.suffix.lower() in (".pkl", ".pickle")
        return SavedPlans(read_submission(predictions, with_second_stage=True) if is_pickle else predictions)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {
            "horizon": "4 s",
            "interval": "0.5 s",
            "simulation": f"{STEP_COUNT} steps of {DT} s, in reactive traffic",
        }

    @override
    def prepare(self, job: wm.Job[wm.PlannerAdapter | SavedPlans, _Sample]) -> wm.Runner:
        source = PlanSource(self, job, _list_frames(job.samples))
        maps = {path: read_map(path) for path in {sample.episode.map_path for sample in job.samples}}

        def run(samples: Sequence[_Sample]) -> Iterator[wm.Batch | wm.Note]:
            frames = _list_frames(samples)
            reactive_scenes = _read_scenes(frames)
            scenes = {frame: reactive.scene for frame, reactive in zip(frames, reactive_scenes, strict=True)}
            plans = source.predict(scenes)
            if plans.poses.shape[-1] == 2:
                yield wm.Note("plans with no heading, for which the direction of travel is used", len(frames))
            paths = np.array(list(source.to_paths(plans, scenes).values()))
            scene_maps = [maps[sample.episode.map_path] for sample in samples for _ in sample.locator]
            scores = score_scenes(reactive_scenes, scene_maps, torch.from_numpy(paths).to(job.runtime.device))
            starts = np.array([scene.start[:3] for scene in scenes.values()])
            ends = from_frame(paths[:, -1, :2], starts)
            group_scores, group_weights = [], []
            for first, last in itertools.pairwise(np.cumsum([0, *(len(sample.locator) for sample in samples)])):
                group_scores.append({name: values[first:last].reshape(-1, 2) for name, values in scores.items()})
                synthetic_starts = starts[first + 2 : last, :2].reshape(-1, 2, 2)
                group_weights.append(compute_weights(ends[first : first + 2], synthetic_starts))
            yield wm.Batch(samples, dict(zip(self.fields, (group_scores, group_weights), strict=True)))

        return run


@attrs.frozen(kw_only=True)
class TwoStageEpdms(wm.Metric):
    """The EPDMS of NAVSIM v2's leaderboard: `combined`, both stages, and their sub-scores."""

    needs = TwoStageNavsim.fields
    unit = "%"
    better = "higher"
    column_style = wm.ColumnStyle("EPDMS", decimals=1, headline=("stage_one", "stage_two", "combined"))

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Array]:
        rows = list(map(aggregate_group, *(batch[field] for field in self.needs), strict=True))
        return {name: 100 * np.array([row[name] for row in rows]) for name in rows[0]}
