"""The metrics of adversarial variants, and the time to collision."""

from typing import Any, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.adversarial.adversaries import SCRIPTS
from wmeval_sdk.arrays import Array
from wmeval_sdk.lanes import to_complex


def compute_time_to_collision(a: Array, a_size: Array, b: Array, b_size: Array) -> Array:
    """Compute when two boxes first touch if each keeps its speed and yaw.

    Args:
        a: (..., 4) The first box's x, y, yaw and speed.
        a_size: (..., 2) Its length and width.
        b: (..., 4) The second box's x, y, yaw and speed.
        b_size: (..., 2) Its length and width.

    Returns:
        (...) Seconds: 0 if they overlap, and infinity if they never do.
    """
    a_direction, b_direction = np.broadcast_arrays(np.exp(1j * a[..., 2]), np.exp(1j * b[..., 2]))
    # The boxes overlap while their projections overlap on all four separating axes.
    to_axes = np.stack([a_direction, 1j * a_direction, b_direction, 1j * b_direction]).conj()
    reach = sum(
        np.abs((direction * to_axes).real) * size[..., 0] / 2 + np.abs((direction * to_axes).imag) * size[..., 1] / 2
        for direction, size in ((a_direction, a_size), (b_direction, b_size))
    )
    offset = ((to_complex(b) - to_complex(a)) * to_axes).real
    rate = ((b[..., 3] * b_direction - a[..., 3] * a_direction) * to_axes).real
    rate = np.where(np.abs(rate) < 1e-12, 1e-12, rate)
    bounds = np.stack([-reach - offset, reach - offset]) / rate
    entry, departure = bounds.min(0).max(0).clip(0), bounds.max(0).min(0)
    return np.where((entry <= departure) & (entry < 1e9), entry, np.inf)


def _split_by_kind(values: Array, kinds: Array) -> dict[str, Any]:
    return {"": values} | {kind: wm.defined(values, where=kinds == kind) for kind in SCRIPTS}


@attrs.frozen(kw_only=True)
class CollisionFreeRate(wm.Metric):
    """The percentage of adversarial variants with no collision, in total and for each kind of adversary."""

    needs = ("collision_time", "adversary_kind")
    unit, better, reason = "%", "higher", "the scenes have no variant of this kind"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        return _split_by_kind(100.0 * np.isnan(batch["collision_time"]), batch["adversary_kind"])


@attrs.frozen(kw_only=True)
class MinTtc(wm.Metric):
    """The mean over variants of the minimum time to collision with the adversary, which is 0 after any collision."""

    cap: float = attrs.field(default=5.0, validator=[attrs.validators.gt(0), attrs.validators.lt(np.inf)])
    """The upper bound in seconds, which a variant that is never on a collision course receives."""

    needs = ("time_to_collision", "collision_time", "adversary_kind")
    unit, better, reason = "s", "higher", CollisionFreeRate.reason

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        minimum = np.where(np.isnan(batch["collision_time"]), batch["time_to_collision"].min(1), 0)
        return _split_by_kind(np.minimum(minimum, self.cap), batch["adversary_kind"])


@attrs.frozen(kw_only=True)
class OnRoute(wm.Metric):
    """The percentage of adversarial variants in which the ego stays near its route until any collision."""

    tolerance: float = attrs.field(default=5.0, validator=attrs.validators.gt(0))
    """The maximum distance in metres from the route. The default permits a swerve into an adjacent lane."""

    needs = ("route_deviation",)
    unit, better = "%", "higher"

    @override
    def measure(self, batch: wm.Batch) -> Any:
        return 100.0 * (batch["route_deviation"] <= self.tolerance)
