"""Physics-IQ on 1080p video, against a script that loads whole videos with OpenCV, as upstream does."""

import os
import uuid

import numpy as np
lazy import cv2

from benchmarks.harness import BenchmarkCase, case, run_cli

SIZE = 1080, 1920


def read_video(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames


def write_masks(source, destination, fps):
    destination.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(destination), cv2.VideoWriter.fourcc(*"mp4v"), fps, SIZE[::-1], isColor=False)
    background, square = None, np.ones((5, 5), np.uint8)
    for frame in read_video(source):
        gray = cv2.GaussianBlur(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), (5, 5), 0)
        background = gray.astype(float) if background is None else cv2.accumulateWeighted(gray, background, 0.3)
        mask = cv2.threshold(cv2.absdiff(gray, cv2.convertScaleAbs(background)), 10, 255, cv2.THRESH_BINARY)[1]
        writer.write(cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_OPEN, square), cv2.MORPH_CLOSE, square))
    writer.release()


def get_mask_path(path, fps):
    return path.parents[3] / "video-masks" / "real" / f"{fps}FPS" / path.name.replace("testing-videos", "video-masks")


def load_downscaled(path):
    return np.stack([cv2.resize(frame, (SIZE[1] // 4, SIZE[0] // 4)) for frame in read_video(path)])


def compare_videos(first, second):
    (frames, masks), (other_frames, other_masks) = first, second

    def compute_iou(a, b, axis=None):
        union = np.maximum(a, b).sum(axis)
        return np.where(union == 0, 1, np.minimum(a, b).sum(axis) / np.where(union == 0, 1, union))

    return [
        compute_iou(masks.any(0), other_masks.any(0)),
        compute_iou(masks, other_masks, (1, 2)).round(4).mean(),
        compute_iou(masks.mean(0), other_masks.mean(0)),
        ((frames - other_frames) ** 2).mean((1, 2, 3)).round(4).mean(),
    ]


def score_whole_videos(dataset, predictions, scratch, fps):
    """Return the unrounded Original score and the Verified score. It computes no frozen-frame baseline."""
    rows = []
    for path in sorted(predictions.iterdir()):
        write_masks(path, scratch / "masks.mp4", fps)
        takes = [next(dataset.rglob(f"{int(path.name[:4]) + offset:04d}_testing*")) for offset in (0, 198)]
        pairs = [*((take, get_mask_path(take, fps)) for take in takes), (path, scratch / "masks.mp4")]
        first, second, generated = ((load_downscaled(a) / 255, load_downscaled(b)[..., 0] > 127) for a, b in pairs)
        rows.append([compare_videos(first, generated), compare_videos(first, second)])
    values, variances = np.moveaxis(rows, 1, 0)
    means, mean_variances = values.mean(0), variances.mean(0)
    original = (means[:3] / mean_variances[:3]).mean() - (means[3] - mean_variances[3])
    ratios = values / (variances + 1e-8)
    ratios[:, 3] = 1 / ratios[:, 3]
    return [100 * original.clip(0, 1), 100 * ratios.clip(0, 1).mean()]


def write_input(scratch, view_count, fps):
    from wmeval_plugins.video.physics_iq.synthetic import write_example

    dataset, predictions = write_example(scratch, view_count=view_count, size=SIZE, fps=fps)
    for path in list(dataset.rglob("*_testing-videos_*")):
        write_masks(path, get_mask_path(path, fps), fps)
    return dataset, predictions


def build_case(large, scratch, *, is_cached):
    view_count, fps = (6, 30) if large else (3, 16)
    dataset, predictions = write_input(scratch, view_count, fps)

    def run_recipe():
        if not is_cached:
            os.environ["WMEVAL_CACHE"] = str(scratch / uuid.uuid4().hex)
        scores = run_cli("run", "physics-iq", "--data", dataset, "--predictions", predictions)
        return [scores["physics_iq/original/unrounded"], scores["physics_iq/verified"]]

    return BenchmarkCase(
        input=f"{view_count} views of {5 * fps} frames at 1080p",
        run_wmeval=run_recipe,
        peer=lambda: score_whole_videos(dataset, predictions, scratch, fps),
        peer_name="whole-video script",
        target="2x, 1 GB",
        atol=1e-4,
        repeat_count=2,  # the first run fills the cache
    )


@case
def physics_iq(large, scratch):
    return build_case(large, scratch, is_cached=True)


@case
def physics_iq_first_run(large, scratch):
    return build_case(large, scratch, is_cached=False)
