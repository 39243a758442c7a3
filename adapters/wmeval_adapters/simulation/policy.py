"""A rule-based driving policy, as a baseline for learned ones."""

import math
from collections.abc import Sequence
from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_adapters.simulation.idm import Idm, RoadUsers
from wmeval_adapters.simulation.routes import Route, Routes, build_route, find_lane_routes
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap

_MAX_STEP_SECONDS = 0.25


def _select_route(line: Array | None, road: RoadMap | None, state: Array) -> Route:
    """Return the route along `line`, or else along the ego's lane, or else straight ahead."""
    if line is not None:
        return build_route(lanes.to_complex(line), road)
    lane_route = find_lane_routes(road, state[None])[0] if road else None
    return lane_route or build_route(
        lanes.to_complex(state) + np.exp(1j * np.nan_to_num(state[2])) * np.array([0, 100]), road
    )


@attrs.define(kw_only=True, eq=False)
class IdmPolicy(wm.PlannerAdapter):
    """Follows its route with the Intelligent Driver Model, stops for lights and signs, and yields at junctions."""

    driver: Idm = attrs.field(factory=Idm)
    """The car-following parameters."""

    takes_light_schedule = True
    _route_cache: tuple[Sequence[Any], Sequence[RoadMap | None], Routes] | None = attrs.field(
        default=None, init=False, repr=False
    )

    def _get_routes(self, observation: wm.Observation) -> Routes:
        # A closed loop passes the same routes at every step.
        lines: list[Any] = list(observation.routes)
        maps = list(observation.maps)
        if (
            self._route_cache
            and maps == self._route_cache[1]
            and all(map(np.array_equal, lines, self._route_cache[0], strict=True))
        ):
            return self._route_cache[2]
        routes = Routes(list(map(_select_route, lines, maps, observation.ego[:, -1], strict=True)))
        self._route_cache = None if any(line is None for line in lines) else (lines, maps, routes)
        return routes

    @override
    def plan(self, observation: wm.Observation, times: Array) -> Array:
        scenes = np.arange(len(observation.ids))
        no_slot = np.full_like(scenes, -1)
        drivers = self.driver.create_drivers(
            self._get_routes(observation), observation.ego, observation.ego_size, scenes, no_slot
        )
        road_users = RoadUsers.from_states(observation.agents[:, :, -1], observation.agent_sizes)
        (gap, leader_speed), start = drivers.find_leaders(road_users), drivers.arc_length
        poses, elapsed = [], 0.0
        for interval in np.diff(times, prepend=0):
            step_count = max(math.ceil(interval / _MAX_STEP_SECONDS - 1e-9), 1)
            for _ in range(step_count):
                current_gap = gap + leader_speed * elapsed - (drivers.arc_length - start)
                stop_distance = drivers.compute_stop_distance(road_users, observation.now, elapsed)
                drivers = self.driver.advance(drivers, current_gap, leader_speed, stop_distance, interval / step_count)
                elapsed += interval / step_count
            poses.append(drivers.compute_states()[:, :3])
        return np.stack(poses, axis=1)

    @override
    def close(self) -> None:
        self._route_cache = None
