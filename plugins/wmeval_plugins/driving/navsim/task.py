"""NAVSIM's protocol: one 4 s plan for each sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
lazy import torch  # input is validated before torch loads

import wmeval_sdk as wm
from wmeval_plugins.driving import coordinate_frames
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import ListedItem, list_samples
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.navsim import recorded
from wmeval_plugins.driving.navsim.dataset import LoadedScenes, Log, NavsimSample, read_log_scenes
from wmeval_plugins.driving.navsim.plans import PlanSource
from wmeval_plugins.driving.navsim.scene import DT, HORIZON, INTERVAL, PAST_TIMES, PLAN_TIMES, STEP_COUNT, NavsimScene
from wmeval_plugins.driving.navsim.submissions import read_submission
from wmeval_plugins.driving.navsim.synthetic import made_up_scene
from wmeval_plugins.driving.predictions import SavedPlans
from wmeval_plugins.driving.tasks import PlanInputTask, PlanningTask
from wmeval_sdk.arrays import Array
lazy from wmeval_plugins.driving.navsim.score import PreviousSamples, count_steps_between
lazy from wmeval_plugins.driving.navsim.visualization import draw_sample


@attrs.frozen(eq=False)
class _FrameLocator:
    """The locator of a sample in its log."""

    frame: NavsimSample
    previous: NavsimSample | None
    """The sample that extended comfort compares it with."""


type _Sample = wm.Sample[_FrameLocator]


def _list_required_frames(samples: Iterable[_Sample]) -> list[NavsimSample]:
    """List the frames that need a plan: those of `samples` and their predecessors, scored or not."""
    frames = (frame for sample in samples for frame in (sample.locator.previous, sample.locator.frame) if frame)
    return list(dict.fromkeys(frames))


def _build_batch(
    samples: Sequence[_Sample],
    scenes: Mapping[NavsimSample, NavsimScene],
    paths: Mapping[NavsimSample, Array],
    device: torch.device,
) -> wm.Batch:
    """Build the batch of `samples` from the scenes and paths of their required frames."""
    locators = [sample.locator for sample in samples]
    frames = [locator.frame for locator in locators]
    previous_frames = [
        locator.previous if locator.previous and locator.previous in scenes else locator.frame for locator in locators
    ]
    step_offsets = np.array(
        [count_steps_between(b.time_us, a.time_us) for a, b in zip(frames, previous_frames, strict=True)]
    )

    def to_device(rows: Iterable[Array]) -> torch.Tensor:
        return torch.from_numpy(np.array(list(rows), np.float64)).to(device)

    previous = PreviousSamples(
        to_device(scenes[frame].start for frame in previous_frames),
        to_device(paths[frame] for frame in previous_frames),
        step_offsets,
    )
    return wm.Batch(
        samples,
        {
            "navsim_scenes": [scenes[frame] for frame in frames],
            "navsim_paths": to_device(paths[frame] for frame in frames),
            "navsim_earlier": previous,
        },
        draw=lambda index: draw_sample(frames[index], scenes[frames[index]], paths[frames[index]]),
    )


@attrs.frozen(kw_only=True)
class Navsim(PlanInputTask):
    """Gets a 4 s plan for each sample of a metric cache or recorded scene, from a planner or saved predictions."""

    frame: coordinate_frames.CoordinateFrame = "x-forward"
    """The coordinate frame of saved predictions: rear-axle poses for a metric cache, box centres for scenes."""
    remember: bool = False
    """Whether to cache each decompressed scene under `WMEVAL_CACHE`, which uses disk and speeds up later runs."""

    fields = ("navsim_scenes", "navsim_paths", "navsim_earlier")
    incidental = ("remember",)

    def _list_episode_samples(self, episode: wm.Episode, saved: SavedPlans | None) -> Iterator[ListedItem]:
        for sequence in [episode.frames] if isinstance(episode, Log) else recorded.list_ego_sequences(episode):
            if isinstance(sequence, wm.Skip | wm.Note):
                yield sequence
                continue
            previous = None
            for frame in sequence:
                if frame.synthetic:
                    yield wm.Skip(
                        frame.token, "a synthetic scene; the recipe navsim-two-stage gives the leaderboard's score"
                    )
                elif saved is not None and self.partial and frame.token not in saved:
                    yield wm.Skip(frame.token, "no prediction")
                else:
                    is_consecutive = previous is not None and count_steps_between(previous.time_us, frame.time_us)
                    yield wm.Sample(frame.token, episode, _FrameLocator(frame, previous if is_consecutive else None))
                    previous = frame

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        return ["route", *super().list_privileged_inputs(model)] if isinstance(model, wm.PlannerAdapter) else ()

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ListedItem]:
        saved, matched_count = model if isinstance(model, SavedPlans) else None, 0
        for item in list_samples(dataset, lambda episode: self._list_episode_samples(episode, saved)):
            matched_count += saved is not None and isinstance(item, wm.Sample) and item.id in saved
            yield item
        if saved is not None:
            yield wm.Note("predictions for samples that the task does not score", len(saved) - matched_count)

    @override
    def list_required_plans(self, samples: Sequence[wm.Sample]) -> tuple[Sequence[str], Array]:
        return [frame.token for frame in _list_required_frames(samples)], PLAN_TIMES

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 256, 256

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        is_pickle = isinstance(predictions, Path) and predictions.suffix.lower() in (".pkl", ".pickle")
        return SavedPlans(read_submission(predictions) if is_pickle else predictions)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {
            "horizon": "4 s",
            "interval": "0.5 s",
            "simulation": f"{STEP_COUNT} steps of {DT} s, in replayed traffic",
        }

    @override
    def export(self, samples: Sequence[wm.Sample], model: wm.ModelAdapter, out: Path) -> None:
        if isinstance(samples[0].episode, Log):
            raise wm.UserError("A metric cache has nothing to export. Make the submission with NAVSIM.")
        planning_task = PlanningTask(history=-PAST_TIMES[0], horizon=HORIZON, interval=INTERVAL)
        planning_task.export(recorded.get_recorded_samples(_list_required_frames(samples)), model, out)

    @override
    def prepare(self, job: wm.Job[wm.PlannerAdapter | SavedPlans, _Sample]) -> wm.Runner:
        source = PlanSource(self, job, _list_required_frames(job.samples))
        is_log = isinstance(job.samples[0].episode, Log)

        def run(samples: Sequence[_Sample]) -> Iterator[wm.Batch | wm.Skip | wm.Note]:
            batch_size = job.runtime.batch_size(cpu=64, gpu=256)
            batches = [samples[first : first + batch_size] for first in range(0, len(samples), batch_size)]
            required_frames = [frame for batch in batches for frame in _list_required_frames(batch)]
            scene_reader = (
                read_log_scenes(required_frames, self.remember)
                if is_log
                else recorded.read_recorded_scenes(required_frames)
            )
            for batch in batches:
                loaded = {frame: next(scene_reader) for frame in _list_required_frames(batch)}
                yield from (skip for sample in batch if isinstance(skip := loaded[sample.locator.frame], wm.Skip))
                scenes = {frame: scene for frame, scene in loaded.items() if isinstance(scene, NavsimScene)}
                if scored := [sample for sample in batch if sample.locator.frame in scenes]:
                    plans = source.predict(scenes)
                    if plans.poses.shape[-1] == 2:
                        yield wm.Note("plans with no heading, for which the direction of travel is used", len(scored))
                    if not is_log:
                        yield wm.Note(recorded.CAVEAT, len(scored))
                    yield _build_batch(scored, scenes, source.to_paths(plans, scenes), job.runtime.device)

        return run

    @classmethod
    @override
    def examples(cls, folder: Path) -> Iterator[wm.Example]:
        model = wm.adapter("constant-velocity")
        for version in (2, 1):
            scenes = [made_up_scene(seed, version=version, frame=frame) for seed in (1, 2) for frame in (0, 1)]
            yield wm.Example(LoadedScenes(scenes=scenes), cls(), model)
        yield wm.Example(Scenes(root=[bend(seconds=5), bend("fast", seconds=5, speed=14)]), cls(), model)
