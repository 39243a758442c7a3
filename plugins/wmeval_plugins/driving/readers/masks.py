"""Masks that mark the missing steps of padded trajectories."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.chunked_input import to_float_array
from wmeval_plugins.driving.readers.columns import Role
from wmeval_sdk.arrays import Array


def find_valid_steps(columns: Mapping[str, Any], poses: Array, role: Role, source: object) -> Array | None:
    """Return which steps of `poses` (..., T, C) are recorded, or None if `columns` has no `valid` or `mask`.

    Raises:
        UserError: If the mask does not fit the poses, if its polarity is ambiguous, or if it masks a prediction.
    """
    if not (keys := [key for key in ("valid", "mask") if key in columns]):
        return None
    if len(keys) > 1:
        raise wm.UserError(f"{source} has both `valid` and `mask`. Keep `valid`, with 1 for a recorded step.")
    flags, shape = to_float_array(columns[keys[0]]), poses.shape[:-1]
    if flags.ndim == 1 and len(flags) == shape[0]:
        flags = flags.reshape(-1, *[1] * (len(shape) - 1))
    elif flags.shape in ((shape[0], shape[-1], 2), (shape[0], shape[-1], 3), poses.shape):  # a flag for each axis
        flags = flags.min(-1)
    if flags.shape == (shape[0], shape[-1]) and len(shape) == 3:
        flags = flags[:, None]
    is_broadcastable = flags.ndim == len(shape) and all(
        size in (1, expected) for size, expected in zip(flags.shape, shape, strict=True)
    )
    if not is_broadcastable or not np.isin(flags, (0, 1)).all():
        raise wm.UserError(
            f"{source}: `{keys[0]}` must be 0 or 1 in the shape {shape[0], shape[-1]}, got {flags.shape}."
        )
    is_valid = np.broadcast_to(flags == 1, shape)
    if keys == ["mask"] and not is_valid.all():
        # Planning code sets a mask at recorded steps, and NumPy at missing ones. The padding determines the polarity.
        is_padding = ~(np.abs(poses[..., :2]) > 0).any(-1)
        if not is_valid.any() or (is_padding[is_valid].all() and not is_padding[~is_valid].all()):
            is_valid = ~is_valid
        elif role == "truth" and not is_padding[~is_valid].all():
            raise wm.UserError(
                f"{source}: `mask` may mark the recorded steps or the missing ones. "
                "Name it `valid`, with 1 for a recorded step."
            )
    if role == "prediction" and not is_valid.all():
        raise wm.UserError(
            f"{source}: `{keys[0]}` marks {(~is_valid).sum()} steps as missing, and a plan needs every step. "
            "If it is the ground truth's mask, move it to the data."
        )
    return is_valid
