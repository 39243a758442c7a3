import csv
import hashlib
import json
import zlib

import av
import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.random import RandomState

import wmeval_sdk as wm
from wmeval_plugins.video.distances import frechet_distance
from wmeval_plugins.video.pixels import psnr, ssim, warp_errors
from wmeval_sdk.media import open_video


@pytest.fixture(scope="module")
def oracles(shared):
    return shared / "oracles" / "video"


@pytest.fixture(scope="module")
def clip(oracles):
    return torch.from_numpy(np.load(oracles / "clip.npz")["frames"]).movedim(-1, 1)


@pytest.fixture(scope="module")
def pairs(oracles):
    return json.loads((oracles / "frame_pairs.json").read_text())


def build_feature_sets(case):
    d, seed, kind = case["d"], case["seed"], case["kind"]

    def sample_features(seed, n, bias):
        mix, random = RandomState(d).randint(-3, 4, size=(16, d)), RandomState(seed)
        z = random.randint(-8, 9, size=(n, 16))
        return np.maximum(z @ mix + random.randint(-16, 17, size=(n, d)) + bias, 0) / 64 / 2.0 ** (np.arange(d) % 6)

    a, b = sample_features(seed, case["n_a"], 20), sample_features(seed + 1, case["n_b"], 26)
    if kind == "degenerate":
        a[:, ::4] = b[:, ::4] = 0
    a, b = {
        "plain": lambda: (a, b),
        "identical": lambda: (a, a[::-1]),
        "near": lambda: (a, a + RandomState(seed + 1).randint(-1, 2, size=a.shape) * 2.0**-16),
        "shift": lambda: (a, a + 0.25),
        "offset": lambda: (a + 1024, b + 1024),
        "degenerate": lambda: (a, b[np.arange(len(b)) % 5]),
    }[kind]()
    a, b = a.astype("<f4"), b.astype("<f4")
    assert [hashlib.sha256(x.tobytes()).hexdigest()[:16] for x in (a, b)] == [case["sha256_a"], case["sha256_b"]]
    return a, b


def test_frechet_distance_matches_oracle(oracles):
    for case in json.loads((oracles / "frechet.json").read_text())["cases"]:
        a, b = build_feature_sets(case)
        values = {ddof: frechet_distance(a, b, ddof=ddof) for ddof in (0, 1)}
        for ddof, value in values.items():
            assert value >= 0
            assert abs(value - case[f"expected_ddof{ddof}"]) <= 1e-12 * case["trace_sum"], case["name"]
        for peer in case["peers_ddof1"].values():
            assert abs(values[1] - peer.get("value", values[1])) <= 1e-6 * case["trace_sum"], case["name"]


def test_paired_scores_match_oracle(clip, pairs):
    recipe = wm.recipe("video-quality", data={"clip": clip[1:]}, metrics=["psnr", "ssim", "lpips"])
    result = wm.evaluate(recipe, predictions={"clip": clip[:-1]})
    for metric, key, tolerance in [
        ("psnr", "psnr", 1e-6),
        ("ssim", "ssim_gaussian", 1e-5),
        ("lpips", "lpips_vgg", 1e-5),
    ]:
        curve = [result[f"{metric}/frame_{frame}"].value for frame in range(1, len(clip))]
        np.testing.assert_allclose(curve, pairs[key], rtol=0, atol=tolerance)
        assert result[metric].value == pytest.approx(np.mean(pairs[key]), abs=tolerance)
    np.testing.assert_allclose(curve, pairs["lpips_vgg_torchmetrics"], rtol=0, atol=1e-5)


def test_lpips_temporal_matches_oracle(clip, pairs):
    drift = wm.metric("lpips_temporal", lag=len(clip) - 1, name="drift")
    recipe = wm.recipe("video-quality", data=clip[:1].movedim(1, -1), metrics=["lpips_temporal", drift])
    result = wm.evaluate(recipe, predictions=clip)
    assert result["lpips_temporal"].value == pytest.approx(pairs["lpips_vgg_mean"], abs=1e-5)
    assert result["drift"].value == pytest.approx(pairs["lpips_vgg_first_vs_last"], abs=1e-5)


