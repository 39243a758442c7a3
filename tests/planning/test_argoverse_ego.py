import pyarrow as pa
import pytest
from pyarrow import feather

import wmeval_sdk as wm

POSE = {"qw": 1.0, "qx": 0.0, "qy": 0.0, "qz": 0.0, "tx_m": 0.0, "ty_m": 0.0, "tz_m": 0.0}


@pytest.mark.parametrize("file_name", ["annotations.feather", "annotations_with_ego.feather"])
@pytest.mark.parametrize(("other_offsets", "expected"), [([], 0), ([30.0], 0), ([1.0], 100)])
def test_sensor_log_ego_annotation_is_not_obstacle(tmp_path, file_name, other_offsets, expected):
    poses = [POSE | {"timestamp_ns": step * 10**8, "tx_m": step / 2} for step in range(41)]
    boxes = [
        pose | {"track_uuid": category, "category": category, "length_m": 4.9, "width_m": 2.0, "tx_m": 0.0, "ty_m": y}
        for pose in poses
        for category, y in [("EGO_VEHICLE", 0.0), *(("BUS", y) for y in other_offsets)]
    ]
    feather.write_feather(pa.Table.from_pylist(poses), tmp_path / "city_SE3_egovehicle.feather")
    feather.write_feather(pa.Table.from_pylist(boxes), tmp_path / file_name)
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=tmp_path, metrics=["exact"]), "log-replay")
    assert result["exact/collision_avg"].value == expected
