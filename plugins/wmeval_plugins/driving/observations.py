"""What a planner observes of a batch of samples. Only the inputs that it declares derive from the future."""

from collections.abc import Sequence

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import SceneWindows, compact_agent_mask, extract_windows, get_episode
from wmeval_plugins.driving.motion import fill_yaw, to_frame
from wmeval_plugins.driving.observed_maps import ObservedMaps
from wmeval_sdk.arrays import Array

_TURN_OFFSET = 2.0


def derive_commands(future: Array, start: Array) -> list[str | None]:
    """Derive the commands that nuScenes planners receive.

    Args:
        future: (B, T, 4) The recorded ego states.
        start: (B, 4) The current ego states.

    Returns:
        "left" or "right" where the last recorded position is at least 2 m to that side, otherwise "straight".
    """
    is_known = ~np.isnan(future[..., 0])
    end = future[np.arange(len(future)), is_known.shape[1] - 1 - is_known[:, ::-1].argmax(1)]
    lateral_offset = to_frame(end, start)[:, 1]
    return list(
        np.select(
            [lateral_offset >= _TURN_OFFSET, lateral_offset <= -_TURN_OFFSET], ["left", "right"], "straight"
        ).tolist()
    )


def list_declared_inputs(model: wm.ModelAdapter) -> list[str]:
    """Return the names of the inputs that derive from the future and that `model` declares it takes."""
    takes_command = isinstance(model, wm.PlannerAdapter) and model.takes_command
    takes_schedule = isinstance(model, wm.PlannerAdapter | wm.WorldAdapter) and model.takes_light_schedule
    return ["command"] * takes_command + ["light schedule"] * takes_schedule


def observe_maps(samples: Sequence[wm.Sample], now: Array, model: wm.PlannerAdapter | wm.WorldAdapter) -> ObservedMaps:
    """Return the maps of `samples` as `model` may see them at the times `now` (B,)."""
    readers = [get_episode(sample).get_road_map for sample in samples]
    return ObservedMaps(readers, [None] * len(samples) if model.takes_light_schedule else now.tolist())


def observe_past(samples: Sequence[wm.Sample], history: Array, *, agents: bool = True) -> SceneWindows:
    """Return the windows of `samples` at `history` seconds from now, up to 0. No value depends on a later time."""
    past = extract_windows(samples, history, agents=agents, causal=True)
    # A file may reserve slots for agents that appear later, and their number and indices would reveal them.
    is_present = np.asarray(~np.isnan(past.agents[..., 0]).all(-1))
    agent_indices, is_used = compact_agent_mask(is_present)
    if not np.array_equal(is_used, is_present):
        past = past.select_agents(agent_indices)
    return attrs.evolve(past, ego=fill_yaw(past.ego, history), agents=fill_yaw(past.agents, history))


def observe(
    samples: Sequence[wm.Sample], seeds: Sequence[int], model: wm.PlannerAdapter, history: Array, times: Array
) -> wm.Observation:
    """Build the observation of `samples` at the `history` times, with the inputs at `times` that `model` declares."""
    past = observe_past(samples, history, agents=model.takes_agents)
    ego = (
        extract_windows(samples, np.r_[0, times], agents=False).ego if model.privileged or model.takes_command else None
    )
    return wm.Observation(
        ids=[sample.id for sample in samples],
        seeds=seeds,
        now=past.now,
        times=history.copy(),
        ego=past.ego,
        ego_size=past.ego_size,
        agents=past.agents,
        agent_sizes=past.agent_sizes,
        agent_kinds=past.agent_kinds,
        maps=observe_maps(samples, past.now, model),
        routes=[None] * len(samples),
        commands=derive_commands(ego[:, 1:], ego[:, 0])
        if ego is not None and model.takes_command
        else [None] * len(samples),
        future=ego[:, 1:] if ego is not None and model.privileged else None,
    )
