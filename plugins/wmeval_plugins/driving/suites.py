"""The suite of Algorithm 14, and the task that lets its planners drive in the closed loop."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.driving.closed_loop.task import ClosedLoop
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.episodes import ListedItem
from wmeval_plugins.driving.synthetic import build_demo_scenes


def _resolve_world(source: Any) -> wm.WorldAdapter:
    if not isinstance(world := wm.adapter(source), wm.WorldAdapter):
        setting = wm.format_setting("model")
        raise wm.UserError(f"The world model {world.name} is not a wm.WorldAdapter. The planner goes in {setting}.")
    return world


@attrs.frozen(kw_only=True)
class ClosedLoopPlanner(wm.Task):
    """The task `closed-loop` with the planner as the model, and the world model as an option."""

    world: wm.WorldAdapter = attrs.field(factory=lambda: _resolve_world("kinematic"), converter=_resolve_world)
    """The world adapter that simulates the scene, or its name."""
    horizon: float = 8.0
    """The maximum duration of a rollout in seconds."""
    history: float = 2.0
    """The seconds of past that the models observe."""
    rollouts: int = 1
    """The number of rollouts of each scenario, each with a different seed."""
    check_frame: bool = True
    """Whether to reject a first plan that appears to be in another coordinate frame."""

    version = ClosedLoop.version
    accepts = (wm.PlannerAdapter,)
    model_options = ("history", "check_frame")
    fields = ClosedLoop.fields

    def __attrs_post_init__(self) -> None:
        self._build_closed_loop("constant-velocity")  # validates the options

    def _build_closed_loop(self, policy: Any) -> ClosedLoop:
        return ClosedLoop(
            policy=policy,
            horizon=self.horizon,
            history=self.history,
            rollouts=self.rollouts,
            check_frame=self.check_frame,
        )

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[ListedItem]:
        return self._build_closed_loop(model).samples(dataset, self.world)

    @override
    def list_privileged_inputs(self, model: wm.ModelAdapter) -> Sequence[str]:
        return self._build_closed_loop(model).list_privileged_inputs(self.world)

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return self._build_closed_loop(model).get_work_unit_size(self.world)

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        return {"world": self.world.name, **self._build_closed_loop(model).plan(self.world)}

    @override
    def prepare(self, job: wm.Job[wm.PlannerAdapter]) -> wm.Runner:
        world_job: wm.Job = job
        return self._build_closed_loop(job.model).prepare(attrs.evolve(world_job, model=self.world))

    @classmethod
    @override
    def examples(cls, directory: Path, /) -> Iterator[wm.Example]:
        yield wm.Example(Scenes(root=build_demo_scenes(2)), cls(horizon=4), wm.adapter("constant-velocity"))


def build_planning_suite() -> wm.Suite:
    """Build the suite with one recipe for each procedure of Algorithm 14, and `constant-velocity` as the baseline."""
    long_horizon = wm.recipe("long-horizon-planning")
    long_horizon_metrics = dict.fromkeys(
        [*(metric.name for metric in long_horizon.metrics), "expert_indistinguishability"]
    )
    closed_loop = wm.Recipe(
        name="closed-loop-planner",
        dataset="scenes",
        task="closed-loop-planner",
        metrics=["success", "collision_free", "progress", "comfort"],
        baselines=("constant-velocity", "idm"),
    )
    return wm.Suite(
        recipes={
            "Trajectory": wm.recipe(
                "trajectory", metrics=["ade", "fde", "nuscenes", "dtw"], options={"nuscenes.top": [5]}
            ),
            "nuScenes": wm.recipe("nuscenes-planning", metrics=["exact"]),
            "Long-horizon": long_horizon.with_metrics(long_horizon_metrics),
            "Rules": "traffic-rules",
            "Closed-loop": closed_loop,
            "Adversarial": "adversarial-safety",
        },
        models={"Constant velocity": "constant-velocity"},
        baseline="Constant velocity",
    )
