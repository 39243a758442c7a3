"""Rules that apply at every step of a drive: the speed limit and lane keeping."""

from typing import Any, override

import attrs
import numpy as np
import shapely

from wmeval_plugins.driving.road_geometry import get_road_geometry
from wmeval_plugins.driving.rules.rule import Drives, Rule, Verdicts, Violation
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array

_OCCASION_DISTANCE = 5.0
"""A drive within this many metres of a solid line or a forbidden zone counts as an occasion."""
_WRONG_WAY_COSINE = -0.5
"""The cosine between a yaw and a lane below which a vehicle faces the wrong way: 120 degrees."""


def _get_time_span(drives: Drives, drive: int, steps: Array) -> dict[str, Any]:
    return {"from": drives.times[drive, steps[0]], "until": drives.times[drive, steps[-1]]}


@attrs.frozen(kw_only=True)
class SpeedLimit(Rule):
    """The speed may not exceed the limit of the lane under the centre."""

    tolerance: float = 3.0
    """The allowed excess in m/s."""

    @override
    def judge(self, drives: Drives) -> Verdicts:
        lane, speeds = drives.located[0], np.abs(drives.states[..., 3])
        limits = drives.network.limits[lane]
        excess, violations = speeds - limits, []
        for drive, steps in drives.spells(excess > self.tolerance):
            peak_index = drive, steps[excess[drive, steps].argmax()]
            details = {"lane": drives.network.lanes[lane[peak_index]].id, "tolerance": self.tolerance}
            violations.append(
                Violation(
                    drive=drive,
                    time=drives.times[peak_index],
                    measured=speeds[peak_index],
                    limit=limits[peak_index],
                    unit="m/s",
                    details=details | _get_time_span(drives, drive, steps),
                )
            )
        return Verdicts(np.isfinite(excess).any(1), violations)


@attrs.frozen(kw_only=True)
class OffRoad(Rule):
    """No corner may leave the road."""

    tolerance: float = attrs.field(default=0.5, validator=attrs.validators.ge(0))
    """The allowed distance of a corner from the road, in metres."""

    version = 3

    @override
    def judge(self, drives: Drives) -> Verdicts:
        geometry = get_road_geometry(drives.road)
        if geometry.surface.is_empty:
            return Verdicts(0)
        half_size = lanes.to_complex(drives.sizes)[:, None, None] / 2
        offsets = np.concatenate([half_size, half_size.conj(), -half_size, -half_size.conj()], axis=-1)
        corners = drives.centres[..., None] + drives.directions[..., None] * offsets
        is_off_road = np.isfinite(corners)
        is_off_road[is_off_road] = ~shapely.intersects_xy(
            geometry.surface, corners[is_off_road].real, corners[is_off_road].imag
        )
        if not is_off_road.any():
            return Verdicts(1)
        is_off_road[is_off_road] = ~shapely.intersects_xy(
            geometry.get_buffered_surface(self.tolerance), corners[is_off_road].real, corners[is_off_road].imag
        )
        violations = []
        for drive, steps in drives.spells(
            is_off_road.any(-1) & ~geometry.find_unmapped_steps(drives.centres, drives.directions)
        ):
            first_index = drive, steps[0]
            distance = shapely.distance(
                geometry.surface, shapely.points(lanes.to_points(corners[first_index][is_off_road[first_index]]))
            ).max()
            violations.append(
                Violation(
                    drive=drive,
                    time=drives.times[first_index],
                    measured=distance,
                    limit=self.tolerance,
                    unit="m",
                    details=_get_time_span(drives, drive, steps),
                )
            )
        return Verdicts(1, violations)


