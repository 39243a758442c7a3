"""Each scene format, on small synthetic files."""

import gc
import json
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import wmeval_sdk as wm
from wmeval_plugins.driving.episodes import build_time_grid, extract_windows
from wmeval_plugins.driving.examples import bend
from wmeval_plugins.driving.readers.nuscenes import VALIDATION_SCENES
from wmeval_plugins.driving.visualization import sketch_plan
from wmeval_sdk.scenes import Kind, LightState


def list_episodes(root, **options):
    return list(wm.dataset("scenes", root=root, **options).episodes())


def to_json(scene):
    tracks = scene.tracks
    return {
        "times": tracks.times.tolist(),
        "tracks": [
            {"id": name, "kind": Kind(kind).name, "size": list(size), "states": states.tolist()}
            for name, kind, size, states in zip(tracks.ids, tracks.kinds, tracks.sizes, tracks.states, strict=True)
        ],
    }


def test_generic_scene_formats_give_equal_tracks(tmp_path):
    scene = bend(seconds=4)
    tracks, content = scene.tracks, to_json(scene)
    tracks.states[1, 3], content["tracks"][1]["states"][3] = np.nan, None
    (tmp_path / "a.json").write_text(json.dumps(content))
    np.savez(
        tmp_path / "b.npz", **{name: getattr(tracks, name) for name in ("ids", "kinds", "sizes", "times", "states")}
    )
    rows = [
        (tracks.ids[a], Kind(tracks.kinds[a]).name, tracks.times[t], *tracks.states[a, t], *tracks.sizes[a])
        for t, a in np.argwhere(~np.isnan(tracks.states[..., 0].T))
    ]
    (tmp_path / "c.csv").write_text(
        "track,kind,t,x,y,yaw,speed,length,width\n" + "\n".join(",".join(map(str, r)) for r in rows)
    )
    actual_scenes = [episode.scene() for episode in list_episodes(tmp_path)]
    assert [(actual.id, actual.ego, actual.tracks.ids) for actual in actual_scenes] == [
        (name, "ego", tracks.ids) for name in "abc"
    ]
    for actual in actual_scenes:
        for name in ("kinds", "sizes", "times", "states"):
            assert_allclose(getattr(actual.tracks, name), getattr(tracks, name), atol=1e-9)


MAP = {
    "lanes": [{"id": 1, "left": [[0, 2], [50, 2]], "right": [[0, -2], [50, -2]], "speed_limit": 13.9}],
    "lights": [{"id": "L", "times": [0, 2], "states": ["green", "red"]}],
    "stop_lines": [{"lane": 1, "ends": [[40, 2], [40, -2]], "lights": ["L"]}],
}


def test_json_scene_includes_map():
    road = list_episodes(to_json(bend()) | {"map": MAP})[0].scene().map
    assert (road.lanes["1"].speed_limit, road.stop_lines[0].lane) == (13.9, "1")
    assert list(road.lights["L"].states) == [LightState.GREEN, LightState.RED]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ego": "nobody"}, "'nobody' is not among its tracks"),
        ({"times": [0, 1]}, "a state at each of the times"),
        ({"times": list(range(11))[::-1]}, "must increase"),
        ({"map": MAP | {"lights": []}}, "lacks 'L'"),
        ({"map": {"lane": []}}, "unexpected keyword argument 'lane'"),
        ({"tracks": [{"id": "a", "kind": "vehicel", "size": [4, 2], "states": [[0, 0]] * 11}]}, "mean 'vehicle'"),
        ({"tracks": [{"id": "a", "kind": "vehicle", "size": [4, 0], "states": [[0, 0]] * 11}]}, "have no size"),
    ],
)
def test_malformed_scene_is_rejected_with_cause(change, cause):
    with pytest.raises(wm.UserError, match=cause):
        list_episodes(to_json(bend(seconds=1)) | change)


def test_predictions_in_data_directory_are_rejected(tmp_path):
    np.savez(tmp_path / "plans.npz", ids=["a"], trajectories=np.zeros((1, 6, 2)), interval=0.5)
    with pytest.raises(wm.UserError, match=r"plans\.npz contains no scene"):
        list_episodes(tmp_path)


