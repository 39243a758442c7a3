"""The video-prediction recipe against a loop over clips with the lpips package and scikit-image."""

import itertools

import numpy as np

from benchmarks.bench_video import SSIM_OPTIONS, load_lpips_peer, render_video, write_video
from benchmarks.harness import BenchmarkCase, case

METRICS = ["psnr", "ssim", "lpips"]
FRAME_COUNT = 15


def _build_case(scratch, size, episode_count, episode_length, clip_stride):
    import av
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    import wmeval_sdk as wm

    paths = [scratch / f"{index}.mp4" for index in range(episode_count)]
    for index, path in enumerate(paths):
        write_video(path, render_video(episode_length, size, index))
    options = {"task.frames": FRAME_COUNT, "task.clip_stride": clip_stride}
    recipe = wm.recipe("video-prediction", data=scratch, metrics=METRICS, options=options)
    starts, compute_lpips = range(0, episode_length - FRAME_COUNT, clip_stride), load_lpips_peer()

    def run_wmeval():
        result = wm.evaluate(recipe, "copy-last", progress=False)
        return [result[name].value for name in METRICS]

    def run_peer():
        scores = []
        for path in paths:
            with av.open(path) as container:
                video = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
            for start in starts:
                real, predicted = video[start + 1 :][:FRAME_COUNT], video[[start] * FRAME_COUNT]
                pairs = list(zip(real, predicted, strict=True))
                psnr = np.mean(list(itertools.starmap(peak_signal_noise_ratio, pairs)))
                ssim = np.mean([structural_similarity(*pair, **SSIM_OPTIONS) for pair in pairs])
                scores.append([psnr, ssim, compute_lpips(real, predicted)])
        return np.mean(scores, 0)

    return BenchmarkCase(
        input=f"{len(paths) * len(starts)} clips of 1 + {FRAME_COUNT} frames, {size[0]}x{size[1]}, every {clip_stride}",
        run_wmeval=run_wmeval,
        peer=run_peer,
        peer_name="lpips and scikit-image on each clip",
        target="2x",
        atol=1e-4,
        repeat_count=2,
    )


@case
def video_prediction(large, scratch):
    return _build_case(scratch, (256, 320) if large else (64, 96), 2, 32, clip_stride=16)


@case
def video_prediction_overlapping(large, scratch):
    return _build_case(scratch, (256, 320) if large else (64, 96), 1, 32, clip_stride=4)
