"""The video metrics against lpips, scikit-image and torchmetrics. Peers are batched and get the same threads."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkCase, case, run_cli, select_device

METRICS = ["lpips_temporal", "flow_consistency", "psnr", "ssim", "lpips"]
KEYS = [*METRICS, "reference/lpips_temporal", "reference/flow_consistency"]
SSIM_OPTIONS = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}


def render_video(count, size, seed=0):
    """Return uint8 (T, H, W, 3): a synthetic drive, upscaled to `size`."""
    import cv2

    from wmeval_sdk.synthetic import Drive

    return np.stack([cv2.resize(Drive(seed).view(frame).frame, size[::-1]) for frame in range(count)])


def sample_features(count, seed):
    """Return (`count`, 2048) non-negative, correlated features like Inception's."""
    random, mix = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(64, 2048)) / 8
    values = random.normal(size=(count, 64)) @ mix + random.normal(seed / 10, 0.7, size=(count, 2048))
    return np.maximum(values, 0).astype(np.float32)


def load_lpips_peer():
    """Return the lpips package's distance function, with the VGG16 weights that wmeval uses."""
    import lpips
    import safetensors

    from wmeval_plugins.video.networks.vgg import VggLayers
    from wmeval_sdk.storage import load_tensors

    network = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    network.requires_grad_(False).to(select_device())
    # torch.load rejects the legacy format of the package's channel weights.
    network.load_state_dict(load_tensors(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth"), strict=False)
    (weights,) = VggLayers().required_weights()
    with safetensors.safe_open(weights.fetch(), "pt") as file:
        keys = network.net.state_dict()
        network.net.load_state_dict({key: file.get_tensor("features." + key.partition(".")[2]) for key in keys})

    def compute_distance(first, second):
        import torch

        a, b = (
            torch.from_numpy(x).to(select_device()).movedim(-1, 1).contiguous() / 127.5 - 1 for x in (first, second)
        )
        a, b = (frames.split(4 if frames.is_cpu else 32) for frames in (a, b))
        return torch.cat(list(map(network, a, b, strict=False))).mean().item()

    return compute_distance


@case
def lpips_temporal(large, scratch):
    import wmeval_sdk as wm
    from wmeval_plugins.video.streaming import start_extraction
    from wmeval_sdk.media import ArrayVideo

    size = (256, 320) if large else (96, 160)
    frames, runtime, run_peer = render_video(16, size), wm.Runtime(), load_lpips_peer()
    request = ("generated",), wm.metric("lpips_temporal").needs[0]
    runtime.extractor(request[1].extractor)
    return BenchmarkCase(
        input=f"16 frames of {size[0]}x{size[1]}",
        run_wmeval=lambda: (
            start_extraction({"generated": ArrayVideo(frames)}, [request], runtime)()[request].mean().item()
        ),
        peer=lambda: run_peer(frames[:-1], frames[1:]),
        peer_name="lpips",
        target="2.5x",
        atol=1e-5,
        repeat_count=1 if large else 2,
    )


def _build_pixel_case(name, run_peer, large, target=""):
    import torch

    from wmeval_plugins.video import pixels

    size = (720, 1280) if large else (256, 256)
    frames = render_video(5 if large else 17, size)
    tensor = torch.from_numpy(frames).movedim(-1, 1)
    return BenchmarkCase(
        input=f"{len(frames) - 1} pairs of {size[0]}x{size[1]}",
        run_wmeval=lambda: getattr(pixels, name)(tensor[:-1], tensor[1:]).numpy(),
        peer=lambda: [run_peer(a, b) for a, b in itertools.pairwise(frames)],
        peer_name="scikit-image",
        target=target,
        atol=1e-5,
    )


@case
def ssim(large, scratch):
    from skimage.metrics import structural_similarity

    return _build_pixel_case("ssim", lambda a, b: structural_similarity(a, b, **SSIM_OPTIONS), large, "5x")


@case
def psnr(large, scratch):
    from skimage.metrics import peak_signal_noise_ratio

    return _build_pixel_case("psnr", peak_signal_noise_ratio, large)


@case
def frechet_distance(large, scratch):
    import torch
    from torchmetrics.image.fid import FrechetInceptionDistance

    from wmeval_plugins.video import distances

    a, b = (sample_features(10_000 if large else 256, seed) for seed in (1, 2))

    def run_peer():
        identity = torch.nn.Identity()
        identity.num_features = 2048
        metric = FrechetInceptionDistance(identity)
        metric.update(torch.from_numpy(a), real=True)
        metric.update(torch.from_numpy(b), real=False)
        return metric.compute().item()

    return BenchmarkCase(
        input=f"{len(a):,} x 2048 a side",
        run_wmeval=lambda: distances.frechet_distance(a, b),
        peer=run_peer,
        peer_name="torchmetrics",
        target="2x" if large else "50x",
        rtol=1e-5,
        repeat_count=1 if large else 2,
    )


@case
def kernel_distance(large, scratch):
    import torch
    from torchmetrics.image.kid import poly_mmd

    from wmeval_plugins.video import distances

    a, b = (sample_features(3000 if large else 256, seed) for seed in (1, 2))
    return BenchmarkCase(
        input=f"{len(a):,} x 2048 a side",
        run_wmeval=lambda: distances.kernel_distance(a, b),
        peer=lambda: poly_mmd(torch.from_numpy(a).double(), torch.from_numpy(b).double()).item(),
        peer_name="torchmetrics, float64",
        repeat_count=1 if large else 3,
    )


@case
def inception(large, scratch):
    import timm
    import torch

    import wmeval_sdk as wm

    frames = torch.from_numpy(render_video(16 if large else 4, (480, 854))).movedim(-1, 1)
    extract = wm.extractor("inception-imagenet").load(wm.Runtime())
    network = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
    network.to(select_device())

    def run_peer():
        pixels = frames.to(select_device()).contiguous() / 127.5 - 1
        return network(torch.nn.functional.interpolate(pixels, 299, mode="bilinear")).cpu()

    return BenchmarkCase(
        input=f"{len(frames)} frames of 480x854",
        run_wmeval=lambda: extract(frames).cpu().numpy(),
        peer=run_peer,
        peer_name="timm's network, fed as pytorch-fid feeds it",
        atol=1e-3,
        repeat_count=2,
    )


def write_video(path, frames):
    """Encode uint8 `frames` (T, H, W, 3) as H.264."""
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 15, height=frames.shape[1], width=frames.shape[2])
        for frame in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in frames), None]:
            container.mux(stream.encode(frame))