def test_scene_directory_equals_scene_list_and_caches_one_file(tmp_path):
    scenes = [to_json(bend(seconds=4, speed=speed)) | {"id": f"s{speed}"} for speed in range(5, 11)]
    for index, file_scenes in enumerate([scenes[:1], scenes[1:4], scenes[4:]]):
        (tmp_path / f"{index}.json").write_text(json.dumps(file_scenes))
    from_files, from_memory = (
        wm.evaluate(wm.recipe("trajectory", data=data), "constant-velocity") for data in (tmp_path, scenes)
    )
    assert from_files.scores == from_memory.scores and from_files.provenance["data"] == from_memory.provenance["data"]
    episodes = list_episodes(tmp_path)
    references = [weakref.ref(episode.read()) for episode in episodes]
    gc.collect()
    assert [scene() is not None for scene in references] == [False] * 4 + [True] * 2


def test_scene_without_ego_samples_each_vehicle(tmp_path):
    rows = [f"{scene},{car},{t},{10 * t},{4 * car},4,2" for scene in "ab" for car in (1, 2) for t in range(2 + 2 * car)]
    (tmp_path / "log.csv").write_text("scene,track,t,x,y,length,width\n" + "\n".join(rows))
    first, second = list_episodes(tmp_path / "log.csv")
    skip, *samples = first.samples(future=3, stride=None)
    assert [item.id for item in (skip, *samples)] == ["a/1", "a/2/1", "a/2/2"]
    windows = extract_windows([samples[0], *second.samples(future=0, stride=np.inf)], np.array([0, 2.5]))
    assert_allclose(windows.ego[0], [[10, 8, 0, 10], [35, 8, 0, 10]])
    assert windows.agent_ids.tolist() == [["1"], ["2"], ["1"]]
    assert_allclose(windows.agents[0, 0, :, 0], [10, np.nan])


def test_sketch_plan_includes_road_agents_and_paths():
    sample = next(list_episodes(bend())[0].samples(future=3, stride=None))
    truth = extract_windows([sample], build_time_grid(0.5, 3, 0.5)).ego[0]
    shapes = sketch_plan(sample, truth, truth[None] + 1)
    assert [shape["role"] for shape in shapes] == ["road", "agent", "agent", "ego", "truth", "prediction"]
    assert np.abs(np.concatenate([shape["points"] for shape in shapes])).max() < 45


EGO_ROTATION, SENSOR_ROTATION = Rotation.from_euler("ZY", [0.7, -0.1]), Rotation.from_euler("ZX", [-np.pi / 2, 0.02])


def to_quaternion(rotation):
    return np.roll(rotation.as_quat(), 1).tolist()


def write_nuscenes(root, version="v1.0-mini", names=("scene-0001",), frame_count=14):
    """A car climbs a hill at 10 m/s. A pedestrian stands 30 m up it, barely visible at first, with no LiDAR points."""
    tables = {
        "log": [{"token": "log", "location": "boston"}],
        "sensor": [{"token": "top", "channel": "LIDAR_TOP"}, {"token": "cam", "channel": "CAM_FRONT"}],
        "calibrated_sensor": [
            {
                "token": row_token,
                "sensor_token": row_token,
                "translation": [1, 0, 2],
                "rotation": to_quaternion(SENSOR_ROTATION),
            }
            for row_token in ("top", "cam")
        ],
        "category": [{"token": "c", "name": "human.pedestrian.adult"}],
        "instance": [{"token": f"walker{name}", "category_token": "c"} for name in names],
        "scene": [{"name": name, "log_token": "log", "first_sample_token": f"{name}.0"} for name in names],
    }
    for name, step in ((name, step) for name in names for step in reversed(range(frame_count))):
        token, rotation = f"{name}.{step}", to_quaternion(EGO_ROTATION)
        key = {"token": token, "prev": f"{token}+", "sample_token": token, "ego_pose_token": token}
        key |= {"calibrated_sensor_token": "top", "is_key_frame": True}
        sweep = key | {"token": f"{token}+", "ego_pose_token": f"{token}+", "is_key_frame": False}
        poses = [
            {"token": row_token, "timestamp": 1e6 * seconds, "rotation": rotation}
            | {"translation": list(EGO_ROTATION.apply([10 * seconds, 0, 0]) + 900)}
            for row_token, seconds in ((token, step / 2), (f"{token}+", step / 2 - 0.05))
        ]
        box = {"sample_token": token, "instance_token": f"walker{name}", "size": [0.6, 0.8, 1.7], "rotation": rotation}
        box |= {"translation": list(EGO_ROTATION.apply([30, 3, 1]) + 900), "num_lidar_pts": int(step > 2)}
        for table, rows in {
            "sample": [{"token": token, "next": f"{name}.{step + 1}" if step + 1 < frame_count else ""}],
            "sample_data": [key, sweep, key | {"ego_pose_token": "none", "calibrated_sensor_token": "cam"}],
            "ego_pose": poses,
            "sample_annotation": [box | {"visibility_token": "1" if step < 2 else "4"}],
        }.items():
            tables.setdefault(table, []).extend(rows)
    (root / version).mkdir()
    for table, rows in tables.items():
        (root / version / f"{table}.json").write_text(json.dumps(rows))


