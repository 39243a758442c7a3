"""Scenes and fake models for the closed-loop tests."""

import attrs
import numpy as np

import wmeval_sdk as wm
from tests.rules.cases import (
    UNCONTROLLED_ROAD,
    build_scene,
    simulate_car,
)
from wmeval_plugins.driving import synthetic

FREE_ROAD_SCENE = build_scene(UNCONTROLLED_ROAD, simulate_car(before=150))
# The recording passes through a standing car, whose rear is 35.5 m from the ego's front.
BLOCKED_SCENE = build_scene(UNCONTROLLED_ROAD, simulate_car(before=150), simulate_car(before=110, speeds=0))


def run_closed_loop(
    data, world="kinematic", policy="constant-velocity", metrics=None, allow_failures=0.0, seed=0, **task
):
    options = {f"task.{name}": value for name, value in (task | {"policy": policy}).items()}
    recipe = wm.recipe("closed-loop", data=data, metrics=metrics, options=options)
    return wm.evaluate(attrs.evolve(recipe, allow_failures=allow_failures, seed=seed), world)


def build_long_scene(road, *cars):
    times = np.arange(201) / 10
    return synthetic.build_scene(
        "long", road, times, *(synthetic.simulate_car(*simulate_car, times) for simulate_car in cars)
    )


class FakePolicy(wm.PlannerAdapter):
    """Constant velocity, with `transform(plan, observation)` applied to its output."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def plan(self, observation, times):
        return self.transform(wm.adapter("constant-velocity").plan(observation, times), observation)


class FakeWorld(wm.WorldAdapter):
    """The kinematic bicycle, with `transform(state, observation)` applied to its output."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def step(self, state, action, observation):
        return self.transform(action.applied_to(state), observation)
