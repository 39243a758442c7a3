"""The action-following task: estimates the path driven in a video, for comparison with the commanded path."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
from attrs.validators import ge, gt, optional

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import TIME_TOLERANCE, from_frame, resample
from wmeval_plugins.driving.perception.action_dataset import ClipSample, CommandedClip, CommandedDrives, DriveLog
from wmeval_plugins.driving.perception.action_videos import FrameSequence, SavedDrives, select_reference_frames
from wmeval_plugins.driving.perception.camera import Camera, Resize
from wmeval_plugins.driving.perception.ego_motion import EgoPath
from wmeval_plugins.driving.planning.fields import TRAJECTORY_FIELDS, trajectory_fields
from wmeval_sdk import synthetic
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.geometry import resize, scale_to_short_side
from wmeval_sdk.media import ArrayLayout, Axes, Frame, ValueRange
from wmeval_sdk.reference_cache import ReferenceCache
from wmeval_sdk.storage import digest
lazy from wmeval_plugins.driving.perception.action_generation import generate_video, validate_clips  # imports torch

_THUMBNAIL_SIDE = 96

type _Job = wm.Job[wm.PixelAdapter | SavedDrives, ClipSample]


def _build_batch(sample: ClipSample, estimate: Mapping[str, Array], part: str = "") -> wm.Batch:
    clip, path = sample.locator, estimate["path"]
    fields = trajectory_fields(path[None, None], clip.path[None], np.zeros((1, 3)))

    def draw_picture(_: int) -> wm.Picture:
        shapes: list[wm.Shape] = [
            {"role": "truth", "points": [[0, 0], *clip.path[:, :2].round(2).tolist()]},
            {"role": "prediction", "points": [[0, 0], *path[:, :2].round(2).tolist()]},
        ]
        return {"first and last frame": estimate["ends"], "commanded and driven": shapes}

    fields["readable"] = estimate["readable"][None]
    return wm.Batch([sample], fields, part, {"times": clip.times}, None if part else draw_picture)


def _estimate_path(
    extractor: wm.Extractor, runtime: wm.Runtime, frames: Iterable[Frame], camera: Camera, frame_count: int
) -> EgoPath:
    """Run an ego-motion extractor on copies of `frames`, and return a validated copy of its output."""
    output = runtime.extractor(extractor)((frame.copy() for frame in frames), camera)
    path = output if isinstance(output, EgoPath) else EgoPath(output, np.ones(frame_count - 1, bool))
    poses, readable = np.array(to_numpy(path.poses), np.float64), np.array(to_numpy(path.readable), bool)
    if poses.shape != (frame_count, 3) or readable.shape != (frame_count - 1,) or not np.isfinite(poses).all():
        raise wm.UserError(
            f"The extractor {extractor.name} must return a finite x, y and yaw for each of the {frame_count} frames. "
            f"It returned NaN, or poses of shape {poses.shape} with `readable` of shape {readable.shape}."
        )
    return EgoPath(poses, readable)


def _run_probe(extractor: wm.Extractor, runtime: wm.Runtime) -> list[dict[str, Array]]:
    """Return the extractor's output for each step of a fixed synthetic drive."""
    drive, frame_count = synthetic.Drive(0), 4
    (height, width), focal = drive.camera.size, drive.camera.focal
    camera = Camera(
        size=(height, width), fx=focal, fy=focal, cx=(width - 1) / 2, cy=(height - 1) / 2, height=drive.camera.height
    )
    frames = (drive.view(index).frame for index in range(frame_count))
    path = _estimate_path(extractor, runtime, frames, camera, frame_count)
    return [{"pose": pose, "readable": flag} for pose, flag in zip(path.poses[1:], path.readable, strict=True)]


