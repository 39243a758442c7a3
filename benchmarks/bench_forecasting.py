"""Dense forecasting on rendered files, from a cold start, against per-sample reference loops in float32.

On a CPU the encoder is DINOv2 ViT-S, so that the reference loops end within minutes; on a GPU it is ViT-B.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
lazy import safetensors.torch
lazy import timm
lazy import torch
lazy from torch.nn.functional import batch_norm, conv2d, cross_entropy, interpolate, pad

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case, run_cli, select_device
from wmeval_sdk.synthetic import Camera, Drive
lazy from wmeval_plugins.forecasting.datasets.cityscapes import LABEL_IDS

HORIZONS = ("present", "short", "mid")


def _disable_disk_cache():
    return mock.patch.dict(os.environ, WMEVAL_FEATURE_CACHE_GB="0")


def _select_encoder():
    size, width = ("small", 384) if select_device() == "cpu" else ("base", 768)
    return size, width, select_device(), f"vit_{size}_patch14_reg4_dinov2.lvd142m"


def _save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, compress_level=1)


def _render_view(seed, frame, size):
    return Drive(seed, Camera(size, 0.6 * size[1])).view(frame)


def _write_random_head(path, output_count, bias=0.0):
    """Write a random head that is biased toward its first five outputs, the classes that occur."""

    width = _select_encoder()[1]
    weight = torch.randn(output_count, width, generator=torch.Generator().manual_seed(0)) / 20
    norm = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
    tensors = {f"norm.{name}": torch.full((width,), value) for name, value in norm.items()}
    tensors |= {"linear.weight": weight, "linear.bias": bias + 3.0 * (torch.arange(output_count) < 5)}
    safetensors.torch.save_file(tensors, path)
    return path


def _write_vspw(root, splits, size):
    for split, videos in splits.items():
        (root / f"{split}.txt").write_text("\n".join(map(str, videos)))
        for seed, frames in videos.items():
            for frame in frames:
                view = _render_view(seed, frame, size)
                _save_image(root / f"data/{seed}/origin/{frame:08}.jpg", view.frame)
                _save_image(root / f"data/{seed}/mask/{frame:08}.png", view.labels + 1)


def _build_vspw_case(model, large, scratch, target):
    size, _, device, backbone = _select_encoder()
    videos, frames = (12 if device == "cuda" else 1, 45) if large else (1, 21)  # 45 is the median length in VSPW
    _write_vspw(scratch, {"val": dict.fromkeys(range(videos), range(frames))}, (480, 854))
    head = _write_random_head(scratch / "head.safetensors", 124)
    script = Path(os.environ.get("WMEVAL_TEST_DATA", "../shared")) / "baselines/plain_forecast.py"

    def run_wmeval():
        scores = run_cli(
            "run", "vspw-seg", "--data", scratch, "--model", model, "--head", head, f"--set=task.encoder.size={size}"
        )
        return [scores[f"{horizon}/miou"] for horizon in HORIZONS]

    def run_reference():
        command = [sys.executable, script, scratch, head, "--model", model, "--backbone", backbone]
        scores = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return [scores[horizon] for horizon in HORIZONS]

    return BenchmarkCase(
        input=f"{videos * (frames - 19)} windows, 480x854, 124 classes, command line",
        run_wmeval=run_wmeval,
        peer=run_reference if script.exists() else None,
        peer_name=script.name,
        target=target,
        atol=0.1,
        repeat_count=1,
    )


@case
def vspw_seg_copy_last(large, scratch):
    return _build_vspw_case("copy-last", large, scratch, "6x with bfloat16")


@case
def vspw_seg_extrapolate(large, scratch):
    return _build_vspw_case("extrapolate", large, scratch, "10x with bfloat16")


def _load_reference_encoder():
    """Return a straightforward function from uint8 frames (H, W, 3) to features (N, D, h, w)."""

    _, _, device, backbone = _select_encoder()
    network = timm.create_model(backbone, pretrained=True, dynamic_img_size=True).to(device).eval()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)

    @torch.no_grad()
    def compute_features(frames):
        batch = ((torch.tensor(np.stack(frames), device=device) / 255 - mean) / deviation).permute(0, 3, 1, 2)
        rows, columns = -batch.shape[2] % 14, -batch.shape[3] % 14
        batch = pad(batch, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        return network.forward_features(batch)[:, 5:].unflatten(1, (batch.shape[2] // 14, -1)).permute(0, 3, 1, 2)

    return compute_features


def _load_reference_head(head):

    compute_features, weights = (
        _load_reference_encoder(),
        safetensors.torch.load_file(head, device=_select_encoder()[2]),
    )
    norm = [weights[f"norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]

    def compute_outputs(frames):
        token_outputs = conv2d(
            batch_norm(compute_features(frames), *norm),
            weights["linear.weight"][..., None, None],
            weights["linear.bias"],
        )
        return interpolate(token_outputs, scale_factor=14, mode="bilinear").cpu().numpy()

    return compute_outputs


def _build_python_runner(recipe_name, key, scratch, head=None, **options):
    def run_wmeval():
        recipe = wm.recipe(
            recipe_name, data=scratch, head=head, options={"task.encoder.size": _select_encoder()[0], **options}
        )
        with _disable_disk_cache():
            result = wm.evaluate(recipe, "copy-last", progress=False)
        return [result[f"{horizon}/{key}"].value for horizon in HORIZONS if f"{horizon}/{key}" in result]

    return run_wmeval


def _write_cityscapes(root, snippet_count, numbers):
    """Render the frames `numbers` of each snippet. Return the label ids, and the functions that locate the files."""
    ids = np.array(list(LABEL_IDS.values()), np.uint8)

    def get_frame_path(snippet, number):
        return root / f"leftImg8bit_sequence/val/ulm/ulm_{snippet:06}_{number:06}_leftImg8bit.png"

    def get_mask_path(snippet):
        return root / f"gtFine/val/ulm/ulm_{snippet:06}_000019_gtFine_labelIds.png"

    for snippet in range(snippet_count):
        for number in numbers:
            _save_image(get_frame_path(snippet, number), (view := _render_view(snippet, number, (1024, 2048))).frame)
        _save_image(get_mask_path(snippet), ids[view.labels])
        for unused_number in set(range(20)) - set(numbers):
            get_frame_path(snippet, unused_number).hardlink_to(get_frame_path(snippet, 10))
    return ids, get_frame_path, get_mask_path


@case
def cityscapes_seg(large, scratch):
    snippet_count, head = 6 if large else 1, _write_random_head(scratch / "head.safetensors", 19)
    ids, get_frame_path, get_mask_path = _write_cityscapes(scratch, snippet_count, (10, 16, 19))

    def run_reference():
        compute_outputs, scores = _load_reference_head(head), []
        for number in (19, 16, 10):
            confusion = np.zeros((19, 19))
            for snippet in range(snippet_count):
                image = np.array(Image.open(get_frame_path(snippet, number)).resize((896, 448), Image.BILINEAR))
                ground_truth = np.searchsorted(
                    ids, np.array(Image.open(get_mask_path(snippet)).resize((896, 448), Image.NEAREST))
                )
                total, starts = np.zeros((19, 448, 896), np.float32), (0, 300, 448)
                for x, logits in zip(starts, compute_outputs([image[:, x : x + 448] for x in starts]), strict=True):
                    total[..., x : x + 448] += logits
                confusion += np.bincount((ground_truth * 19 + total.argmax(0)).ravel(), minlength=361).reshape(19, 19)
            union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
            scores.append(100 * np.mean(confusion.diagonal()[union > 0] / union[union > 0]))
        return scores

    return BenchmarkCase(
        input=f"{snippet_count} snippets, 1024x2048, Python",
        run_wmeval=_build_python_runner("cityscapes-seg", "miou", scratch, head),
        peer=run_reference,
        peer_name="reference loop",
        target="3x",
        atol=0.1,
        repeat_count=2,
    )


@case
def kitti_depth(large, scratch):
    """Targets 10 frames apart, which have no frame in common, as in most drives of the Eigen test split."""
    drive, head = "2011_09_26_drive_0001_sync", _write_random_head(scratch / "head.safetensors", 1, bias=12.0)
    targets = range(13, 63 if large else 14, 10)
    images = scratch / f"2011_09_26/{drive}/image_02/data"
    maps = scratch / f"val/{drive}/proj_depth/groundtruth/image_02"
    for target in targets:
        for number in (target - 6, target - 2, target):
            _save_image(images / f"{number:010}.png", (view := _render_view(0, number, (375, 1242))).frame)
        _save_image(maps / f"{target:010}.png", (np.where(view.depth < 85, view.depth, 0) * 256).astype(np.uint16))
    (scratch / "list.txt").write_text("".join(f"2011_09_26/{drive} {target} l\n" for target in targets))

    def run_reference():
        compute_outputs, errors = _load_reference_head(head), []
        for offset in (0, 2, 6):
            for target in targets:
                image = np.array(Image.open(images / f"{target - offset:010}.png"))[23:, 13:1229]
                ground_truth = np.array(Image.open(maps / f"{target:010}.png"))[153:371, 44:1197] / 256
                depth = compute_outputs([image])[0, 0, 6:-6, 1:-1][130:348, 31:1184].clip(1e-3, 80)
                errors.append(
                    np.sqrt(np.mean((depth - ground_truth)[(ground_truth > 1e-3) & (ground_truth < 80)] ** 2))
                )
        return np.reshape(errors, (3, -1)).mean(1)

    run_wmeval = _build_python_runner("kitti-depth", "rmse", scratch, head, **{"dataset.test_list": "list.txt"})
    return BenchmarkCase(
        input=f"{len(targets)} frames, 352x1216, Python",
        run_wmeval=run_wmeval,
        peer=run_reference,
        peer_name="reference loop",
        target="3x",
        rtol=5e-3,
        repeat_count=2,
    )


@case
def feature_forecast(large, scratch):
    frames = np.stack([_render_view(0, frame, (224, 392)).frame for frame in range(71 if large else 21)])
    np.save(scratch / "video.npy", frames)

    def run_reference():
        compute_features, distances = _load_reference_encoder(), []
        for target in range(19, len(frames)):
            true, short, mid = compute_features([frames[target - offset] for offset in (0, 3, 9)])
            distances.append([(short - true).abs().mean().item(), (mid - true).abs().mean().item()])
        return np.mean(distances, axis=0)

    run_wmeval = _build_python_runner("feature-forecast", "feature_distance/l1", scratch, **{"task.short_side": None})
    return BenchmarkCase(
        input=f"{len(frames) - 19} windows, 224x392, Python",
        run_wmeval=run_wmeval,
        peer=run_reference,
        peer_name="reference loop",
        rtol=5e-3,
        repeat_count=1,
    )


@case
def head_training(large, scratch):
    """The same steps of 8 crops of 224x224, scored by the mIoU of the head on other drives."""

    step_count, frames = (100, range(0, 30, 5)) if large else (30, range(0, 30, 15))
    train = dict.fromkeys(range(100, 124), frames)
    _write_vspw(scratch, {"train": train, "val": dict.fromkeys(range(4), range(20))}, (224, 392))
    (scratch / "classes.txt").write_text("\n".join("abcde"))
    options = {"task.short_side": 224, "task.crop": 224, "task.stride": 168, "task.horizons": {}}

    def run_reference():
        _, width, device, _ = _select_encoder()
        compute_features, rng = _load_reference_encoder(), np.random.default_rng(0)
        head = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm2d(width), "linear": torch.nn.Linear(width, 5)})
        head.to(device)
        for parameter in head.linear.parameters():  # as in wmeval: a random initialization changes mIoU by a point
            torch.nn.init.zeros_(parameter)
        optimizer = torch.optim.AdamW(head.parameters(), 3e-3, weight_decay=1e-4)
        schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, step_count)
        for _ in range(step_count):
            images, labels = [], []
            for video, frame, x in zip(*(rng.choice(pool, 8) for pool in (list(train), frames, 169)), strict=True):
                images.append(np.array(Image.open(scratch / f"data/{video}/origin/{frame:08}.jpg"))[:, x : x + 224])
                labels.append(np.array(Image.open(scratch / f"data/{video}/mask/{frame:08}.png"))[:, x : x + 224] - 1)
            logits = head.linear(head.norm(compute_features(images)).movedim(1, -1)).movedim(-1, 1)
            loss = cross_entropy(
                interpolate(logits, 224, mode="bilinear"), torch.tensor(np.stack(labels), device=device).long()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        safetensors.torch.save_model(head, scratch / "reference.safetensors")
        return _build_python_runner("vspw-seg", "miou", scratch, scratch / "reference.safetensors", **options)()

    run_wmeval = _build_python_runner(
        "vspw-seg", "miou", scratch, **options, **{"task.training": {"steps": step_count, "batch": 8}}
    )
    return BenchmarkCase(
        input=f"{len(train) * len(frames)} frames, {step_count} steps, Python",
        run_wmeval=run_wmeval,
        peer=run_reference,
        peer_name="reference loop",
        target="3x",
        is_accuracy=True,
        atol=1.0,
        repeat_count=1,
    )
