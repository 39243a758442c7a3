"""Saved videos in the benchmark's submission format."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.dataset import View
from wmeval_plugins.video.physics_iq.measurement import DURATION
from wmeval_sdk import media
from wmeval_sdk.media import Video
from wmeval_sdk.storage import digest

MAX_FPS = 240
_DURATION_TOLERANCE = 1e-3
_VIEW_ID = re.compile(r"(?:^|/)(\d{4})(?!\d)")
_PERSPECTIVE = re.compile(r"perspective-(left|center|right)")


def count_scored_frames(fps: float) -> int:
    """Return the number of frames in the scored duration, or raise `UserError` if that is not an integer."""
    frame_count = round(DURATION * fps)
    if not 1 <= fps <= MAX_FPS or not math.isclose(frame_count / fps, DURATION, abs_tol=_DURATION_TOLERANCE):
        raise wm.UserError(
            f"The frame rate must be from 1 to {MAX_FPS} and give a whole number of frames in {DURATION} s, got "
            f"{fps:g} fps. To read the videos at another rate, pass {wm.format_setting('task.fps', 'FPS')}."
        )
    return frame_count


@attrs.frozen(kw_only=True, eq=False)
class Submission(media.SavedVideos):
    """One generated video for each view, with a name that starts with the view's id."""

    def match_views(self, views: Sequence[View]) -> tuple[dict[str, Video], int]:
        """Return the videos by the id of their view, and the number of videos that belong to none of `views`."""
        videos, names_by_id, unidentified_names = self.find(), defaultdict(list), []
        for name in videos:
            if ids := _VIEW_ID.findall(name):
                names_by_id[ids[-1]].append(name)
            else:
                unidentified_names.append(name)
        matched_views = [view for view in views if view.id in names_by_id]
        with wm.ErrorCollector() as errors:
            for view in matched_views:
                if len(names := names_by_id[view.id]) > 1:
                    errors.add(f"The videos {wm.first_few(names)} all have the id {view.id}. Score one run at a time.")
                elif (match := _PERSPECTIVE.search(names[0])) and match[1] != view.perspective:
                    errors.add(f"The id of {names[0]} belongs to perspective-{view.perspective}. Correct its name.")
            if "0000" in names_by_id:
                errors.add(f"{names_by_id['0000'][0]} has the id 0000, and ids start at 0001. Renumber the videos.")
            if len(matched_views) < len(views) and unidentified_names:
                errors.add(
                    f"Some views have no video, and {wm.first_few(unidentified_names)} have no view's id. "
                    f"Start each name with the id of take 1, as in {views[0].id}_name.mp4, or remove them."
                )
        return {view.id: videos[names_by_id[view.id][0]] for view in matched_views}, len(videos) - len(matched_views)

    @override
    def compute_digest(self, task: wm.Task, samples: Sequence[wm.Sample]) -> str:
        return digest([sample.locator.generated for sample in samples])[:16]


def find_frame_rate(videos: Mapping[str, Video]) -> float:
    """Return the frame rate that all `videos` state, or raise `UserError` with every unreadable one."""
    ids_by_rate: dict[float | None, list[str]] = defaultdict(list)
    with wm.ErrorCollector() as errors:
        for view_id, video in videos.items():
            with errors.catch():
                ids_by_rate[None if video.variable_rate else video.fps and round(video.fps, 3)].append(view_id)
        if len(ids_by_rate) > 1 or None in ids_by_rate:
            rates = [
                f"{f'{fps:g}' if fps else 'none or variable'} ({wm.first_few(ids, 3)})"
                for fps, ids in ids_by_rate.items()
            ]
            errors.add(
                f"The generated videos must state one constant frame rate, got: {wm.first_few(rates)}. "
                f"If their frames are evenly spaced at one rate, pass {wm.format_setting('task.fps', 'FPS')}."
            )
    return next(filter(None, ids_by_rate))


def validate_lengths(videos: Mapping[str, Video], fps: float, start_frame: int | None) -> None:
    """Raise `UserError` unless each of `videos` has the scored duration: exactly, or at least from `start_frame`."""
    expected_count = count_scored_frames(fps)
    ids_by_count: dict[int, list[str]] = defaultdict(list)
    with wm.ErrorCollector() as errors:
        for view_id, video in videos.items():
            with errors.catch():
                ids_by_count[len(video)].append(view_id)
        for frame_count, ids in ids_by_count.items():
            evidence = (
                f"The generated videos {wm.first_few(ids)} have {frame_count} frames, "
                f"and {DURATION} s at {fps:g} fps are {expected_count}"
            )
            if (stated_fps := videos[ids[0]].fps) and abs(stated_fps - fps) > 0.1:
                evidence += f" (they state {stated_fps:g} fps, which `task.fps` overrides without resampling)"
            if frame_count < (start_frame or 0) + expected_count:
                offset = f" from frame {start_frame}" if start_frame else ""
                errors.add(f"{evidence}{offset}. Generate the complete {DURATION} s.")
            elif frame_count > expected_count and start_frame is None:
                first, last = (wm.format_setting("task.start_frame", n) for n in (0, frame_count - expected_count))
                errors.add(
                    f"{evidence}. Pass the index of the first predicted frame: {first} if the extra frames are at "
                    f"the end, or {last} if they are conditioning frames."
                )
