"""Label or depth maps that were saved as forecasts, and are scored with no encoder or head."""

import functools
import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast, override

import attrs
import numpy as np
import torch
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import Clip
from wmeval_plugins.forecasting.frame_geometry import has_aspect_ratio
from wmeval_plugins.forecasting.saved_predictions import (
    ForecastRequest,
    SavedForecasts,
    run_checks,
    select_evenly,
)
from wmeval_plugins.forecasting.stream import make_thumbnail
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.geometry import Fit, Size
from wmeval_sdk.media import Frame, prefetch, read_mask, visible_files
from wmeval_sdk.storage import digest

if TYPE_CHECKING:
    from wmeval_plugins.forecasting.dense import DenseForecastingTask

_ARRAY_SUFFIXES = frozenset({".npy", ".npz", ".pt"})
_SUFFIXES = _ARRAY_SUFFIXES | {".png", ".tif", ".tiff", ".bmp"}
_MAX_UNPACKED_BYTES = 2 << 30
_READ_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    MemoryError,
    pickle.PickleError,
    zipfile.BadZipFile,
    zlib.error,
)


class MapCodec:
    """Converts the values that saved maps store to a task's fields."""

    def decode(self, stored: Array, forecast_id: str, source_size: Size, size: Size) -> Array:
        """Decode one map.

        Args:
            stored: (h, w) The values in the file, without any padding.
            forecast_id: The forecast's id, for error messages.
            source_size: The size of the clip's frames.
            size: The size of the scored grid.

        Returns:
            The map at `size`, in the units of the ground truth.

        Raises:
            UserError: If `stored` contains an invalid value.
        """
        raise NotImplementedError

    def check_encoding(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Raise `UserError` if pairs of stored values and ground truth contradict the default encoding."""
        raise NotImplementedError

    def build_fields(self, predicted: Array, ground_truth: Array) -> tuple[dict[str, Array], list[wm.Note]]:
        """Return the fields of a decoded map and of its ground truth, in that order, and notes on the latter."""
        raise NotImplementedError

    def colourize(self, values: Array) -> Frame:
        """Return an RGB image (H, W, 3) of one field's `values` (H, W)."""
        raise NotImplementedError

    def draw_legend(self, predicted: Array, ground_truth: Array) -> wm.Picture:
        """Return the panels that explain the colours of two (H, W) maps. By default, none."""
        return {}


def _read_array(path: Path) -> Array | None:
    """Return the only array of a file, or None if it has several, or is too large to be a forecast's maps."""
    try:
        if path.suffix.lower() == ".pt":
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
            return to_numpy(content) if isinstance(content, torch.Tensor) else None
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, "r")
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) != 1 or members[0].file_size > _MAX_UNPACKED_BYTES:
                return None
            with archive.open(members[0]) as file:
                return np.lib.format.read_array(file)
    except _READ_ERRORS as error:
        raise wm.UserError(f"{path} is not a readable array ({error}). Save it again with numpy.save.") from error


def _open_file(path: Path, accepts_rgb: bool) -> list[Callable[[], Array]] | None:
    """Return a reader for each map in an image or an array file, or None if it does not have one channel."""
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        try:
            with Image.open(path) as image:
                if len(image.getbands()) > 1 and not accepts_rgb:
                    return None
        except OSError, Image.DecompressionBombError:
            read_mask(path)  # raises the error that names the cause
        return [functools.partial(read_mask, path)]
    if (array := _read_array(path)) is None or array.dtype.kind not in "buif" or not array.size:
        return None
    shape = [length for length in array.shape if length != 1]
    if len(shape) not in (2, 3) or min(shape[-2:]) <= 4 or (array.ndim > 3 and array.shape[-3] > 1 < array.shape[-1]):
        return None
    return [functools.partial(np.array, values) for values in array.reshape(-1, *shape[-2:])]


def _list_files(path: Path) -> list[Path]:
    return visible_files(path, _SUFFIXES) if path.is_dir() else [path]


