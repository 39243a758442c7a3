"""Comparing a view's videos with its first take, in one pass over their frames."""

import contextlib
import functools
import importlib.metadata
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping

import attrs
import cv2
import numpy as np

from wmeval_plugins.video.physics_iq.masks import (
    MaskCodec,
    MaskRecorder,
    count_active_frames,
    read_masks,
    resize_bilinear,
)
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import Frame, Video, prefetch
from wmeval_sdk.storage import get_cache_entry

DURATION = 5
"""The seconds that are scored."""
_DOWNSCALE = 4
_CACHE_VERSION = 1


@attrs.frozen(eq=False)
class Agreement:
    """How closely a video of T frames matches take 1. An IoU with an empty union is 1."""

    spatial_iou: Array
    """() The IoU of the masks' unions over time."""
    frame_ious: Array
    """(T,) The IoU of each frame's masks."""
    weighted_spatial_iou: Array
    """() The sum of minima over the sum of maxima of the masks' means over time."""
    frame_mses: Array
    """(T,) The mean squared error of each frame, with values in [0, 1]."""


@attrs.frozen(kw_only=True)
class GroundTruth:
    """The real videos of one view at the scored frame rate."""

    takes: tuple[Video, Video]
    masks: tuple[Video | None, Video | None]
    """None where the masks are to be computed."""
    conditioning: Video | None
    """The frozen baseline repeats its last frame."""
    fps: float
    codec: MaskCodec
    """For the masks that are computed."""


@attrs.frozen(eq=False)
class ViewMeasurement:
    """The agreements of `generated`, `second_take` and, if it has a source, `frozen`; and a picture's panels."""

    agreements: Mapping[str, Agreement]
    panels: Mapping[str, Frame]


def _compute_iou(intersection: Array | int, union: Array | int) -> Array:
    return np.where(union == 0, 1.0, intersection / np.maximum(union, 1))


def compute_agreement(real_masks: Array, masks: Array, frame_mses: list[float]) -> Agreement:
    """Compare two sequences of packed masks (T, N), and attach the MSE of each frame."""
    real_counts, counts = count_active_frames(real_masks), count_active_frames(masks)
    minima, maxima = np.minimum(real_counts, counts), np.maximum(real_counts, counts)
    return Agreement(
        _compute_iou(int(np.count_nonzero(minima)), int(np.count_nonzero(maxima))),
        _compute_iou(np.bitwise_count(real_masks & masks).sum(1), np.bitwise_count(real_masks | masks).sum(1)),
        _compute_iou(int(minima.sum()), int(maxima.sum())),
        np.array(frame_mses),
    )


def _open_stream(
    stack: contextlib.ExitStack, video: Video, size: Size, recorder: MaskRecorder | None = None
) -> Iterator[Frame]:
    """Return the frames of `video` at `size`, which are decoded on the thread that advances the iterator."""

    def generate_frames() -> Iterator[Frame]:
        frames: Iterator[Frame] = (decode() for decode in video.decoders(range(len(video))))
        for frame in recorder.record_frames(frames) if recorder else frames:
            yield resize_bilinear(frame, size)

    return stack.enter_context(contextlib.closing(generate_frames()))  # type: ignore[type-var]


