import json

import numpy as np
import pytest
import torch

from tests.adapters import calls
from tests.adapters.calls import assert_matches_oracle
from wmeval_sdk.storage import load_tensors


@pytest.fixture(scope="module")
def directory(shared):
    return shared / "oracles" / "dino_foresight"


@pytest.fixture(scope="module")
def config(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.fixture(scope="module")
def options(directory, config):
    return {
        "checkpoint": directory / "model.ckpt",
        "backbone_heads": config["backbone"]["heads"],
        "size": config["native_size"],
        "context": config["predictor"]["slots"] - 1,
    }


@pytest.fixture(scope="module")
def load(options):
    return lambda **changes: calls.load_adapter("dino-foresight", **options | changes)


@pytest.fixture(params=["native", "resized"])
def arrays(request, directory):
    return np.load(directory / f"{request.param}.npz")


def test_every_stage_matches_upstream(load, arrays):
    adapter, clips = load(), calls.to_frames(arrays["frames"])
    encoder, frames = adapter._encoder, clips.flatten(0, 1)
    channel_count = arrays["backbone_features"].shape[-1]
    assert_matches_oracle(
        encoder.extract_layer_features(frames).unflatten(0, clips.shape[:2]), arrays["backbone_features"]
    )
    latents = adapter.encode(frames).unflatten(0, clips.shape[:2])
    assert_matches_oracle(latents, arrays["pca_features"])
    assert_matches_oracle(encoder.restore(latents, channel_count), arrays["pca_roundtrip"])

    predicted = adapter.forecast(calls.build_past(latents=latents), 1)
    assert_matches_oracle(predicted, arrays["next_pca"])
    assert_matches_oracle(encoder.restore(predicted, channel_count), arrays["next_features"])
    for step_count, expected in enumerate(arrays["rollout_features"].swapaxes(0, 1), start=1):
        assert_matches_oracle(
            encoder.restore(adapter.forecast(calls.build_past(latents=latents), step_count), channel_count), expected
        )

    _, row_table, column_table = adapter._predictor.maskvit.compute_positions(*latents.shape[2:4])[0].chunk(3, dim=-1)
    assert_matches_oracle(row_table[:, 0], arrays["pos_rows"])
    assert_matches_oracle(column_table[0], arrays["pos_cols"])


@pytest.mark.parametrize(("protocol", "present"), [("pca", "pca_roundtrip"), ("raw", "backbone_features")])
def test_head_features_use_last_layer(load, config, arrays, protocol, present):
    adapter, clips = load(head_features=protocol), calls.to_frames(arrays["frames"])
    last, rollout = slice(-config["backbone"]["width"], None), arrays["rollout_features"]
    assert_matches_oracle(calls.extract_features(adapter, clips[:, -1]), arrays[present][:, -1, ..., last])
    assert_matches_oracle(calls.forecast_features(adapter, clips, 1), rollout[:, 0, ..., last])
    assert_matches_oracle(calls.forecast_features(adapter, clips, rollout.shape[1]), rollout[:, -1, ..., last])


def test_joint_attention_is_detected_from_keys(load, directory):
    adapter, clips = (
        load(checkpoint=directory / "model_joint.ckpt"),
        calls.to_frames(np.load(directory / "native.npz")["frames"]),
    )
    expected = np.load(directory / "joint.npz")["next_features"]
    latents = adapter.encode(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
    assert_matches_oracle(
        adapter._encoder.restore(adapter.forecast(calls.build_past(latents=latents), 1), expected.shape[-1]), expected
    )


def test_pca_file_supplies_missing_pca(load, directory, config, tmp_path):
    content = load_tensors(directory / "model.ckpt")
    for key in ("mean", "std", "pca_mean", "pca_components"):
        del content["state_dict"][key]
    torch.save(content, tmp_path / "bare.ckpt")
    arrays = np.load(directory / "native.npz")
    for checkpoint in (tmp_path / "bare.ckpt", directory / "model.ckpt"):
        adapter = load(checkpoint=checkpoint, pca=directory / "pca.pth")
        predicted = calls.forecast_features(adapter, calls.to_frames(arrays["frames"]), 1)
        assert_matches_oracle(predicted, arrays["next_features"][..., -config["backbone"]["width"] :])


@pytest.mark.parametrize("recipe", calls.REAL_DATA)
def test_checkpoint_runs_end_to_end(wmeval, shared, options, recipe):
    calls.check_run(wmeval, shared, recipe, "dino-foresight", options)
