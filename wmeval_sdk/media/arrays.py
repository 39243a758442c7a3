"""Videos stored as arrays: in memory, in a file, or as the items of a map-style dataset."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from PIL import Image

from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.media.array_files import ArrayFile, is_frame_shape, read_shapes
from wmeval_sdk.media.images import Frame
from wmeval_sdk.media.layout import ArrayLayout, get_axis_sizes
from wmeval_sdk.media.limits import check_length, check_size
from wmeval_sdk.media.videos import Video
from wmeval_sdk.storage.lazy import Deferred

_VECTOR_MEMBER = re.compile(r"(action|(observation\.)?state)s?(\.npy)?", re.IGNORECASE)
_dataset_lock = threading.Lock()
"""A torch dataset expects worker processes, so its readers (h5py, decord) need not be thread-safe."""


def _to_frame(image: Array, black: float, white: float) -> Frame:
    colours = image[..., :3] if image.shape[-1] > 1 else np.repeat(image, 3, axis=-1)
    if colours.dtype != np.uint8 or white != 255:
        colours = ((colours.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255)
    return np.array(colours, np.uint8, order="C")


def _read_source(source: Array | ArrayFile | Deferred[Array]) -> Array:
    if isinstance(source, ArrayFile):
        return source.read()
    return source.load() if isinstance(source, Deferred) else source


@attrs.frozen(eq=False)
class _ArraySliceVideo(Video):
    """One video of an array, with its axes and value range resolved."""

    source: Array | ArrayFile | Deferred[Array]
    index: int | None
    """Its index on the axis N of `source`, if there is one."""
    axes: str
    bounds: tuple[float, float]
    """The values of black and white."""
    length: int
    _size: tuple[int, int]

    cacheable = True

    @override
    def __len__(self) -> int:
        return self.length

    @property
    @override
    def size(self) -> tuple[int, int]:
        return self._size

    @override
    def decoders(self, indices: Sequence[int]) -> Iterator[Callable[[], Frame]]:
        array, axes = _read_source(self.source), self.axes.replace("N", "")
        if self.index is not None:
            array = np.moveaxis(array, self.axes.index("N"), 0)[self.index]
        if "C" not in axes:
            array, axes = array[..., None], f"{axes}C"
        frames = array.transpose([axes.index(axis) for axis in "THWC"])
        return (functools.partial(_to_frame, frames[index], *self.bounds) for index in indices)


def _validate_shape(shape: tuple[int, ...], layout: ArrayLayout, label: object) -> str:
    """Return the axes of `shape`, after checking it against the limits."""
    if 0 in shape:
        raise UserError(f"{label} is empty, with the shape {shape}. Remove it.")
    axes = layout.resolve_axes(shape, label)
    sizes = get_axis_sizes(axes, shape)
    check_size(sizes["H"], sizes["W"], label)
    check_length(sizes["T"], label)
    return axes


def split_videos(source: Array | ArrayFile | Deferred[Array], layout: ArrayLayout, label: object) -> dict[str, Video]:
    """Return the videos of an array by their index on the axis N. Without that axis, the one name is empty."""
    array = _read_source(source)
    axes = _validate_shape(array.shape, layout, label)
    sizes = get_axis_sizes(axes, array.shape)
    is_chunked = isinstance(source, ArrayFile) and axes[0] == "N"
    # Reopened for each video, because the pages that a mapping has touched stay in resident memory.
    chunks = (_read_source(source)[index] for index in range(len(array))) if is_chunked else [array]
    bounds = layout.resolve_bounds(array.dtype, chunks, label)
    build_video = functools.partial(_ArraySliceVideo, bounds=bounds, length=sizes["T"], size=(sizes["H"], sizes["W"]))
    if "N" not in axes:
        return {"": build_video(source, None, axes)}
    if isinstance(source, np.ndarray):  # each video's digest then covers only its frames
        views = np.moveaxis(source, axes.index("N"), 0)
        return {str(index): build_video(view, None, axes.replace("N", "")) for index, view in enumerate(views)}
    return {str(index): build_video(source, index, axes) for index in range(sizes["N"])}


def _select_frame_arrays[K](shapes: Mapping[K, tuple[int, ...]]) -> list[K]:
    """Return the keys of the shapes that have two image axes. Rates, actions and poses are often saved beside them."""
    return [key for key, shape in shapes.items() if len(shape) > 2 and shape[-2] > 4]


def find_frame_arrays(path: Path, layout: ArrayLayout) -> dict[str, ArrayFile]:
    """Return the frame arrays of an npy, npz or torch file, by a name that is empty if there is only one."""
    shapes = read_shapes(path)
    is_bare = not any(file.member for file in shapes)
    files = [file for file in shapes if len(shapes[file]) > 2] if is_bare else _select_frame_arrays(shapes)
    if any(len(shapes[file]) == 5 for file in files):  # the (N, T, A) vectors of N videos resemble a grey video
        files = [file for file in files if len(shapes[file]) > 3 or not _VECTOR_MEMBER.fullmatch(file.member or "")]
    if not files and layout.axes:  # channels or frames may precede a short last axis
        files = [file for file in shapes if len(shapes[file]) == len(layout.axes)]
    names = {file: (file.member or "").removesuffix(".npy") for file in files}
    grey_names = [
        names[file]
        for file in files
        if get_axis_sizes(_validate_shape(shapes[file], layout, file), shapes[file])["C"] == 1
    ]
    if 0 < len(grey_names) < len(files):
        raise UserError(
            f"{path} contains arrays of one channel ({first_few(grey_names)}) beside colour frames, so it is unclear "
            "whether those are videos too, or masks or depth. Save each video in a separate file."
        )
    return {names[file] if len(files) > 1 else "": file for file in files}


def stack_frames(items: Sequence[Any]) -> Array | None:
    """Stack a list of PIL images (as diffusers returns) or RGB arrays into a video. Return None for any other list."""
    if items and all(isinstance(item, Image.Image) for item in items) and len({item.size for item in items}) == 1:
        return np.stack([np.asarray(item.convert("RGB")) for item in items])
    shapes = {tuple(getattr(item, "shape", ())) for item in items}
    return np.stack([to_numpy(item) for item in items]) if len(shapes) == 1 and is_frame_shape(*shapes) else None


def read_item(dataset: Any, index: int) -> Any:
    """Return `dataset[index]`, on one thread at a time."""
    with _dataset_lock:
        return dataset[index]


def read_dataset_item(dataset: Any, index: int) -> Array:
    """Return the one video in `dataset[index]`."""
    return extract_frames(read_item(dataset, index), f"item {index} of {type(dataset).__name__}")


def extract_frames(item: Any, label: str) -> Array:
    """Return the one video in a dataset's item, which may be a tuple or a dict with labels beside it."""
    if isinstance(item, list) and (frames := stack_frames(item)) is not None:
        return frames
    if not isinstance(item, Mapping | list | tuple):
        return to_numpy(item)
    members = dict(item) if isinstance(item, Mapping) else dict(enumerate(item))
    keys = _select_frame_arrays({key: tuple(getattr(value, "shape", ())) for key, value in members.items()})
    if len(keys) != 1:
        raise UserError(
            f"{label[0].upper()}{label[1:]} contains {len(keys)} arrays of frames ({first_few(keys)}), and "
            "exactly one is required. Make __getitem__ return the entire video as one array."
        )
    return to_numpy(members[keys[0]])
