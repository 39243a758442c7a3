"""The motion of a camera over a flat road, from points matched between two frames.

Every fixed point moves along its epipolar line, which gives the rotation and the direction of travel.
Points on the road also obey its homography, which gives the distance in metres.
"""

from typing import NamedTuple

import attrs
import cv2
import numpy as np

from wmeval_plugins.driving.perception.camera import Camera
from wmeval_sdk.arrays import Array

TOLERANCE = 0.5
"""The expected matching error, in pixels. Matches with a much larger residual get little weight."""


class Motion(NamedTuple):
    """One step of the camera, in metres and radians."""

    distance: float = 0.0
    yaw: float = 0.0
    pitch_change: float = 0.0
    roll: float = 0.0
    slip: float = 0.0
    """The angle from the arc's chord to the direction of travel, positive to the left."""
    tilt: float = 0.0
    """The road's angle to the stated pitch. It is fitted, since one degree changes the distance by a fifth."""

    @property
    def course(self) -> float:
        """The direction of travel, left of the heading before the step."""
        return self.yaw / 2 + self.slip


# The scale of a zero-mean prior on each field. It regularizes those that the matches leave open, as at a standstill.
_PRIOR_SCALES = np.array(Motion(distance=100, yaw=1, pitch_change=0.02, roll=0.02, slip=0.05, tilt=0.01))
_CROSS = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(2, 1, 0)  # `_CROSS @ a @ b` is a x b


@attrs.frozen(eq=False)
class Matches:
    """The same N points in two frames, as (3, N) homogeneous pixels."""

    before: Array
    after: Array

    def __len__(self) -> int:
        return int(self.before.shape[1])

    def __getitem__(self, points: Array | slice) -> Matches:
        return Matches(self.before[:, points], self.after[:, points])

    @property
    def shifts(self) -> Array:
        """(N,) Each point's displacement, in pixels."""
        return np.asarray(np.linalg.norm(self.after - self.before, axis=0))


def _compute_rotations(vectors: Array) -> Array:
    """Convert rotation vectors (..., 3) to matrices (..., 3, 3)."""
    return np.reshape([cv2.Rodrigues(vector)[0] for vector in vectors.reshape(-1, 3)], (*vectors.shape, 3))


def _compute_geometry(motions: Motion | Array, camera: Camera) -> tuple[Array, Array, Array]:
    """Return the infinite homography, the road's parallax per metre, and the epipole in the second frame.

    For `motions` (..., 6), the shapes are (..., 3, 3), (..., 3, 3) and (..., 3, 1).
    """
    motion = Motion(*np.asarray(motions, float).T)
    to_pixels = camera.projection @ _compute_rotations(np.multiply.outer(-camera.pitch - motion.tilt, [0.0, 1, 0]))
    rotated_to_pixels = to_pixels @ _compute_rotations(-np.array([motion.roll, motion.pitch_change, motion.yaw]).T)
    to_rays = np.linalg.inv(to_pixels)
    epipole = rotated_to_pixels[..., :2] @ np.array([np.cos(motion.course), np.sin(motion.course)]).T[..., None]
    return rotated_to_pixels @ to_rays, epipole * to_rays[..., 2:, :] / camera.height, epipole


def compute_road_homography(motion: Motion, camera: Camera) -> Array:
    """Return the (3, 3) homography that `motion` induces on the road's pixels."""
    rotation, parallax, _ = _compute_geometry(motion, camera)
    return np.asarray(rotation + motion.distance * parallax)


def _compute_transfer_errors(road: Matches, homography: Array) -> Array:
    """Return the (..., 2, N) pixel errors of the `road` matches under `homography` (..., 3, 3)."""
    projected = homography @ road.before
    return np.asarray(projected[..., :2, :] / projected[..., 2:, :] - road.after[:2])


def _compute_residuals(motions: Array, camera: Camera, road: Matches, scene: Matches) -> Array:
    """Return the normalized prior, epipolar and transfer residuals (M, R) of `motions` (M, 6), in that order."""
    rotation, parallax, epipole = _compute_geometry(motions, camera)
    lines = (_CROSS @ epipole[:, None])[..., 0] @ rotation @ scene.before
    epipolar_errors = (lines * scene.after).sum(1) / (np.sqrt(lines[:, 0] ** 2 + lines[:, 1] ** 2) + 1e-9)
    transfer_errors = _compute_transfer_errors(road, rotation + motions[:, :1, None] * parallax).reshape(
        len(motions), -1
    )
    return np.concatenate([motions / _PRIOR_SCALES, epipolar_errors / TOLERANCE, transfer_errors / TOLERANCE], axis=1)


def _refine_motion(
    motion: Motion, camera: Camera, road: Matches, scene: Matches, loss_scales: tuple[float, ...]
) -> Motion:
    """Take a Gauss-Newton step on a Cauchy loss for each of `loss_scales`, which decrease to avoid local minima."""
    epsilon, values = 1e-6, np.array(motion, float)
    for loss_scale in loss_scales:
        residuals = _compute_residuals(values + epsilon * np.eye(7, 6, -1), camera, road, scene)
        residual, jacobian = residuals[0], (residuals[1:] - residuals[0]) / epsilon
        weights = 1 / (1 + (residual / loss_scale) ** 2)
        weights[: len(motion)] = 1
        values -= np.linalg.solve(weights * jacobian @ jacobian.T, weights * jacobian @ residual)
    return Motion(*values)


def _count_inliers(road: Matches, homography: Array) -> Array:
    """Count the matches that fit each `homography`. The threshold grows with the shift, as no road is planar."""
    errors = np.linalg.norm(_compute_transfer_errors(road, homography), axis=-2)
    return np.asarray((errors < 2 * TOLERANCE + 0.03 * road.shifts).sum(-1))


def fit_motion(guess: Motion, camera: Camera, road: Matches, scene: Matches) -> tuple[Motion, int]:
    """Fit a motion robustly, and return it with its inlier count on the road. `road` must not be empty."""
    all_matches = Matches(np.hstack([road.before, scene.before]), np.hstack([road.after, scene.after]))
    motion = _refine_motion(guess, camera, road[:0], all_matches, loss_scales=(8, 4, 2, 1))
    # Each road match proposes a distance. Choosing the one with most inliers rejects cars and kerbs.
    rotation, parallax, _ = _compute_geometry(motion, camera)
    static_error, error_per_metre = (
        points[:2] - road.after[:2] * points[2] for points in (rotation @ road.before, parallax @ road.before)
    )
    proposals = -(static_error * error_per_metre).sum(0) / ((error_per_metre**2).sum(0) + 1e-12)
    inlier_counts = _count_inliers(road, rotation + proposals[:, None, None] * parallax)
    motion = _refine_motion(
        motion._replace(distance=proposals[inlier_counts.argmax()]), camera, road, scene, loss_scales=(2, 1, 1)
    )
    return motion, int(_count_inliers(road, compute_road_homography(motion, camera)))