def _run_concurrently[T](jobs: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """Run `jobs` on the decoding threads. All finish before an error is raised, so their files can be closed."""

    def capture_error(job: Callable[[], T]) -> T | Exception:
        try:
            return job()
        except Exception as error:
            return error

    outcomes = list(prefetch(functools.partial(capture_error, job) for job in jobs.values()))
    results = {}
    for name, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        results[name] = outcome
    return results


def _draw_motion(frame: Frame, masks: Array) -> Frame:
    """Return a thumbnail of `frame`, tinted where any of the packed `masks` is set."""
    height, width = frame.shape[:2]
    has_motion = np.unpackbits(np.bitwise_or.reduce(masks), count=height * width).reshape(height, width, 1)
    tinted = np.where(has_motion, frame // 2 + np.array([127, 0, 64], np.uint8), frame)
    return cv2.resize(tinted, (320, max(320 * height // width, 1)), interpolation=cv2.INTER_AREA)


def _pack_reference(real_masks: Array, size: Size, agreements: Mapping[str, Agreement]) -> dict[str, Array]:
    arrays = {f"{name}/{key}": value for name, item in agreements.items() for key, value in attrs.asdict(item).items()}
    return arrays | {"size": np.array(size), "masks": np.frombuffer(zlib.compress(real_masks.tobytes(), 1), np.uint8)}


def _unpack_reference(arrays: Mapping[str, Array], frame_count: int) -> tuple[Array, dict[str, Agreement]]:
    names = sorted({key.partition("/")[0] for key in arrays if "/" in key})
    agreements = {name: Agreement(*(arrays[f"{name}/{key}"] for key in attrs.fields_dict(Agreement))) for name in names}
    return np.frombuffer(zlib.decompress(arrays["masks"].tobytes()), np.uint8).reshape(frame_count, -1), agreements


def measure_view(ground_truth: GroundTruth, generated: Video, codec: MaskCodec) -> ViewMeasurement:
    """Compare the generated video, take 2 and a frozen frame with take 1.

    Memory holds a few frames of each video, and one bit for each pixel of the downscaled masks. What depends only on
    `ground_truth` is cached on disk, so later runs decode only take 1 and `generated`.

    Args:
        ground_truth: The real videos.
        generated: The prediction, of any size, with as many frames as a take.
        codec: For the masks of `generated`.
    """
    first_take, frame_count = ground_truth.takes[0], len(generated)
    entry = get_cache_entry(
        "physics-iq", (_CACHE_VERSION, cv2.__version__, importlib.metadata.version("av"), ground_truth)
    )
    cached = entry.read()
    height, width = cached["size"].tolist() if cached else (side // _DOWNSCALE for side in first_take.size)
    size = height, width
    with contextlib.ExitStack() as stack:
        recorder = MaskRecorder(stack, codec, ground_truth.fps, size)
        streams = {"generated": _open_stream(stack, generated, size, recorder)}
        mask_readers: dict[str, Callable[[], Array]] = {"generated": recorder.read_masks}
        if cached:
            streams["first_take"] = _open_stream(stack, first_take, size)
        else:
            for name, take, mask_video in zip(
                ("first_take", "second_take"), ground_truth.takes, ground_truth.masks, strict=True
            ):
                if mask_video is None:
                    recorder = MaskRecorder(stack, ground_truth.codec, ground_truth.fps, size)
                    streams[name], mask_readers[name] = _open_stream(stack, take, size, recorder), recorder.read_masks
                else:
                    streams[name] = _open_stream(stack, take, size)
                    mask_readers[name] = functools.partial(read_masks, mask_video, size)
            if (conditioning := ground_truth.conditioning) is not None:
                last_frame = conditioning.read_frame(len(conditioning) - 1)
                streams["frozen"] = itertools.repeat(resize_bilinear(last_frame, size))
        mses: dict[str, list[float]] = {name: [] for name in streams if name != "first_take"}
        for _ in range(frame_count):
            frames = _run_concurrently({name: stream.__next__ for name, stream in streams.items()})
            for name, values in mses.items():
                values.append(
                    cv2.norm(frames[name], frames["first_take"], cv2.NORM_L2SQR) / (255**2 * 3 * height * width)
                )
        masks = _run_concurrently(mask_readers)
    if cached:
        real_masks, agreements = _unpack_reference(cached, frame_count)
    else:
        real_masks, masks["frozen"] = masks["first_take"], np.zeros_like(masks["first_take"])
        agreements = {
            name: compute_agreement(real_masks, masks[name], mses[name]) for name in mses.keys() - {"generated"}
        }
        entry.write(_pack_reference(real_masks, size, agreements))
    agreements["generated"] = compute_agreement(real_masks, masks["generated"], mses["generated"])
    panels = {
        "real, with all motion tinted": _draw_motion(frames["first_take"], real_masks),
        "generated": _draw_motion(frames["generated"], masks["generated"]),
    }
    return ViewMeasurement(agreements, panels)
