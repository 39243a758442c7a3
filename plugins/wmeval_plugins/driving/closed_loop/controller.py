"""The pure-pursuit controller, which converts a planner's waypoint to acceleration and steering."""

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import motion
from wmeval_sdk.arrays import Array

_WHEELBASE_FRACTION = 0.6
"""The wheelbase as a fraction of the vehicle's length."""
_ACCELERATION_RANGE, _MAX_STEERING = (-8.0, 4.0), 0.6
"""The actuator limits, in m/s^2 and radians."""
_MIN_STEERING_DISTANCE = 2.0
"""The lower bound in metres on the waypoint distance used for steering, which stabilises it at low speed."""


def compute_pursuit_action(ego: Array, length: Array, waypoint: Array, lookahead: float, dt: float) -> wm.Action:
    """Compute the constant action that reaches `waypoint` after `lookahead` seconds, or stops there earlier.

    Args:
        ego: (B, 4) The current x, y, yaw and speed.
        length: (B,) The vehicle lengths in metres.
        waypoint: (B, 2) The target positions on the map.
        lookahead: The seconds until the waypoint.
        dt: The duration of the returned action in seconds.
    """
    x, y = motion.to_frame(waypoint, ego).T
    speed, wheelbase, chord = np.maximum(ego[:, 3], 0), _WHEELBASE_FRACTION * length, np.hypot(x, y)
    # The centre and the waypoint lie on one circle around a point in line with the rear axle.
    requested_steering = np.arctan2(
        2 * wheelbase * y, np.maximum(chord, _MIN_STEERING_DISTANCE) ** 2 + wheelbase * np.maximum(x, 0)
    )
    steering = requested_steering.clip(-_MAX_STEERING, _MAX_STEERING)
    half_arc_angle = np.arctan2(y, x) - np.arctan(np.tan(steering) / 2)
    distance = np.where(x > 0, chord / np.sinc(half_arc_angle / np.pi), 0)
    stops_early = distance < speed * lookahead / 2
    braking = -(speed**2) / (2 * np.maximum(distance, 1e-6))
    acceleration = np.where(stops_early, braking, 2 * (distance - speed * lookahead) / lookahead**2)
    return wm.Action(
        acceleration=acceleration.clip(*_ACCELERATION_RANGE), steering=steering, wheelbase=wheelbase, dt=dt
    )
