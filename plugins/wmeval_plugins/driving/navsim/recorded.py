"""Conversion of the samples of any recorded scene with lanes to NAVSIM scenes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import shapely

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import (
    SceneWindows,
    extract_windows,
    get_episode,
    iterate_batches,
    require_driving_episode,
)
from wmeval_plugins.driving.motion import to_frame
from wmeval_plugins.driving.navsim.dataset import NavsimSample
from wmeval_plugins.driving.navsim.routes import get_lane_index
from wmeval_plugins.driving.navsim.scene import (
    AX,
    AXLE_TO_CENTRE,
    HORIZON,
    INTERVAL,
    PAST_TIMES,
    PLAN_TIMES,
    STEP_TIMES,
    VX,
    NavsimScene,
    translate_forward,
)
from wmeval_plugins.driving.road_geometry import get_road_geometry
from wmeval_sdk import lanes
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import RoadMap, Tracks

CAVEAT = "samples of recorded scenes, with progress relative to the recorded trajectory: these scores are not NAVSIM's"
_MAP_MARGIN = 100.0
"""Metres of map that are retained beyond the distance that the ego covers at its initial speed."""
# One extra frame of history gives the first acceleration.
_HISTORY_TIMES = np.r_[PAST_TIMES[0] - INTERVAL, PAST_TIMES[:-1]]
_NOW_INDEX = len(_HISTORY_TIMES)


def list_ego_sequences(episode: wm.Episode) -> Iterator[list[NavsimSample] | wm.Skip | wm.Note]:
    """Yield the samples of each ego of `episode` as a list in time order, and any skips and notes."""
    episode = require_driving_episode(episode)
    if (road := episode.get_road_map()) is None or not road.lanes:
        raise wm.UserError(
            f"{episode.id} has no map of lanes, which NAVSIM's sub-scores need. Give CommonRoad files, Argoverse 2 "
            "with its maps, or JSON scenes with lanes. The map of nuScenes is not read: use nuscenes-planning."
        )
    if episode.caveat:
        yield wm.Note(episode.caveat)
    items = list(episode.samples(future=HORIZON, stride=INTERVAL))
    yield from (item for item in items if not isinstance(item, wm.Sample))
    for _, ego_samples in itertools.groupby(
        (item for item in items if isinstance(item, wm.Sample)), lambda s: s.locator.ego
    ):
        yield [NavsimSample(sample.id, round(sample.locator.now * 1e6), sample) for sample in ego_samples]


def get_recorded_samples(frames: Iterable[NavsimSample]) -> list[wm.Sample]:
    """Return the source samples of those `frames` that come from recorded scenes."""
    return [frame.recorded for frame in frames if frame.recorded]


def read_recorded_scenes(frames: Sequence[NavsimSample]) -> Iterator[NavsimScene | wm.Skip]:
    """Yield the scene of each of `frames`, or a skip with the reason that it has none."""
    for samples in iterate_batches(get_recorded_samples(frames), 64):
        windows = extract_windows(samples, np.r_[_HISTORY_TIMES, STEP_TIMES])
        for row, sample in enumerate(samples):
            road = get_episode(sample).get_road_map()
            assert road is not None
            yield _build_scene(sample, road, windows, row)


def _convert_history(ego: Array) -> Array:
    """Convert the box's states (T, 4) after the last gap to NAVSIM's states (H, 11)."""
    ego = ego[np.flatnonzero(np.isnan(ego).any(1)).max(initial=-1) + 1 :]
    states = np.zeros((len(ego), 11))
    states[:, :VX], states[:, VX] = translate_forward(ego, -AXLE_TO_CENTRE), ego[:, 3]
    if len(ego) > 1:
        acceleration = np.diff(ego[:, 3]) / INTERVAL
        states[:, AX] = np.r_[acceleration[0], acceleration]
    return states[-len(PAST_TIMES) :]


def _extract_agents(windows: SceneWindows, row: int) -> Tracks:
    is_present = np.isfinite(windows.agents[row, :, _NOW_INDEX:, 0]).any(1)
    states = windows.agents[row, is_present, _NOW_INDEX:]
    speed = states[..., 3]  # a derived speed is NaN at an agent's first step, so fill it from the second
    speed[:, :-1] = np.where(np.isnan(speed[:, :-1]), speed[:, 1:], speed[:, :-1])
    return Tracks(
        ids=tuple(windows.agent_ids[row, is_present]),
        kinds=windows.agent_kinds[row, is_present],
        sizes=windows.agent_sizes[row, is_present],
        times=STEP_TIMES.copy(),
        states=states,
    )


def _build_scene(sample: wm.Sample, road: RoadMap, windows: SceneWindows, row: int) -> NavsimScene | wm.Skip:
    trajectory = windows.ego[row, _NOW_INDEX + np.searchsorted(STEP_TIMES, np.r_[0, PLAN_TIMES] - 1e-6), :3]
    if np.isnan(trajectory).any():
        return wm.Skip(sample.id, "the ego's recording has a gap within the horizon")
    past, lane_index = _convert_history(windows.ego[row, : _NOW_INDEX + 1]), get_lane_index(road)
    radius = _MAP_MARGIN + abs(past[-1, VX]) * HORIZON
    if (line := lane_index.find_centerline(trajectory, radius)) is None:
        return wm.Skip(sample.id, "no route: the ego starts in no lane that leads the way it drives")

    bounds = *(trajectory[0, :2] - radius), *(trajectory[0, :2] + radius)
    nearby = lane_index.find_intersecting(shapely.box(*bounds))
    route = lane_index.select_route_lanes(line, nearby)
    # A plan may leave the mapped area, which counts as neither off-road nor wrong-way driving.
    drivable, beyond = shapely.clip_by_rect(
        [get_road_geometry(road).get_buffered_surface(0), get_road_geometry(road).beyond], *bounds
    )
    exit_fans = shapely.clip_by_rect(get_road_geometry(road).find_exit_fans(line.positions), *bounds)
    return NavsimScene(
        id=sample.id,
        version=2,
        log=f"{sample.episode.id}/{sample.locator.ego}",
        time_us=round(sample.locator.now * 1e6),
        start=past[-1],
        ego_size=tuple(windows.ego_size[row]),
        reference=None,
        agents=_extract_agents(windows, row),
        drivable=(drivable, exit_fans),
        lanes=tuple(lane_index.areas[nearby]),
        route=(*lane_index.buffered_areas[route], beyond, exit_fans),
        intersections=tuple(lane_index.areas[nearby[lane_index.network.in_intersection[nearby]]]),
        centerline=lanes.to_points(line.positions),
        red_lanes=lane_index.list_red_lanes(route, sample.locator.now + STEP_TIMES),
        human=to_frame(translate_forward(trajectory[1:], -AXLE_TO_CENTRE), past[-1]),
        past=past,
        past_times=PAST_TIMES[-len(past) :].copy(),
    )
