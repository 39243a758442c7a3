"""A small driving world rendered in code, with exact labels, depth, boxes and poses. For demos and tests.

The ground is the plane z = 0, with a straight road along x. A box is (x, y, z of its centre, length, width,
height, yaw), and a camera's pose is (x, y, yaw), in metres and radians.
"""

import attrs
import numpy as np

from wmeval_sdk.arrays import Array

CLASSES = ("sky", "road", "grass", "building", "car")
SKY, ROAD, GRASS, BUILDING, CAR = range(len(CLASSES))
_ROAD_HALF_WIDTH = 5.5
_NOISE = np.random.RandomState(0).uniform(-1, 1, (256, 256))
_CAR_COLOURS = np.array([[200, 40, 35], [30, 80, 190], [235, 235, 230], [230, 180, 30], [25, 25, 30], [30, 140, 130]])
_WALL_COLOURS = np.array([[175, 130, 105], [195, 185, 165], [140, 140, 150], [165, 95, 75]])


@attrs.frozen
class Camera:
    """A level pinhole camera whose principal point is the centre of the frame.

    Attributes:
        size: The frame's (H, W) in pixels.
        focal: The focal length in pixels.
        height: The height above the ground in metres.
    """

    size: tuple[int, int] = (112, 224)
    focal: float = 130.0
    height: float = 1.5


@attrs.frozen(eq=False)
class View:
    """One rendered frame and its ground truth."""

    frame: Array
    """(H, W, 3) uint8 RGB."""
    labels: Array
    """(H, W) uint8 indices into `CLASSES`."""
    depth: Array
    """(H, W) Metres along the camera's axis, infinite in the sky."""
    instances: Array
    """(H, W) The index of the box, or -1."""


def _sample_noise(x: Array, y: Array) -> Array:
    """Sample bilinear noise in [-1, 1] at surface coordinates, as a texture for motion tracking."""
    column, row = np.floor(x).astype(int), np.floor(y).astype(int)
    column_fraction, row_fraction = x - column, y - row
    corners = [_NOISE[(row + i) % 256, (column + j) % 256] for i in (0, 1) for j in (0, 1)]
    weights = [
        (1 - row_fraction) * (1 - column_fraction),
        (1 - row_fraction) * column_fraction,
        row_fraction * (1 - column_fraction),
        row_fraction * column_fraction,
    ]
    return np.asarray(sum(corner * weight for corner, weight in zip(corners, weights, strict=True)))


def _shade_ground(x: Array, y: Array, distance: Array) -> tuple[Array, Array]:
    """Return the colours (N, 3) and the labels (N,) of ground points."""
    on_road = np.abs(y) < _ROAD_HALF_WIDTH
    colour = np.where(on_road[:, None], [95.0, 95, 100], [75.0, 135, 60])
    colour[(np.abs(np.abs(y) - 1.8) < 0.1) & (x % 6 < 3)] = 230
    # Attenuate the noise with distance, where it would alias.
    noise = 22 * _sample_noise(4 * x, 4 * y) * np.exp(-distance / 20) + 14 * _sample_noise(0.8 * x, 0.8 * y) * np.exp(
        -distance / 80
    )
    return colour + noise[:, None], np.where(on_road, ROAD, GRASS)


def _shade_box(index: int, kind: int, point: Array, face: Array) -> Array:
    """Return the colours of a box at points (N, 3) relative to its centre, on faces normal to the axes `face`."""
    along, up = np.where(face == 0, point[:, 1], point[:, 0]), point[:, 2]
    if kind == CAR:
        colour, is_dark = _CAR_COLOURS[index % len(_CAR_COLOURS)], ((up > 0.2) & (up < 0.6) & (face < 2)) | (up < -0.55)
    else:
        colour, is_dark = _WALL_COLOURS[index % len(_WALL_COLOURS)], (along % 2.5 < 1.2) & (up % 3 < 1.4)
    return np.asarray(np.where(is_dark[:, None], [40, 50, 65], colour) * np.array([0.8, 1, 1.1])[face, None])


