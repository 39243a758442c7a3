"""Kinematic worlds, as baselines for learned ones."""

from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_adapters.simulation.idm import WAITING_SPEED, Drivers, Idm, RoadUsers
from wmeval_adapters.simulation.routes import Routes, find_lane_routes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind


@attrs.frozen(eq=False)
class ReactiveState:
    """The ego states (B, 4), the number of agent slots per scene, and the simulated vehicles."""

    ego: Array
    agent_count: int = 0
    drivers: Drivers | None = None


@attrs.frozen(kw_only=True)
class KinematicWorld(wm.WorldAdapter):
    """Moves the ego with a kinematic bicycle model, and replays all other agents from the log."""

    @override
    def step(self, state: Array, action: wm.Action, observation: wm.Observation) -> Array:
        return action.applied_to(state)


@attrs.frozen(kw_only=True)
class ReactiveWorld(wm.WorldAdapter):
    """Moves the ego with a bicycle model, and other vehicles along their lanes with the Intelligent Driver Model."""

    driver: Idm = attrs.field(factory=Idm)
    """The car-following parameters of the simulated vehicles."""

    takes_light_schedule = True

    @override
    def start(self, observation: wm.Observation) -> ReactiveState:
        roads = [road for road in observation.maps if road and road.lanes]
        if len(roads) < len(observation.maps):
            setting = wm.format_setting("model", "kinematic")
            raise wm.UserError(f"The scene has no lanes for reactive traffic to follow. Use {setting}.")
        ego, agents = observation.ego[:, -1], observation.agents[:, :, -1]
        is_known_vehicle = (observation.agent_kinds == Kind.VEHICLE) & np.isfinite(agents).all(-1)
        vehicles, is_waiting = np.where(is_known_vehicle[..., None], agents, np.nan), agents[..., 3] < WAITING_SPEED
        routes = {
            (scene, slot): route
            for scene, road in enumerate(roads)
            for slot, route in enumerate(find_lane_routes(road, vehicles[scene], is_waiting[scene]))
            if route
        }
        if not routes:
            return ReactiveState(ego)
        scene, slot = np.array(list(routes)).T
        history, sizes = observation.agents[scene, slot], observation.agent_sizes[scene, slot]
        return ReactiveState(
            ego, agents.shape[1], self.driver.create_drivers(Routes(list(routes.values())), history, sizes, scene, slot)
        )

    @override
    def step(self, state: ReactiveState, action: wm.Action, observation: wm.Observation) -> ReactiveState:
        if drivers := state.drivers:
            road_users = RoadUsers.from_states(
                np.concatenate([observation.agents[:, :, -1], state.ego[:, None]], axis=1),
                np.concatenate([observation.agent_sizes, observation.ego_size[:, None]], axis=1),
            )
            stop_distance = drivers.compute_stop_distance(road_users, observation.now, 0.0)
            drivers = self.driver.advance(drivers, *drivers.find_leaders(road_users), stop_distance, action.dt)
        return ReactiveState(action.applied_to(state.ego), state.agent_count, drivers)

    @override
    def decode(self, state: ReactiveState) -> Array | wm.Traffic:
        if state.drivers is None:
            return state.ego
        agents = np.full((len(state.ego), state.agent_count, 4), np.nan)
        is_simulated = np.zeros(agents.shape[:2], bool)
        agents[state.drivers.scene, state.drivers.slot] = state.drivers.compute_states()
        is_simulated[state.drivers.scene, state.drivers.slot] = True
        return wm.Traffic(state.ego, agents, is_simulated)
