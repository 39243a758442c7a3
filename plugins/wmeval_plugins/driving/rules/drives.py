"""The input and the output of a traffic rule."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap, Scene, view_read_only

_MAX_EVENT_GAP = 1.0
"""The seconds of compliance that end a violation. A shorter gap, as from noise around a limit, does not."""


@attrs.frozen(eq=False, kw_only=True)
class Drives:
    """B vehicles over T steps. Positions and directions are complex numbers, as in `wmeval_sdk.lanes`.

    All rules share one instance, so its arrays are read-only.
    """

    is_read_only: ClassVar[bool] = True

    scenes: Sequence[Scene]
    """(B,) The map and the traffic of each drive. The traffic may include the vehicle's recorded track."""
    vehicles: Sequence[str]
    """(B,) The track ids."""
    times: Array = attrs.field(converter=view_read_only)
    """(B, T) On each scene's clock, evenly spaced."""
    states: Array = attrs.field(converter=view_read_only)
    """(B, T, 4) x, y, yaw, speed. NaN after a drive has ended."""
    sizes: Array = attrs.field(converter=view_read_only)
    """(B, 2) Length and width."""
    past: Array = attrs.field(converter=view_read_only)
    """(B, H, 4) The recorded steps before the first. They are context, and are not scored."""

    def __len__(self) -> int:
        return len(self.vehicles)

    @functools.cached_property
    def by_map(self) -> "list[tuple[list[int], Drives]]":  # noqa: UP037 (attrs evaluates it)
        """The indices and the drives of each map. Drives without a map are omitted."""
        rows_by_map: dict[RoadMap, list[int]] = {}
        for index, scene in enumerate(self.scenes):
            if scene.map is not None:
                rows_by_map.setdefault(scene.map, []).append(index)
        return [(rows, self._select_rows(rows)) for rows in rows_by_map.values()]

    def _select_rows(self, rows: list[int]) -> Drives:
        return Drives(
            scenes=tuple(self.scenes[row] for row in rows),
            vehicles=tuple(self.vehicles[row] for row in rows),
            **{name: getattr(self, name)[rows] for name in ("times", "states", "sizes", "past")},
        )

    @functools.cached_property
    def rule_cache(self) -> dict[int, Any]:
        """The result of each rule by its `id`, so that `overall` does not evaluate it again."""
        return {}

    @property
    def road(self) -> RoadMap:
        """The map, if all drives have the same one, as they do in `Rule.judge`."""
        return self.scenes[0].map or RoadMap()

    @property
    def network(self) -> lanes.Network:
        """The indexed lanes and gates of `road`."""
        return lanes.get_network(self.road)

    @functools.cached_property
    def centres(self) -> Array:
        """(B, T) The position of the box's centre."""
        return view_read_only(lanes.to_complex(self.states))

    @functools.cached_property
    def directions(self) -> Array:
        """(B, T) The direction of the yaw."""
        return view_read_only(np.cos(self.states[..., 2]) + 1j * np.sin(self.states[..., 2]))

    @functools.cached_property
    def fronts(self) -> Array:
        """(B, T) The position of the middle of the front bumper."""
        return view_read_only(self.centres + self.directions * self.sizes[:, :1] / 2)

    @functools.cached_property
    def located(self) -> tuple[Array, Array]:
        """The index (B, T) of the lane under the centre, or -1, and the cosine (B, T) between it and the yaw."""
        lane_indices, cosines = self.network.locate(self.centres, self.directions)
        return view_read_only(lane_indices), view_read_only(cosines)

    @functools.cached_property
    def crossings(self) -> lanes.Crossings:
        """The crossings of stop lines and junction entries by `fronts`."""
        return self.network.find_crossings(self.fronts)

    @functools.cached_property
    def with_past(self) -> "Drives":  # noqa: UP037 (attrs evaluates it)
        """The same drives, with `past` prepended."""
        steps, interval = np.arange(-self.past.shape[1], 0), self.times[:, 1:2] - self.times[:, :1]
        times = np.concatenate([self.times[:, :1] + steps * interval, self.times], axis=1)
        return attrs.evolve(
            self, times=times, states=np.concatenate([self.past, self.states], 1), past=self.past[:, :0]
        )

    def count_occasions(self, occasions: Iterable[tuple[int, int]]) -> Array:
        """Return the number (B,) of `occasions`, which are pairs of a drive index and a gate index, for each drive."""
        return np.bincount([drive for drive, _ in occasions], minlength=len(self))

    def spells(self, mask: Array) -> Iterator[tuple[int, Array]]:
        """Group flagged steps into events. An event ends after more than 1 s without a flagged step.

        Args:
            mask: (B, T) True at the flagged steps.

        Yields:
            The drive index and the flagged step indices of each event.
        """
        drive, step = mask.nonzero()
        if len(drive):
            has_gap = (np.diff(step) > 1) & (np.diff(self.times[drive, step]) > _MAX_EVENT_GAP + 1e-6)
            starts = np.flatnonzero((np.diff(drive) != 0) | has_gap) + 1
            yield from zip(drive[np.r_[0, starts]].tolist(), np.split(step, starts), strict=True)


@attrs.frozen(eq=False, kw_only=True)
class Violation:
    """One event that violates a rule."""

    drive: int
    """The index into the `Drives` that the rule received."""
    time: float
    """On the scene's clock."""
    measured: float | str
    """The observed value."""
    limit: float | str
    """The allowed value."""
    unit: str = ""
    """The unit of `measured` and `limit`."""
    details: Mapping[str, Any] = attrs.field(factory=dict)
    """Additional JSON fields for the record."""
    mark: Sequence[complex] = ()
    """The positions of a polyline to highlight in the sketch."""


@attrs.frozen(eq=False)
class Verdicts:
    """The result of a rule for B drives."""

    occasions: Any
    """(B,) or a scalar: the number of opportunities to violate the rule. 1 or 0 if it applies to a whole drive."""
    violations: Sequence[Violation] = ()
    """The events of all drives."""
