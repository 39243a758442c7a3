"""Synthetic scenes and plans, for using the score without a dataset."""

import numpy as np
import shapely

from wmeval_plugins.driving.motion import from_frame, to_frame
from wmeval_plugins.driving.navsim.scene import (
    AGENT_STEP_COUNTS,
    DT,
    HEADING,
    INTERVAL,
    PAST_TIMES,
    PLAN_TIMES,
    STEP_TIMES,
    VX,
    NavsimScene,
    Version,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Tracks

_LANE_WIDTH = 3.6
_BLOCK_LENGTH = 20.0
_SIZES = {Kind.VEHICLE: (4.6, 1.9), Kind.PEDESTRIAN: (0.6, 0.6), Kind.CYCLIST: (1.8, 0.7), Kind.STATIC: (0.4, 0.4)}
_MAX_SPEEDS = {Kind.VEHICLE: 14.0, Kind.PEDESTRIAN: 1.5, Kind.CYCLIST: 5.0, Kind.STATIC: 0.0}


def made_up_scene(seed: int = 0, *, version: Version = 2, frame: int = 0, agent_count: int = 12) -> NavsimScene:
    """Generate a curved three-lane road with an intersection, a light and traffic.

    The recorded trajectory has constant lane and speed. The reference is 10% faster, and is not PDM-Closed's.

    Args:
        seed: The random seed. Scenes with the same seed belong to one log.
        version: The NAVSIM version.
        frame: The index in the log, whose frames are 0.5 s apart.
        agent_count: The number of other agents.

    Returns:
        The scene.
    """
    random = np.random.default_rng(seed)
    origin = np.array([664_000.0, 3_997_000.0, random.uniform(-np.pi, np.pi)])
    curvature, speed = random.choice([-1, 1]) * random.uniform(0.001, 0.012), random.uniform(4, 12)
    now, junction = frame * INTERVAL, int(random.integers(1, 3))

    def compute_road_poses(arc_length: Array, left: Array | float = 0.0) -> Array:
        angle, radius = arc_length * curvature, 1 / curvature - left
        return from_frame(np.stack([radius * np.sin(angle), 1 / curvature - radius * np.cos(angle), angle], -1), origin)

    def build_strip(block: int, right: float, left: float) -> shapely.Polygon:
        arc_length = np.linspace(block, block + 1, 21) * _BLOCK_LENGTH
        return shapely.Polygon(
            np.vstack([compute_road_poses(arc_length, right), compute_road_poses(arc_length[::-1], left)])[:, :2]
        )

    def compute_states(seconds: Array) -> Array:
        ego = np.zeros((len(seconds), 11))
        ego[:, : HEADING + 1], ego[:, VX] = compute_road_poses(speed * (now + seconds)), speed
        return ego

    times = np.arange(AGENT_STEP_COUNTS[version]) * DT
    kinds: Array = random.choice(list(Kind), agent_count, p=[0.55, 0.2, 0.1, 0.15])
    speeds = random.uniform(0, 1, agent_count) * [_MAX_SPEEDS[kind] for kind in kinds]
    # Agents after the first 12 are beside the road, as most are in urban logs.
    left = _LANE_WIDTH * np.where(
        np.arange(agent_count) < 12, random.choice([-1, 0, 1], agent_count, p=[0.45, 0.1, 0.45]), 3
    )
    left += np.where(
        np.arange(agent_count) < 12, random.normal(0, 0.3, agent_count), random.uniform(0, 40, agent_count)
    )
    poses = compute_road_poses(
        random.uniform(-30, 70, (agent_count, 1)) + speeds[:, None] * (now + times), left[:, None]
    )
    tracks = Tracks(
        ids=tuple(f"agent{index}" for index in range(agent_count)),
        kinds=kinds,
        sizes=np.array([_SIZES[kind] for kind in kinds]).reshape(-1, 2),
        times=times,
        states=np.dstack([poses, np.broadcast_to(speeds[:, None], poses.shape[:2])]),
    )

    first = int(speed * now / _BLOCK_LENGTH) - 3
    blocks, edges = range(first, first + 9), _LANE_WIDTH * np.array([-1.5, -0.5, 0.5, 1.5])
    lanes = {(block, lane): build_strip(block, *edges[lane : lane + 2]) for block in blocks for lane in range(3)}
    start = compute_states(np.zeros(1))[0]
    has_light = version == 2 and junction in blocks and random.random() < 0.5
    return NavsimScene(
        id=f"made-up-{seed}-{frame}",
        version=version,
        log=f"made-up-{seed}",
        time_us=1_600_000_000_000_000 + frame * 500_000,
        start=start,
        reference=to_frame(compute_road_poses(speed * (now + 1.1 * STEP_TIMES)), start),
        agents=tracks,
        drivable=[build_strip(block, edges[0], edges[-1]) for block in blocks],
        lanes=list(lanes.values()),
        route=[polygon for (_, lane), polygon in lanes.items() if lane < 2],
        intersections=[build_strip(junction, edges[0], edges[-1])],
        centerline=compute_road_poses(np.arange(blocks.start * _BLOCK_LENGTH, blocks.stop * _BLOCK_LENGTH, 0.25))[
            :, :2
        ],
        red_lanes=[(lanes[junction, 1], now + times < 2.5)] if has_light else [],
        human=to_frame(compute_states(PLAN_TIMES)[:, :3], start) if version == 2 else None,
        past=compute_states(PAST_TIMES) if version == 2 else None,
        past_times=PAST_TIMES.copy() if version == 2 else None,
    )


def made_up_plans(scene: NavsimScene, count: int, seed: int = 0) -> Array:
    """Generate random plans that start at the ego's speed and brake, accelerate, swerve and turn.

    Args:
        scene: The scene that gives the initial speed.
        count: The number of plans.
        seed: The random seed.

    Returns:
        (count, 8, 3) Plans as `score_plans` takes them.
    """
    random = np.random.default_rng(seed)
    seconds = STEP_TIMES[1:]
    acceleration, curvature, swerve = random.normal(0, [1.5, 0.008, 0.008], (count, 3)).T[..., None]
    distances = np.maximum(scene.start[VX] + acceleration * seconds, 0) * DT
    heading = np.cumsum(distances * (curvature + swerve * np.cos(seconds * 1.5)), -1)
    poses = [np.cumsum(distances * np.cos(heading), -1), np.cumsum(distances * np.sin(heading), -1), heading]
    return np.stack(poses, -1)[:, 4::5]
