"""The Intelligent Driver Model (Treiber, Hennecke and Helbing, 2000), vectorized over drivers.

Positions and unit directions are complex numbers, x + iy.
"""

from typing import Self

import attrs
import numpy as np

from wmeval_adapters.simulation.routes import Routes
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import LightState

LOOKAHEAD_DISTANCES = np.array([0.0, 10, 20, 40, 80, 150])
"""Metres ahead at which the route is sampled to bound the search for a leader."""
FIRM_DECELERATION, MAX_DECELERATION = 3.5, 8.0
"""In m/s^2: the limit for yielding or for a passable yellow light, and the absolute limit."""
WAITING_SPEED = 0.5
"""Below this speed, in m/s, a vehicle is waiting."""
STOP_LINE_MARGIN = 1.0
"""Metres before a stop line at which a driver comes to rest."""
CENTRING_DISTANCE = 12.0
"""Metres over which an offset from the route falls to 1/e."""
LATERAL_CLEARANCE = 0.1
"""Metres beside a vehicle within which a road user blocks it."""
JUNCTION_RADIUS, YIELD_TIME_GAP = 7.0, 6.0
"""A driver yields to traffic that is within this radius (m) of the junction's centre within this time (s)."""


@attrs.frozen(eq=False)
class RoadUsers:
    """The M road users of each of B scenes. `size` is (B, M, 2), and the other arrays are (B, M)."""

    position: Array
    direction: Array
    speed: Array
    size: Array

    @classmethod
    def from_states(cls, states: Array, sizes: Array) -> Self:
        """Convert `states` (B, M, 4) and `sizes` (B, M, 2). An unknown yaw or speed becomes 0."""
        yaw, speed = np.nan_to_num(states[..., 2]), np.nan_to_num(states[..., 3])
        return cls(lanes.to_complex(states), np.exp(1j * yaw), speed, sizes)


