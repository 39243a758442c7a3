"""Pre-extracted samples: a table of ground-truth trajectories, optionally with their history and agents."""

from collections.abc import Iterator, Sequence
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.coordinate_frames import EGO_YAW, CoordinateFrame, check_axes, compute_max_displacement
from wmeval_plugins.driving.episodes import DrivingEpisode, SceneWindows
from wmeval_plugins.driving.motion import TIME_TOLERANCE, resample, resize_channels, to_states
from wmeval_plugins.driving.readers import plausibility
from wmeval_plugins.driving.readers.chunked_input import to_float_array
from wmeval_plugins.driving.readers.files import describe_missing_log, group_rows, translate_format_errors
from wmeval_plugins.driving.readers.nuscenes import EGO_SIZE
from wmeval_plugins.driving.readers.scene_validation import PRECISION_REMEDY, check_sizes, parse_kinds
from wmeval_plugins.driving.readers.trajectories import Trajectories
from wmeval_sdk.arrays import Array
from wmeval_sdk.storage import digest


@attrs.frozen(eq=False, kw_only=True)
class _SampleArrays:
    ids: Sequence[str]
    times: Array
    """(T,) With 0 among them."""
    ego: Array
    """(N, T, 2 or 3)"""
    agents: Array | None
    """(N, A, T, 5) x, y, yaw, length, width."""
    kinds: Array
    """(N, A)"""
    dependence: str | None
    """Why its episodes may not be independent."""


@attrs.frozen(eq=False)
class CutSamples(DrivingEpisode):
    """The rows of a table that come from one log."""

    content: str
    """The table's digest."""
    _arrays: _SampleArrays
    _rows: Sequence[int]

    @property
    @override
    def default_times(self) -> Array:
        return self._arrays.times

    @property
    @override
    def source(self) -> object:
        return self._arrays

    @property
    def has_agents(self) -> bool:
        """Whether the file has `agents`, even if all are absent."""
        return self._arrays.agents is not None

    @property
    def is_missing_current_agents(self) -> bool:
        """Whether the file has agents, and none at time 0."""
        if self._arrays.agents is None:
            return False
        is_present = np.asarray(~np.isnan(self._arrays.agents[..., 0]).all((0, 1)))
        return bool(is_present.any() and not is_present[self._arrays.times == 0].any())

    @override
    def explain_dependence(self) -> str | None:
        return self._arrays.dependence

    @override
    def samples(self, *, future: float, stride: float | None) -> Iterator[wm.Sample]:
        if future > self._arrays.times[-1] + TIME_TOLERANCE:
            raise wm.UserError(
                f"The true trajectories end at {self._arrays.times[-1]:g} s, short of the horizon of {future:g} s. "
                f"Set {wm.format_setting('task.horizon', float(self._arrays.times[-1]))}, or check their times."
            )
        return (wm.Sample(self._arrays.ids[row], self, row) for row in self._rows)

    @override
    def get_windows(self, locators: Sequence[int], times: Array, *, agents: bool) -> SceneWindows:
        arrays, rows = self._arrays, np.array(locators)
        boxes = (
            arrays.agents[rows]
            if agents and arrays.agents is not None
            else np.empty((len(rows), 0, len(arrays.times), 5))
        )
        states = resample(to_states(boxes[..., :3], arrays.times), arrays.times, times)
        is_used = np.asarray(~np.isnan(states[..., 0]).all(-1))
        # A size that is recorded after the window would leak the future to a planner.
        sizes = np.fmax.reduce(boxes[:, :, : np.searchsorted(arrays.times, times[-1] - TIME_TOLERANCE) + 1, 3:], 2)
        return SceneWindows(
            now=np.zeros(len(rows)),
            ego=resample(to_states(arrays.ego[rows], arrays.times), arrays.times, times),
            ego_size=np.tile(EGO_SIZE, (len(rows), 1)),
            agents=states,
            agent_sizes=np.where(is_used[..., None], sizes, np.nan),
            agent_kinds=np.where(is_used, arrays.kinds[rows] if is_used.size else 0, 0),
            agent_ids=np.where(is_used, np.arange(is_used.shape[1]).astype(str).astype(object), ""),
        )


def _read_agents(table: Trajectories) -> tuple[Array | None, Array]:
    if "agents" not in table.extras:
        return None, np.zeros((len(table.ids), 0), int)
    with translate_format_errors("samples with agents", table.source):
        agents, kinds = (
            np.array(to_float_array(table.extras["agents"])),
            parse_kinds(table.extras["agent_kinds"]),
        )
    if agents.shape != (*kinds.shape, table.poses.shape[2], 5) or len(agents) != len(table.ids):
        raise wm.UserError(
            f"{table.source}: `agents` is {agents.shape} and `agent_kinds` {kinds.shape}. Give (samples, agents, "
            "steps, 5) as x, y, yaw, length, width at the steps of the trajectories, and (samples, agents)."
        )
    if (~np.isnan(agents[..., 0]) & ~(np.isfinite(agents[..., 1:3]).all(-1) & (agents[..., 3:] > 0).all(-1))).any():
        raise wm.UserError(
            f"{table.source}: an agent has no yaw or no size. Give x, y, yaw, length, width, or NaN if absent."
        )
    plausibility.check_yaw(agents, f"{table.source}, `agents`")
    check_sizes(np.fmax.reduce(agents[..., 3:], 2), kinds, table.source)
    return agents, kinds


