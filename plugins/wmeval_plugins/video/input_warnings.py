"""Warnings about input that is scored, but perhaps not as the user expects."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import wmeval_sdk as wm
from wmeval_plugins.video.listing import VideoSets
from wmeval_plugins.video.pairing import have_equal_rates
from wmeval_plugins.video.streaming import PAIR, Side
from wmeval_plugins.video.video_slices import VideoSlice
from wmeval_sdk.media import ResampledVideo, Video

type VideosByName = Mapping[str, Mapping[Side, Video]]


def list_input_notes(sides: VideoSets, videos: Mapping[str, Mapping[Side, VideoSlice]]) -> Iterator[wm.Note]:
    """Yield a note for each kind of ignored file, and one for the pairs that were resampled."""
    for side, listing in (("real", sides.real), ("generated", sides.generated)):
        yield from (wm.Note(f"{side} {text}", count) for text, count in listing.describe_ignored().items())
    downsampled_names = [
        name
        for name, video_slices in videos.items()
        if any(
            isinstance(video_slice.video, ResampledVideo) and len(video_slice.video) < len(video_slice.video.video)
            for video_slice in video_slices.values()
        )
    ]
    if downsampled_names:
        yield wm.Note("pairs with two frame rates, which were aligned in time at the lower one", len(downsampled_names))


def list_rate_notes(videos: Mapping[str, Mapping[Side, VideoSlice]]) -> Iterator[wm.Note]:
    """Yield notes on frame rates that differ between unaligned sides, or vary within a video."""
    unaligned = [
        sides
        for sides in videos.values()
        if len(sides) != 2 or not have_equal_rates(sides["reference"].video, sides["generated"].video)
    ]
    generated, real = ([round(fps, 1) for s in unaligned if side in s and (fps := s[side].fps)] for side in PAIR)
    if generated and real and set(generated) != set(real):
        formatted_rates = (wm.first_few(f"{rate:g}" for rate in sorted(set(side))) for side in (generated, real))
        text = "generated videos at other frame rates ({} fps) than the real ones ({} fps), scored frame by frame"
        yield wm.Note(text.format(*formatted_rates), len(generated))
    if variable_rate_names := [
        f"{side} {name}" for name, sides in videos.items() for side, v in sides.items() if v.variable_rate
    ]:
        text = "videos with a variable frame rate ({}), in which a frame counts once regardless of its duration"
        yield wm.Note(text.format(wm.first_few(variable_rate_names)), len(variable_rate_names))


def count_length_notes(videos: VideosByName, metrics: Sequence[wm.Metric]) -> dict[str, Counter[str]]:
    """Return, by sample id, the notes that name the videos which are too short for a metric."""
    spans = {"any metric": 1} | {
        metric.name: max((need.extractor.span for need in metric.needs if isinstance(need, wm.Extracted)), default=1)
        for metric in metrics
    }
    lengths = [(name, side, len(video)) for name, sides in videos.items() for side, video in sides.items()]
    notes: dict[str, Counter[str]] = {}
    for metric, span in spans.items():
        short_videos = [
            (name, side) for name, side, length in lengths if length < span and (length or metric == "any metric")
        ]
        names = wm.first_few(f"{side} {name}" for name, side in short_videos)
        for name, _ in short_videos:
            text = f"videos too short for {metric}, which needs {span} frame{'s' * (span > 1)} to score ({names})"
            notes.setdefault(name, Counter())[text] += 1
    return notes