def render(camera: Camera, pose: Array, boxes: Array, kinds: Array) -> View:
    """Render the ground and the boxes by casting a ray through each pixel.

    Args:
        camera: The intrinsics and the mounting height.
        pose: (3,) The camera's x, y and yaw.
        boxes: (N, 7) Each box's centre x, y and z, length, width, height and yaw.
        kinds: (N,) `CAR` or `BUILDING`.

    Returns:
        The frame with its labels, depth and instances.
    """
    height, width = camera.size
    up, left = ((n / 2 - 0.5 - np.arange(n)) / camera.focal for n in camera.size)
    # The camera is level, so a ray's direction in the ground plane depends only on its column.
    ray_directions = np.exp(1j * pose[2]) * (1 + 1j * left)
    camera_position = complex(pose[0], pose[1])
    frame = np.tile(([185, 210, 235] - up[:, None] * [170, 110, 20])[:, None], (1, width, 1))
    labels, instances = np.full((height, width), SKY, np.uint8), np.full((height, width), -1)
    depth = np.full((height, width), np.inf)

    is_below_horizon = up < 0
    depth[is_below_horizon] = -camera.height / up[is_below_horizon, None]
    ground_points = (camera_position + depth[is_below_horizon] * ray_directions).ravel()
    colour, classes = _shade_ground(ground_points.real, ground_points.imag, depth[is_below_horizon].ravel())
    frame[is_below_horizon], labels[is_below_horizon] = colour.reshape(-1, width, 3), classes.reshape(-1, width)

    for index, (box, kind) in enumerate(zip(boxes, kinds, strict=True)):
        start, heading = (
            (camera_position - complex(box[0], box[1])) * np.exp(-1j * box[6]),
            ray_directions * np.exp(-1j * box[6]),
        )
        origin, rays = (start.real, start.imag, camera.height - box[2]), (heading.real, heading.imag, up[:, None])
        with np.errstate(divide="ignore", invalid="ignore"):
            slabs = [((-s / 2 - o) / r, (s / 2 - o) / r) for s, o, r in zip(box[3:6], origin, rays, strict=True)]
        entry_depths, exit_depths = [np.fmin(*slab) for slab in slabs], [np.fmax(*slab) for slab in slabs]
        hit_depth = np.maximum(np.maximum(entry_depths[0], entry_depths[1]), entry_depths[2])
        hit = (
            (hit_depth > 0)
            & (hit_depth < depth)
            & (hit_depth <= np.minimum(np.minimum(exit_depths[0], exit_depths[1]), exit_depths[2]))
        )
        rows, columns = hit.nonzero()
        face = np.argmax([entry_depths[0][columns], entry_depths[1][columns], entry_depths[2][rows, 0]], axis=0)
        point = origin + hit_depth[hit][:, None] * np.stack([rays[0][columns], rays[1][columns], up[rows]], axis=1)
        frame[hit], labels[hit], depth[hit], instances[hit] = (
            _shade_box(index, kind, point, face),
            kind,
            hit_depth[hit],
            index,
        )
    return View(frame.clip(0, 255).astype(np.uint8), labels, depth, instances)


@attrs.frozen
class Drive:
    """A drive along a street with buildings and lane-following cars.

    Attributes:
        seed: Determines the layout and the speeds.
        camera: The ego vehicle's camera.
        fps: Frames per second.
    """

    seed: int
    camera: Camera = Camera()
    fps: float = 15.0

    def world(self, frame: int) -> tuple[Array, Array, Array]:
        """Return the camera's pose (3,), the boxes (N, 7) and their kinds (N,) at the index `frame`."""
        random, time = np.random.RandomState(self.seed), frame / self.fps
        speed, sway_phase = random.uniform(6, 11), random.uniform(0, 2 * np.pi)
        pose = np.array([speed * time, 0.4 * np.sin(time + sway_phase), 0.4 * np.cos(time + sway_phase) / speed])
        boxes = []
        for side in (-1, 1):
            for block in range(6):
                building_height, setback = random.uniform(6, 16), random.uniform(13, 17)
                boxes.append(
                    [10 + 19 * block, side * setback, building_height / 2, random.uniform(9, 15), 8, building_height, 0]
                )
        for lane, start_x, velocity in [(3.6, 14, -6), (3.6, 34, -6), (-3.6, 8, 6), (-3.6, 22, 6), (0, 10, speed + 1)]:
            boxes.append([start_x + random.uniform(0, 8) + velocity * time, lane, 0.8, 4.4, 1.9, 1.6, 0])
        return pose, np.array(boxes), np.array([BUILDING] * 12 + [CAR] * 5)

    def view(self, frame: int) -> View:
        """Render the frame at the index `frame`."""
        return render(self.camera, *self.world(frame))


def render_probe_frames(frame_count: int, size: tuple[int, int] = (224, 224)) -> Array:
    """Render a fixed video with objects, motion and noise, as uint8 (`frame_count`, H, W, 3), for testing a network."""
    drive, random = Drive(0, Camera(size, focal=size[0])), np.random.RandomState(0)
    frames = np.stack([drive.view(index).frame for index in range(frame_count)])
    return np.clip(frames + random.normal(0, 4, frames.shape), 0, 255).astype(np.uint8)
