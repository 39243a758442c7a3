"""Writing files in NAVSIM's formats, without NAVSIM."""

import functools
import io
import lzma
import pickle
import sys
import types
from unittest import mock

import numpy as np
import shapely

from tests.navsim.reference_implementation import CENTRE, compute_corners

ACTORS, PDM = "nuplan.common.actor_state", "navsim.planning.simulation.planner.pdm_planner"
MODULES = {
    "Trajectory": "navsim.common.dataclasses",
    "SceneFrameType": "navsim.common.enums",
    "MetricCache": "navsim.planning.metric_caching.metric_cache",
    "PDMObservation": f"{PDM}.observation.pdm_observation",
    "PDMOccupancyMap": f"{PDM}.observation.pdm_occupancy_map",
    "PDMDrivableMap": f"{PDM}.observation.pdm_occupancy_map",
    "PDMPath": f"{PDM}.utils.pdm_path",
    "MapParameters": "navsim.planning.metric_caching.metric_cache",
    "DetectionsTracks": "nuplan.planning.simulation.observation.observation_type",
    "TrackedObjects": f"{ACTORS}.tracked_objects",
    "OrientedBox": f"{ACTORS}.oriented_box",
    "Agent": f"{ACTORS}.agent",
    "CarFootprint": f"{ACTORS}.car_footprint",
    "DynamicCarState": f"{ACTORS}.dynamic_car_state",
    "EgoState": f"{ACTORS}.ego_state",
    "SceneObjectMetadata": f"{ACTORS}.scene_object",
    "StateSE2": f"{ACTORS}.state_representation",
    "StateVector2D": f"{ACTORS}.state_representation",
    "TimePoint": f"{ACTORS}.state_representation",
    "TrackedObjectType": f"{ACTORS}.tracked_objects_types",
    "SemanticMapLayer": "nuplan.common.maps.maps_datatypes",
    "InterpolatedTrajectory": "nuplan.planning.simulation.trajectory.interpolated_trajectory",
    "TrajectorySampling": "nuplan.planning.simulation.trajectory.trajectory_sampling",
}


@functools.cache
def get_stub_class(name):
    return type(name, (), {"__module__": MODULES[name]})


class PickleStub:
    """Pickles as a call of one of NAVSIM's classes, with attributes."""

    def __init__(self, name, *args, **attributes):
        self.reduced = get_stub_class(name), args, attributes or None

    def __reduce__(self):
        return self.reduced


def dump_pickle(value, protocol=5):
    modules = {}
    for name, path in MODULES.items():
        for depth in range(path.count(".") + 1):
            parent = path.rsplit(".", depth)[0]
            modules.setdefault(parent, types.ModuleType(parent))
        setattr(modules[path], name, get_stub_class(name))
    with mock.patch.dict(sys.modules, modules):
        pickle.dump(value, file := io.BytesIO(), protocol)
    return file.getvalue()


def make_trajectory(poses, interval=0.5):
    sampling = PickleStub("TrajectorySampling", num_poses=len(poses), interval_length=interval)
    return PickleStub("Trajectory", poses=poses, trajectory_sampling=sampling)


def write_submission(path, plans, *, key="first_stage_predictions", interval=0.5, seeds=1, protocol=4):
    entries = {token: make_trajectory(poses, interval) for token, poses in plans.items()}
    path.write_bytes(dump_pickle({"team_name": "", key: [entries] * seeds}, protocol))
    return path


def make_ego_state(state, time_us):
    x, y, heading, vx, vy, ax, ay, steering, rate, yaw_rate, yaw_acceleration = state
    centre = PickleStub("StateSE2", x=x + CENTRE * np.cos(heading), y=y + CENTRE * np.sin(heading), heading=heading)
    dynamics = PickleStub(
        "DynamicCarState",
        _rear_axle_velocity_2d=PickleStub("StateVector2D", _x=vx, _y=vy),
        _rear_axle_acceleration_2d=PickleStub("StateVector2D", _x=ax, _y=ay),
        _tire_steering_rate=rate,
        _angular_velocity=yaw_rate,
        _angular_acceleration=yaw_acceleration,
    )
    return PickleStub(
        "EgoState",
        _car_footprint=PickleStub("CarFootprint", _center=centre),
        _dynamic_car_state=dynamics,
        _tire_steering_angle=steering,
        _time_point=PickleStub("TimePoint", time_us=time_us),
    )


