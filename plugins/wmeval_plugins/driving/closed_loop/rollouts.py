"""The simulation loop: a policy acts and a world model steps, for a batch of scenarios."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.closed_loop.controller import compute_pursuit_action
from wmeval_plugins.driving.episodes import SceneWindows
from wmeval_plugins.driving.motion import as_floats, fill_yaw
from wmeval_plugins.driving.observations import observe_maps
from wmeval_plugins.driving.predictions import check_precision, check_start, select_most_likely_mode, validate_plans
from wmeval_plugins.driving.readers.plausibility import MAX_COORDINATE
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.lanes import to_complex


@attrs.frozen(eq=False, kw_only=True)
class Scenarios:
    """B initial conditions, each with a goal."""

    samples: Sequence[wm.Sample]
    seeds: Sequence[int]
    history: Array
    """(H,) Seconds from the start, increasing to 0."""
    dt: float
    log: SceneWindows
    """The recording: the history, and then T steps. The agents are in the order in which they appear."""
    causal_agents: Array
    """`log.agents`, with NaN for each yaw that only a later step determines."""
    first_steps: Array
    """(B, A) The index into `log` of the step from which each agent may be observed."""
    step_counts: Array
    """(B,) The maximum number of steps of each rollout."""
    goals: Array
    """(B,) Complex positions."""
    routes: Sequence[Array]
    commands: Sequence[str | None]

    def get_recorded_ego(self, step: int, seconds: float) -> Array:
        """Return the recorded ego states (B, 1, 4) `seconds` after `step`, extrapolated past a recording's end."""
        rows, target_step = np.arange(len(self.samples)), step + seconds / self.dt
        recorded_steps = np.minimum(int(target_step + 1e-6), self.step_counts)
        states = self.log.ego[rows, len(self.history) - 1 + recorded_steps]
        extrapolation = states[:, 3:] * (target_step - recorded_steps[:, None]) * self.dt
        states[:, :2] += extrapolation * np.stack([np.cos(states[:, 2]), np.sin(states[:, 2])], axis=-1)
        return np.asarray(states[:, None])

    def observe(
        self, model: wm.PlannerAdapter | wm.WorldAdapter, step: int, ego: Array, agents: Array, seconds: float
    ) -> wm.Observation:
        """Return what `model` observes at `step`. It shares no memory with the loop or with another observation.

        Args:
            model: The policy or the world model.
            step: The number of steps since the start.
            ego: (steps, B, 4) The states so far, from the first step of the history.
            agents: (steps, B, A, 4) Likewise.
            seconds: How far ahead a privileged model is given the recorded ego.
        """
        window, now = slice(step, step + len(self.history)), self.log.now + step * self.dt
        has_appeared = self.first_steps < window.stop
        takes_agents = model.takes_agents if isinstance(model, wm.PlannerAdapter) else True
        agent_slice = slice(has_appeared.sum(1).max() * takes_agents)
        return wm.Observation(
            ids=[sample.id for sample in self.samples],
            seeds=[(seed + step) % 2**63 for seed in self.seeds],
            now=now,
            times=self.history.copy(),
            ego=np.moveaxis(ego[window], 0, 1).copy(),
            ego_size=self.log.ego_size.copy(),
            agents=fill_yaw(np.moveaxis(agents[window, :, agent_slice].copy(), 0, 2), self.history),
            agent_sizes=np.where(has_appeared[:, agent_slice, None], self.log.agent_sizes[:, agent_slice], np.nan),
            agent_kinds=np.where(has_appeared[:, agent_slice], self.log.agent_kinds[:, agent_slice], 0),
            maps=observe_maps(self.samples, now, model),
            routes=[route.copy() for route in self.routes],
            commands=list(self.commands),
            future=self.get_recorded_ego(step, seconds) if model.privileged else None,
        )


@attrs.frozen(eq=False, kw_only=True)
class Rollouts:
    """The states at the start and after each of T steps. An ego is NaN after it has arrived or timed out."""

    ego: Array
    """(B, T + 1, 4)"""
    agents: Array
    """(B, A, T + 1, 4) An agent that the world model moved is NaN wherever the ego is."""
    bicycle: Array
    """(B, T + 1, 4) The states of a kinematic bicycle under the same actions."""
    arrived: Array
    """(B,) Whether the ego reached the goal, regardless of collisions."""
    is_simulated: Array
    """(B,) Whether the world model moved any agent."""


def _passes_within(radius: float, before: Array, after: Array, goals: Array) -> Array:
    """Return a mask (B,) of the segments from `before` to `after` that pass within `radius` of `goals`."""
    step = after - before
    fraction = (((goals - before) * step.conj()).real / np.maximum(np.abs(step) ** 2, 1e-12)).clip(0, 1)
    return np.asarray(np.abs(before + fraction * step - goals) < radius)


@contextlib.contextmanager
def _annotate_errors(source: str) -> Iterator[None]:
    """Prefix an exception with `source`, which names the model and the step. The engine adds the sample id."""
    try:
        yield
    except Exception as error:
        if isinstance(error, wm.Refusal) or wm.out_of_memory(error):
            raise
        raise wm.UserError(f"{source} raised an error. {wm.explain(error)}") from error


def _validate_states(values: Any, shape: tuple[int, ...], is_used: Array, description: str) -> Array:
    """Return a model's `values` as float64, or raise unless they have `shape` and are finite where `is_used`."""
    try:
        states = as_floats(values)
    except TypeError, ValueError:
        raise wm.UserError(
            f"{description} as {type(values).__name__}. Implement `decode`, and return {shape}."
        ) from None
    if states.shape != shape:
        raise wm.UserError(f"{description} with the shape {states.shape}. Expected {shape}: x, y, yaw and speed.")
    if not np.isfinite(states[is_used]).all():
        raise wm.UserError(f"{description} as NaN or infinity. Check the model's output.")
    if states.shape[-1] == 4 and states.ndim > is_used.ndim and is_used.any():
        if np.abs(states[is_used]).max() > MAX_COORDINATE:
            raise wm.UserError(f"{description} with a value above {MAX_COORDINATE:g}. Check the model's output.")
        check_precision(to_numpy(values)[is_used], description)
    return states


