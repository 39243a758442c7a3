"""Rendered drives with known poses, and datasets of them."""

import functools

import numpy as np

from wmeval_plugins.driving.perception.camera import Camera
from wmeval_sdk import synthetic

RENDER_CAMERA = synthetic.Camera()
CAMERA = Camera(
    size=RENDER_CAMERA.size,
    fx=RENDER_CAMERA.focal,
    fy=RENDER_CAMERA.focal,
    cx=111.5,
    cy=55.5,
    height=RENDER_CAMERA.height,
)
BUILDINGS = synthetic.Drive(1).world(0)[1][:12]


def compute_arc(speed, yaw_rate, times):
    """Return the (T, 3) poses of a turn at constant speed and yaw rate."""
    yaw = yaw_rate * np.asarray(times)
    position = speed * np.asarray(times) * np.sinc(yaw / 2 / np.pi) * np.exp(0.5j * yaw)
    return np.stack([position.real, position.imag, yaw], axis=1)


def render_poses(poses, camera=RENDER_CAMERA):
    return np.stack([synthetic.render(camera, pose, BUILDINGS, [synthetic.BUILDING] * 12).frame for pose in poses])


@functools.cache
def render_turn(yaw_rate, speed=8):
    """Render two context frames, then 1 s at 10 fps."""
    return render_poses(compute_arc(speed, yaw_rate, np.arange(-1, 11) / 10))


def compute_relative_error(poses, ground_truth):
    """Return the maximum distance between two paths, divided by the length of `ground_truth`."""
    length = np.linalg.norm(np.diff(ground_truth[:, :2], axis=0), axis=1).sum()
    return np.linalg.norm(poses[:, :2] - ground_truth[:, :2], axis=1).max() / length


def write_dataset(directory, yaw_rates, has_real_video=True):
    """Write one clip for each name in `yaw_rates`, commanded at 2 Hz."""
    clips = ["clip,image_width,image_height,fx,fy,cx,cy,camera_height,fps,start,prompt,weather"]
    paths = ["clip,time,x,y,yaw"]
    for name, rate in yaw_rates.items():
        clips.append(f"{name},224,112,130,130,111.5,55.5,1.5,10,1,a street,clear")
        paths += [
            f"{name},{t},{x},{y},{yaw}" for t, (x, y, yaw) in zip((0.5, 1), compute_arc(8, rate, (0.5, 1)), strict=True)
        ]
        if has_real_video:
            (directory / "videos").mkdir(exist_ok=True)
            np.save(directory / "videos" / name, render_turn(rate))
    (directory / "clips.csv").write_text("\n".join(clips))
    (directory / "paths.csv").write_text("\n".join(paths))
    return directory