@attrs.frozen(eq=False, kw_only=True)
class Drivers:
    """N vehicles on their routes. `size` is (N, 2), and the other arrays are (N,)."""

    routes: Routes
    scene: Array
    slot: Array
    """The vehicle's index among the `RoadUsers` of its scene, or -1."""
    size: Array
    cruise: Array
    arc_length: Array
    offset: Array
    speed: Array
    is_accelerating: Array
    """At a stop sign, acceleration indicates that the vehicle has already stopped."""

    def compute_states(self) -> Array:
        """Return (N, 4) x, y, yaw and speed."""
        centre, direction = self.routes.interpolate(np.arange(len(self.arc_length)), self.arc_length)
        position = centre + 1j * direction * self.offset
        yaw = np.angle(direction * (CENTRING_DISTANCE - 1j * self.offset))
        return np.stack([position.real, position.imag, yaw, self.speed], axis=-1)

    def _find_leader_candidates(self, road_users: RoadUsers) -> tuple[Array, Array, Array]:
        """Return driver indices, slots and distances of road users that may overlap the route's bounding box."""
        driver_indices = np.arange(len(self.arc_length))
        route_points, directions = self.routes.interpolate(
            driver_indices, self.arc_length + LOOKAHEAD_DISTANCES[:, None]
        )
        origin, to_local = route_points[0], directions[0].conj()
        lateral = ((route_points - origin) * to_local).imag
        half_width = self.size[:, 1] / 2 + np.abs(self.offset) + LATERAL_CLEARANCE
        left, right = lateral.max(0) + half_width, lateral.min(0) - half_width
        # The only step that is quadratic in the number of road users, so it works in place.
        relative = road_users.position.take(self.scene, axis=0)
        relative -= (origin + 0.5j * (left + right) * directions[0])[:, None]
        relative *= to_local[:, None]
        clearance = np.abs(relative.imag)
        clearance -= (np.hypot(road_users.size[..., 0], road_users.size[..., 1]) / 2).take(self.scene, axis=0)
        is_near = (clearance < ((left - right) / 2)[:, None]) & (relative.real > 0)
        is_near[driver_indices[self.slot >= 0], self.slot[self.slot >= 0]] = False
        driver, slot = np.divmod(np.flatnonzero(is_near), max(is_near.shape[1], 1))
        distance = np.abs(road_users.position[self.scene[driver], slot] - origin[driver])
        is_in_range = distance < LOOKAHEAD_DISTANCES[-1]
        return driver[is_in_range], slot[is_in_range], distance[is_in_range]

    def find_leaders(self, road_users: RoadUsers) -> tuple[Array, Array]:
        """Return (N,) the gap to the nearest blocking road user, or infinity, and its speed along the route."""
        driver, slot, distance = self._find_leader_candidates(road_users)
        candidate, start = (self.scene[driver], slot), self.arc_length[driver]
        arc_length, offset, direction = self.routes.refine_projection(
            driver, road_users.position[candidate], start + distance
        )
        relative_direction = road_users.direction[candidate] * direction.conj()
        half_length, half_width = road_users.size[candidate].T / 2
        cos, sin = np.abs(relative_direction.real), np.abs(relative_direction.imag)
        lateral_gap = np.abs(offset - self.offset[driver] * np.exp(-np.abs(arc_length - start) / CENTRING_DISTANCE))
        min_lateral_gap = self.size[driver, 1] / 2 + half_length * sin + half_width * cos + LATERAL_CLEARANCE
        is_blocking = (lateral_gap < min_lateral_gap) & (arc_length > start)
        gap = arc_length - start - self.size[driver, 0] / 2 - half_length * cos - half_width * sin
        gap = np.where(is_blocking, gap, np.inf)
        gaps, speeds = np.full(len(self.arc_length), np.inf), np.zeros(len(self.arc_length))
        np.minimum.at(gaps, driver, gap)
        is_nearest = is_blocking & (gap == gaps[driver])
        np.maximum.at(speeds, driver[is_nearest], (road_users.speed[candidate] * relative_direction.real)[is_nearest])
        return gaps, speeds

    def compute_stop_distance(self, road_users: RoadUsers, now: Array, elapsed: float) -> Array:
        """Return (N,) the distance to a stop line that the driver may not cross yet, or infinity.

        Args:
            road_users: The traffic at `now`.
            now: (B,) Each scene's time, in seconds.
            elapsed: Seconds from `now` to the drivers' state.
        """
        routes, half_length, time = self.routes, self.size[:, 0] / 2, now[self.scene] + elapsed
        # A stop line still applies to a waiting vehicle whose front overhangs it.
        overhang = np.where(self.speed < WAITING_SPEED, half_length, 0)
        stop_index, distance = routes.find_next_stop_line(self.arc_length + half_length - overhang)
        distance -= overhang
        light = routes.signals.get_states(stop_index, time)
        can_stop, is_unlit = self.speed**2 < 2 * FIRM_DECELERATION * distance, light == LightState.OFF
        has_stopped = (distance < 2 * STOP_LINE_MARGIN) & ((self.speed < 0.1) | self.is_accelerating)
        must_wait = light >= LightState.RED
        yellow = np.flatnonzero(light == LightState.YELLOW)
        arrival_time = time[yellow] + distance[yellow] / np.maximum(self.speed[yellow], WAITING_SPEED)
        must_wait[yellow] = can_stop[yellow] | (
            routes.signals.get_states(stop_index[yellow], arrival_time) >= LightState.RED
        )
        must_wait |= routes.must_stop[stop_index] & is_unlit & ~has_stopped

        yields_to_crossing, yields_to_oncoming = routes.must_yield[stop_index] & is_unlit, routes.turns_left[stop_index]
        can_yield = can_stop & ~must_wait & (distance < LOOKAHEAD_DISTANCES[-2])
        yielding = np.flatnonzero((yields_to_crossing | yields_to_oncoming) & can_yield)
        stop_arc_length, scenes = self.arc_length + half_length + distance, self.scene[yielding]
        stop_position, forward = routes.interpolate(yielding[:, None], stop_arc_length[yielding, None])
        direction, speed = road_users.direction[scenes], road_users.speed[scenes]
        junction = stop_position + JUNCTION_RADIUS * forward
        to_junction = (junction - road_users.position[scenes]) * direction.conj() - speed * elapsed
        cosine = (direction * forward.conj()).real
        has_priority = np.where(
            cosine < -0.8, yields_to_oncoming[yielding, None], yields_to_crossing[yielding, None] & (cosine < 0.8)
        )
        is_approaching = (
            (to_junction.real > -JUNCTION_RADIUS)
            & (to_junction.real < JUNCTION_RADIUS + YIELD_TIME_GAP * speed)
            & (np.abs(to_junction.imag) < 2 * JUNCTION_RADIUS)
            & (speed > WAITING_SPEED)
        )
        must_wait[yielding] = (has_priority & is_approaching).any(1)
        return np.where(must_wait, distance, np.inf)


