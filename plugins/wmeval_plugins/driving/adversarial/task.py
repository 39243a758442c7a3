"""The task `adversarial-safety`: it lists variants, simulates them in the closed loop, and builds the batch fields."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
import shapely
from attrs.validators import ge, gt, le, min_len

import wmeval_sdk as wm
from wmeval_plugins.driving import visualization
from wmeval_plugins.driving.adversarial.adversaries import SCRIPTS, AdversaryKind
from wmeval_plugins.driving.adversarial.metrics import compute_time_to_collision
from wmeval_plugins.driving.adversarial.variants import Variant, build_origin, build_variant_scenarios, derive_variant
from wmeval_plugins.driving.closed_loop.collisions import find_first_collisions
from wmeval_plugins.driving.closed_loop.rollouts import Rollouts, Scenarios, Simulator
from wmeval_plugins.driving.closed_loop.routes import compute_progress
from wmeval_plugins.driving.closed_loop.task import ClosedLoop
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import (
    ListedItem,
    SampleLocator,
    build_time_grid,
    get_episode,
    iterate_batches,
    list_samples,
)
from wmeval_plugins.driving.observations import list_declared_inputs
from wmeval_plugins.driving.synthetic import build_demo_scenes
from wmeval_plugins.driving.tasks import PLANNER_BATCH_SIZE, get_planner_batch_size
from wmeval_sdk.lanes import to_complex

_HORIZON, _INTERVAL = 8.0, 0.1
"""In seconds. They are fixed, since the adversaries' timing assumes them."""


@attrs.frozen
class VariantLocator:
    """The `locator` of a variant: its recorded scenario, and the kind of its adversary."""

    scenario_id: str
    start: SampleLocator
    kind: AdversaryKind


def _build_batch(variants: Sequence[Variant], scenarios: Scenarios, rollouts: Rollouts) -> wm.Batch:
    samples, ego, agents = scenarios.samples, rollouts.ego, rollouts.agents
    ego_size, agent_sizes = scenarios.log.ego_size, scenarios.log.agent_sizes
    collision_time, _ = find_first_collisions(ego, ego_size, agents, agent_sizes, _INTERVAL)
    adversaries = np.stack([variant.adversary.states[-ego.shape[1] :] for variant in variants])
    adversary_sizes = np.array([variant.adversary.size for variant in variants])
    time_to_collision = compute_time_to_collision(ego, ego_size[:, None], adversaries, adversary_sizes[:, None])
    last_steps = np.ceil(np.fmin(collision_time, _HORIZON) / _INTERVAL - 1e-6).astype(int)
    paths = [states[: step + 1, :2] for states, step in zip(ego, last_steps, strict=True)]
    progress, deviation = [], []
    for variant, route, path in zip(variants, scenarios.routes, paths, strict=True):
        start, end = to_complex(path[[0, -1]])
        progress.append(compute_progress(route, start, variant.stop_position, end))
        continuation = variant.origin.approach.route.get_position(1e5)  # a fast ego drives past the route's end
        line = shapely.linestrings([*route, (continuation.real, continuation.imag)])
        deviation.append(shapely.distance(line, shapely.points(path)).max())
    drawn_steps = np.where(np.isnan(collision_time), time_to_collision.argmin(1), last_steps)
    drawn_agents = agents[np.arange(len(ego)), :, drawn_steps]

    def draw(index: int) -> wm.Picture:
        step = drawn_steps[index]
        foreground = [
            *visualization.sketch_line("prediction", paths[index][: step + 1]),
            *visualization.sketch_line("alert", adversaries[index, : step + 1]),
            *visualization.sketch_boxes("alert", adversaries[index, [step]], adversary_sizes[index]),
            *visualization.sketch_boxes("ego", ego[index, [step]], ego_size[index]),
        ]
        road = get_episode(samples[index]).get_road_map()
        sketch = visualization.sketch_scene(road, drawn_agents[index], agent_sizes[index], foreground)
        return {f"the ego and the adversary at {step * _INTERVAL:.1f} s": sketch}

    fields = {
        "adversary_kind": np.array([sample.locator.kind for sample in samples]),
        "collision_time": collision_time,
        "time_to_collision": time_to_collision,
        "progress": np.array(progress),
        "route_deviation": np.array(deviation),
    }
    return wm.Batch(samples, {**fields}, draw=draw)


