"""Scenes of possible and impossible videos, and the pairs that they are scored in."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_sdk.media import Video


@attrs.frozen(eq=False)
class SampledVideo:
    """A video with the indices of the frames that are evaluated."""

    name: str
    video: Video
    indices: range


@attrs.frozen(eq=False)
class Pair:
    """A possible video and the impossible one that matches it."""

    possible: SampledVideo
    impossible: SampledVideo

    @property
    def videos(self) -> tuple[SampledVideo, SampledVideo]:
        """The possible video, then the impossible one."""
        return self.possible, self.impossible


@attrs.frozen(eq=False, kw_only=True)
class Scene(wm.Episode):
    """Videos that have a setting in common, and so are resampled together. Its tags include `property`.

    Attributes:
        possible: The possible videos, by name.
        impossible: The impossible videos, by name, in the order of their partners.
    """

    possible: Mapping[str, Video]
    impossible: Mapping[str, Video]

    def list_pairs(self, frame_step: int) -> Iterator[Pair | wm.Skip]:
        """List the pairs, with every `frame_step`-th frame of each video."""
        for videos in zip(self.possible.items(), self.impossible.items(), strict=True):
            yield Pair(*(SampledVideo(name, video, range(0, len(video), frame_step)) for name, video in videos))

    @override
    def validate(self) -> None:
        videos = {**self.possible, **self.impossible}
        for (first_name, first), (second_name, second) in itertools.pairwise(videos.items()):
            if first.size != second.size:
                raise wm.UserError(
                    f"{first_name} has frames of {first.size} and {second_name} of {second.size}, which alone would "
                    "change their surprise. Save the videos of a scene at one size."
                )
            if first.fps and second.fps and abs(first.fps / second.fps - 1) > 0.02:
                raise wm.UserError(
                    f"{first_name} has {first.fps:.4g} fps and {second_name} {second.fps:.4g} fps, which alone would "
                    "change their surprise. Save the videos of a scene at one frame rate."
                )


type PairSample = wm.Sample[Pair, Scene]


def build_pair_scenes(
    possible: Mapping[Sequence[str], tuple[str, Video]], impossible: Mapping[Sequence[str], tuple[str, Video]]
) -> Iterator[Scene]:
    """Make a scene of each two named videos with equal keys. A key of several parts starts with the property.

    Raises:
        UserError: If a video has no partner.
    """
    with wm.ErrorCollector() as errors:
        for videos, partners, label in ((possible, impossible, "impossible"), (impossible, possible, "possible")):
            if unpaired := [name for key, (name, _) in videos.items() if key not in partners]:
                errors.add(f"No {label} video has the name of {wm.first_few(unpaired)}. Add or remove videos to match.")
    for key in sorted(possible, key=tuple):
        yield Scene(
            "/".join(key) or "pair",
            tags={"property": key[0] if len(key) > 1 else "all"},
            possible=dict([possible[key]]),
            impossible=dict([impossible[key]]),
        )