@attrs.frozen(kw_only=True)
class Idm:
    """The parameters of the Intelligent Driver Model."""

    headway: float = attrs.field(default=1.0, validator=attrs.validators.ge(0))
    """The desired time gap to the leader, in seconds."""
    min_gap: float = attrs.field(default=2.0, validator=attrs.validators.ge(STOP_LINE_MARGIN))
    """The gap at a standstill, in metres."""
    acceleration: float = attrs.field(default=1.5, validator=attrs.validators.gt(0))
    """The maximum acceleration, in m/s^2."""
    deceleration: float = attrs.field(default=2.0, validator=attrs.validators.gt(0))
    """The comfortable deceleration, in m/s^2."""
    cruise: float = attrs.field(default=15.0, validator=attrs.validators.gt(0))
    """The desired speed where the map has no limit, in m/s. A higher initial speed replaces it."""

    def create_drivers(self, routes: Routes, history: Array, size: Array, scene: Array, slot: Array) -> Drivers:
        """Project vehicles with the recent states `history` (N, H, 4) onto their routes."""
        state = np.nan_to_num(history[:, -1])
        arc_length, offset = routes.project(lanes.to_complex(state), np.exp(1j * state[:, 2]))
        speed = np.maximum(state[:, 3], 0)
        return Drivers(
            routes=routes, scene=scene, slot=slot, size=size, cruise=np.maximum(speed, self.cruise),
            arc_length=arc_length, offset=offset, speed=speed, is_accelerating=speed > history[:, -2:, 3][:, 0],
        )  # fmt: skip

    def _compute_interaction(self, speed: Array, gap: Array, leader_speed: Array | float) -> Array:
        braking_gap = speed * (speed - leader_speed) / (2 * np.sqrt(self.acceleration * self.deceleration))
        desired_gap = self.min_gap + np.maximum(speed * self.headway + braking_gap, 0)
        return np.asarray((desired_gap / np.maximum(gap, 0.01)) ** 2)

    def advance(self, drivers: Drivers, gap: Array, leader_speed: Array, stop_distance: Array, dt: float) -> Drivers:
        """Integrate `dt` seconds, given the results of `find_leaders` and `compute_stop_distance`."""
        speed = drivers.speed
        # Above the target speed, limit braking to `deceleration`. The standard model has no bound.
        free_term = 1 - (speed / drivers.routes.get_target_speed(drivers.arc_length, drivers.cruise)) ** 4
        free_term = np.maximum(free_term, -self.deceleration / self.acceleration)
        stop_term = self._compute_interaction(speed, stop_distance + self.min_gap - STOP_LINE_MARGIN, 0.0)
        interaction = np.maximum(self._compute_interaction(speed, gap, leader_speed), stop_term)
        acceleration = np.maximum(self.acceleration * (free_term - interaction), -MAX_DECELERATION)
        next_speed = np.maximum(speed + dt * acceleration, 0)
        displacement = (speed + next_speed) / 2 * dt
        offset = drivers.offset * np.exp(-displacement / CENTRING_DISTANCE)
        return attrs.evolve(
            drivers,
            arc_length=drivers.arc_length + displacement,
            offset=offset,
            speed=next_speed,
            is_accelerating=next_speed > speed,
        )
