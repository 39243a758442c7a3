"""Planners that bound a model's score: constant velocity, and the recorded future."""

from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array


@attrs.frozen(kw_only=True)
class ConstantVelocity(wm.PlannerAdapter):
    """Extrapolates the ego's speed and yaw. It is stationary if either is unknown, as on a log's first frame."""

    takes_agents = False

    @override
    def plan(self, observation: wm.Observation, times: Array) -> Array:
        x, y, yaw, speed = observation.ego[:, -1].T[..., None]
        is_known = ~np.isnan(yaw + speed)
        yaw, distance = np.nan_to_num(yaw), np.where(is_known, speed, 0) * times
        return np.stack(np.broadcast_arrays(x + distance * np.cos(yaw), y + distance * np.sin(yaw), yaw), -1)


@attrs.frozen(kw_only=True)
class LogReplay(wm.PlannerAdapter):
    """Returns the recorded future. A missing step repeats the last known pose."""

    privileged = True
    takes_agents = False

    @override
    def plan(self, observation: wm.Observation, times: Array) -> Array:
        if observation.future is None:
            raise wm.UserError(
                "log-replay needs the recorded future, which this task does not provide. Use another model."
            )
        path = np.concatenate([observation.ego[:, -1:], observation.future], 1)[..., :3]
        is_known = ~np.isnan(path[..., 0])
        last_known_indices = np.maximum.accumulate(
            np.where(is_known, np.arange(is_known.shape[1]), is_known.argmax(1)[:, None]), axis=1
        )
        poses = np.take_along_axis(path, last_known_indices[:, 1:, None], 1)
        poses[..., 2] = np.nan_to_num(poses[..., 2])  # where the recording has no yaw, none is scored
        return poses
