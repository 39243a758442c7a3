"""The objects of a video, from a detector or a file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.physics.masks import MASK_SIZE, compute_pixel_indices
from wmeval_sdk.arrays import Array as Array
from wmeval_sdk.arrays import to_numpy

MAX_OBJECTS_PER_FRAME = 2000
_CUBOID_LAYOUT = "the centre's x, y and z (up), then length, width, height and yaw"
_MAX_YAW = 4 * np.pi
"""A larger magnitude is taken to be in degrees. Trackers may leave a yaw unwrapped by one turn."""
_FIELD_PATTERNS = {
    "scores": re.compile(r"score|conf(?!ig)|prob|logit"),
    "labels": re.compile(r"label|class|categor|(^|_)(cls|names?|types?)($|_)"),
}
"""By field, the keys that could contain it under another name."""


def reject_unread_keys(keys: Iterable[object], field_keys: Mapping[str, Sequence[str]] | None = None) -> None:
    """Raise `ValueError` if the scores or the labels are absent, and an unread key could contain them.

    Args:
        keys: The keys of the input.
        field_keys: For `scores` and `labels`, the keys that are read. Defaults to those names.
    """
    names = list(map(str, keys))
    for field, pattern in _FIELD_PATTERNS.items():
        accepted = field_keys[field] if field_keys else (field,)
        unread = [name for name in names if pattern.search(name.lower())]
        if unread and not set(accepted) & set(names):
            raise ValueError(f"`{unread[0]}` is not read, but could contain the {field}. Rename it to `{accepted[0]}`.")


@attrs.frozen(eq=False, kw_only=True)
class Detections:
    """N object detections, sorted by frame."""

    frames: Array
    """(N,) Zero-based frame indices."""
    labels: Array
    """(N,) Names of classes."""
    scores: Array
    """(N,) Confidences."""
    boxes: Array
    """(N, 4) Left, top, right and bottom in pixels, or (N, 0) if absent."""
    cuboids: Array
    """(N, 7) The centre's x, y and z (up), length, width, height and yaw, or (N, 0) if absent."""
    appearance: Array
    """(N, D) Embeddings, compared by cosine similarity. D is 0 if absent."""
    box_masks: Array = attrs.field(default=attrs.Factory(lambda self: np.ones((len(self), 0), bool), takes_self=True))
    """(N, 32, 32) Boolean instance masks on a grid that spans each box, or (N, 0) if absent."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: Array | slice) -> Detections:
        return Detections(**{name: column[rows] for name, column in attrs.asdict(self, recurse=False).items()})

    def slice_frames(self, start: int, length: int) -> Detections:
        """Return the detections of `length` frames from `start`, renumbered from 0."""
        selected = self[slice(*np.searchsorted(self.frames, [start, start + length]))]
        return attrs.evolve(selected, frames=selected.frames - start)

    def select_frames(self, indices: Sequence[int]) -> Detections:
        """Return the objects of the frames at `indices`, which may repeat, renumbered from 0."""
        starts, stops = (np.searchsorted(self.frames, indices, side) for side in ("left", "right"))
        rows = np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])
        return attrs.evolve(self[rows], frames=np.repeat(np.arange(len(indices)), stops - starts))

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], source: object = "The detections") -> Detections:
        """Validate columns and sort them by frame.

        Args:
            columns: `frames` and any other fields of this class. Labels default to one class, and scores to 1.
            source: Names the input in error messages.

        Raises:
            UserError: If a column has the wrong shape or invalid values.
        """
        try:
            return _build_detections(columns)
        except (TypeError, ValueError) as error:
            raise wm.UserError(f"{source}: {error}") from error

    @classmethod
    def from_frames(cls, outputs: Sequence[Mapping[str, Any]], source: object = "The detections") -> Detections:
        """Validate and concatenate a detector's output.

        Args:
            outputs: For each frame, a dict of arrays or tensors with a row per object, named as this class's fields.
            source: Names the detector in error messages.

        Raises:
            UserError: If a frame has neither `boxes` nor `cuboids`, or a field is invalid.
        """
        if not all(isinstance(frame, Mapping) and {"boxes", "cuboids"} & frame.keys() for frame in outputs):
            raise wm.UserError(f"{source} must return per frame a dict with `boxes` (N, 4), `cuboids` (N, 7) or both.")
        counts = [len(frame["boxes" if "boxes" in frame else "cuboids"]) for frame in outputs]
        columns = {"frames": np.repeat(np.arange(len(outputs)), counts)}
        nonempty_frames = [frame for frame, count in zip(outputs, counts, strict=True) if count]
        keys = {key for frame in nonempty_frames for key in frame}
        try:
            reject_unread_keys(keys)
        except ValueError as error:
            raise wm.UserError(f"{source}: {error}") from error
        for name in keys & attrs.fields_dict(cls).keys() - {"frames"}:
            arrays = [to_numpy(frame.get(name, ())) for frame in nonempty_frames]
            if list(map(len, arrays)) != list(filter(None, counts)) or len({p.shape[1:] for p in arrays}) > 1:
                raise wm.UserError(f"{source} must return one `{name}` row of the same width for every object.")
            columns[name] = np.concatenate(arrays)
        return cls.from_columns(columns, source)


def _build_detections(columns: Mapping[str, Any]) -> Detections:
    frames = np.asarray(columns["frames"], np.float64)
    if frames.ndim != 1 or not ((frames >= 0) & (frames < 2**53) & (frames == frames.round())).all():
        raise ValueError("`frames` must be non-negative integers, one for each object.")
    row_count = len(frames)
    if np.unique(frames, return_counts=True)[1].max(initial=0) > MAX_OBJECTS_PER_FRAME:
        raise ValueError(
            f"a frame has more than {MAX_OBJECTS_PER_FRAME:,} objects, which is the limit. Filter them by score."
        )

    def read_column(name: str, *row_shape: int, dtype: type = np.float64) -> Array:
        if name not in columns or not row_count:
            return np.ones((row_count, 0) if row_shape else row_count, dtype)
        values: Array = np.asarray(columns[name], dtype)
        if values.shape != (row_count, *row_shape):
            hint = f" 3D boxes are `cuboids`: {_CUBOID_LAYOUT}." if 7 in (*values.shape[1:], *row_shape) else ""
            raise ValueError(f"`{name}` has the shape {values.shape}, not {(row_count, *row_shape)}.{hint}")
        reject_rows(~np.isfinite(values.reshape(row_count, -1)), f"NaN or infinity in `{name}`. Remove those objects.")
        return values

    def reject_rows(is_invalid: Array, problem: str) -> None:
        if is_invalid.any():
            raise ValueError(f"frame {frames[is_invalid.any(1).argmax()]:.0f} has {problem}")

    boxes, cuboids = read_column("boxes", 4), read_column("cuboids", 7)
    reject_rows(boxes[:, 2:] < boxes[:, :2], "a box that ends before it starts. Expected left, top, right and bottom.")
    reject_rows(cuboids[:, 3:6] <= 0, f"a 3D box without volume. Expected {_CUBOID_LAYOUT}.")
    reject_rows(np.abs(cuboids[:, 6:]) > _MAX_YAW, "a yaw beyond two turns. Convert degrees to radians.")
    labels = np.asarray(columns.get("labels", ["object"] * row_count)).astype(str)
    if labels.shape != (row_count,):
        raise ValueError(f"`labels` has the shape {labels.shape}, not {(row_count,)}.")
    return Detections(
        frames=frames.astype(np.int64),
        labels=np.strings.lower(labels),
        scores=read_column("scores"),
        boxes=boxes,
        cuboids=cuboids,
        appearance=read_column("appearance", *np.shape(columns.get("appearance", ()))[-1:]),
        box_masks=read_column("box_masks", MASK_SIZE, MASK_SIZE, dtype=bool),
    )[np.argsort(frames, kind="stable")]


def colour_signatures(frame: Array, boxes: Array, box_masks: Array | None = None) -> Array:
    """Compute an `appearance` for each box: the square root of its colour histogram.

    Args:
        frame: A uint8 RGB frame (3, H, W).
        boxes: Left, top, right and bottom (N, 4) in pixels.
        box_masks: Booleans (N, 32, 32) that select the pixels of each box. Defaults to its central part.

    Returns:
        Unit vectors (N, 64), float32, or zeros for an empty mask.
    """
    if box_masks is None:
        offsets, weights = np.linspace(0.15, 0.85, 12), np.ones((1, 12, 12))  # a box's border is mostly background
    else:
        offsets, weights = (np.arange(0, MASK_SIZE, 2) + 0.5) / MASK_SIZE, box_masks[:, ::2, ::2]
    pixels = frame[:, *compute_pixel_indices(boxes, offsets, frame.shape[1:])]
    # Soft binning between the two nearest of four levels makes the histogram continuous in the lighting.
    red, green, blue = np.maximum(1 - np.abs(pixels[..., None] / 85 - np.arange(4)), 0)
    histograms = np.einsum("nyxr,nyxg,nyxb->nrgb", red * weights[..., None], green, blue).reshape(len(boxes), 64)
    return np.asarray(np.sqrt(histograms / weights.sum((1, 2)).clip(1)[:, None]), np.float32)
