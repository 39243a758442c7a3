"""The maps that a planner or a world model receives: private copies, without the future of their lights."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import attrs
import numpy as np

from wmeval_plugins.driving.motion import TIME_TOLERANCE
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Light, RoadMap


def _get_past_changes(light: Light, now: float) -> tuple[Array, Array]:
    """Return the times and states of the changes of `light` up to `now`. A cycle contributes its current period."""
    times, states = light.times, light.states
    if light.period:
        cycle_start = (now + TIME_TOLERANCE) // light.period * light.period
        if times[0] > 0:  # the last state continues into the next period
            times, states = np.r_[0, times], np.r_[states[-1], states]
        times = times + cycle_start
    is_past = times <= now + TIME_TOLERANCE
    return times[is_past], states[is_past]


@lanes.cache_weakly
def _get_copies(road: RoadMap) -> dict[float | None, RoadMap]:
    return {}


def get_observed_map(road: RoadMap, now: float | None) -> RoadMap:
    """Return a copy of `road` for a model, which is the same object for as long as no light changes.

    A read-only flag does not stop `torch.from_numpy`, so the copy shares no memory with the map that is scored.

    Args:
        road: The map of a scene.
        now: The time on the scene's clock after which lights have no changes, or None for the complete schedule.
    """
    changes = {} if now is None else {name: _get_past_changes(light, now) for name, light in road.lights.items()}
    last_change = max((times[-1] if len(times) else -np.inf for times, _ in changes.values()), default=None)
    copies = _get_copies(road)
    if None not in copies:
        copies[None] = attrs.evolve(
            road,
            lanes={name: attrs.evolve(lane) for name, lane in road.lanes.items()},
            lights={name: attrs.evolve(light) for name, light in road.lights.items()},
            stop_lines=tuple(map(attrs.evolve, road.stop_lines)),
        )
    if last_change not in copies:
        lights = {
            name: attrs.evolve(road.lights[name], times=times, states=states, period=None)
            for name, (times, states) in changes.items()
        }
        copies[last_change] = attrs.evolve(copies[None], lights=lights)
    return copies[last_change]


@attrs.frozen(eq=False)
class ObservedMaps(Sequence[RoadMap | None]):
    """The field `Observation.maps`. It reads and copies a map only when a model accesses it."""

    _readers: Sequence[Callable[[], RoadMap | None]]
    _now: Sequence[float | None]

    def __len__(self) -> int:
        return len(self._readers)

    @overload
    def __getitem__(self, index: int) -> RoadMap | None: ...
    @overload
    def __getitem__(self, index: slice) -> ObservedMaps: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ObservedMaps(self._readers[index], self._now[index])
        road = self._readers[index]()
        return None if road is None else get_observed_map(road, self._now[index])
