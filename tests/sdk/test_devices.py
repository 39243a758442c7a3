"""Every built-in task on a fake GPU. `pytest --fake-cuda` runs all the other tests on it too."""

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests import fake_plugins
from tests.fake_cuda import fake_cuda
from wmeval_sdk.testing import doctor

ON_THE_DEVICE = {
    "segmentation": ["miou"],
    "depth": ["rmse", "abs_rel", "delta1"],
    "features": ["feature_distance"],
    "video-generation": ["psnr", "ssim", "flow_consistency"],
    "navsim": ["epdms"],
}


@pytest.mark.parametrize(
    "operation",
    [
        lambda gpu: gpu + torch.ones(3),
        lambda gpu: torch.cat([gpu[1:] * 2, torch.ones(3)]),
        lambda gpu: torch.nn.Linear(3, 1)(gpu),
        lambda gpu: torch.ones(3)[gpu.long()],
        lambda gpu: np.asarray(gpu.sort().values),
    ],
)
def test_fake_cuda_rejects_mixed_devices(operation):
    with fake_cuda() as device:
        with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
            operation(torch.ones(3, device=device))
        operation(torch.ones(3, device=device).cpu())


@pytest.mark.parametrize(("task", "metrics"), ON_THE_DEVICE.items())
def test_gpu_scores_match_cpu_scores(task, metrics, tmp_path, empty_cache):
    example = next(iter(type(wm.task(task)).examples(tmp_path)))
    recipe = wm.Recipe(dataset=example.dataset, task=example.task, metrics=metrics)
    with fake_cuda():  # first, so that it trains the head
        result = wm.evaluate(recipe, example.model)
    assert result.provenance["device"] == "fake GPU"
    assert result.scalars() == pytest.approx(wm.evaluate(recipe, example.model, device="cpu").scalars(), rel=1e-6)


def test_half_precision_preserves_encoder_features():
    encoder, frames = wm.extractor("dinov2", size="small"), torch.linspace(0, 1, 3 * 28 * 42).view(1, 3, 28, 42)
    exact = encoder.load(wm.Runtime("cpu", "float32"))(frames)
    with fake_cuda(capability=(9, 0)) as device:
        half = encoder.load(runtime := wm.Runtime())(frames)
        assert (half.device, half.dtype, runtime.network_precisions) == (device, torch.float32, {"dinov2": "float16"})
    assert torch.cosine_similarity(half, exact, dim=-1).min() > 0.99 and not torch.equal(half, exact)


def guard_linear_network(scale, precision="auto"):
    """Return a guarded network whose output is `scale` times the mean of its input, and its runtime."""
    runtime = wm.Runtime(precision=precision)
    weight = torch.full((1, 3), scale / 3, device=runtime.device)

    def network(x):
        return torch.nn.functional.linear(x, weight)

    return runtime.guard_float16("linear", network, lambda frames: frames[0, :, 0].T / 255), runtime


@pytest.mark.parametrize(
    ("scale", "precision", "expected"),
    [(1.0, "auto", {"linear": "float16"}), (1e6, "auto", {"linear": "float32"}), (1.0, "float32", {})],
)
def test_guard_float16_selects_precision_by_probe(scale, precision, expected, caplog):
    with fake_cuda() as device:
        network, runtime = guard_linear_network(scale, precision)
        output = network(torch.full((1, 3), 0.7, device=device))
        assert runtime.network_precisions == expected and output.dtype == torch.float32
        assert runtime.get_usage()["precision"] == expected.get("linear", "float32")
    error = abs(output.item() / (0.7 * scale) - 1)
    assert 1e-5 < error < 1e-3 if expected.get("linear") == "float16" else error < 1e-6
    assert ("linear runs in float32" in caplog.text) == (scale > 1)


def test_guard_float16_repeats_overflowing_batch_in_float32():
    with fake_cuda() as device:
        network, _ = guard_linear_network(1.0)
        assert network(torch.full((1, 3), 1e6, device=device)).item() == pytest.approx(1e6)


def test_doctor_reports_device_that_changes_a_score(wmeval, monkeypatch):
    call_counts = iter(range(10))

    class Drifting(wm.Metric):
        needs = ("truth",)

        def measure(self, batch):
            return batch["truth"] + next(call_counts)

    parts = {"metric": [fake_plugins.error(), Drifting()], "extractor": [wm.extractor("i3d")]}
    monkeypatch.setattr(doctor, "_build_default_parts", parts.get)
    monkeypatch.setattr(doctor, "iterate_examples", lambda accepts: fake_plugins.Guessing.examples(None))
    lines = [line.partition(":")[0].split() for line in wmeval("doctor", "--device", "cpu", status=1).out.splitlines()]
    assert lines == [
        ["passed", "device", "cpu"],
        ["skipped", "network", "i3d"],
        ["passed", "metric", "error"],
        ["FAILED", "metric", "drifting"],
    ]