@attrs.frozen(kw_only=True)
class WrongWay(Rule):
    """Outside junctions, a vehicle may not drive against the lane under its centre."""

    distance: float = attrs.field(default=2.0, validator=attrs.validators.ge(0))
    """The allowed distance against the lane, in metres."""

    @override
    def judge(self, drives: Drives) -> Verdicts:
        lane, cosines = drives.located
        is_applicable = (lane >= 0) & ~drives.network.in_intersection[lane]
        step_lengths = np.gradient(lanes.compute_arc_length(drives.centres), axis=1)
        violations = [
            Violation(
                drive=drive,
                time=drives.times[drive, steps[len(steps) // 2]],
                measured=distance_driven,
                limit=self.distance,
                unit="m",
                details={"lane": drives.network.lanes[lane[drive, steps[0]]].id} | _get_time_span(drives, drive, steps),
            )
            for drive, steps in drives.spells(is_applicable & (cosines < _WRONG_WAY_COSINE))
            if (distance_driven := step_lengths[drive, steps].sum()) > self.distance
        ]
        return Verdicts(is_applicable.any(1), violations)


def _find_intrusions(drives: Drives, barrier: shapely.Geometry, tolerance: float) -> Verdicts:
    """Find where a vehicle's body, swept between steps, reaches more than `tolerance` metres into `barrier`.

    The body is a capsule: the points within half its width of its longitudinal axis.
    """
    occasions, violations = np.zeros(len(drives), bool), []
    if barrier.is_empty:
        return Verdicts(occasions)
    radius = drives.sizes[:, 1] / 2
    min_clearance, half_spine_length = (
        np.maximum(radius - tolerance, 0),
        np.maximum(drives.sizes[:, :1] / 2 - radius[:, None], 0),
    )
    spines = lanes.to_points(
        drives.centres[..., None] + (drives.directions * half_spine_length)[..., None] * np.array([-1, 1])
    )
    sweeps = np.concatenate([spines[:, :-1], spines[:, 1:]], axis=2)
    is_candidate = np.isfinite(sweeps).all((2, 3))

    # One test of each complete path excludes most drives from the test by step.
    valid_drives = np.flatnonzero(is_candidate.any(1))
    paths = shapely.linestrings(
        sweeps[is_candidate].reshape(-1, 2),
        indices=np.arange(len(valid_drives)).repeat(4 * is_candidate[valid_drives].sum(1)),
    )
    occasions[valid_drives] = shapely.dwithin(barrier, paths, _OCCASION_DISTANCE)
    is_candidate[valid_drives] &= shapely.dwithin(barrier, paths, min_clearance[valid_drives])[:, None]
    is_intruding = np.zeros_like(is_candidate)
    is_intruding[is_candidate] = shapely.dwithin(
        barrier, shapely.linestrings(sweeps[is_candidate]), min_clearance[is_candidate.nonzero()[0]]
    )
    for drive, steps in drives.spells(is_intruding):
        depth = radius[drive] - shapely.distance(barrier, shapely.linestrings(sweeps[drive, steps[0]]))
        violations.append(
            Violation(
                drive=drive,
                time=drives.times[drive, steps[0] + 1],
                measured=depth,
                limit=tolerance,
                unit="m",
                details=_get_time_span(drives, drive, steps + 1),
            )
        )
    return Verdicts(occasions, violations)


@attrs.frozen(kw_only=True)
class SolidLine(Rule):
    """The body may not reach over a solid line."""

    tolerance: float = attrs.field(default=0.5, validator=attrs.validators.ge(0))
    """The allowed depth past the line, in metres."""

    @override
    def judge(self, drives: Drives) -> Verdicts:
        return _find_intrusions(drives, get_road_geometry(drives.road).solid_lines, self.tolerance)


@attrs.frozen(kw_only=True)
class ForbiddenZone(Rule):
    """The body may not reach into a forbidden zone."""

    tolerance: float = attrs.field(default=0.5, validator=attrs.validators.ge(0))
    """The allowed depth into the zone, in metres."""

    version = 2

    @override
    def judge(self, drives: Drives) -> Verdicts:
        return _find_intrusions(drives, get_road_geometry(drives.road).forbidden, self.tolerance)
