"""The scene model that every driving task uses.

Units are metres, seconds and radians. Positions are float64 in the map's frame, which is right-handed:
yaw turns from +x towards +y. A pose is that of a box's centre.

A map and its parts are read-only: they store copies of their arrays, and immutable containers.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
from numpy.typing import ArrayLike

from wmeval_sdk.arrays import Array


def view_read_only(values: ArrayLike) -> Array:
    """Return a view of `values` that rejects writes."""
    view = np.asarray(values).view()
    view.flags.writeable = False
    return view


def _copy_read_only(values: ArrayLike) -> Array:
    return view_read_only(np.array(values))


def _copy_rings(rings: Iterable[ArrayLike]) -> tuple[Array, ...]:
    return tuple(map(_copy_read_only, rings))


# The converters are not generic, since mypy does not solve their type variables in the generated `__init__`.
def _freeze_mapping(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    return frozendict(mapping)


def _to_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


class Kind(enum.IntEnum):
    """The class of a road user or an obstacle."""

    VEHICLE = 0
    PEDESTRIAN = 1
    CYCLIST = 2
    STATIC = 3


class LightState(enum.IntEnum):
    """The state of a traffic light."""

    OFF = 0
    GREEN = 1
    YELLOW = 2
    RED = 3
    RED_YELLOW = 4


@attrs.frozen(eq=False, kw_only=True)
class Tracks:
    """A boxes at T times. NaN marks an absent box, or a speed that was not recorded."""

    ids: tuple[str, ...]
    """(A,) Unique in the scene."""
    kinds: Array
    """(A,) Values of `Kind`."""
    sizes: Array
    """(A, 2) Length and width in metres."""
    times: Array
    """(T,) Increasing, in seconds on the scene's clock."""
    states: Array
    """(A, T, 4) x, y, yaw, speed."""

    def to_read_only(self) -> Tracks:
        """Return the same tracks as views that reject writes."""
        return attrs.evolve(
            self,
            kinds=view_read_only(self.kinds),
            sizes=view_read_only(self.sizes),
            times=view_read_only(self.times),
            states=view_read_only(self.states),
        )


@attrs.frozen(eq=False, kw_only=True)
class Lane:
    """A lane segment. Both boundaries have P points, ordered in the direction of travel."""

    is_read_only: ClassVar[bool] = True

    id: str
    """Its key in `RoadMap.lanes`."""
    left: Array = attrs.field(converter=_copy_read_only)
    """(P, 2) The left boundary."""
    right: Array = attrs.field(converter=_copy_read_only)
    """(P, 2) The right boundary."""
    successors: tuple[str, ...] = attrs.field(default=(), converter=_to_tuple)
    """The ids of the lanes that continue it."""
    left_solid: bool | None = None
    """Whether the left boundary may not be crossed, or None if unknown."""
    right_solid: bool | None = None
    """Whether the right boundary may not be crossed, or None if unknown."""
    speed_limit: float | None = None
    """In m/s, or None if unknown."""
    in_intersection: bool = False
    """Whether the lane is inside a junction."""
    turn: Literal["left", "straight", "right"] | None = None
    """The turn that the lane makes, or None if unknown."""
    sign: Literal["stop", "yield", "priority", "priority_to_right"] | None = None
    """The sign that governs leaving this lane at its end. `priority_to_right` marks an unsigned junction."""

    @property
    def centerline(self) -> Array:
        """(P, 2) The midpoints of the two boundaries."""
        return (self.left + self.right) / 2

    @property
    def outline(self) -> Array:
        """(2 P, 2) The polygon ring: the left boundary, then the right one reversed."""
        return np.concatenate([self.left, self.right[::-1]])


@attrs.frozen(eq=False, kw_only=True)
class Light:
    """A traffic light, which shows `states[i]` from `times[i]` until the next change."""

    is_read_only: ClassVar[bool] = True

    id: str
    """Its key in `RoadMap.lights`."""
    times: Array = attrs.field(converter=_copy_read_only)
    """(N,) The increasing times of its changes, in seconds on the scene's clock."""
    states: Array = attrs.field(converter=_copy_read_only)
    """(N,) Values of `LightState`."""
    period: float | None = None
    """The duration of the cycle in seconds, if it repeats: `times` are then within [0, period)."""
    directions: tuple[str, ...] = attrs.field(default=("left", "straight", "right"), converter=_to_tuple)
    """The turns that it governs. An arrow governs fewer than all."""


@attrs.frozen(eq=False, kw_only=True)
class StopLine:
    """The line at which traffic in a lane stops for its lights or its sign."""

    is_read_only: ClassVar[bool] = True

    lane: str
    """The id of the lane."""
    ends: Array = attrs.field(converter=_copy_read_only)
    """(2, 2) The two end points."""
    lights: tuple[str, ...] = attrs.field(default=(), converter=_to_tuple)
    """The ids of the lights that govern it."""


@attrs.frozen(eq=False, kw_only=True)
class RoadMap:
    """The road layout of a scene. A layer that the source format does not have is empty."""

    is_read_only: ClassVar[bool] = True

    __wmeval_added_fields__: ClassVar[tuple[str, ...]] = ("crosswalks",)

    lanes: Mapping[str, Lane] = attrs.field(factory=dict, converter=_freeze_mapping)
    """By id."""
    stop_lines: tuple[StopLine, ...] = attrs.field(default=(), converter=_to_tuple)
    """At most one for each lane."""
    lights: Mapping[str, Light] = attrs.field(factory=dict, converter=_freeze_mapping)
    """By id."""
    drivable: tuple[Array, ...] = attrs.field(default=(), converter=_copy_rings)
    """Polygon rings (P, 2) of drivable area in addition to the lanes."""
    forbidden: tuple[Array, ...] = attrs.field(default=(), converter=_copy_rings)
    """Polygon rings (P, 2) of zones that no vehicle may enter."""
    crosswalks: tuple[Array, ...] = attrs.field(default=(), converter=_copy_rings)
    """Polygon rings (P, 2) on which pedestrians have priority."""


@attrs.frozen(eq=False, kw_only=True)
class Scene:
    """A recording of traffic."""

    id: str
    """Unique in the dataset."""
    tracks: Tracks = attrs.field(repr=False)
    """All road users and obstacles, including the ego."""
    ego: str | None = None
    """The id of the ego's track. If None, each recorded vehicle is the ego in turn."""
    map: RoadMap | None = attrs.field(default=None, repr=False)
    """The road layout, if the format has one."""