def _validate_traffic(
    traffic: wm.Traffic, is_present_at_start: Array, is_active: Array, observed_counts: set[int], source: str
) -> tuple[Array, Array]:
    """Return the mask (B, A) of the agents that a world model moved, and their states. A is that of any observation."""
    shape = tuple(getattr(traffic.agents, "shape", ()))
    agent_count = shape[1] if len(shape) == 3 and shape[1] in observed_counts else max(observed_counts)
    moved = is_present_at_start[:, :agent_count]
    if traffic.moved is not None:
        moved = _validate_states(traffic.moved, moved.shape, is_active, f"{source} returned `moved`") != 0
    moved = moved & is_active[:, None]
    return moved, _validate_states(traffic.agents, (*moved.shape, 4), moved, f"{source} returned the agents")


@attrs.frozen(kw_only=True)
class Simulator:
    """Runs a policy in a world model."""

    policy: wm.PlannerAdapter
    world: wm.WorldAdapter
    lookahead: float
    goal_radius: float
    check_frame: bool

    def _plan_waypoints(self, scenarios: Scenarios, step: int, ego: Array, agents: Array, is_active: Array) -> Array:
        """Return the policy's waypoints (B, 2). Its output for rollouts that have ended is ignored."""
        source, current = f"At step {step}, the policy {self.policy.name}", ego[len(scenarios.history) - 1 + step]
        observation = scenarios.observe(self.policy, step, ego, agents, self.lookahead)
        with _annotate_errors(source):
            output = self.policy.plan(observation, np.array([self.lookahead]))
            plans = output if isinstance(output, wm.Plans) else wm.Plans(output)
            arrays = [to_numpy(array).copy() for array in (plans.poses, plans.probabilities) if array is not None]
        for array in arrays:
            if array.shape[:1] == is_active.shape:
                array[~is_active] = array[is_active.argmax()]
        ids = [sample.id for sample in scenarios.samples]
        plans = validate_plans(wm.Plans(*arrays), ids, 1, source)
        if self.check_frame and not step:
            check_start(plans.poses[:, :, 0], self.lookahead, current, ids)
        return np.where(is_active[:, None], select_most_likely_mode(plans)[:, 0, :2], current[:, :2])

    def run(self, scenarios: Scenarios) -> Rollouts:
        """Simulate until every ego has arrived or timed out. Collisions are detected afterwards."""
        log, dt, start = scenarios.log, scenarios.dt, len(scenarios.history) - 1
        # Time is the leading axis, so that a step's writes and its history window are contiguous.
        ego, agents = np.moveaxis(log.ego, 1, 0).copy(), np.moveaxis(scenarios.causal_agents, 2, 0).copy()
        is_present_at_start, bicycle = np.isfinite(agents[start, ..., 0]), ego[start:].copy()
        completed_steps, arrived, is_simulated = (
            np.zeros_like(scenarios.step_counts),
            np.zeros(len(log.ego), bool),
            np.zeros_like(is_present_at_start),
        )
        state, observed_counts = None, set()
        for step in range(len(bicycle) - 1):
            now, is_active = start + step, (step < scenarios.step_counts) & ~arrived
            if not is_active.any():
                break
            waypoints = self._plan_waypoints(scenarios, step, ego, agents, is_active)
            action = compute_pursuit_action(ego[now], log.ego_size[:, 0], waypoints, self.lookahead, dt)
            bicycle[step + 1] = action.applied_to(bicycle[step])

            source = f"At step {step}, the world model {self.world.name}"
            observation = scenarios.observe(self.world, step, ego, agents, dt)
            observed_counts.add(observation.agents.shape[1])
            with _annotate_errors(source):
                if not step:
                    state = self.world.start(scenarios.observe(self.world, step, ego, agents, dt))
                state = self.world.step(state, action, observation)
                decoded = self.world.decode(state)
            if isinstance(decoded, wm.Traffic):
                moved, states = _validate_traffic(decoded, is_present_at_start, is_active, observed_counts, source)
                agent_slice = slice(moved.shape[1])
                np.copyto(agents[now + 1, :, agent_slice], states, where=moved[..., None])
                is_simulated[:, agent_slice] |= moved
                decoded = decoded.ego
            states = _validate_states(decoded, ego.shape[1:], is_active, f"{source} returned the ego")
            ego[now + 1] = np.where(is_active[:, None], states, ego[now])
            completed_steps += is_active
            arrived |= is_active & _passes_within(
                self.goal_radius, to_complex(ego[now]), to_complex(ego[now + 1]), scenarios.goals
            )

        np.copyto(agents[..., 2], np.moveaxis(log.agents[..., 2], 2, 0), where=np.isnan(agents[..., 2]))
        has_ended = np.arange(len(bicycle))[:, None] > completed_steps
        ego[start:][has_ended] = bicycle[has_ended] = agents[start:][has_ended[..., None] & is_simulated] = np.nan
        return Rollouts(
            ego=np.moveaxis(ego[start:], 0, 1),
            agents=np.moveaxis(agents[start:], 0, 2),
            bicycle=np.moveaxis(bicycle, 0, 1),
            arrived=arrived,
            is_simulated=np.asarray(is_simulated.any(1)),
        )
