import zipfile

import attrs
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
lazy from torchvision import transforms
lazy from torchvision.models.optical_flow import Raft_Large_Weights, raft_large

import wmeval_sdk as wm
from wmeval_plugins.video.distances import frechet_distance
from wmeval_plugins.video.networks import inception
from wmeval_plugins.video.networks.i3d import I3d
from wmeval_plugins.video.networks.layers import resize_like_tensorflow
from wmeval_sdk.testing import check_adapter, check_metric


def make_panning_video(frame_count, size=(48, 64), seed=0):
    """Return uint8 (T, H, W, 3): a texture that moves two pixels to the left in each frame."""
    coarse = np.random.default_rng(seed).integers(30, 200, (16, 32, 3), np.uint8)
    scene = cv2.resize(coarse, (size[1] + 2 * frame_count, size[0]), interpolation=cv2.INTER_CUBIC)
    return np.stack([scene[:, 2 * t : 2 * t + size[1]] for t in range(frame_count)])


def evaluate_videos(metrics, real, generated=None, model=None, **options):
    recipe = wm.recipe("video-quality", data=real, metrics=metrics, options=options)
    return wm.evaluate(recipe, model, predictions=generated)


def test_control_adapters_degrade_their_metrics():
    names = wm.recipe("video-quality").baselines[1:]
    frozen, shuffled, flickering, blurred = (
        evaluate_videos(["flow_consistency", "ssim"], make_panning_video(8), model=name).scalars() for name in names
    )
    real = frozen["reference/flow_consistency"]
    assert frozen["reference/flow_magnitude"] == pytest.approx(2, abs=0.1)
    assert (frozen["flow_consistency"], frozen["flow_magnitude"]) == pytest.approx((1, 0), abs=1e-4)
    assert shuffled["flow_magnitude"] > 3
    assert flickering["flow_consistency"] < real - 0.05
    assert blurred["flow_consistency"] == pytest.approx(real, abs=0.01) and blurred["ssim"] < 0.9


def test_control_adapters_match_definitions():
    frames = torch.from_numpy(make_panning_video(6)).movedim(-1, 1) / 255
    past = wm.Past(ids=["a", "b", "c"], seeds=[1, 1, 2], future=frames.expand(3, *frames.shape))
    first, same, other = wm.adapter("shuffled").forecast(past, 6)
    assert torch.equal(first, same) and not torch.equal(first, other)
    assert torch.equal(first.sort(0).values, frames.sort(0).values)
    expected = cv2.GaussianBlur(frames[0, 0].numpy(), (17, 17), 2, borderType=cv2.BORDER_REPLICATE)
    np.testing.assert_allclose(wm.adapter("blurred").forecast(past, 6)[0, 0, 0], expected, atol=1e-6)
    torch.testing.assert_close(wm.adapter("flickering").forecast(past, 6)[0, 1], 0.8 * frames[1])


def test_lpips_temporal_reports_flow_magnitude_and_reference():
    result = evaluate_videos(["lpips_temporal"], make_panning_video(5, (32, 32)), model="frozen")
    assert list(result) == ["lpips_temporal", "flow_magnitude", "reference/lpips_temporal", "reference/flow_magnitude"]
    assert result["lpips_temporal"].value < 1e-9 < 0.01 < result["reference/lpips_temporal"].value


@pytest.mark.parametrize("size", [(11, 11), (12, 300), (300, 12), (33, 70), (40, 900)])
def test_dis_accepts_any_frame_shape(size):
    assert (
        evaluate_videos(["flow_magnitude"], make_panning_video(2, size), model="frozen")["flow_magnitude"].value < 0.01
    )


@attrs.frozen
class ConstantFlow(wm.Extractor):
    channels: int = 2

    def load(self, runtime):
        shift = np.array([-2.0, 0, 0])[: self.channels, None, None]
        return lambda frames: np.zeros((len(frames) - 1, 1, *frames.shape[2:])) + shift