@attrs.frozen(kw_only=True)
class ActionFollowing(wm.Task):
    """Scores the path in saved or generated videos. The part `reference` scores the real videos."""

    ego_motion: wm.Extractor = attrs.field(factory=lambda: wm.extractor("road-plane"), converter=wm.extractor)
    """The extractor. It loads a function like `ego_motion.read_path`, which may return only the poses."""
    horizon: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The duration of each path to score, in seconds. By default, all of it."""
    context_frames: int = attrs.field(default=1, validator=ge(0))
    """The number of leading context frames in a saved video. The last is at time 0."""
    fps: float | None = attrs.field(default=None, validator=optional(gt(0)))
    """The frame rate of saved videos. By default, the clip's."""
    resized: Resize | None = None
    """How saved videos were resized, if their aspect ratio differs from the camera's."""
    value_range: ValueRange | None = None
    """The range of float values in saved arrays, if it is ambiguous."""
    axes: Axes | None = None
    """The axis order of saved arrays, if it is ambiguous."""

    accepts = (wm.PixelAdapter, SavedDrives)
    model_options = ("context_frames", "fps", "resized", "value_range", "axes")
    fields = (*TRAJECTORY_FIELDS, "readable")

    @override
    def read_predictions(self, predictions: Any) -> wm.ModelAdapter:
        return SavedDrives(
            source=predictions, layout=ArrayLayout(self.value_range, self.axes, "task"),
            context_frames=self.context_frames, fps=self.fps, resized=self.resized, horizon=self.horizon,
        )  # fmt: skip

    @override
    def plan(self, model: wm.ModelAdapter) -> dict[str, Any]:
        plan = {"ego_motion": self.ego_motion.name, "horizon": self.horizon}
        if not isinstance(model, wm.PixelAdapter):
            return plan | {"context_frames": self.context_frames}
        constraints = model.constraints
        context_count = constraints.context or max(self.context_frames, constraints.context_multiple)
        return plan | {
            "context_frames": context_count,
            "spacing": constraints.spacing or 1,
            "conditions": [*constraints.conditions],
        }

    @override
    def get_work_unit_size(self, model: wm.ModelAdapter) -> tuple[int, int]:
        return 8, 8

    @override
    def samples(self, dataset: wm.Dataset, model: wm.ModelAdapter) -> Iterator[wm.Sample | wm.Skip | wm.Note]:
        clip_ids = []
        for log in dataset.episodes():
            if not isinstance(log, DriveLog):
                raise wm.UserError(f"{dataset.name} has no commanded paths. Use the dataset commanded-drives.")
            for clip in log.clips:
                is_within_horizon = clip.times <= (self.horizon or np.inf) + TIME_TOLERANCE
                if not is_within_horizon.any():
                    yield wm.Skip(clip.id, "the path has no point within the horizon")
                    continue
                truncated = attrs.evolve(clip, times=clip.times[is_within_horizon], path=clip.path[is_within_horizon])
                clip_ids.append(clip.id)
                yield wm.Sample(clip.id, log, truncated, cost=truncated.times[-1] * clip.fps)
                if isinstance(model, wm.PixelAdapter) and not model.privileged and not model.constraints.conditions:
                    yield wm.Note("clips whose path was not passed to the model, since it declares no conditions")
        if isinstance(model, SavedDrives):
            model.load_listing(clip_ids)

    @override
    def validate_input(self, recipe: wm.Recipe, model: wm.ModelAdapter, samples: Sequence[ClipSample]) -> None:
        if isinstance(model, wm.PixelAdapter):
            validate_clips(model, [sample.locator for sample in samples], self.context_frames)

    def _measure_video(
        self, job: _Job, clip: CommandedClip, sequence: FrameSequence, resized: Resize | None
    ) -> dict[str, Array]:
        """Return the driven `path` at the commanded times, the `readable` steps, and thumbnails of the `ends`."""
        decoded = sequence.decode()
        first_frame = last_frame = next(decoded)
        size = first_frame.shape[0], first_frame.shape[1]
        if resized is None and not clip.camera.matches_aspect_ratio(size):
            raise wm.UserError(
                "The real video is {}x{}, whose aspect ratio differs from its camera's {}x{}. "
                "Correct the size in clips.csv.".format(*size, *clip.camera.size)
            )

        def iterate_frames() -> Iterator[Frame]:
            nonlocal last_frame
            for last_frame in itertools.chain([first_frame], decoded):
                if last_frame.shape != first_frame.shape:
                    raise wm.UserError(
                        f"A video has frames of two sizes, {first_frame.shape[:2]} and {last_frame.shape[:2]}. "
                        "Resize them to one."
                    )
                yield last_frame

        camera = clip.camera.resized(size, resized or "stretch")
        driven = _estimate_path(self.ego_motion, job.runtime, iterate_frames(), camera, len(sequence.indices))
        poses = driven.poses
        if not sequence.starts_at_time_zero:  # assume that the missing first step equals the second
            poses = np.concatenate([poses[:1], from_frame(poses, poses[1])])
        times = np.arange(len(poses)) / sequence.fps
        return {
            "path": resample(poses, times, clip.times.clip(max=times[-1])),
            "readable": driven.readable,
            "ends": np.hstack(
                [resize(frame, scale_to_short_side(size, _THUMBNAIL_SIDE)) for frame in (first_frame, last_frame)]
            ),
        }

    def _select_video_source(self, job: _Job) -> tuple[Callable[[CommandedClip], FrameSequence], Resize | None]:
        """Return the function that provides a clip's predicted frames, and how those frames were resized."""
        if isinstance(job.model, SavedDrives):
            return job.model.select_frames, self.resized
        return functools.partial(generate_video, job, job.model, context_count=self.context_frames), "stretch"

    @override
    def prepare(self, job: _Job) -> wm.Runner:
        predict_frames, resized = self._select_video_source(job)
        cache = ReferenceCache(self.ego_motion, functools.partial(_run_probe, self.ego_motion, job.runtime))
        digest_log = functools.cache(digest)

        def measure_reference(sample: ClipSample, sequence: FrameSequence) -> Mapping[str, Array]:
            clip = sample.locator
            if not sequence.video.cacheable:
                return self._measure_video(job, clip, sequence, None)
            key = [self.version, digest_log(sample.episode), clip.id, clip.times]
            if (estimate := cache.read(key)) is None:
                cache.write(key, estimate := self._measure_video(job, clip, sequence, None))
            return estimate

        def run_samples(samples: Sequence[ClipSample]) -> Iterator[wm.Batch | wm.Note]:
            for sample in samples:
                clip = sample.locator
                estimate = self._measure_video(job, clip, predict_frames(clip), resized)
                yield _build_batch(sample, estimate)
                if not estimate["readable"].all():
                    yield wm.Note("generated videos with steps whose motion cannot be read: see readable_steps")
                if reference := select_reference_frames(clip):
                    yield _build_batch(sample, measure_reference(sample, reference), "reference")

        return run_samples

    @classmethod
    @override
    def examples(cls, directory: Path) -> Iterable[wm.Example]:
        # Nine context frames, the most that a built-in model reads, and four future frames.
        camera, seconds = synthetic.Camera((48, 96), focal=56), np.arange(13) / 10
        clips, paths = ["clip,image_height,image_width,fx,fy,cx,cy,camera_height,fps,start"], ["clip,time,x,y,yaw"]
        (directory / "videos").mkdir()
        videos = {}
        for name, speed in (("slow", 4), ("fast", 8)):
            poses = np.outer(seconds, [speed, 0, 0])
            frames = np.stack([synthetic.render(camera, pose, np.empty((0, 7)), np.empty(0)).frame for pose in poses])
            np.save(directory / "videos" / name, frames)
            videos[name] = frames[8:]
            clips.append(f"{name},48,96,56,56,47.5,23.5,{camera.height},10,8")
            paths += [f"{name},{time},{speed * time},0,0" for time in seconds[:5]]
        for name, lines in (("clips.csv", clips), ("paths.csv", paths)):
            (directory / name).write_text("\n".join(lines))
        yield wm.Example(CommandedDrives(root=directory), cls(), cls().read_predictions(videos))