def test_nuscenes_planning_uses_tilted_lidar_frame(tmp_path):
    write_nuscenes(tmp_path)
    (episode,) = list_episodes(tmp_path)
    samples = list(episode.to_lidar_frame().samples(future=3, stride=None))
    windows = extract_windows(samples, build_time_grid(0, 3, 0.5))
    assert (len(samples), episode.tags) == (14, {"location": "boston"})
    assert_allclose(
        windows.ego[1, :, :2], SENSOR_ROTATION.inv().apply(np.outer(5 * np.arange(7), [1, 0, 0]))[:, :2], atol=1e-9
    )
    assert_allclose(windows.agents[0, 0, 0, :2], SENSOR_ROTATION.inv().apply([29, 3, -1])[:2])
    assert (list(windows.agent_sizes[0, 0]), windows.agent_kinds[0, 0]) == ([0.8, 0.6], Kind.PEDESTRIAN)
    assert list(windows.seen[:3, 0]) == [False, False, True]
    assert list(windows.sensed[1, 0, :3]) == [False, False, True]

    result = wm.evaluate(wm.recipe("nuscenes-planning", data=tmp_path), "constant-velocity")
    assert [result[f"{name}/l2_3s"].n for name in ("uniad", "vad", "exact")] == [14, 8, 8]
    assert result["uniad/l2_3s"].value == pytest.approx(0, abs=1e-3)  # also on the first frame, by its previous sweep


@pytest.mark.parametrize(("camera_time", "expected"), [(-0.04, 10), (-0.001, np.nan), (0.04, np.nan)])
def test_nuscenes_first_speed_uses_earlier_camera_pose(tmp_path, camera_time, expected):
    write_nuscenes(tmp_path)
    data_path, pose_path = (tmp_path / f"v1.0-mini/{table}.json" for table in ("sample_data", "ego_pose"))
    readings = [row for row in json.loads(data_path.read_text()) if row["token"] != "scene-0001.0+"]
    readings[-1]["ego_pose_token"] = "camera"
    translation = list(EGO_ROTATION.apply([10 * camera_time, 0, 0]) + 900)
    camera_pose = {"token": "camera", "timestamp": 1e6 * camera_time, "translation": translation}
    data_path.write_text(json.dumps(readings))
    pose_path.write_text(json.dumps([*json.loads(pose_path.read_text()), camera_pose]))
    assert_allclose(list_episodes(tmp_path)[0].first_speed, expected)
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=tmp_path), "constant-velocity")
    assert any("speed" in warning for warning in result.warnings()) == np.isnan(expected)
    assert (result["uniad/l2_3s"].value < 1e-3) != np.isnan(expected)


def test_nuscenes_trainval_defaults_to_validation(tmp_path):
    write_nuscenes(tmp_path, "v1.0-trainval", ("scene-0001", "scene-0003"), frame_count=2)
    actual = [[episode.id for episode in list_episodes(tmp_path, split=split)] for split in (None, "train", "all")]
    assert actual == [["scene-0003"], ["scene-0001"], ["scene-0001", "scene-0003"]]
    assert len(VALIDATION_SCENES) == 150


def test_nuscenes_prediction_submission_is_scored(tmp_path):
    write_nuscenes(tmp_path)
    (tmp_path / "maps/prediction").mkdir(parents=True)
    (tmp_path / "maps/prediction/prediction_scenes.json").write_text(
        '{"scene-0001": ["walkerscene-0001_scene-0001.1"]}'
    )
    modes = [[list(EGO_ROTATION.apply([30, 3, 1])[:2] + 900 + [offset, 0])] * 12 for offset in (1, 3)]
    entry = {"instance": "walkerscene-0001", "sample": "scene-0001.1", "prediction": modes, "probabilities": [0.1, 0.9]}
    result = wm.evaluate(
        wm.recipe("trajectory", data=tmp_path, options={"dataset.challenge": True}), predictions=[entry]
    )
    assert (result["nuscenes/min_fde_1"].value, result["nuscenes/min_ade_5"].value) == pytest.approx((3, 1))
    with pytest.raises(wm.UserError, match="plans for the ego"):
        wm.evaluate(wm.recipe("nuscenes-planning", data=tmp_path, options={"dataset.challenge": True}), "log-replay")


