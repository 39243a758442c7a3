"""L2 and collision rate at 1, 2 and 3 s, as each of the nuScenes planning papers computes them, and exactly.

Waypoints are (B, 6, 2 or 3) at 0.5 s, with x right and y forward. NaN marks a step that was not recorded.
"""

from typing import Any, ClassVar, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import from_frame, infer_yaw, prepend_start, resize_channels
from wmeval_plugins.driving.planning.accuracy import mask_missing
from wmeval_plugins.driving.planning.collisions import compute_sparsedrive_yaw, exact_collisions, raster_collisions
from wmeval_plugins.driving.readers.nuscenes import EGO_SIZE, STEP
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind

CENTRE_AHEAD = 0.5
"""Metres from a waypoint, which is the LiDAR's position, to the centre of the ego's box."""
START = np.array([0, 0, np.pi / 2])
_HORIZON_STEPS = {"1s": 1, "2s": 3, "3s": 5}


@attrs.frozen(eq=False, kw_only=True)
class Surroundings:
    """The ego's box and the A potential obstacles of B samples. Each protocol selects its obstacles from them."""

    ego_box: Array
    """(B, 3) Length, width, and how far the centre is ahead of the waypoint."""
    poses: Array
    """(B, A, 6, 3) Centre and yaw, NaN where absent."""
    sizes: Array
    """(B, A, 2) Length and width in metres."""
    kinds: Array
    """(B, A) Values of `Kind`."""
    present: Array
    """(B, A) Whether the agent is present at time 0."""
    seen: Array
    """(B, A) Whether the agent was visible by time 0."""
    sensed: Array
    """(B, A, 6) Whether the agent's box contains LiDAR points."""

    def mask_sizes(self, is_obstacle: Array) -> Array:
        """Return `sizes` with NaN, which never collides, where `is_obstacle` (B, A) is false."""
        return np.where(is_obstacle[..., None], self.sizes, np.nan)


def _compute_centres(waypoints: Array, offset: Any) -> Array:
    return from_frame(np.multiply.outer(offset, [1.0, 0, 0]), waypoints)


def _compute_running_mean(values: Array) -> Array:
    return np.asarray(values.cumsum(1) / np.arange(1, values.shape[1] + 1))


