"""The first collision of each rollout."""

import math

import numpy as np

from wmeval_plugins.driving import motion
from wmeval_sdk.arrays import Array
from wmeval_sdk.lanes import to_complex
from wmeval_sdk.scenes import boxes_overlap

_SUBSTEP = 0.02
"""The seconds between overlap tests. At a closing speed of 200 km/h that is 1.1 m, less than a car's width."""


def find_first_collisions(
    ego: Array, ego_size: Array, agents: Array, agent_sizes: Array, dt: float
) -> tuple[Array, Array]:
    """Find each ego's first contact with an agent.

    Poses are interpolated linearly between steps. An agent that overlaps the ego when it first appears is ignored.

    Args:
        ego: (B, T, 3 or more) The ego poses.
        ego_size: (B, 2) Length and width.
        agents: (B, A, T, 3 or more) The agent poses, NaN where absent.
        agent_sizes: (B, A, 2) Length and width.
        dt: The seconds between steps.

    Returns:
        The seconds (B,) from the first step, and the agent indices (B,). NaN and -1 without a collision.
    """
    offsets = to_complex(agents) - to_complex(ego)[:, None]
    distance = np.abs(offsets)
    min_distance = np.fmin(distance[..., :-1], distance[..., 1:]) - np.fmax(np.abs(np.diff(offsets)), 0) / 2
    is_near = (
        min_distance
        <= ((np.hypot(agent_sizes[..., 0], agent_sizes[..., 1]) + np.hypot(*ego_size.T)[:, None]) / 2)[..., None]
    )
    scene, agent = is_near.any(-1).nonzero()
    first_step = np.isfinite(distance[scene, agent]).argmax(-1)
    overlaps_at_start = boxes_overlap(
        ego[scene, first_step], ego_size[scene], agents[scene, agent, first_step], agent_sizes[scene, agent]
    )
    is_near[scene[overlaps_at_start], agent[overlaps_at_start]] = False

    scene, agent, step = is_near.nonzero()
    ends, fractions = np.array([0, 1]), np.linspace(0, 1, math.ceil(dt / _SUBSTEP - 1e-9) + 1)
    ego_poses = motion.resample(ego[scene[:, None], step[:, None] + ends, :3], ends, fractions)
    agent_poses = motion.resample(agents[scene[:, None], agent[:, None], step[:, None] + ends, :3], ends, fractions)
    pair, substep = boxes_overlap(
        ego_poses, ego_size[scene, None], agent_poses, agent_sizes[scene, agent, None]
    ).nonzero()
    contact_times = (step[pair] + fractions[substep]) * dt
    times, agent_indices = np.full(len(ego), np.nan), np.full(len(ego), -1)
    np.fmin.at(times, scene[pair], contact_times)
    earliest = pair[contact_times == times[scene[pair]]]
    np.maximum.at(agent_indices, scene[earliest], agent[earliest])
    return times, agent_indices
