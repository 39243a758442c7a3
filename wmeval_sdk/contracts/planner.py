"""Planner adapters, which also serve as policies in a closed loop."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.scenes.records import RoadMap


@attrs.frozen(eq=False, kw_only=True)
class Observation:
    """A planner's input for B scenes, as float64 arrays in the frame of each scene's map.

    A state is (x, y, yaw, speed) of a box's centre. NaN marks a missing value.
    """

    ids: Sequence[str]
    seeds: Sequence[int]
    now: Array
    """(B,) Seconds on each scene's clock, which its lights follow."""
    times: Array
    """(H,) The times of the history in seconds from now, increasing to 0."""
    ego: Array
    """(B, H, 4) The ego's states."""
    ego_size: Array
    """(B, 2) Length and width in metres."""
    agents: Array
    """(B, A, H, 4) The states of the other road users."""
    agent_sizes: Array
    """(B, A, 2) Length and width in metres."""
    agent_kinds: Array
    """(B, A) Values of `scenes.Kind`."""
    maps: Sequence[RoadMap | None]
    routes: Sequence[Array | None]
    """(P, 2) The line to follow, if the task provides one."""
    commands: Sequence[str | None]
    """`left`, `straight` or `right`, if the task provides one."""
    future: Array | None = None
    """(B, T, 4) The ego's recorded states at the requested times, for a privileged adapter only."""


@attrs.frozen(eq=False)
class Plans:
    """K alternative trajectories (modes) for each scene."""

    poses: Array
    """(B, K, T, 2 or 3) As returned by `PlannerAdapter.plan`, for each mode."""
    probabilities: Array | None = None
    """(B, K). Without them, the first mode is the most likely."""


class PlannerAdapter(ModelAdapter):
    """A model that plans the ego's motion."""

    takes_agents: ClassVar[bool] = True
    """Whether it reads the other road users. If not, a task may omit them to save time."""
    takes_command: ClassVar[bool] = False
    """Whether an open-loop task gives it the turn direction of the recorded drive, as nuScenes does."""
    takes_light_schedule: ClassVar[bool] = False
    """Whether its maps have the future states of traffic lights, which results list as a privileged input."""

    def plan(self, observation: Observation, times: Array) -> Array | Plans:
        """Plan the ego's trajectory.

        Args:
            observation: A copy, which the planner may edit. Its maps are read-only.
            times: (T,) The times of the poses, in seconds from now.

        Returns:
            (B, T, 2 or 3) The box centre's x and y in metres and optionally its yaw in radians, in the map's frame;
            or `Plans` with several modes.
        """
        raise NotImplementedError
