"""Validation of frame content: videos that were scaled twice, and generated frames that copy the real ones."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.layout_checks import Pair, describe_pairs
from wmeval_plugins.video.streaming import PAIR, Side
from wmeval_plugins.video.video_slices import VideoSlice
from wmeval_sdk.geometry import resize
from wmeval_sdk.media import Frame, Video, prefetch

_MAX_BLACK_LEVEL = 1
"""The level of white after a second division by 255."""
_MIN_VISIBLE_LEVEL = 16
_MAX_COPY_MSE = 2.0
_MAX_LOSSY_COPY_MSE = 65.0
"""30 dB, which a video codec or JPEG achieves at default settings."""
_MIN_MSE_JUMP = 5
"""The MSE of the first predicted frame over that of an inexact copy."""
_PROBED_PAIR_COUNT = 16
_MAX_CONTEXT_FRAMES = 64
"""The number of frames that are searched for the end of inexact copies."""


def _compute_mse(real: Frame, generated: Frame) -> float:
    return float(np.square(resize(real, generated.shape[:2]).astype(np.float32) - generated).mean())


def _iterate_mse(pair: Pair, frame_count: int) -> Iterator[float]:
    """Yield the MSE of the first `frame_count` frames, decoded on the calling thread."""
    jobs = zip(pair.real.decoders(range(frame_count)), pair.generated.decoders(range(frame_count)), strict=True)
    return (_compute_mse(decode_real(), decode_generated()) for decode_real, decode_generated in jobs)


def _is_predictable(pair: Pair, max_mse: float) -> bool:
    """Return whether the first scored real frame repeats the last context frame, so that a model can match it."""
    if not pair.real.start:
        return False
    last_context = attrs.evolve(pair.real, start=pair.real.start - 1).read_frame(0)
    return _compute_mse(last_context, pair.real.read_frame(0)) <= max_mse


def _count_exact_copies(pair: Pair) -> int:
    """Count the leading frames of a pair whose first frames are equal. An identical pair counts as 0."""
    length = min(len(pair.real), len(pair.generated))
    probes = [(pair.real.read_frame(index), pair.generated.read_frame(index)) for index in (length // 2, length - 1)]
    # Two encodings of one video may share their key frame, and differ by compression after it.
    max_mse = _MAX_LOSSY_COPY_MSE if pair.real.is_lossy and pair.generated.is_lossy else 0
    if all(_compute_mse(*frames) <= max_mse for frames in probes) or _is_predictable(pair, 0):
        return 0
    return next(index for index, mse in enumerate(_iterate_mse(pair, length)) if mse)


def _count_inexact_copies(pair: Pair) -> int:
    """Count the leading frames, at most half of all, that are near the real ones while the next is not."""
    is_lossy = pair.generated.is_lossy or pair.generated.video.size != pair.real.video.size
    max_mse = _MAX_LOSSY_COPY_MSE if is_lossy else _MAX_COPY_MSE
    length, copy_mse = min(len(pair.real), len(pair.generated)), 0.0
    with contextlib.suppress(wm.UserError):  # a damaged frame is reported where it is scored
        if _compute_mse(pair.real.read_frame(0), pair.generated.read_frame(0)) > max_mse:
            return 0
        for index, mse in enumerate(_iterate_mse(pair, min(length // 2, _MAX_CONTEXT_FRAMES) + 1)):
            if mse > max_mse:
                is_jump = mse > _MIN_MSE_JUMP * copy_mse and not _is_predictable(pair, max_mse)
                return index if is_jump else 0
            copy_mse = max(copy_mse, mse)
    return 0


def _find_peak(video: Video, first_frame: Frame) -> int:
    """Return the highest level of the first frame or, if that is black, of the middle and the last too."""
    if (peak := int(first_frame.max())) > _MAX_BLACK_LEVEL:
        return peak
    return max(peak, *(int(decode().max()) for decode in video.decoders([len(video) // 2, len(video) - 1])))


@attrs.frozen
class _ProbeResult:
    peaks: Mapping[Side, int] = attrs.field(factory=dict)
    copy_count: int = 0


def _probe_sample(name: str, videos: Mapping[Side, VideoSlice], *, is_context_confirmed: bool) -> _ProbeResult:
    try:
        frames = {side: video.read_frame(0) for side, video in videos.items()}
        peaks = {side: _find_peak(videos[side], frame) for side, frame in frames.items()}
        if is_context_confirmed or len(frames) < 2 or not np.array_equal(frames["generated"], frames["reference"]):
            return _ProbeResult(peaks)
        return _ProbeResult(peaks, _count_exact_copies(Pair(name, videos["reference"], videos["generated"])))
    except wm.UserError:  # a damaged frame is reported where it is scored
        return _ProbeResult()


def _find_scale_errors(probes: Mapping[str, _ProbeResult]) -> Iterator[str]:
    peaks = {side: {name: p.peaks[side] for name, p in probes.items() if side in p.peaks} for side in PAIR}
    for side, other_side, option_prefix in zip(PAIR, PAIR[::-1], ("task", "dataset"), strict=True):
        levels, other_levels = peaks[side], peaks[other_side]
        names = [name for name, peak in levels.items() if peak <= _MAX_BLACK_LEVEL]
        if len(names) < len(levels):  # one all-zero video may be a model failure; levels of 0 and 1 are not
            names = [name for name in names if levels[name] and other_levels.get(name, 0) > _MIN_VISIBLE_LEVEL]
            names = names if side == "generated" else []
        if names and max(other_levels.values(), default=0) > _MIN_VISIBLE_LEVEL:
            yield (
                f"The {side} videos {wm.first_few(names, 3)} are black (at most {_MAX_BLACK_LEVEL} of 255) and the "
                f"{other_side} ones are not, so they were probably scaled twice. Save them again as uint8 in 0..255 "
                f"or as floats in 0..1. If they span 0..1 already, use "
                f"{wm.format_setting(f'{option_prefix}.value_range', '0..1')}."
            )


def _describe_copies(pairs: list[Pair], copy_count: int, context_count: int) -> str:
    return (
        f"The generated video {describe_pairs(pairs)} begins with {copy_count} more frame{'s' * (copy_count > 1)} "
        "copied from the real one than the declared context, which would inflate its scores. Drop them with "
        f"{wm.format_setting('task.context_frames', context_count + copy_count)}. If the model predicted them, confirm "
        f"it with {wm.format_setting('task.generated_context_frames', context_count)}."
    )


def find_content_errors(
    videos: Mapping[str, Mapping[Side, VideoSlice]], context_count: int, *, is_context_confirmed: bool
) -> Iterator[str]:
    """Yield an error for videos that are black, and one for generated videos that begin with real frames.

    Args:
        videos: The non-empty videos of each sample.
        context_count: The number of leading frames that were dropped.
        is_context_confirmed: Whether the user stated how many context frames the generated files contain.
    """
    # Every pair of videos is probed. Of the other samples, a few show whether an entire side is black.
    names = [name for name, sides in videos.items() if len(sides) == 2 and len(sides["generated"]) > 1]
    for side in PAIR:
        names += [name for name, sides in videos.items() if side in sides][:_PROBED_PAIR_COUNT]
    names = list(dict.fromkeys(names))
    probe = functools.partial(_probe_sample, is_context_confirmed=is_context_confirmed)
    probes = dict(zip(names, prefetch(functools.partial(probe, name, videos[name]) for name in names), strict=True))
    yield from _find_scale_errors(probes)
    if is_context_confirmed:
        return
    pairs = [Pair(name, sides["reference"], sides["generated"]) for name in names if len(sides := videos[name]) == 2]
    counts = [probes[pair.name].copy_count for pair in pairs]
    if not any(counts):
        # A codec or an autoencoder blurs a copy. An accurate prediction is similar, so most pairs must agree.
        pairs = pairs[:: -(-len(pairs) // _PROBED_PAIR_COUNT) or 1]
        counts = list(prefetch(functools.partial(_count_inexact_copies, pair) for pair in pairs))
        counts = counts if 2 * np.count_nonzero(counts) > len(counts) else []
    if affected := [pair for pair, count in zip(pairs, counts, strict=False) if count]:
        yield _describe_copies(affected, statistics.mode(filter(None, counts)), context_count)