def make_interpolated_trajectory(states, times, now):
    return PickleStub(
        "InterpolatedTrajectory", [make_ego_state(s, now + round(t * 1e6)) for s, t in zip(states, times, strict=True)]
    )


def make_observation(scene):
    agents, frames = scene.agents, []
    for step in range(len(agents.times)):
        rows = np.flatnonzero(~np.isnan(agents.states[:, step, 0]))
        boxes = shapely.polygons(compute_corners(*agents.states[rows, step, :3].T, *agents.sizes[rows].T))
        red = {f"red_light_{n}": lane for n, (lane, steps) in enumerate(scene.red_lanes) if steps[step]}
        polygons = np.array([*boxes, *red.values()])
        frames.append(PickleStub("PDMOccupancyMap", [agents.ids[row] for row in rows] + list(red), polygons, 10))
    tracked = {
        token: PickleStub(
            "Agent",
            _tracked_object_type=PickleStub("TrackedObjectType", int(kind)),
            _velocity=PickleStub("StateVector2D", _x=states[np.isnan(states[:, 0]).argmin(), 3], _y=0.0),
            _metadata=PickleStub("SceneObjectMetadata", timestamp_us=scene.time_us + 10**6 * (token in scene.unseen)),
        )
        for token, kind, states in zip(agents.ids, agents.kinds, agents.states, strict=True)
    }
    return PickleStub("PDMObservation", _occupancy_maps=frames, _unique_objects=tracked)


def make_metric_cache(scene, synthetic=False):
    now, reference = scene.time_us, np.zeros((len(scene.reference), 11))
    positions = complex(*scene.start[:2]) + scene.reference[:, :2] @ [1, 1j] * np.exp(1j * scene.start[2])
    reference[:, :3] = np.column_stack([positions.real, positions.imag, scene.reference[:, 2] + scene.start[2]])
    areas = [
        (layer, area)
        for layer, polygons in ((0, scene.lanes), (1, scene.intersections), (17, scene.drivable))
        for area in polygons
    ]
    head, tail = {}, {}
    if scene.version == 2:
        head = {
            "log_name": scene.log,
            "timepoint": PickleStub("TimePoint", time_us=now),
            "scene_type": PickleStub("SceneFrameType", int(synthetic)),
        }
        tail = {
            "human_trajectory": None if synthetic else make_trajectory(scene.human),
            "past_human_trajectory": make_interpolated_trajectory(scene.past, scene.past_times, now),
        }
    return PickleStub(
        "MetricCache",
        **head,
        trajectory=make_interpolated_trajectory(reference, np.linspace(0, 4, len(reference)), now),
        **tail,
        ego_state=make_ego_state(scene.start, now),
        observation=make_observation(scene),
        centerline=PickleStub("PDMPath", [PickleStub("StateSE2", x=x, y=y) for x, y in scene.centerline]),
        route_lane_ids=[
            str(n) for n, lane in enumerate(scene.lanes) if any(lane is route_lane for route_lane in scene.route)
        ],
        drivable_area_map=PickleStub(
            "PDMDrivableMap",
            list(map(str, range(len(areas)))),
            [PickleStub("SemanticMapLayer", layer) for layer, _ in areas],
            [area for _, area in areas],
            10,
        ),
    )


def write_cache(directory, scenes, *, synthetic=()):
    """Write a cache whose metadata names another directory, as it does after a move."""
    names = []
    for scene in scenes:
        names.append(f"{scene.log}/unknown/{scene.id}/metric_cache.pkl")
        (directory / names[-1]).parent.mkdir(parents=True)
        (directory / names[-1]).write_bytes(
            lzma.compress(dump_pickle(make_metric_cache(scene, scene.id in synthetic)), preset=0)
        )
    (directory / "metadata").mkdir()
    listing = "".join(f"/elsewhere/metric_cache/{name}\n" for name in names)
    (directory / "metadata" / "metric_cache_metadata_node_0.csv").write_text("file_name\n" + listing)
    return directory