@pytest.mark.parametrize("order", [1, -1])
def test_flow_magnitude_uses_configured_flow(order):
    metrics = [wm.metric("flow_consistency", flow=ConstantFlow()), "lpips_temporal"][::order]
    assert evaluate_videos(metrics, make_panning_video(3, (32, 32)), model="frozen")[
        "flow_magnitude"
    ].value == pytest.approx(2)


def test_flow_consistency_accepts_custom_flow():
    result = evaluate_videos(
        [wm.metric("flow_consistency", flow=ConstantFlow(), alpha=1)], make_panning_video(5), make_panning_video(5)
    ).scalars()
    assert (result["flow_consistency"], result["flow_magnitude"]) == pytest.approx((1, 2), abs=1e-5)
    assert result["flow_consistency/kept"] == pytest.approx(100 * 62 / 64)
    # Its backward flow is inconsistent with the forward one, so every pixel counts as occluded.
    masked = evaluate_videos(
        [wm.metric("flow_consistency", flow=ConstantFlow(), occlusions=True)],
        make_panning_video(5),
        make_panning_video(5),
    )
    assert masked["flow_consistency/kept"].value == 0
    with pytest.raises(wm.UserError, match=r"Return \(T - 1, 2, H, W\)"):
        evaluate_videos(
            [wm.metric("flow_consistency", flow=ConstantFlow(3))], make_panning_video(5), make_panning_video(5)
        )


def test_raft_equals_torchvision_on_padded_frames(tmp_path):
    torch.manual_seed(0)
    network, frames = raft_large().eval(), torch.from_numpy(make_panning_video(2, (128, 128))).movedim(-1, 1)
    torch.save(network.state_dict(), tmp_path / "raft.pth")
    frames[..., -3:, :] = frames[..., -4:-3, :]
    flow = wm.extractor("raft", checkpoint=tmp_path / "raft.pth").load(wm.Runtime("cpu"))(frames[..., :-3, :])
    with torch.no_grad():
        expected = network(*Raft_Large_Weights.DEFAULT.transforms()(frames[:1], frames[1:]))[-1]
    torch.testing.assert_close(flow, expected[..., :-3, :], atol=1e-3, rtol=1e-3)
    assert next(iter(wm.extractor("raft").required_weights())).sources == (Raft_Large_Weights.DEFAULT.url,)


@attrs.frozen
class Colours(wm.Extractor):
    def load(self, runtime):
        return lambda frames: frames.movedim(1, -1).numpy() / 255


def test_set_distances_accept_any_extractor():
    real, generated = (
        [make_panning_video(7, (16, 16), seed) for seed in seeds] for seeds in (range(12), range(20, 31))
    )
    metrics = [wm.metric(name, extractor=Colours(), frames=3) for name in ("frechet_distance", "kernel_distance")]
    result = evaluate_videos(metrics, real, generated)
    a, b = (np.concatenate([video[[0, 3, 6]].mean((1, 2)) / 255 for video in side]) for side in (generated, real))
    distance = result["frechet_distance/colours"]
    assert distance.low < distance.value == pytest.approx(frechet_distance(a, b), rel=1e-4)
    assert [result[f"frechet_distance/colours/n_{side}"].value for side in ("generated", "reference")] == [33, 36]
    assert result["frechet_distance/colours/floor"].value > 0
    assert result["kernel_distance/colours"].low < 0 < result["kernel_distance/colours"].high
    same = evaluate_videos(metrics, real, real)
    assert [same[f"{metric.name}/colours"].value for metric in metrics] == pytest.approx([0, 0], abs=1e-12)


def test_frechet_distance_warns_only_if_vectors_are_few_for_the_dimension():
    def score_frames(frame_count):
        videos = {"a": make_panning_video(frame_count, (16, 16))}
        return evaluate_videos([wm.metric("frechet_distance", extractor=Colours())], videos, videos)

    small, large = score_frames(5), score_frames(12)
    assert (small["frechet_distance/colours"].n, large["frechet_distance/colours"].n) == (5, 12)
    assert "5 generated and 5 real feature vectors are few for 3 dimensions" in " ".join(small.warnings())
    assert "biased" not in " ".join(large.warnings())


