import attrs
import cv2
import numpy as np
import pytest

from tests.perception.drives import (
    CAMERA,
    RENDER_CAMERA,
    compute_arc,
    compute_relative_error,
    render_poses,
    render_turn,
)
from wmeval_plugins.driving.motion import from_frame, to_frame
from wmeval_plugins.driving.perception.camera import Camera
from wmeval_plugins.driving.perception.ego_motion import read_path
from wmeval_sdk import synthetic
from wmeval_sdk.media import read_image, read_mask, visible_files

TIMES = np.arange(11) / 10


@pytest.mark.parametrize("seed", range(3))
def test_read_path_in_traffic_is_within_5_percent(seed):
    drive = synthetic.Drive(seed)
    poses = np.array([drive.world(frame)[0] for frame in range(20)])
    path = read_path((drive.view(frame).frame for frame in range(20)), CAMERA)
    assert compute_relative_error(path.poses, to_frame(poses, poses[0])) < 0.05
    assert path.readable.all()


@pytest.mark.parametrize(
    ("speed", "yaw_rate", "fps"), [(6, 0.6, 5), (25, 0, 10), (-3, 0.1, 10), (8, -0.1, 2), (2, 0, 15)]
)
def test_read_path_handles_turns_reversing_and_low_frame_rates(speed, yaw_rate, fps):
    poses = compute_arc(speed, yaw_rate, np.arange(7) / fps)
    path = read_path(render_poses(poses), CAMERA)
    assert compute_relative_error(path.poses, poses) < 0.05
    np.testing.assert_allclose(path.poses[:, 2], poses[:, 2], atol=np.radians(1))


def test_read_path_is_stationary_in_moving_traffic():
    frames = [
        synthetic.render(RENDER_CAMERA, np.zeros(3), *synthetic.Drive(1).world(frame)[1:]).frame for frame in range(6)
    ]
    path = read_path(frames, CAMERA)
    assert np.abs(path.poses).max() < 0.02
    assert path.readable.all()


def test_read_path_ignores_leading_vehicle():
    poses = compute_arc(8, 0, TIMES[:6])
    leader_boxes = [np.array([[x + 6, 0, 0.8, 4.4, 1.9, 1.6, 0]]) for x in poses[:, 0]]
    frames = [
        synthetic.render(RENDER_CAMERA, pose, box, [synthetic.CAR]).frame
        for pose, box in zip(poses, leader_boxes, strict=True)
    ]
    assert compute_relative_error(read_path(frames, CAMERA).poses, poses) < 0.05


def test_read_path_tolerates_hood_and_flicker():
    frames = (render_turn(0.3)[1:] * np.resize([1, 0.7], 11)[:, None, None, None]).astype(np.uint8)
    frames[:, -16:] = np.random.default_rng(0).integers(0, 256, (16, 224, 3))
    assert (
        compute_relative_error(read_path(frames, attrs.evolve(CAMERA, hood=0.15)).poses, compute_arc(8, 0.3, TIMES))
        < 0.05
    )


def test_read_path_tolerates_oscillating_pitch():
    def rotate_frame(frame, pitch):
        cos, sin, intrinsics = np.cos(pitch), np.sin(pitch), np.array([[130, 0, 111.5], [0, 130, 55.5], [0, 0, 1]])
        rotation = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
        return cv2.warpPerspective(frame, intrinsics @ rotation @ np.linalg.inv(intrinsics), (224, 112))[:92]

    frames = map(rotate_frame, render_turn(0.3)[1:], 0.08 + 0.008 * np.sin(8 * TIMES), strict=False)
    path = read_path(frames, attrs.evolve(CAMERA, size=(92, 224), pitch=0.08))
    assert compute_relative_error(path.poses, compute_arc(8, 0.3, TIMES)) < 0.05


def test_read_path_corrects_camera_offset():
    axle = compute_arc(6, 0.6, np.arange(9) / 5)
    frames = render_poses(from_frame(np.array([2.0, 0, 0]), axle))
    assert compute_relative_error(read_path(frames, attrs.evolve(CAMERA, ahead=2)).poses, axle) < 0.05
    assert compute_relative_error(read_path(frames, CAMERA).poses, axle) > 0.1


@pytest.mark.parametrize("noise", [0, 256])
def test_read_path_stops_at_unreadable_frames(noise):
    frames = render_turn(0.3)[1:8].copy()
    frames[4:] = np.random.default_rng(0).integers(0, noise + 1, frames[4:].shape)
    path = read_path(frames, CAMERA)
    assert path.readable.tolist() == [True] * 3 + [False] * 3
    assert (path.poses[3:] == path.poses[3]).all()


def test_read_path_interpolates_single_corrupt_frame():
    frames = render_turn(0.3)[1:].copy()
    frames[5] = 0
    path = read_path(frames, CAMERA)
    assert (~path.readable).sum() == 2
    assert compute_relative_error(path.poses, compute_arc(8, 0.3, TIMES)) < 0.05


def test_read_path_matches_lidar_on_kitti(shared):
    kitti = shared / "data" / "kitti"
    depths = visible_files(kitti / "val/2011_09_26_drive_0005_sync/proj_depth/groundtruth/image_02")
    frames = [read_image(kitti / "2011_09_26/2011_09_26_drive_0005_sync/image_02/data" / d.name) for d in depths]
    calibration = dict(
        line.split(":", 1) for line in (kitti / "2011_09_26/calib_cam_to_cam.txt").read_text().splitlines()
    )
    intrinsics = np.array(calibration["P_rect_02"].split(), float).reshape(3, 4)[:, :3]

    # The ground truth is independent of the road plane: PnP between lidar points and their tracked pixels.
    grey_frames, pose, poses = (
        [cv2.equalizeHist(cv2.cvtColor(f, cv2.COLOR_RGB2GRAY)) for f in frames],
        np.eye(4),
        [[0, 0]],
    )
    for file, before, after in zip(depths, grey_frames, grey_frames[1:], strict=False):
        depth = read_mask(file) / 256
        rows, columns = (axis[::20] for axis in depth.nonzero())
        points = (np.linalg.inv(intrinsics) @ [columns, rows, np.ones_like(rows)] * depth[rows, columns]).T
        tracked, status, _ = cv2.calcOpticalFlowPyrLK(before, after, np.column_stack([columns, rows]).astype("f"), None)
        _, rotation, translation, _ = cv2.solvePnPRansac(
            points[status[:, 0] > 0], tracked[status[:, 0] > 0], intrinsics, None, reprojectionError=1
        )
        pose = pose @ np.linalg.inv(np.block([[cv2.Rodrigues(rotation)[0], translation], [np.eye(4)[3]]]))
        poses.append([pose[2, 3], -pose[0, 3]])

    camera = Camera(
        size=frames[0].shape[:2],
        fx=intrinsics[0, 0],
        fy=intrinsics[1, 1],
        cx=intrinsics[0, 2],
        cy=intrinsics[1, 2],
        height=1.65,
    )
    assert compute_relative_error(read_path(frames, camera).poses, np.array(poses)) < 0.05
