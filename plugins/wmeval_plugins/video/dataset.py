"""A set of unlabelled videos."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_sdk import media
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange, Video


@attrs.frozen(eq=False)
class VideoEpisode(wm.Episode):
    """A video name and its real video."""

    video: Video | None
    """None where only a generated video has the name."""

    @override
    def validate(self) -> None:
        if self.video is not None:
            for _ in self.video.frames():
                pass


@attrs.frozen(eq=False)
class CameraEpisode(VideoEpisode):
    """One camera of an episode that has several. Intervals resample them together, so they share the episode's id."""

    cameras: Mapping[str, Video]
    """All of them, since a run digests one object for each id."""


def get_directory_tags(name: str) -> dict[str, str]:
    """Return the tag `folder` of a nested video: its top-level directory, which is often its class or scene."""
    directory, separator, _ = name.partition("/")
    return {"folder": directory} if separator else {}


@attrs.frozen(kw_only=True)
class Videos(wm.Dataset):
    """Video files, directories of frames or arrays, named by their relative paths without the suffix."""

    version = 2

    root: Path | Any = None
    """A path. From Python also an array or tensor of one video or several, a map-style dataset, or a list or dict."""
    value_range: ValueRange | None = None
    """The value range of arrays. By default, 0..255 for integers and 0..1 for floats."""
    axes: Axes | None = None
    """The axis order of arrays, such as `THWC`. By default, inferred from the shape."""
    image_set: bool | None = None
    """Whether each image file is a separate sample. By default, only in a flat directory of unrelated images."""

    def _get_source(self) -> Any:
        return self.location() if isinstance(self.root, Path | str | None) else self.root

    def is_image_set(self) -> bool:
        """Return the option `image_set` or, if that is None, the value inferred from the images."""
        return media.is_image_set(self._get_source()) if self.image_set is None else self.image_set

    def list_videos(self, *, is_image_set: bool, expected_names: Collection[str] = ()) -> media.VideoListing:
        """List the videos. The arguments are those of `wmeval_sdk.media.list_videos`."""
        layout = ArrayLayout(self.value_range, self.axes, "dataset")
        return media.list_videos(
            self._get_source(), layout, expected_names=expected_names, is_image_set=is_image_set, side_files=True
        )

    @override
    def episodes(self) -> Iterator[VideoEpisode]:
        for name, video in self.list_videos(is_image_set=self.is_image_set()).videos.items():
            yield VideoEpisode(name, video, tags=get_directory_tags(name))
