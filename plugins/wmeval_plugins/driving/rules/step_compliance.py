"""Compliance as the fraction of steps without a violation, which is the convention of Algorithm 14."""

from typing import Any, override

import attrs
import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving.road_geometry import get_road_geometry
from wmeval_plugins.driving.rules.right_of_way import RightOfWay
from wmeval_plugins.driving.rules.rule import Drives
from wmeval_plugins.driving.rules.stop_rules import RedLight, StopSign
from wmeval_sdk.arrays import Array

_MOVING_SPEED, _SPEED_TOLERANCE, _LANE_TOLERANCE = 0.5, 3.0, 0.5
"""In m/s, m/s and metres."""
_CATEGORIES = ("red_light", "stop_sign", "right_of_way", "speed_limit", "lane_invasion")


def _find_lane_invasions(drives: Drives) -> Array:
    """Return a mask (B, T) of the steps at which the centre is more than `_LANE_TOLERANCE` off the mapped road."""
    geometry, centres = get_road_geometry(drives.road), drives.centres
    if geometry.surface.is_empty:
        return np.zeros(centres.shape, bool)
    is_on_road = shapely.intersects_xy(geometry.get_buffered_surface(_LANE_TOLERANCE), centres.real, centres.imag)
    return np.asarray(~is_on_road & ~geometry.find_unmapped_steps(centres, drives.directions))


@attrs.frozen(kw_only=True)
class StepCompliance(wm.Metric):
    """The percentage of each drive's steps without a violation, in five categories, and the mean of the five."""

    needs = ("drives", "rules")
    unit, better, reason = "%", "higher", "no drive has a map"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        drives = batch["drives"]
        masks = {category: np.zeros(drives.times.shape, bool) for category in _CATEGORIES}
        is_scored = np.zeros(drives.times.shape, bool)
        for rows, group in drives.by_map:
            speeds, faces_red = np.abs(group.states[..., 3]), np.zeros(group.times.shape, bool)
            drive_indices, _, steps = RedLight().find_red_approaches(group)
            faces_red[drive_indices, steps] = True
            masks["red_light"][rows] = faces_red & (speeds > _MOVING_SPEED)
            masks["speed_limit"][rows] = speeds > group.network.limits[group.located[0]] + _SPEED_TOLERANCE
            masks["lane_invasion"][rows] = _find_lane_invasions(group)
            is_scored[rows, 1:] = np.isfinite(group.centres[:, 1:])
        for category, default in (("stop_sign", StopSign()), ("right_of_way", RightOfWay())):
            rule = next((rule for rule in batch["rules"] if rule == default), default)  # the run's verdicts are cached
            for violation in rule.count_violations(drives)[1]:
                step = np.searchsorted(drives.times[violation.drive], violation.time - 1e-9)
                masks[category][violation.drive, max(step, 1)] = True
        step_counts = np.maximum(is_scored.sum(1), 1)
        rates = {category: 100 * (1 - (mask & is_scored).sum(1) / step_counts) for category, mask in masks.items()}
        rates = {"": np.mean(list(rates.values()), axis=0), **rates}
        return {key: wm.defined(values, where=is_scored.any(1)) for key, values in rates.items()}
