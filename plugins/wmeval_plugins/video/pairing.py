"""Aligning a generated video with the real one of its name, in time and in size."""

import attrs

from wmeval_plugins.video.video_slices import VideoSlice
from wmeval_sdk import media
from wmeval_sdk.media import Video


def have_equal_rates(real: Video, generated: Video) -> bool:
    """Return whether the two frame rates agree. A video that states none agrees with any."""
    if real.fps is None or generated.fps is None:
        return True
    return media.has_frame_rate(generated, real.fps) or media.has_frame_rate(real, generated.fps)


def _resample_to_slower(faster: VideoSlice, slower: VideoSlice) -> VideoSlice:
    """Return `faster` at the frame rate of `slower`."""
    assert faster.fps is not None and slower.fps is not None
    # A GIF states 8 fps as 8.33, so prefer an integer stride where the format cannot represent the difference.
    fps = faster.fps / round(faster.fps / slower.fps)
    fps = fps if media.has_frame_rate(slower.video, fps) else slower.fps
    if faster.start == slower.start:  # both files begin at one time, so the context counts at the common rate
        return attrs.evolve(faster, video=media.resample_video(faster.video, fps))
    return attrs.evolve(faster, video=media.resample_video(faster.video, fps, faster.start), start=0)


def _align_times(real: VideoSlice, generated: VideoSlice, *, is_rate_confirmed: bool) -> tuple[VideoSlice, VideoSlice]:
    expanded = media.expand_still_gif(generated.video, real.fps, generated.start + len(real))
    generated = attrs.evolve(generated, video=expanded)
    has_equal_counts = len(real.video) - real.start == len(generated.video) - generated.start
    # Equal counts suggest frame-by-frame output with a writer's default rate. Validation rejects that ambiguity.
    is_frame_by_frame = has_equal_counts and (not is_rate_confirmed or have_equal_rates(real.video, generated.video))
    if real.fps is None or generated.fps is None or is_frame_by_frame:
        return real, generated
    real, generated = (attrs.evolve(side, video=media.to_constant_rate(side.video)) for side in (real, generated))
    if have_equal_rates(real.video, generated.video):
        return real, generated
    if (real.fps or 0) > (generated.fps or 0):
        real = _resample_to_slower(real, generated)
    else:
        generated = _resample_to_slower(generated, real)
    if abs(len(real) - len(generated)) == 1:  # one duration, rounded in two ways
        frame_count = min(len(real), len(generated))
        real, generated = attrs.evolve(real, count=frame_count), attrs.evolve(generated, count=frame_count)
    return real, generated


def align_pair(real: VideoSlice, generated: VideoSlice, *, is_rate_confirmed: bool) -> tuple[VideoSlice, VideoSlice]:
    """Bring a pair to the lower of its frame rates, and undo a rounding of the generated size to a macroblock.

    Args:
        real: The real video without its context.
        generated: The generated video without its context.
        is_rate_confirmed: Whether the user stated the generated frame rate.

    Returns:
        The real and the generated video. Lengths and aspect ratios that still differ are left to validation.
    """
    real, generated = _align_times(real, generated, is_rate_confirmed=is_rate_confirmed)
    if len(real) and len(generated) and media.is_macroblock_rounding(generated.size, real.size):
        generated = attrs.evolve(generated, stretch=real.size)
    return real, generated