def test_psnr_never_decreases_when_a_frame_becomes_exact():
    real = make_panning_video(4)
    generated, scores = real + 5, []
    for exact_count in range(4):
        generated[4 - exact_count :] = real[4 - exact_count :]
        result = evaluate_videos(["psnr"], {"a": real}, {"a": generated})
        assert result["psnr/identical_frames"].value == exact_count
        scores.append(result["psnr"].value)
    inexact = 20 * np.log10(255 / 5)
    assert scores == pytest.approx([(100 * count + inexact * (4 - count)) / 4 for count in range(4)])


def test_extractor_that_edits_its_input_and_reuses_its_output_changes_no_score(empty_cache):
    class InPlaceFlow(wm.Extractor):
        def load(self, runtime):
            buffers = {}

            def estimate(frames):
                direction = 1 if frames[0, 0, 0, 0] < frames[-1, 0, 0, 0] else -1
                flow = buffers.setdefault(frames.shape, torch.zeros(len(frames) - 1, 2, *frames.shape[2:]))
                flow[:, 0] = -2 * direction
                frames.zero_()
                return flow

            return estimate

    video = make_panning_video(20)
    video[:, 0, 0, 0] = np.arange(20)
    metric = wm.metric("flow_consistency", flow=InPlaceFlow(), occlusions=True)
    actual = evaluate_videos([metric, "psnr"], {"a": video + 5}, {"a": video})
    expected = evaluate_videos([wm.metric("flow_consistency", flow=ConstantFlow())], {"a": video + 5}, {"a": video})
    assert actual["flow_consistency"].value == pytest.approx(expected["flow_consistency"].value)
    assert actual["psnr"].value == pytest.approx(20 * np.log10(255 / 5))


def test_features_in_a_reused_buffer_are_retained_per_chunk(empty_cache):
    class BufferedColours(wm.Extractor):
        def load(self, runtime):
            buffer = torch.empty(64, 3)
            return lambda frames: buffer[: len(frames)].copy_(frames.float().mean((2, 3)) / 255)

    real, generated = make_panning_video(24, (256, 256)), make_panning_video(24, (256, 256), seed=1)
    result = evaluate_videos([wm.metric("frechet_distance", extractor=BufferedColours(), frames=None)], real, generated)
    expected = frechet_distance(generated.mean((1, 2)) / 255, real.mean((1, 2)) / 255)
    assert result["frechet_distance/buffered-colours"].value == pytest.approx(expected, rel=1e-3)


def test_fd_dinov2_uses_class_token_and_encoder_is_pooled():
    real, generated = make_panning_video(2), make_panning_video(2, seed=1)
    encoder = wm.extractor("dinov2", size="small")
    metrics = [wm.metric("fd_dinov2", size="small"), wm.metric("frechet_distance", extractor=encoder)]
    result, network = evaluate_videos(metrics, real, generated), encoder.build_network()
    steps = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    a, b = (network(torch.stack([prepare(Image.fromarray(frame)) for frame in video])) for video in (generated, real))
    assert result["fd_dinov2"].value == pytest.approx(frechet_distance(a, b), rel=1e-4)
    assert result["frechet_distance/dinov2"].value > 1


