"""Validation of pairs whose lengths, frame rates or frame sizes make their alignment ambiguous."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.pairing import have_equal_rates
from wmeval_plugins.video.video_slices import VideoSlice, get_readable_videos
from wmeval_sdk.geometry import Size

_ASPECT_TOLERANCE = 0.02
_MAX_BORDER = 5
"""In pixels. torchvision's `make_grid` adds 2."""


@attrs.frozen
class Pair:
    """A real and a generated video of one name, after alignment."""

    name: str
    real: VideoSlice
    generated: VideoSlice


def list_pairs(samples: Sequence[wm.Sample]) -> list[Pair]:
    """Return the samples that have two readable videos."""
    videos = {sample.id: get_readable_videos(sample) for sample in samples}
    return [Pair(name, sides["reference"], sides["generated"]) for name, sides in videos.items() if len(sides) == 2]


def describe_pairs(pairs: list[Pair]) -> str:
    """Name the first of `pairs`, and count the others."""
    others = f" (and {len(pairs) - 1} more: {wm.first_few((pair.name for pair in pairs[1:]), 3)})" * (len(pairs) > 1)
    return f"'{pairs[0].name}'{others}"


def _format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _format_context(real_count: int, generated_count: int) -> str:
    settings: Mapping[str, int] = {"task.context_frames": real_count, "task.generated_context_frames": generated_count}
    return " with ".join(wm.format_setting(name, value) for name, value in settings.items())


def _format_fps(fps: float | str) -> str:
    return wm.format_setting("task.generated_fps", fps)


def _filter_pairs(pairs: list[Pair], predicate: Callable[[VideoSlice, VideoSlice], object]) -> list[Pair]:
    return [pair for pair in pairs if predicate(pair.real, pair.generated)]


def _is_context_missing(real: VideoSlice, generated: VideoSlice) -> bool:
    return real.start > 0 and len(real.video) - len(generated.video) == real.start


def _suggest_crop(real: VideoSlice, generated: VideoSlice) -> tuple[int, int, int, int] | None:
    """Return the last panel of a generated frame that tiles the real size, or the inside of a thin even border."""
    if generated.crop or generated.stretch != real.stretch:
        return None
    (height, width), (outer_height, outer_width) = real.video.size, generated.video.size
    extra_height, extra_width = outer_height - height, outer_width - width
    if extra_height == extra_width and extra_height in range(2, 2 * _MAX_BORDER + 1, 2):
        return extra_height // 2, extra_width // 2, height, width
    is_row, is_column = extra_width > extra_height == 0, extra_height > extra_width == 0
    is_tiled = (is_row or is_column) and outer_height % height == outer_width % width == 0
    return (extra_height, extra_width, height, width) if is_tiled else None


def find_layout_errors(pairs: list[Pair], *, is_context_confirmed: bool) -> Iterator[str]:
    """Yield the errors that make any metric wrong: a missing context, and composite or bordered frames."""
    if not is_context_confirmed and (affected := _filter_pairs(pairs, _is_context_missing)):
        context_count = affected[0].real.start
        yield (
            f"The generated video {describe_pairs(affected)} is shorter than the real one by exactly the "
            f"{context_count} context frames. If it contains only the future, use "
            f"{wm.format_setting('task.generated_context_frames', 0)}; if it begins with the context, use "
            f"{wm.format_setting('task.generated_context_frames', context_count)}."
        )
    if affected := _filter_pairs(pairs, lambda real, generated: len(real) and _suggest_crop(real, generated)):
        real, generated = affected[0].real, affected[0].generated
        crop = _suggest_crop(real, generated)
        yield (
            f"The generated video {describe_pairs(affected)} is {_format_size(generated.video.size)} and the real one "
            f"{_format_size(real.video.size)}, which suggests panels side by side or a border. Select the prediction "
            f"as TOP,LEFT,HEIGHT,WIDTH, such as {wm.format_setting('task.generated_crop', crop)}"
            f". To score the full frame, use {wm.format_setting('task.generated_crop', (0, 0, *generated.video.size))} "
            f"with {wm.format_setting('task.size', real.size)}."
        )


def _has_other_aspect(real: VideoSlice, generated: VideoSlice) -> bool:
    if not len(real) or not len(generated) or _suggest_crop(real, generated):
        return False
    (height, width), (generated_height, generated_width) = real.size, generated.size
    return not math.isclose(height * generated_width, width * generated_height, rel_tol=_ASPECT_TOLERANCE)


def _describe_unequal_lengths(affected: list[Pair]) -> str:
    real, generated = affected[0].real, affected[0].generated
    length_difference = len(real.video) - len(generated.video)
    context_counts = (length_difference, 0) if length_difference > 0 else (real.start, real.start - length_difference)
    remedy = f"If the longer one begins with more context, use {_format_context(*context_counts)}."
    if min_length := min(len(side) for pair in affected for side in (pair.real, pair.generated)):
        remedy += f" If both begin at the same time, use {wm.format_setting('task.frames', min_length)}."
    if real.fps:
        remedy += f" If the generated frame rate is unstated or wrong, use {_format_fps('FPS')}."
    return (
        f"The generated video {describe_pairs(affected)} has {len(generated)} frames to score and the real one "
        f"{len(real)}. {remedy}"
    )


def find_pairing_errors(pairs: list[Pair], *, is_context_confirmed: bool) -> Iterator[str]:
    """Yield the errors that make a frame-by-frame comparison wrong."""
    if not is_context_confirmed:  # `find_layout_errors` explains these
        pairs = _filter_pairs(pairs, lambda real, generated: not _is_context_missing(real, generated))
    if affected := _filter_pairs(pairs, lambda real, generated: len(real) != len(generated)):
        yield _describe_unequal_lengths(affected)
    if affected := _filter_pairs(pairs, _is_rate_ambiguous):
        real_fps, generated_fps = (round(side.fps or 0, 2) for side in (affected[0].real, affected[0].generated))
        yield (
            f"The generated video {describe_pairs(affected)} states {generated_fps:g} fps and the real one {real_fps:g}"
            f", yet they have equally many frames. If they match frame by frame, use "
            f"{_format_fps(real_fps)}. If the stated rate is right, use "
            f"{_format_fps(generated_fps)} with {wm.format_setting('task.frames', 'COUNT')}."
        )
    if affected := _filter_pairs(pairs, _has_other_aspect):
        real, generated = affected[0].real, affected[0].generated
        yield (
            f"The generated video {describe_pairs(affected)} is {_format_size(generated.size)} and the real one "
            f"{_format_size(real.size)}: their aspect ratios differ. Cut a border or another panel with "
            f"{wm.format_setting('task.generated_crop', 'TOP,LEFT,HEIGHT,WIDTH')}. If the model stretches its input, "
            f"use {wm.format_setting('task.size', generated.size)}. If it crops its input, crop the real videos too."
        )


def _is_rate_ambiguous(real: VideoSlice, generated: VideoSlice) -> bool:
    return len(real) == len(generated) and not have_equal_rates(real.video, generated.video)