def _write_videos(scratch, large):
    size, count = ((144, 256), 2) if large else ((96, 160), 1)
    for index in range(count):
        frames = render_video(17, size, index)
        for side, video in (("real", frames[:-1]), ("generated", frames[1:])):
            (scratch / side).mkdir(exist_ok=True)
            write_video(scratch / side / f"{index}.mp4", video)
    return f"{count} + {count} mp4 files, 16 frames of {size[0]}x{size[1]}"


def compute_peer_scores(directory):
    """Compute the scores of `KEYS` with one pass over the files each, as separate tools do."""
    import av
    import cv2
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    def read_videos(side):
        for path in sorted((directory / side).iterdir()):
            with av.open(path) as container:
                yield np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])

    def compute_consistency(first, second):
        flow = dis.calc(*(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (first, second)), None)
        coordinates = flow + np.indices(first.shape[:2], np.float32)[::-1].transpose(1, 2, 0)
        inside = ((coordinates >= 0) & (coordinates <= np.array(first.shape[1::-1]) - 1)).all(-1)
        first, second = np.float32(first) / 255, np.float32(second) / 255
        warped = cv2.remap(second, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        similarity = structural_similarity(warped, first, data_range=1, **SSIM_OPTIONS)
        return (1 - np.abs(warped - first)[inside].mean() + similarity) / 2

    def average_frames(compare):
        return lambda first, second: np.mean(list(map(compare, first, second, strict=False)))

    def compute_temporal_scores(side):
        return [
            np.mean([compare(v[:-1], v[1:]) for v in read_videos(side)])
            for compare in (lpips, average_frames(compute_consistency))
        ]

    lpips, dis = load_lpips_peer(), cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    paired = (
        average_frames(peak_signal_noise_ratio),
        average_frames(lambda *ab: structural_similarity(*ab, **SSIM_OPTIONS)),
        lpips,
    )
    scores = [
        np.mean(list(map(compare, read_videos("generated"), read_videos("real"), strict=False))) for compare in paired
    ]
    return [*compute_temporal_scores("generated"), *scores, *compute_temporal_scores("real")]


def _build_file_case(large, scratch, run_wmeval, run_peer):
    from wmeval_plugins.video.networks.vgg import VggLayers

    for weights in VggLayers().required_weights():
        weights.fetch()
    return BenchmarkCase(
        input=_write_videos(scratch, large),
        run_wmeval=run_wmeval,
        peer=run_peer,
        peer_name="lpips, OpenCV and scikit-image sequentially",
        target="3x",
        atol=1e-4,
        repeat_count=1,
    )


@case
def video_quality_python(large, scratch):
    import lpips  # noqa: F401 (imports are not timed, on either side)
    import skimage.metrics  # noqa: F401

    import wmeval_sdk as wm

    recipe = wm.recipe("video-quality", data=scratch / "real", metrics=METRICS)

    def run_wmeval():
        result = wm.evaluate(recipe, predictions=scratch / "generated")
        return [result[key].value for key in KEYS]

    return _build_file_case(large, scratch, run_wmeval, lambda: compute_peer_scores(scratch))


@case
def video_quality_command(large, scratch):
    def run_wmeval():
        data_arguments = "--data", scratch / "real", "--predictions", scratch / "generated"
        scores = run_cli("run", "video-quality", *data_arguments, "--metrics", ",".join(METRICS))
        return [scores[key] for key in KEYS]

    def run_peer():
        command = [sys.executable, "-W", "ignore", "-m", __name__, scratch]
        return list(map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))

    return _build_file_case(large, scratch, run_wmeval, run_peer)


if __name__ == "__main__":
    print(*compute_peer_scores(Path(sys.argv[1])))