@attrs.frozen(kw_only=True)
class Protocol(wm.Metric):
    """Base class of the protocols. By default, a collision is ignored at a step where the ground truth collides."""

    needs = ("plan", "true_trajectory", "surroundings")
    unit, better = "m", "lower"
    reason: ClassVar[str] = "no sample is recorded far enough ahead"

    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        """Return whether the ego collides (B, 6) at each of `waypoints`."""
        raise NotImplementedError

    def measure_steps(self, plan: Array, ground_truth: Array, surroundings: Surroundings) -> tuple[Array, Array, Array]:
        """Return the L2 error, the plan's collisions and the ground truth's collisions, each (B, 6)."""
        true_collisions = self.detect_collisions(ground_truth, surroundings)
        return (
            np.hypot(*(plan - ground_truth).T[:2]).T,
            self.detect_collisions(plan, surroundings) & ~true_collisions,
            true_collisions,
        )

    def reduce_to_horizons(self, values: Array, is_recorded: Array) -> Array:
        """Reduce per-step `values` (B, 6) to the value at each horizon, NaN where the sample is excluded."""
        return np.where(is_recorded.all(1, keepdims=True), _compute_running_mean(values), np.nan)

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        ground_truth = batch["true_trajectory"]
        l2, collision, true_collisions = self.measure_steps(batch["plan"], ground_truth, batch["surroundings"])
        columns = {"l2": l2, "collision": 100.0 * collision, "gt_collision": 100.0 * true_collisions}
        is_recorded, horizons = ~np.isnan(ground_truth[..., 0]), list(_HORIZON_STEPS.values())
        return {
            name: mask_missing(self.reduce_to_horizons(values, is_recorded)[:, horizons])
            for name, values in columns.items()
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        scores = {}
        for name in ("l2", "collision", "gt_collision"):
            means, is_ground_truth = totals.mean(name), name == "gt_collision"
            average = wm.Quantity(
                means.mean(1), unit="m" if name == "l2" else "%", better="neither" if is_ground_truth else "lower"
            )
            scores[f"{name}_avg"] = average
            for seconds, (horizon, values) in enumerate(zip(_HORIZON_STEPS, means.T, strict=True), 1):
                series = (f"{self.name}: recorded collisions by seconds ahead", seconds) if is_ground_truth else None
                scores[f"{name}_{horizon}"] = attrs.evolve(average, value=values, series=series)
        return scores


@attrs.frozen(kw_only=True)
class UniAD(Protocol):
    """Values at the horizon, on a raster of vehicles and cyclists. A step that was not recorded counts as 0."""

    running_mean: bool = False
    """Average the steps up to each horizon, as UniAD's `stp3` setting does."""

    @override
    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        sizes = surroundings.mask_sizes(np.isin(surroundings.kinds, (Kind.VEHICLE, Kind.CYCLIST)))
        return raster_collisions(waypoints, surroundings.poses, sizes, "uniad")

    @override
    def reduce_to_horizons(self, values: Array, is_recorded: Array) -> Array:
        values = np.where(is_recorded, values, 0)
        return _compute_running_mean(values) if self.running_mean else values


@attrs.frozen(kw_only=True)
class STP3(Protocol):
    """Running means, on a raster of the road users that were visible by time 0."""

    @override
    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        sizes = surroundings.mask_sizes(surroundings.seen & (surroundings.kinds != Kind.STATIC))
        return raster_collisions(waypoints, surroundings.poses, sizes, "stp3")


@attrs.frozen(kw_only=True)
class VAD(Protocol):
    """Running means, on a raster of the road users that are present at time 0."""

    @override
    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        sizes = surroundings.mask_sizes(surroundings.present & (surroundings.kinds != Kind.STATIC))
        return raster_collisions(waypoints, surroundings.poses, sizes, "vad")


@attrs.frozen(kw_only=True)
class SparseDrive(Protocol):
    """Running means, with the ego oriented along its waypoints, against every box that has LiDAR points."""

    @override
    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        ego = resize_channels(waypoints, 3)
        ego[..., 2] = compute_sparsedrive_yaw(waypoints[..., :2])
        poses = np.where(surroundings.sensed[..., None], surroundings.poses, np.nan)
        return exact_collisions(_compute_centres(ego, CENTRE_AHEAD), EGO_SIZE, poses, surroundings.sizes)


@attrs.frozen(kw_only=True)
class Exact(Protocol):
    """L2 at the horizon, and the percentage of plans whose oriented box has intersected any box by then.

    Collisions count even where the ground truth collides too.
    """

    @override
    def detect_collisions(self, waypoints: Array, surroundings: Surroundings) -> Array:
        ego = infer_yaw(*prepend_start(waypoints, STEP * np.arange(1, 7), START))[:, 1:]
        return exact_collisions(
            _compute_centres(ego, surroundings.ego_box[:, 2:]),
            surroundings.ego_box[:, :2],
            surroundings.poses,
            surroundings.sizes,
        )

    @override
    def measure_steps(self, plan: Array, ground_truth: Array, surroundings: Surroundings) -> tuple[Array, Array, Array]:
        plan_collisions, true_collisions = (
            np.logical_or.accumulate(self.detect_collisions(path, surroundings), 1) for path in (plan, ground_truth)
        )
        return np.hypot(*(plan - ground_truth).T[:2]).T, plan_collisions, true_collisions

    @override
    def reduce_to_horizons(self, values: Array, is_recorded: Array) -> Array:
        return np.where(np.logical_and.accumulate(is_recorded, 1), values, np.nan)
