"""The input of NAVSIM's score for one sample, and NAVSIM's constants."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import from_frame
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Tracks

type Version = Literal[1, 2]

DT = 0.1
STEP_COUNT = 40
HORIZON = 4.0
INTERVAL = 0.5
"""Seconds between the frames of a log, and between the poses of a plan."""
STEP_TIMES, PLAN_TIMES, PAST_TIMES = (
    np.arange(STEP_COUNT + 1) * DT,
    np.arange(1, 9) * INTERVAL,
    np.arange(-3, 1) * INTERVAL,
)
METRIC_NAMES = {1: "pdms", 2: "epdms"}
AGENT_STEP_COUNTS = {1: 51, 2: 41}
"""By version. v1 looks for collisions a second past the horizon."""

# nuPlan's Chrysler Pacifica.
EGO_SIZE = (5.176, 2.297)
WHEELBASE = 3.089
AXLE_TO_CENTRE = 1.461

# The columns of an ego state. The pose is the rear axle's; velocity and acceleration are in the vehicle's frame.
X, Y, HEADING, VX, VY, AX, AY, STEERING, STEERING_RATE, YAW_RATE, YAW_ACCELERATION = range(11)


@attrs.frozen(eq=False, kw_only=True)
class NavsimScene:
    """One sample: the ego's state, the agents and the map, in metres, seconds and radians.

    `reference` and `human` are in the ego's frame: x forward and y left of the rear axle at time 0. All other
    coordinates are in the map's frame. Areas are shapely polygons.
    """

    id: str
    version: Version
    """1 is scored by PDMS, 2 by EPDMS."""
    log: str = ""
    time_us: int = 0
    start: Array
    """(11,) The ego's state at time 0."""
    ego_size: tuple[float, float] = EGO_SIZE
    """Length and width of its box. The controller always uses the Pacifica's wheelbase."""
    reference: Array | None
    """(T, 3) The plan of PDM-Closed, evenly spaced from 0 to 4 s. It sets the scale of progress.

    In version 2 it may be None. The recorded drive then sets the scale, and the score is not EPDMS.
    """
    agents: Tracks
    """Every 0.1 s from time 0. Only each agent's speed at its first step is used."""
    drivable: Sequence[Any]
    """Road blocks, intersections, car parks and other drivable areas. Lanes alone do not count as such."""
    lanes: Sequence[Any]
    """Lanes and lane connectors."""
    route: Sequence[Any]
    """The lanes that are on the route."""
    intersections: Sequence[Any] = ()
    centerline: Array
    """(P, 2) The route's centreline."""
    red_lanes: Sequence[tuple[Any, Array]] = ()
    """Lanes on the route, each with the steps (41,) at which its light is red. Version 2."""
    human: Array | None = None
    """(T, 3) The recorded drive, as a plan: evenly spaced after time 0, up to 4 s. Version 2."""
    past: Array | None = None
    """(H, 11) The ego's recorded states. Version 2."""
    past_times: Array | None = None
    """(H,) Seconds, ascending to 0."""
    unseen: frozenset[str] = frozenset()
    """Agents that have a box at time 0 though they are first seen later. Observations omit them."""

    def __attrs_post_init__(self) -> None:
        if self.version not in AGENT_STEP_COUNTS:
            raise wm.UserError(f"The scene {self.id} must have `version` 1 or 2, got {self.version}.")
        times = np.arange(AGENT_STEP_COUNTS[self.version]) * DT
        if len(self.agents.times) < len(times) or np.abs(self.agents.times[: len(times)] - times).max() > 1e-6:
            raise wm.UserError(f"The scene {self.id} needs `agents` every {DT} s from 0 to {times[-1]:.0f} s.")
        if self.version == 2 and (self.past is None or self.past_times is None):
            raise wm.UserError(f"The scene {self.id} needs `past` and `past_times`, for history comfort.")
        if self.reference is None and (self.version == 1 or self.human is None):
            raise wm.UserError(f"The scene {self.id} needs a `reference`, or version 2 and `human` instead.")
        if len(self.centerline) < 2 or (self.reference is not None and len(self.reference) < 2):
            raise wm.UserError(f"The scene {self.id} needs two points or more in `centerline` and in `reference`.")
        for name in ("start", "ego_size", "reference", "centerline", "human", "past", "past_times"):
            if (values := getattr(self, name)) is not None and not np.isfinite(values).all():
                raise wm.UserError(f"The scene {self.id} has NaN or infinity in `{name}`.")

    @property
    def metric(self) -> str:
        """The name of the metric that applies to the scene."""
        return "scene_pdm" if self.reference is None else METRIC_NAMES[self.version]


def translate_forward(poses: Array, distance: float) -> Array:
    """Translate `poses` (..., 3) by `distance` metres along their heading, as from the rear axle to the centre."""
    return from_frame(np.array([distance, 0.0, 0.0]), poses)
