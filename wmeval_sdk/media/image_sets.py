"""Distinguishing a directory of unrelated images from the frames of videos."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from wmeval_sdk.arrays import Array
from wmeval_sdk.media.frame_names import group_frames
from wmeval_sdk.media.images import IMAGE_SUFFIXES, list_visible_entries, read_image
from wmeval_sdk.media.prefetching import prefetch

_PROBE_COUNT = 16
_THUMBNAIL_SIZE = (16, 16)
_MIN_DISTANCE_RATIO = 0.8
"""Neighbours in an image set are at least this fraction as far apart as distant images. In a video they are nearer."""
_MIN_CONTRAST_RATIO = 0.5
"""They also differ by this fraction of an image's standard deviation, which a static video's noise does not."""


def _read_thumbnail(path: Path) -> Array:
    return np.asarray(Image.fromarray(read_image(path)).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX), np.float32)


def _are_unrelated(neighbours: Sequence[tuple[Path, Path]]) -> bool:
    probes = [neighbours[index] for index in np.unique(np.linspace(0, len(neighbours) - 1, _PROBE_COUNT).astype(int))]
    thumbnails = list(prefetch(functools.partial(_read_thumbnail, path) for pair in probes for path in pair))
    firsts, seconds = thumbnails[::2], thumbnails[1::2]
    near_distance = np.median([np.std(first - second) for first, second in zip(firsts, seconds, strict=True)])
    far_pairs = [(first, second) for index, first in enumerate(firsts) for second in seconds[index + 1 :]]
    far_distance = np.median([np.std(first - second) for first, second in far_pairs]) if far_pairs else 0
    contrast = np.median([np.std(thumbnail - thumbnail.mean((0, 1))) for thumbnail in thumbnails])
    return bool(near_distance > max(_MIN_DISTANCE_RATIO * far_distance, _MIN_CONTRAST_RATIO * contrast, 1))


def list_flat_images(root: object) -> list[Path]:
    """List the images of a directory that has no subdirectories.

    Args:
        root: Any source that `list_videos` accepts.

    Returns:
        The image files in natural order, or an empty list if `root` is not such a directory.
    """
    if not isinstance(root, str | Path) or not (directory := Path(root).expanduser()).is_dir():
        return []
    entries = list_visible_entries(directory)
    paths = [] if any(entry.is_dir() for entry in entries) else [directory / entry.name for entry in entries]
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def is_image_set(root: object) -> bool:
    """Return whether a source is a flat directory of unrelated images, and not the frames of videos.

    The decision compares thumbnails of up to 16 pairs of consecutive files.

    Args:
        root: Any source that `list_videos` accepts.
    """
    paths = list_flat_images(root)
    if len(paths) < 3:
        return False
    groups = group_frames(paths)
    # A short numbered sequence gives too little evidence.
    if len(paths) <= _PROBE_COUNT and any(group.numbers and not group.find_gaps() for group in groups):
        return False
    return _are_unrelated([pair for group in groups for pair in itertools.pairwise(group.paths)])
