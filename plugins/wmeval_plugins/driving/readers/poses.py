"""Poses in 3D, as sensor datasets record them."""

import numpy as np

from wmeval_sdk.arrays import Array


def to_rotation_matrices(quaternions: Array) -> Array:
    """Convert `quaternions` (..., 4), as w, x, y, z, to rotation matrices (..., 3, 3)."""
    w, x, y, z = np.moveaxis(quaternions / np.linalg.norm(quaternions, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def rotate_vectors(rotations: Array, vectors: Array) -> Array:
    """Apply `rotations` (..., 3, 3) to `vectors` (..., 3)."""
    return np.asarray((rotations @ vectors[..., None])[..., 0])


def project_to_ground(positions: Array, directions: Array) -> Array:
    """Return x, y and yaw (..., 3) from 3D `positions` (..., 3) and forward `directions` (..., 3)."""
    return np.stack([positions[..., 0], positions[..., 1], np.arctan2(directions[..., 1], directions[..., 0])], -1)