class SavedMaps(SavedForecasts):
    """Saved maps, each a directory of files or one file: the target alone, or every step.

    Args:
        directory: The export's directory, or the directory of the predictions.
        accepts_rgb: Whether an image with three equal channels is a map.
    """

    def __init__(self, directory: Path, accepts_rgb: bool = False) -> None:
        super().__init__(directory)
        self._accepts_rgb = accepts_rgb

    def has_maps(self, horizons: Collection[str]) -> bool:
        """Return whether any prediction for one of `horizons` has a single channel."""
        for directory, directory_names, file_names in self._directory.walk():
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]
            for name in (*directory_names, *file_names):
                if any(self._is_prediction(path := directory / name, horizon) for horizon in horizons):
                    with wm.ErrorCollector().catch():  # validation reports a damaged file, with the other problems
                        if any(_open_file(file, accepts_rgb=False) for file in _list_files(path)[:1]):
                            return True
        return False

    @staticmethod
    def _is_prediction(path: Path, horizon: str) -> bool:
        return path.name == horizon or (path.stem == horizon and path.suffix.lower() in _SUFFIXES)

    def find_paths(self, request: ForecastRequest) -> list[Path]:
        """Return the files and directories that contain the maps of `request`. Exactly one is valid."""
        directory = self._directory / request.sample.id
        entries = sorted(directory.iterdir()) if directory.is_dir() else []
        return [path for path in entries if self._is_prediction(path, request.horizon) and _list_files(path)]

    def read_target(self, request: ForecastRequest) -> Array:
        """Return the (h, w) stored values of the target's map, without the padding of a letterbox.

        Raises:
            UserError: If the files are not maps, or their number or aspect ratio is not the expected one.
        """
        path, *duplicates = self.find_paths(request)
        if duplicates:
            raise wm.UserError(f"{path} and {duplicates[0]} are both the prediction {request.id}. Remove one.")
        readers: list[Callable[[], Array]] = []
        for file in _list_files(path):
            if (file_readers := _open_file(file, self._accepts_rgb)) is None:
                raise wm.UserError(
                    f"{file} is not a map with one channel, (H, W) or (T, H, W). Save every prediction as maps, or as "
                    f"frames with {wm.format_setting('task.prediction_type', 'frames')}."
                )
            readers += file_readers
        index = 0 if len(readers) == 1 else self._find_target_index(request, len(readers))
        if self._may_include_context(request, len(readers)):
            raise self._build_context_error(request)
        stored, source_size = readers[index](), request.clip.size
        fit = Fit.of(source_size, self.constraints)
        if stored.shape == fit.size or (stored.shape != source_size and has_aspect_ratio(stored.shape, fit.size)):
            top, bottom, left, right = (round(pad * stored.shape[0] / fit.size[0]) for pad in fit.pad)
            return stored[top : stored.shape[0] - bottom, left : stored.shape[1] - right]
        if not has_aspect_ratio(stored.shape, source_size):
            raise wm.UserError(
                f"The map {request.id} is {stored.shape[0]}x{stored.shape[1]}, and the frames of the task are "
                f"{source_size[0]}x{source_size[1]}. Save it with their aspect ratio, after the dataset's crop."
            )
        return stored

    @override
    def validate(self, task: wm.Task, samples: Sequence[wm.Sample]) -> None:
        requests = self.list_requests(task, samples)
        self._check_listing(
            cast("DenseForecastingTask", task),
            requests,
            {request.id for request in requests if self.find_paths(request)},
        )

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        return digest([_list_files(self.find_paths(request)[0]) for request in self.list_requests(task, samples)])[:16]


@attrs.frozen(eq=False)
class MapReader:
    """Pairs saved maps with their ground truth.

    Attributes:
        task: The task that reads the ground truth.
        maps: The predictions.
        codec: The task's decoder of their values.
    """

    task: DenseForecastingTask
    maps: SavedMaps
    codec: MapCodec

    def _get_label_size(self, clip: Clip) -> Size:
        return self.task.build_geometry_policy(self.maps).compute_geometry(clip.size).label_size

    def _decode_map(self, request: ForecastRequest) -> Array:
        clip = request.clip
        return self.codec.decode(self.maps.read_target(request), request.id, clip.size, self._get_label_size(clip))

    def _read_ground_truth(self, request: ForecastRequest) -> Array:
        clip = request.clip
        return self.task.read_ground_truth(clip, request.sample.locator, clip.size, self._get_label_size(clip))

    def validate(self, samples: Sequence[wm.Sample]) -> None:
        """Decode each map of `samples` that exists, and raise one `UserError` with every problem."""
        requests = [request for request in self.maps.list_requests(self.task, samples) if self.maps.find_paths(request)]
        run_checks(self._decode_map, requests)
        self.codec.check_encoding(
            [(self.maps.read_target(request), self._read_ground_truth(request)) for request in select_evenly(requests)]
        )

    def read_batches(self, runtime: wm.Runtime, samples: Sequence[wm.Sample]) -> Iterator[wm.Batch | wm.Note]:
        """Yield a batch on the device of `runtime` for each horizon of each of `samples`."""

        def read_pair(request: ForecastRequest) -> tuple[dict[str, Array], list[wm.Note]]:
            return self.codec.build_fields(self._decode_map(request), self._read_ground_truth(request))

        requests = self.maps.list_requests(self.task, samples)
        pairs = prefetch(functools.partial(read_pair, request) for request in requests)
        for request, (fields, notes) in zip(requests, pairs, strict=True):
            if request.horizon == requests[0].horizon:
                yield from notes
            tensors = {name: torch.tensor(values[None], device=runtime.device) for name, values in fields.items()}
            draw = functools.partial(self._draw_maps, *(make_thumbnail(values).copy() for values in fields.values()))
            yield wm.Batch([request.sample], tensors, request.horizon, draw=draw)

    def _draw_maps(self, predicted: Array, ground_truth: Array, index: int) -> wm.Picture:
        maps = {"prediction": self.codec.colourize(predicted), "truth": self.codec.colourize(ground_truth)}
        return {**maps, **self.codec.draw_legend(predicted, ground_truth)}