def test_truncated_nuscenes_table_is_rejected(tmp_path):
    write_nuscenes(tmp_path)
    (tmp_path / "v1.0-mini/ego_pose.json").write_text('[{"token": ')
    with pytest.raises(wm.UserError, match=r"ego_pose\.json is not valid JSON"):
        list_episodes(tmp_path)


def test_argoverse_scenario_and_submission_are_scored(tmp_path):
    directory, step = tmp_path / "val/abc", np.arange(110)
    directory.mkdir(parents=True)
    rows = [
        {
            "track_id": name,
            "object_type": kind,
            "focal_track_id": "7",
            "timestep": int(timestep),
            "position_x": float(timestep),
        }
        | {"position_y": y, "heading": 0.0, "velocity_x": 9.0, "velocity_y": 0.0}
        for name, kind, y, timesteps in (("3", "pedestrian", 5.0, step[:20]), ("7", "vehicle", 0.0, step))
        for timestep in timesteps
    ]
    pa.parquet.write_table(pa.Table.from_pylist(rows), directory / "scenario_abc.parquet")
    lane = {"id": 1, "lane_type": "VEHICLE", "is_intersection": False, "successors": [2]}
    lane |= {
        "left_lane_boundary": [{"x": x, "y": 2} for x in (0, 30, 120)],
        "left_lane_mark_type": "DOUBLE_SOLID_YELLOW",
    }
    lane |= {"right_lane_boundary": [{"x": x, "y": -2} for x in (0, 120)], "right_lane_mark_type": "DASHED_WHITE"}
    (directory / "log_map_archive_abc.json").write_text(
        json.dumps({"lane_segments": {"1": lane}, "drivable_areas": {}})
    )

    actual = list_episodes(tmp_path / "val")[0].scene().map.lanes["1"]
    assert (actual.centerline.tolist(), actual.left_solid, actual.right_solid) == (
        [[0, 0], [30, 0], [120, 0]],
        True,
        False,
    )
    recipe = wm.recipe("trajectory", data=tmp_path / "val")
    assert wm.evaluate(recipe, "constant-velocity")["fde"].value == pytest.approx(6)
    modes = [
        {"scenario_id": "abc", "track_id": "7", "probability": probability}
        | {"predicted_trajectory_x": step[50:] * 1.0, "predicted_trajectory_y": [y] * 60}
        for probability, y in ((0.8, 3.0), (0.2, 1.0))
    ]
    pa.parquet.write_table(pa.Table.from_pylist(modes), tmp_path / "submission.parquet")
    result = wm.evaluate(recipe, predictions=tmp_path / "submission.parquet")
    assert (result["fde"].value, result["argoverse/brier_min_fde_6"].value) == pytest.approx((3, 1.64))

    (directory / "scenario_abc.parquet").write_bytes(b"PAR1")
    with pytest.raises(wm.UserError, match=r"Cannot read .*scenario_abc"):
        wm.evaluate(recipe, "constant-velocity")


def test_argoverse_sensor_log_is_transformed_to_map_frame(tmp_path):
    def create_pose(stamp, yaw, x, y):
        rotation = {"qw": np.cos(yaw / 2), "qx": 0.0, "qy": 0.0, "qz": np.sin(yaw / 2)}
        return {"timestamp_ns": 10**17 + stamp * 10**8, **rotation, "tx_m": x, "ty_m": y, "tz_m": 0.0}

    cone = {"track_uuid": "c", "category": "CONSTRUCTION_CONE", "length_m": 0.4, "width_m": 0.3}
    files = {
        "city_SE3_egovehicle": [create_pose(n, np.pi / 2, 100.0, 200.0 + n) for n in range(-1, 4)],
        "annotations": [create_pose(n, 0.5, 10.0 - n, 2.0) | cone for n in range(3)],
    }
    for name, rows in files.items():
        pa.feather.write_feather(pa.Table.from_pylist(rows), tmp_path / f"{name}.feather")
    tracks = list_episodes(tmp_path)[0].scene().tracks
    assert_allclose(tracks.times, [0, 0.1, 0.2])
    assert_allclose(tracks.states[1, :, :3], [[98, 210, np.pi / 2 + 0.5]] * 3)
    assert_allclose(tracks.states[0, 0, :2], [100, 201.42])
    assert list(tracks.kinds) == [Kind.VEHICLE, Kind.STATIC]
