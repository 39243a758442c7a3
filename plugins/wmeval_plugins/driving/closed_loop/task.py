"""The task `closed-loop`: it extracts scenarios from recordings, simulates them, and builds the batch fields."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from attrs.validators import ge, gt, le, optional

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.closed_loop import routes
from wmeval_plugins.driving.closed_loop.collisions import find_first_collisions
from wmeval_plugins.driving.closed_loop.rollouts import Rollouts, Scenarios, Simulator
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import (
    TOO_SHORT_REASON,
    ListedItem,
    SceneWindows,
    build_time_grid,
    extract_windows,
    get_episode,
    iterate_batches,
    list_samples,
    require_driving_episode,
)
from wmeval_plugins.driving.observations import derive_commands, list_declared_inputs
from wmeval_plugins.driving.rules.records import make_draw_function
from wmeval_plugins.driving.rules.rule import select_rules
from wmeval_plugins.driving.rules.task import build_drives
from wmeval_plugins.driving.synthetic import build_demo_scenes
from wmeval_plugins.driving.tasks import PLANNER_BATCH_SIZE, get_planner_batch_size
from wmeval_sdk.arrays import Array
from wmeval_sdk.lanes import to_complex
from wmeval_sdk.scenes import Scene, Tracks

_MIN_DURATION = 2.0
"""The seconds of recording that a scenario needs."""
_MAX_STEPS, _MAX_ROLLOUTS = 10_000, 10_000


def _resolve_policy(source: Any) -> wm.PlannerAdapter:
    if not isinstance(policy := wm.adapter(source), wm.PlannerAdapter):
        setting = wm.format_setting("model")
        raise wm.UserError(f"The policy {policy.name} is not a wm.PlannerAdapter. The world model goes in {setting}.")
    return policy


def _replace_traffic(scene: Scene, log: SceneWindows, row: int, times: Array, agents: Array) -> Scene:
    """Return `scene` with the simulated `agents` (A, T, 4) of the rollout `row` instead of its recorded tracks."""
    is_used = log.agent_ids[row] != ""
    ids, kinds, sizes = tuple(log.agent_ids[row, is_used]), log.agent_kinds[row, is_used], log.agent_sizes[row, is_used]
    tracks = Tracks(ids=ids, kinds=kinds, sizes=sizes, times=times, states=agents[is_used])
    return Scene(id=scene.id, tracks=tracks.to_read_only(), map=scene.map)


@attrs.frozen(kw_only=True)
class ClosedLoop(wm.Task):
    """A policy drives a recorded vehicle to a goal on its recorded path, in the world that the model simulates."""

    policy: wm.PlannerAdapter = attrs.field(factory=lambda: _resolve_policy("idm"), converter=_resolve_policy)
    """The planner adapter that drives, or its name."""
    horizon: float = attrs.field(default=8.0, validator=ge(_MIN_DURATION))
    """The maximum duration of a rollout in seconds. It ends earlier if its vehicle's recording does."""
    interval: float = attrs.field(default=0.1, validator=gt(0))
    """The seconds between steps."""
    history: float = attrs.field(default=2.0, validator=ge(0))
    """The seconds of past that the models observe."""
    stride: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """Seconds between the scenarios of one vehicle. By default the horizon."""
    rollouts: int = attrs.field(default=1, validator=[gt(0), le(_MAX_ROLLOUTS)])
    """The number of rollouts of each scenario, each with a different seed."""
    goal_radius: float = attrs.field(default=2.0, validator=gt(0))
    """The distance in metres within which the goal is reached."""
    goal_share: float = attrs.field(default=0.8, validator=[gt(0), le(1.0)])
    """The goal is the recorded position after this fraction of the rollout's duration."""
    lookahead: float = attrs.field(default=1.0, validator=gt(0))
    """At each step, the policy plans one waypoint this many seconds ahead."""
    check_frame: bool = True
    """Whether to reject a first plan that appears to be in another coordinate frame."""

    version = 2
    accepts = (wm.WorldAdapter,)
    model_options = ("policy", "history", "check_frame")
    fields = (
        *("drives", "rules", "times", "arrived", "progress", "drift"),
        *("collision_time", "collided_with", "log_collision_time"),
    )

    def __attrs_post_init__(self) -> None:
        if self.interval > self.lookahead / 2:
            raise ValueError(
                f"`interval` must be at most half of `lookahead` ({self.lookahead:g} s), got {self.interval:g} s. "
                "The controller oscillates otherwise"
            )
        if (self.horizon + self.history) / self.interval > _MAX_STEPS:
            raise ValueError(f"a rollout would have over {_MAX_STEPS:,} steps, the limit. Increase `interval`")

    @property
    def _times(self) -> Array:
        return build_time_grid(0, self.horizon, self.interval)

    def _find_end_and_goal_steps(self, recorded: Array) -> tuple[Array, Array]:
        """Return the last step (B,) before the first gap in `recorded` (B, T, 4), and the goal's step (B,)."""
        step_counts = np.logical_and.accumulate(np.isfinite(recorded[:, 1:, 0]), axis=1).sum(1)
        return step_counts, (step_counts * self.goal_share + 1e-6).astype(int)

    def list_episode_samples(self, episode: wm.Episode) -> Iterator[ListedItem]:
        """List the rollouts of `episode`, and a `Skip` for each vehicle that has no scenario."""
        episode, too_short_reason = (
            require_driving_episode(episode),
            f"the vehicle is recorded for less than {_MIN_DURATION:g} s more",
        )
        episode.scene()  # rejects pre-extracted samples and an unreadable map
        if episode.caveat:
            yield wm.Note(episode.caveat)
        items = list(episode.samples(future=_MIN_DURATION, stride=self.stride or self.horizon))
        for item in items:
            if not isinstance(item, wm.Sample):
                yield (
                    wm.Skip(item.id, too_short_reason)
                    if isinstance(item, wm.Skip) and item.reason == TOO_SHORT_REASON
                    else item
                )
        for starts in iterate_batches([item for item in items if isinstance(item, wm.Sample)]):
            recorded = extract_windows(starts, self._times, agents=False).ego
            for start, path, step_count, goal in zip(
                starts, to_complex(recorded), *self._find_end_and_goal_steps(recorded), strict=True
            ):
                if (step_count + 1) * self.interval <= _MIN_DURATION:
                    yield wm.Skip(start.id, too_short_reason)
                elif abs(path[goal] - path[0]) < 2 * self.goal_radius:
                    yield wm.Skip(start.id, "the recorded vehicle hardly moves, so it has no goal to reach")
                else:
                    names = (
                        [start.id] if self.rollouts == 1 else [f"{start.id}#{index}" for index in range(self.rollouts)]
                    )
                    yield from (wm.Sample(name, episode, start.locator, float(step_count)) for name in names)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ListedItem]:
        return list_samples(dataset, self.list_episode_samples)

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        declared = [*list_declared_inputs(self.policy), *list_declared_inputs(model)]
        return list(dict.fromkeys(["route", "command", *declared]))

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return PLANNER_BATCH_SIZE, PLANNER_BATCH_SIZE

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {
            "policy": self.policy.name + (" (privileged)" if self.policy.privileged else ""),
            "steps": f"up to {len(self._times) - 1} of {self.interval:g} s, after {self.history:g} s of history",
            "goal": f"within {self.goal_radius:g} m of the recorded position at {self.goal_share:.0%} of the time",
        }

    def build_scenarios(self, samples: Sequence[wm.Sample], job: wm.Job) -> tuple[Scenarios, int]:
        """Return the scenarios of `samples`, and the number whose route falls back to the recorded path."""
        history = build_time_grid(-self.history, 0, self.interval)
        times = np.concatenate([history, self._times[1:]])
        log, causal_agents = extract_windows(samples, times), extract_windows(samples, times, causal=True).agents
        # Ordered by appearance, neither the number of slots in use nor their indices reveal the agents to come.
        is_present = np.isfinite(log.agents[..., 0])
        first_steps = np.where(is_present.any(-1), is_present.argmax(-1), len(times)).clip(len(history) - 1)
        order = np.argsort(first_steps, axis=1, kind="stable")
        log, rows = log.select_agents(order), np.arange(len(samples))[:, None]
        recorded = log.ego[:, len(history) - 1 :]
        step_counts, goal_steps = self._find_end_and_goal_steps(recorded)
        goals, maps = (
            recorded[np.arange(len(samples)), goal_steps],
            [get_episode(sample).get_road_map() for sample in samples],
        )
        paths = [states[: step + 1] for states, step in zip(recorded, goal_steps, strict=True)]
        lane_routes = [
            routes.find_lane_route(road, path) if road else None for road, path in zip(maps, paths, strict=True)
        ]
        scenarios = Scenarios(
            samples=samples,
            seeds=[job.seed_of(sample.id) for sample in samples],
            history=history,
            dt=self.interval,
            log=log,
            causal_agents=causal_agents[rows, order],
            first_steps=first_steps[rows, order],
            step_counts=step_counts,
            goals=to_complex(goals),
            routes=[
                routes.build_recorded_route(path) if route is None else route
                for route, path in zip(lane_routes, paths, strict=True)
            ],
            commands=derive_commands(goals[:, None], recorded[:, 0]),
        )
        return scenarios, sum(route is None for route in lane_routes)

    def _build_batch(
        self, samples: Sequence[wm.Sample], scenarios: Scenarios, rollouts: Rollouts, job: wm.Job
    ) -> wm.Batch:
        log, times, start = scenarios.log, self._times, len(scenarios.history) - 1
        find_collisions = functools.partial(
            find_first_collisions, rollouts.ego, log.ego_size, agent_sizes=log.agent_sizes, dt=times[1]
        )
        collision_time, agent_indices = find_collisions(rollouts.agents)
        log_collision_time = (
            find_collisions(log.agents[:, :, start:])[0] if rollouts.is_simulated.any() else collision_time
        )

        is_after_collision = times - self.interval >= collision_time[:, None] - motion.TIME_TOLERANCE
        is_after_collision[:, 0] = False
        driven = np.where(is_after_collision[..., None], np.nan, rollouts.ego)
        drives = build_drives(samples, times, driven)
        scenes = [
            _replace_traffic(scene, log, row, drives.times[row], rollouts.agents[row])
            if rollouts.is_simulated[row]
            else scene
            for row, scene in enumerate(drives.scenes)
        ]
        drives = attrs.evolve(drives, scenes=tuple(scenes))
        arrived, path = rollouts.arrived & np.isnan(collision_time), to_complex(driven)
        ends = path[np.arange(len(path)), np.isfinite(path).sum(1) - 1]
        progress = list(map(routes.compute_progress, scenarios.routes, path[:, 0], scenarios.goals, ends, strict=False))
        fields = {
            "drives": drives,
            "arrived": arrived,
            "progress": np.where(arrived, 1.0, progress),
            "drift": np.abs(path - to_complex(rollouts.bicycle))[:, 1:],
            "collision_time": collision_time,
            "collided_with": [
                ids[index] if index >= 0 else None for ids, index in zip(log.agent_ids, agent_indices, strict=True)
            ],
            "log_collision_time": log_collision_time,
        }
        draw = make_draw_function(samples, drives, log.ego[:, start:])
        return wm.Batch(samples, {**fields}, shared={"times": times, "rules": select_rules(job.metrics)}, draw=draw)

    @override
    def prepare(self, job: wm.Job[wm.WorldAdapter]) -> wm.Runner:
        simulator = Simulator(
            policy=self.policy,
            world=job.model,
            lookahead=self.lookahead,
            goal_radius=self.goal_radius,
            check_frame=self.check_frame,
        )

        def evaluate_samples(samples: Sequence[wm.Sample]) -> Iterator[wm.Batch | wm.Note]:
            for batch in iterate_batches(samples, get_planner_batch_size(job.runtime)):
                scenarios, fallback_count = self.build_scenarios(batch, job)
                if fallback_count:
                    yield wm.Note(
                        "rollouts whose route is the recorded path, since no lanes lead there", fallback_count
                    )
                yield self._build_batch(batch, scenarios, simulator.run(scenarios), job)

        return evaluate_samples

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterator[wm.Example]:
        task = cls(policy="constant-velocity", horizon=6, interval=0.25, stride=20)
        yield wm.Example(Scenes(root=build_demo_scenes(5)), task, wm.adapter("kinematic"))