def test_float_frames_match_oracle_and_other_ssim_variants_differ(clip, pairs):
    first, second = clip[:-1] / 255, clip[1:] / 255
    np.testing.assert_allclose(psnr(first, second), pairs["psnr"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(ssim(first, second), pairs["ssim_gaussian"], rtol=0, atol=1e-5)
    for variant in ("ssim_skimage_default", "ssim_torchmetrics"):
        assert np.abs(ssim(first, second).numpy() - pairs[variant]).max() > 1e-3


def test_affine_warp_matches_oracle(clip, pairs):
    c, expected = pairs["warp_affine"]["coefficients"], pairs["warp_affine"]["pairs"]
    y, x = torch.meshgrid(*map(torch.arange, clip.shape[2:]), indexing="ij")
    flow = torch.stack([c[0] + c[1] * x + c[2] * y, c[3] + c[4] * x + c[5] * y]).expand(len(expected), -1, -1, -1)
    for (l1, similarity, valid_fraction, _), pair in zip(
        warp_errors(clip[: len(flow) + 1], flow).tolist(), expected, strict=True
    ):
        assert l1 == pytest.approx(pair["l1_valid"], abs=1e-5)
        assert similarity == pytest.approx(pair["ssim_all"], abs=1e-5)
        assert round(valid_fraction * x.numel()) == pair["valid_pixels"]


def test_dis_flow_warps_next_frame_onto_current(clip, pairs):
    flow = wm.extractor("dis").load(wm.Runtime("cpu"))(clip)
    forward_error, identity_error, reversed_error = (
        warp_errors(clip, sign * flow)[:, 0].mean().item() for sign in (1, 0, -1)
    )
    assert forward_error < identity_error < reversed_error
    result = wm.evaluate(wm.recipe("video-quality", data=clip, metrics=["flow_consistency"]), predictions=clip)
    expected = pairs["warp_dis_medium"]  # of one release of OpenCV
    assert result["flow_consistency/l1"].value == pytest.approx(forward_error, rel=1e-5)
    assert result["flow_consistency/ssim"].value == pytest.approx(np.mean(expected["ssim_all"]), rel=0.01)
    assert result["flow_magnitude"].value == pytest.approx(expected["mean_flow_magnitude"], rel=0.05)


def write_generated_weights(table, path):
    state = {}
    for row in csv.DictReader(table.read_text().splitlines(), delimiter="\t"):
        key, shape = row["key"], [int(side) for side in row["shape"].split("x")]
        random = RandomState(zlib.crc32(key.encode()))
        if len(shape) > 1:
            values = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        elif key.endswith(("bn.weight", "running_var")):
            values = random.uniform(0.8, 1.2, shape)
        else:
            values = 0.1 * random.standard_normal(shape)
        assert values.flat[0] == pytest.approx(float(row["first_value"]), rel=1e-6)
        state[key] = torch.from_numpy(values).float()
    safetensors.torch.save_file(state, path)
    return path


def compute_relative_error(features, expected):
    return np.abs(features.numpy() - expected).max() / np.abs(expected).max()


def extract_inception_features(clip, name, **options):
    side = int(len(clip) ** 0.5)
    mosaic = torch.cat([torch.cat(list(row), -1) for row in clip.split(side)], -2)
    extract = wm.extractor(name, **options).load(wm.Runtime("cpu"))
    return torch.cat([extract(clip[[0, -1]]), extract(mosaic[None])])


def test_inception_presets_match_oracle(oracles, clip, tmp_path):
    checkpoint = write_generated_weights(oracles / "inception_keys.tsv", tmp_path / "inception.safetensors")
    expected = np.load(oracles / "inception_features.npz")
    presets = {
        "pytorch-fid": "pytorch_fid",
        "torch-fidelity": "torch_fidelity",
        "torchmetrics": "torchmetrics",
        "clean-fid": "clean_resize",
    }
    for preset, expected_key in presets.items():
        features = extract_inception_features(clip, "inception", checkpoint=checkpoint, preprocessing=preset)
        assert [key for key in presets.values() if compute_relative_error(features, expected[key]) <= 1e-4] == [
            expected_key
        ]


def test_imagenet_inception_matches_oracle(oracles, clip):
    expected = np.load(oracles / "inception_features.npz")["timm_tv_in1k_real_weights"]
    assert compute_relative_error(extract_inception_features(clip, "inception-imagenet"), expected) <= 1e-4


def test_i3d_matches_oracle(oracles, clip, tmp_path):
    checkpoint = write_generated_weights(oracles / "i3d_keys.tsv", tmp_path / "i3d.safetensors")
    expected = np.load(oracles / "i3d_features.npz")
    inputs = {"stretch": clip, "crop": clip, "stretch_reversed": clip.flip(0)}
    inputs |= {key: torch.cat([clip, clip])[: int(key.split("_")[1])] for key in expected if key.endswith("_frames")}
    for expected_key, frames in inputs.items():
        network = wm.extractor(
            "i3d", checkpoint=checkpoint, clip=len(frames), preprocessing=expected_key.partition("_")[0]
        )
        (features,) = network.load(wm.Runtime("cpu"))(frames)
        assert [key for key in inputs if compute_relative_error(features, expected[key]) <= 1e-4] == [expected_key]


def decode_first_frame_bt601(path):
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    bits = frame.format.components[0].bits
    y, u, v = (
        np.frombuffer(plane, np.uint8 if bits == 8 else "<u2").reshape(plane.height, -1) / 2 ** (bits - 8)
        for plane in frame.planes
    )
    y, u, v = (x[: frame.height, : frame.width] for x in (y, *(c.repeat(2, 0).repeat(2, 1) - 128 for c in (u, v))))
    if not frame.format.name.startswith("yuvj"):
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    return np.stack([y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u], -1).clip(0, 255)


def test_real_files_decode_and_seek(shared):
    directory = shared / "data" / "videos"
    for name, metadata in json.loads((directory / "videos.json").read_text()).items():
        video = open_video(directory / name)
        numerator, _, denominator = metadata["fps"].partition("/")
        assert (len(video), video.fps) == (
            metadata["frames_decoded"],
            pytest.approx(int(numerator) / int(denominator or 1)),
        )
        *early, last = video.frames([*range(30), len(video) - 1])
        assert last.shape == (metadata["height"], metadata["width"], 3)
        np.testing.assert_array_equal(next(video.frames([len(video) - 1])), last)
        np.testing.assert_array_equal(list(video.frames([13, 29])), [early[13], early[29]])
        # FFmpeg's usual conversion rounds down at each step, by up to two levels. A wrong range is far more.
        assert np.abs(early[0] - decode_first_frame_bt601(directory / name)).mean() < 2, name