def _read_ego(table: Trajectories, times: Array, frame: CoordinateFrame) -> Array:
    """Return (N, T, 2 or 3) at `times`: those of the ground truth, and 0. An ego frame gives the pose at 0."""
    zero_index, ego = int(np.searchsorted(times, 0)), table.poses[:, 0].copy()
    if (np.abs(ego) > plausibility.MAX_COORDINATE).any():
        raise wm.UserError(
            f"{table.source} has an infinite position, or one above {plausibility.MAX_COORDINATE:g} m. "
            "Mark gaps with NaN."
        )
    if ego.shape[1] < len(times):
        ego = np.insert(ego, zero_index, np.nan if frame == "map" else 0, 1)
        ego[:, zero_index, 2:] = np.nan
    if frame != "map":
        ego = resize_channels(ego, 3)
        is_at_origin = (ego[:, zero_index, :2] == 0).all(1) & np.isnan(ego[:, zero_index, 2])
        ego[is_at_origin, zero_index, 2] = EGO_YAW[frame]
        if (
            np.hypot(*ego[is_at_origin, zero_index + 1, :2].T) > compute_max_displacement(np.nan, times[zero_index + 1])
        ).any():
            raise wm.UserError(
                f"{table.source} is read in the ego's frame, and a trajectory starts far from the origin. "
                f"If it is on the map, give each pose at time 0 and set {wm.format_setting('dataset.frame', 'map')}."
            )
        check_axes(ego[is_at_origin, -1], frame, table.source, "dataset.frame")
    ego[np.isnan(ego[..., 0] + ego[..., 1])] = np.nan
    plausibility.check_paths(ego, times, table.source)
    plausibility.check_resolution(table.poses, table.dtype_name, table.source, PRECISION_REMEDY)
    return ego


def _read_times(table: Trajectories, interval: float | None) -> Array:
    if table.times is not None:
        times = table.times.round(6)
        if interval not in (None, 1) and len(times) > 1 and (np.diff(times) == 1).all():
            raise wm.UserError(
                f"{table.source}: the times are 1 apart, and the dataset's interval is {interval:g} s. If they are "
                f"step indices, name them `step`; if seconds, set {wm.format_setting('dataset.interval', 1)}."
            )
    elif interval is None:
        raise wm.UserError(
            f"{table.source} has no `times` or `interval` in seconds. "
            f"Add one, or set {wm.format_setting('dataset.interval', 'SECONDS')}."
        )
    else:
        times = ((np.arange(1, table.poses.shape[2] + 1) if table.steps is None else table.steps) * interval).round(6)
    if times[-1] <= 0 or times[0] > plausibility.MAX_INTERVAL:
        raise wm.UserError(
            f"{table.source} has times from {times[0]:g} to {times[-1]:g}, and no step soon after time 0. "
            "Give them in seconds from now, or name their unit, as in `t (ms)` or `times_ms`."
        )
    return times


def _read_logs(table: Trajectories) -> Sequence[str]:
    if "logs" not in table.extras:
        return table.ids
    logs = [log.decode() if isinstance(log, bytes) else str(log) for log in np.ravel(table.extras["logs"])]
    if len(logs) != len(table.ids):
        raise wm.UserError(f"{table.source} has {len(table.ids)} ids and {len(logs)} logs. Expected one for each id.")
    return logs


def list_sample_episodes(
    ground_truth: Trajectories, *, frame: CoordinateFrame, interval: float | None, is_independent: bool
) -> Iterator[CutSamples]:
    """Return an episode for each log of a table, or else for each sample.

    Args:
        ground_truth: The ground truth, with one mode.
        frame: The coordinate frame of its poses.
        interval: The seconds between its steps, if it has no times.
        is_independent: Whether samples without a log are known to be independent.
    """
    if ground_truth.poses.shape[1] > 1:
        raise wm.UserError(
            f"{ground_truth.source} has several modes, and ground truth must have one. "
            f"Pass it as {wm.format_setting('predictions', 'PATH')}."
        )
    with wm.ErrorCollector() as errors:
        with errors.catch():
            agents, kinds = _read_agents(ground_truth)
        with errors.catch():
            logs = _read_logs(ground_truth)
        times = _read_times(ground_truth, interval)
        zero_index = int(np.searchsorted(times, 0))
        is_time_zero_missing = times[zero_index] > 0
        times = np.insert(times, zero_index, 0) if is_time_zero_missing else times
        ego = _read_ego(ground_truth, times, frame)
    if is_time_zero_missing and agents is not None:
        agents = np.insert(agents, zero_index, np.nan, 2)
    dependence = None
    if logs is ground_truth.ids and not is_independent:
        dependence = describe_missing_log("the key `logs` or the CSV column `log`")
    arrays = _SampleArrays(
        ids=ground_truth.ids, times=times, ego=ego, agents=agents, kinds=kinds, dependence=dependence
    )
    content = digest((times, ego, agents, kinds, "\n".join([*ground_truth.ids, *logs])))
    single_rows = ((name, (row,)) for row, name in enumerate(ground_truth.ids))
    rows_by_log = single_rows if logs is ground_truth.ids else group_rows(logs).items()
    return (CutSamples(log, content, arrays, rows) for log, rows in rows_by_log)