@attrs.frozen(kw_only=True)
class AdversarialSafety(wm.Task):
    """A planner drives a recorded vehicle for 8 s, in variants of its scene that each add one scripted adversary."""

    kinds: tuple[AdversaryKind, ...] = attrs.field(default=tuple(SCRIPTS), validator=min_len(1))
    """The kinds of adversary."""
    variants: int = attrs.field(default=3, validator=[gt(0), le(1000)])
    """The number of variants of each kind that are drawn for each scenario."""
    stride: float = attrs.field(default=_HORIZON, validator=gt(0))
    """The seconds between the scenarios of one vehicle."""
    history: float = attrs.field(default=2.0, validator=[ge(0), le(60)])
    """The seconds of past that the planner observes."""
    lookahead: float = attrs.field(default=1.0, validator=ge(2 * _INTERVAL))
    """At each step, the planner plans one waypoint this many seconds ahead."""
    check_frame: bool = True
    """Whether to reject a first plan that appears to be in another coordinate frame."""

    accepts = (wm.PlannerAdapter,)
    model_options = ("history", "check_frame")
    fields = ("adversary_kind", "collision_time", "time_to_collision", "progress", "route_deviation")

    def _build_closed_loop(self) -> ClosedLoop:
        """Return the task that extracts the recorded scenarios, with routes along the complete recording."""
        return ClosedLoop(horizon=_HORIZON, interval=_INTERVAL, history=self.history, stride=self.stride, goal_share=1)

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ListedItem]:
        for item in list_samples(dataset, self._build_closed_loop().list_episode_samples):
            if not isinstance(item, wm.Sample):
                yield item
                continue
            for kind in dict.fromkeys(self.kinds):
                locator = VariantLocator(item.id, item.locator, kind)
                for index in range(self.variants):
                    yield wm.Sample(f"{item.id}/{kind}#{index}", item.episode, locator)

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        return list(dict.fromkeys(["route", "command", *list_declared_inputs(model)]))

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return PLANNER_BATCH_SIZE, PLANNER_BATCH_SIZE

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {
            "variants": f"up to {self.variants} for each scenario of each of {', '.join(self.kinds)}",
            "steps": f"{_HORIZON / _INTERVAL:.0f} of {_INTERVAL:g} s, after {self.history:g} s of history",
        }

    @override
    def prepare(self, job: wm.Job[wm.PlannerAdapter]) -> wm.Runner:
        closed_loop, times = self._build_closed_loop(), build_time_grid(-self.history, _HORIZON, _INTERVAL)
        world = wm.adapter("kinematic")
        assert isinstance(world, wm.WorldAdapter)
        simulator = Simulator(
            policy=job.model, world=world, lookahead=self.lookahead, goal_radius=0, check_frame=self.check_frame
        )

        def evaluate_samples(samples: Sequence[wm.Sample]) -> Iterator[wm.Batch | wm.Skip]:
            for batch in iterate_batches(samples, get_planner_batch_size(job.runtime)):
                starts = {
                    sample.locator.scenario_id: wm.Sample(
                        sample.locator.scenario_id, sample.episode, sample.locator.start
                    )
                    for sample in batch
                }
                recorded, _ = closed_loop.build_scenarios(list(starts.values()), job)
                origins = {name: build_origin(recorded, row, times) for row, name in enumerate(starts)}
                variants = []
                for sample in batch:
                    origin, seed = origins[sample.locator.scenario_id], job.seed_of(sample.id)
                    variant = derive_variant(recorded, origin, sample.locator.kind, sample, seed)
                    if isinstance(variant, wm.Skip):
                        yield variant
                    else:
                        variants.append(variant)
                if variants:
                    scenarios = build_variant_scenarios(recorded, variants)
                    yield _build_batch(variants, scenarios, simulator.run(scenarios))

        return evaluate_samples

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterator[wm.Example]:
        task = cls(kinds=("lead_brake", "pedestrian"), variants=1, stride=20)
        yield wm.Example(Scenes(root=build_demo_scenes(3)), task, wm.adapter("constant-velocity"))
