"""A rendered dataset in the Physics-IQ layout, with a submission."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
lazy import av

from wmeval_plugins.video.physics_iq.dataset import VIEW_COUNT
from wmeval_sdk.media import Frame


def render_ball(times: Iterable[float], size: tuple[int, int], speed: float, seed: int) -> Iterator[Frame]:
    """Render a ball that swings in front of a seeded texture, as uint8 (*size, 3) frames at `times` in seconds."""
    height, width = size
    texture = np.random.default_rng(seed).integers(40, 140, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    background = cv2.resize(texture, (width, height), interpolation=cv2.INTER_CUBIC)
    for time in times:
        center = round(width * (0.5 + 0.35 * np.sin(speed * time + seed))), round(height * (0.5 + 0.04 * speed * time))
        yield cv2.circle(background.copy(), center, height // 6, (250, 240, 90), cv2.FILLED)


def write_video(path: Path, frames: Iterable[Frame], fps: int) -> None:
    """Encode uint8 (H, W, 3) RGB frames with even sides as H.264, creating the parent directories of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, options={"preset": "veryfast"})
        for index, frame in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_example(
    directory: Path, *, view_count: int = 3, size: tuple[int, int] = (48, 64), fps: int = 4
) -> tuple[Path, Path]:
    """Write a dataset without masks and a submission, and return their directories.

    Args:
        directory: The parent of both.
        view_count: The number of views, of which three form a scenario.
        size: The (H, W) of every video.
        fps: The frame rate of every video.
    """
    dataset_directory, predictions_directory = directory / "dataset", directory / "generated"
    past_times, future_times = np.arange(-3 * fps, 0) / fps, np.arange(5 * fps) / fps
    for index in range(view_count):
        perspective = ("left", "center", "right")[index % 3]
        videos = (
            ("conditioning", 1, past_times, 1.0),
            ("testing", 1, future_times, 1.0),
            ("testing", 2, future_times, 1.05),
        )
        for kind, take, times, speed in videos:
            file_id = index + 1 + VIEW_COUNT * (take - 1)
            name = f"{file_id:04d}_{kind}-videos_{fps}FPS_perspective-{perspective}_take-{take}_ball-{index // 3}.mp4"
            path = dataset_directory / "split-videos" / kind / f"{fps}FPS" / name
            write_video(path, render_ball(times, size, speed, index), fps)
        write_video(
            predictions_directory / f"{index + 1:04d}_ball.mp4", render_ball(future_times, size, 1.2, index), fps
        )
    return dataset_directory, predictions_directory
