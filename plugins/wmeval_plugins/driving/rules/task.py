"""The task and the recipe `traffic-rules`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import DrivingEpisode, ListedItem, build_time_grid, extract_windows, get_episode
from wmeval_plugins.driving.predictions import select_most_likely_mode
from wmeval_plugins.driving.rules.records import make_draw_function
from wmeval_plugins.driving.rules.rule import Drives, select_rules
from wmeval_plugins.driving.synthetic import build_demo_scenes
from wmeval_plugins.driving.tasks import PlanBatch, PlanningTask
from wmeval_sdk.arrays import Array

RULE_NAMES = (
    "red_light",
    "stop_sign",
    "right_of_way",
    "speed_limit",
    "off_road",
    "wrong_way",
    "solid_line",
    "forbidden_zone",
)
_PAST_DURATION = 4.0
"""The seconds of recording that rules see before a drive, for example to detect an earlier stop."""


def build_drives(samples: Sequence[wm.Sample], times: Array, states: Array) -> Drives:
    """Build the `Drives` of `samples` from their `states` (B, T, 4), at evenly spaced `times` (T,) from 0."""
    scenes = {episode: episode.scene() for episode in dict.fromkeys(map(get_episode, samples))}
    recorded = extract_windows(samples, build_time_grid(-_PAST_DURATION, 0, times[1]), agents=False)
    return Drives(
        scenes=tuple(scenes[get_episode(sample)] for sample in samples),
        vehicles=tuple(str(sample.locator.ego or scenes[get_episode(sample)].ego) for sample in samples),
        times=recorded.now[:, None] + times,
        states=states,
        sizes=recorded.ego_size,
        past=recorded.ego[:, :-1],
    )


@attrs.frozen(kw_only=True)
class TrafficRules(PlanningTask):
    """Checks each plan in its recorded scene, up to the end of the ego's recording."""

    horizon: float = attrs.field(default=8.0, validator=attrs.validators.gt(0))
    """The seconds to plan. It is also the default `stride`, so that plans are consecutive."""
    interval: float = attrs.field(default=0.1, validator=attrs.validators.gt(0))
    """The seconds between steps."""

    fields = ("drives", "rules")

    @override
    def list_episode_samples(self, episode: DrivingEpisode, horizon: float) -> Iterator[ListedItem]:
        episode.scene()  # rejects pre-extracted samples and an unreadable map
        return episode.samples(future=0.0, stride=self.stride or horizon)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, str]:
        return PlanningTask.plan(attrs.evolve(self, stride=self.stride or self.horizon), model)

    @override
    def score(self, plan_batch: PlanBatch, job: wm.Job) -> Iterator[wm.Batch]:
        plan, ground_truth = (
            motion.resize_channels(select_most_likely_mode(plan_batch.plans), 4),
            plan_batch.ground_truth,
        )
        # A plan that equals the recording takes its speeds, which are more accurate than finite differences.
        is_replay = ~(np.abs(plan[..., :2] - ground_truth[..., :2]) > 1e-6).any((1, 2))
        plan[is_replay] = ground_truth[is_replay]
        plan[~np.logical_or.accumulate(np.isfinite(ground_truth[:, ::-1, 0]), axis=1)[:, ::-1]] = np.nan
        states, times = motion.prepend_start(plan, plan_batch.times, plan_batch.start)
        states[..., :3] = motion.infer_yaw(states, times)
        drives = build_drives(plan_batch.samples, times, motion.to_states(states, times))
        draw = make_draw_function(plan_batch.samples, drives, ground_truth)
        yield wm.Batch(plan_batch.samples, {"drives": drives}, shared={"rules": select_rules(job.metrics)}, draw=draw)

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterator[wm.Example]:
        yield wm.Example(Scenes(root=build_demo_scenes(5)), cls(), wm.adapter("constant-velocity"))


def build_recipe() -> wm.Recipe:
    """Build the recipe `traffic-rules`, with every built-in rule."""
    return wm.Recipe(
        dataset="scenes",
        task="traffic-rules",
        metrics=["overall", *RULE_NAMES, "step_compliance"],
        baselines=("log-replay", "idm", "constant-velocity"),
    )
