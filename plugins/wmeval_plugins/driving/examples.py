"""A synthetic scene for the tasks' examples."""

import numpy as np

from wmeval_plugins.driving.episodes import build_time_grid
from wmeval_sdk.scenes import Kind, Lane, RoadMap, Scene, Tracks


def bend(name: str = "bend", *, seconds: float = 10.0, speed: float = 8.0) -> Scene:
    """Build a scene in which the ego follows a car around a left bend, past a stationary pedestrian.

    Args:
        name: The id of the scene.
        seconds: The duration, sampled at 10 Hz.
        speed: The speed of both cars in m/s.
    """
    radius, times = 80.0, build_time_grid(0, seconds, 0.1)

    def compute_states(distance: np.ndarray, radial_offset: float, state_speed: float) -> np.ndarray:
        yaw = distance / radius
        x, y = (radius + radial_offset) * np.sin(yaw), radius - (radius + radial_offset) * np.cos(yaw)
        return np.stack([x, y, yaw, np.full_like(yaw, state_speed)], -1)

    states = [
        compute_states(speed * times, 0, speed),
        compute_states(20 + speed * times, 0, speed),
        compute_states(24 + 0 * times, 3.5, 0),
    ]
    tracks = Tracks(
        ids=("ego", "lead", "walker"),
        kinds=np.array([Kind.VEHICLE, Kind.VEHICLE, Kind.PEDESTRIAN]),
        sizes=np.array([[4.5, 1.9], [4.5, 1.9], [0.7, 0.7]]),
        times=times,
        states=np.stack(states),
    )
    distances = np.linspace(-10, 40 + speed * seconds, 40)
    lane = Lane(
        id="lane", left=compute_states(distances, -1.75, 0)[:, :2], right=compute_states(distances, 1.75, 0)[:, :2]
    )
    return Scene(id=name, tracks=tracks, ego="ego", map=RoadMap(lanes={"lane": lane}))