def test_unavailable_weights_stop_run_before_scoring(wmeval, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    np.save(tmp_path / "a.npy", make_panning_video(5))
    command = ["run", "video-quality", "--data", tmp_path / "a.npy", "--model", "frozen"]
    for metric, file in [("fid", "pt_inception-2015-12-05-6726825d.pth"), ("fvd", "i3d_pretrained_400.pt")]:
        message = wmeval.error(*command, "--metrics", metric)
        assert file in message and f"--set {metric}.checkpoint=PATH" in message and "wmeval fetch" in message
        # Other weights never report under the published name.
        assert "SHA-256" in wmeval.error(
            *command, "--metrics", metric, "--set", f"{metric}.checkpoint={tmp_path}/a.npy"
        )
    assert not (empty_cache / "wmeval-v1" / "reference-videos").exists()


def test_fid_equals_distance_of_inception_features(monkeypatch):
    (substitute_weights,) = wm.extractor("inception-imagenet").required_weights()
    monkeypatch.setattr(inception, "_FID_WEIGHTS", substitute_weights)
    real, generated = make_panning_video(5), make_panning_video(2, seed=1)
    result = evaluate_videos(["fid"], real, generated, **{"fid.frames": 3, "fid.ddof": 0})
    extract = wm.extractor("inception").load(wm.Runtime("cpu"))
    a, b = (extract(torch.from_numpy(video).movedim(-1, 1)) for video in (generated, real[::2]))
    assert result["fid"].value == pytest.approx(frechet_distance(a, b, ddof=0), rel=1e-5)
    assert (result["fid/n_generated"].value, result["fid/n_reference"].value) == (2, 3)


@pytest.mark.parametrize("metric", ["fvd", "frechet_distance"])
def test_torchscript_checkpoint_error_names_the_state_dict(tmp_path, metric):
    path = tmp_path / "i3d_torchscript.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("i3d/constants.pkl", b"")
    options = {"checkpoint": path} if metric == "fvd" else {"extractor": wm.extractor("i3d", checkpoint=path)}
    with pytest.raises(wm.UserError, match=r"TorchScript.*i3d_pretrained_400\.pt"):
        evaluate_videos([wm.metric(metric, **options)], make_panning_video(16), make_panning_video(16))


def test_fvd_scores_complete_clips_and_reports_short_videos(monkeypatch, empty_cache):
    def load_brightness(self, runtime):
        return lambda frames: frames.float().mean((1, 2, 3)).view(-1, self.clip)

    monkeypatch.setattr(I3d, "required_weights", lambda self: ())
    monkeypatch.setattr(I3d, "load", load_brightness)
    levels = np.random.default_rng(0).integers(0, 256, (2, 50), np.uint8)
    real, generated = np.broadcast_to(levels[..., None, None, None], (2, 50, 8, 8, 3))
    result = evaluate_videos(["fvd"], {"a": real}, {"b": generated[:40], "brief": generated[:15]})
    real_features, generated_features = levels[:, :48].reshape(2, 3, 16)
    assert result["fvd"].value == pytest.approx(frechet_distance(generated_features[:2], real_features), rel=1e-4)
    assert "fvd, which needs 16 frames to score (generated brief)" in " ".join(result.warnings())
    undefined = evaluate_videos(["fvd"], {"a": real}, {"b": generated[:31]})["fvd"]
    assert undefined.value is None and "1 generated and 3 real" in undefined.reason


def test_network_outputs_stay_on_device():
    """Tensors without data fail wherever the host would wait for a GPU, or two devices would meet."""
    runtime, frames = wm.Runtime("meta"), torch.from_numpy(make_panning_video(3)).movedim(-1, 1)
    features = wm.extractor("inception-imagenet", preprocessing="torch-fidelity").load(runtime)(frames)
    steps = [wm.metric(name).needs[0].compute(frames, runtime) for name in ("lpips_temporal", "flow_consistency")]
    assert [(x.is_meta, len(x)) for x in (features, *steps)] == [(True, 3), (True, 2), (True, 2)]


def test_resize_like_tensorflow_aligns_first_pixel():
    row = torch.arange(3.0).expand(2, 3)
    assert resize_like_tensorflow(row, 6)[0].tolist() == [0, 0.5, 1, 1.5, 2, 2]


def test_builtin_parts_pass_plugin_checks():
    for metric in ("flow_consistency", "flow_magnitude", "psnr", "ssim"):
        check_metric(metric)
    for name in ("frechet_distance", "kernel_distance"):
        check_metric(wm.metric(name, extractor=Colours()))
    check_adapter("shuffled")
