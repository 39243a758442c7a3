"""World adapters, which predict the next state of a closed loop from the action of a policy."""

from typing import Any, ClassVar

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.planner import Observation


@attrs.frozen(eq=False, kw_only=True)
class Action:
    """The controls of B egos for the next `dt` seconds."""

    acceleration: Array
    """(B,) In m/s^2."""
    steering: Array
    """(B,) The angle of the front wheels in radians, positive to the left."""
    wheelbase: Array
    """(B,) In metres. The box's centre lies midway between the axles."""
    dt: float

    def applied_to(self, ego: Array) -> Array:
        """Return the states (B, 4) after `dt` from `ego`, by the kinematic bicycle model. Braking ends at rest."""
        x, y, yaw, speed = ego.T
        speed = np.maximum(speed, 0)
        final_speed = np.maximum(speed + self.acceleration * self.dt, 0)
        is_braking = self.acceleration < 0
        stop_time = np.divide(speed, -self.acceleration, out=np.full_like(speed, self.dt), where=is_braking)
        distance = (speed + final_speed) / 2 * np.minimum(stop_time, self.dt)
        slip = np.arctan(np.tan(self.steering) / 2)
        turn = distance * np.sin(slip) * 2 / self.wheelbase
        chord, bearing = distance * np.sinc(turn / (2 * np.pi)), yaw + slip + turn / 2
        return np.stack([x + chord * np.cos(bearing), y + chord * np.sin(bearing), yaw + turn, final_speed], axis=-1)


@attrs.frozen(eq=False)
class Traffic:
    """A world model's prediction for all road users. A state is (x, y, yaw, speed), as in `Observation`."""

    ego: Array
    """(B, 4)"""
    agents: Array
    """(B, A, 4) In the observation's order. New agents are appended, so A may be that of any observation so far."""
    moved: Array | None = None
    """(B, A) The agents that the model moves: by default, those present at the start. The others follow the log."""


class WorldAdapter(ModelAdapter):
    """A model that steps B scenes at once. Its state may be anything, such as latents or pixels."""

    takes_light_schedule: ClassVar[bool] = False
    """Whether its maps have the future states of traffic lights, which results list as a privileged input."""

    def start(self, observation: Observation) -> Any:
        """Return the initial state: by default the ego's, (B, 4)."""
        return observation.ego[:, -1]

    def step(self, state: Any, action: Action, observation: Observation) -> Any:
        """Return the state after `action`, which the policy chose from `observation`."""
        raise NotImplementedError

    def decode(self, state: Any) -> Array | Traffic:
        """Return the `Traffic` in `state`, or only the ego (B, 4), in which case the agents follow the log."""
        return state
