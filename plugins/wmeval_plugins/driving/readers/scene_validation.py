"""The parsing and validation of tracks that all generic scene formats use."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import files
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Kind, Scene

_KIND_SYNONYMS = {
    **dict.fromkeys(("car", "van", "truck", "bus"), Kind.VEHICLE.value),
    **dict.fromkeys(("bicycle", "motorcycle"), Kind.CYCLIST.value),
}
_MAX_VEHICLE_WIDTH = 4.0
PRECISION_REMEDY = "Export the data again in float64, or relative to a nearby origin."


def parse_enum_values(values: Any, enum_type: type[IntEnum], description: str) -> Array:
    """Convert the names or values of members of `enum_type` to an integer array of the same shape."""
    values_by_name = {str(key): member.value for member in enum_type for key in (member.name.lower(), member.value)}
    values_by_name |= _KIND_SYNONYMS if enum_type is Kind else {}
    labels, label_indices = np.unique(np.asarray(values).astype(str), return_inverse=True)
    for label in labels:
        if label.lower() not in values_by_name:
            raise wm.unknown(description, label, [member.name.lower() for member in enum_type])
    return np.array([values_by_name[label.lower()] for label in labels], int)[label_indices].reshape(np.shape(values))


def parse_kinds(values: Any) -> Array:
    """Convert the names or values of members of `Kind` to an integer array of the same shape."""
    return parse_enum_values(values, Kind, "kind of road user")


def validate_scene(scene: Scene, source: object) -> Scene:
    """Return `scene`, after checking that its tracks are complete and consistent in shape."""
    tracks, label = scene.tracks, f"{source}, scene {scene.id}"
    if not all(isinstance(array, np.ndarray) for array in (tracks.kinds, tracks.sizes, tracks.times, tracks.states)):
        raise wm.UserError(f"{label}: give the tracks' kinds, sizes, times and states as NumPy arrays.")
    track_count, times = len(tracks.ids), tracks.times
    files.reject_duplicate_ids(tracks.ids, label)
    if times.ndim != 1 or not (np.diff(times, prepend=-np.inf) > 0).all():
        raise wm.UserError(f"{label}: the times must increase. Sort the steps by time.")
    if (tracks.kinds.shape, tracks.sizes.shape, tracks.states.shape) != (
        (track_count,),
        (track_count, 2),
        (track_count, len(times), 4),
    ):
        raise wm.UserError(f"{label}: each track needs a kind, a length and width, and a state at each of the times.")
    is_absent = np.isnan(tracks.states[..., :2])
    is_invalid = (
        np.isinf(tracks.states).any((1, 2))
        | (is_absent[..., 0] != is_absent[..., 1]).any(1)
        | ~(tracks.sizes > 0).all(1)
    )
    reject_invalid_tracks(np.array(tracks.ids)[is_invalid], label)
    if scene.ego is not None and scene.ego not in tracks.ids:
        raise wm.UserError(f"{label}: its ego '{scene.ego}' is not among its tracks. Name one of them.")
    return scene


def check_sizes(sizes: Array, kinds: Array, source: object) -> None:
    """Reject lengths and widths (..., 2) by which the typical vehicle is too wide for them to be metres."""
    widths = sizes[kinds == Kind.VEHICLE].min(-1)
    if len(widths := widths[~np.isnan(widths)]) and (width := np.median(widths)) > _MAX_VEHICLE_WIDTH:
        raise wm.UserError(
            f"{source}: the typical vehicle is {width:.3g} m wide. Convert the sizes to metres, "
            "or name their unit in a CSV header, as in `width (ft)`."
        )


def find_ego(ids: Sequence[str]) -> str | None:
    """Return the track id that is `ego` in any letter case, or None."""
    return next((track for track in ids if track.lower() == "ego"), None)


def reject_invalid_tracks(ids: Array, source: object) -> None:
    """Raise `UserError` if there are any `ids` of tracks with an invalid size or position."""
    if len(ids):
        raise wm.UserError(
            f"{source}: the tracks {wm.first_few(ids)} have no size, only one of x and y, or an infinite value. "
            "Correct them."
        )
