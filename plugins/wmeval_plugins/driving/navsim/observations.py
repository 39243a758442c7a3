"""The observation for a planner adapter, whose poses are the box's centre in the map's frame."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving import observations
from wmeval_plugins.driving.motion import from_frame, prepend_start, resample
from wmeval_plugins.driving.navsim.dataset import NavsimSample
from wmeval_plugins.driving.navsim.recorded import get_recorded_samples
from wmeval_plugins.driving.navsim.scene import (
    AXLE_TO_CENTRE,
    PAST_TIMES,
    PLAN_TIMES,
    VX,
    VY,
    NavsimScene,
    translate_forward,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap


def _to_centre_states(states: Array) -> Array:
    """Convert NAVSIM's states (..., 11) to the box's x, y, yaw and speed (..., 4)."""
    speed = np.copysign(np.hypot(states[..., VX], states[..., VY]), states[..., VX])
    return np.concatenate([translate_forward(states, AXLE_TO_CENTRE), speed[..., None]], -1)


def build_road_map(scene: NavsimScene) -> RoadMap:
    """Build a map with the drivable area only: the cache has neither lane boundaries nor lane connectivity."""
    outlines = shapely.get_exterior_ring(shapely.get_parts(np.array([*scene.drivable], object)))
    return RoadMap(drivable=tuple(map(shapely.get_coordinates, outlines)))


def _compute_history(scene: NavsimScene, times: Array) -> Array:
    if scene.past is None or scene.past_times is None:
        return _to_centre_states(scene.start[None])
    # Timestamps jitter, so its first frame may be a little less than 1.5 s ago.
    history = resample(scene.past, scene.past_times, times[:-1].clip(scene.past_times[0]))
    return _to_centre_states(np.vstack([history, scene.start]))


def _compute_future(scene: NavsimScene) -> Array:
    if scene.human is None:
        raise wm.UserError("A NAVSIM v1 cache does not contain the recorded trajectory. Use an unprivileged model.")
    poses, times = prepend_start(scene.human, np.linspace(0, PLAN_TIMES[-1], len(scene.human) + 1)[1:], np.zeros(3))
    axles = resample(poses, times, np.r_[0, PLAN_TIMES])
    speed = np.hypot(*np.diff(axles[:, :2], axis=0).T) / PLAN_TIMES[0]
    return np.column_stack([translate_forward(from_frame(axles[1:], scene.start), AXLE_TO_CENTRE), speed])


def _observe_cached(scenes: Sequence[NavsimScene], seeds: Sequence[int], model: wm.PlannerAdapter) -> wm.Observation:
    """Build the observation of cached scenes: the ego's history, and the agents at time 0."""
    times = PAST_TIMES[-1:] if scenes[0].version == 1 else PAST_TIMES
    visible = [
        np.flatnonzero(np.isfinite(scene.agents.states[:, 0, 0]) & ~np.isin(scene.agents.ids, list(scene.unseen)))
        for scene in (scenes if model.takes_agents else ())
    ]
    shape = len(scenes), max(map(len, visible), default=0)
    agents, sizes, kinds = np.full((*shape, len(times), 4), np.nan), np.full((*shape, 2), np.nan), np.zeros(shape, int)
    for row, (scene, indices) in enumerate(zip(scenes, visible, strict=False)):
        agents[row, : len(indices), -1] = scene.agents.states[indices, 0]
        sizes[row, : len(indices)], kinds[row, : len(indices)] = (
            scene.agents.sizes[indices],
            scene.agents.kinds[indices],
        )
    return wm.Observation(
        ids=[scene.id for scene in scenes],
        seeds=seeds,
        now=np.array([scene.time_us / 1e6 for scene in scenes]),
        times=times.copy(),
        ego=np.array([_compute_history(scene, times) for scene in scenes]),
        ego_size=np.array([scene.ego_size for scene in scenes]),
        agents=agents,
        agent_sizes=sizes,
        agent_kinds=kinds,
        maps=[build_road_map(scene) for scene in scenes],
        routes=[scene.centerline.copy() for scene in scenes],
        commands=[None] * len(scenes),
        future=np.array([_compute_future(scene) for scene in scenes]) if model.privileged else None,
    )


def build_observation(
    scenes: Mapping[NavsimSample, NavsimScene], seeds: Sequence[int], model: wm.PlannerAdapter
) -> wm.Observation:
    """Build the observation of `scenes`: the available history, and the route's centreline."""
    if samples := get_recorded_samples(scenes):
        observation = observations.observe(samples, seeds, model, PAST_TIMES, PLAN_TIMES)
        return attrs.evolve(observation, routes=[scene.centerline.copy() for scene in scenes.values()])
    return _observe_cached(list(scenes.values()), seeds, model)
