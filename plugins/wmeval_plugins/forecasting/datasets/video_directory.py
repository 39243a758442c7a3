"""A directory of unlabelled videos."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

import attrs

from wmeval_plugins.forecasting.clips import Clip, ClipDataset
from wmeval_plugins.forecasting.recordings import list_camera_clips
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange, find_videos, group_recordings


@attrs.frozen(kw_only=True)
class VideoDirectory(ClipDataset):
    """Unlabelled video files, directories of frames or arrays, or a LeRobot dataset.

    Attributes:
        root: The directory, which is searched recursively.
        axes: The axis order of arrays, where it is ambiguous.
        value_range: The value range of arrays, where it is ambiguous.
    """

    root: Path | None = None
    axes: Axes | None = None
    value_range: ValueRange | None = None

    @override
    def episodes(self) -> Iterator[Clip]:
        videos = find_videos(self.location(), ArrayLayout(self.value_range, self.axes), side_files=True)
        for recording in group_recordings({name: video for name, video in videos.items() if video.episode_id}):
            yield from list_camera_clips(recording)
        for name, video in videos.items():
            # In VSPW's layout, the masks beside a video are not a video.
            is_mask = Path(name).name == "mask" and Path(name).with_name("origin").as_posix() in videos
            if not (is_mask or video.episode_id):
                yield Clip(name, tags=dict(video.tags), video=video)
