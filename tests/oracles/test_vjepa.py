import json

import numpy as np
import pytest
import torch

from tests.adapters import calls
from tests.adapters.calls import assert_matches_oracle
from wmeval_adapters.dinov2 import normalize_imagenet
from wmeval_sdk.geometry import select_frames


@pytest.fixture(scope="module")
def directory(shared):
    return shared / "oracles" / "vjepa"


@pytest.fixture(scope="module")
def config(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.fixture(scope="module")
def options(directory, config):
    return {
        "checkpoint": directory / "model.pth.tar",
        "heads": config["encoder"]["heads"],
        "clip_frames": config["frames"],
    }


@pytest.fixture(scope="module")
def adapter(options):
    return calls.load_adapter("vjepa", **options)


@pytest.fixture(params=["native", "resized"])
def arrays(request, directory):
    return np.load(directory / f"{request.param}.npz")


def test_full_clip_matches_upstream(adapter, options, directory, config):
    arrays = np.load(directory / "full_clip.npz")
    frames = calls.to_frames(arrays["frames"])
    clips, context_count = normalize_imagenet(frames), arrays["context6_encoded"].shape[1]
    assert_matches_oracle(adapter._online(clips), arrays["encoder"])
    assert_matches_oracle(raw := adapter._target(clips), arrays["target_raw"])
    assert_matches_oracle(target := torch.nn.functional.layer_norm(raw, raw.shape[-1:]), arrays["target"])
    assert_matches_oracle(
        context := adapter._online(clips[:, : context_count * config["tubelet"]]), arrays["context6_encoded"]
    )

    predicted_count = arrays["context6_predicted"].shape[1]
    assert_matches_oracle(predicted := adapter._predictor(context, predicted_count), arrays["context6_predicted"])
    assert_matches_oracle((predicted - target[:, context_count:]).abs().flatten(1).mean(1), arrays["surprise"])
    assert_matches_oracle(
        calls.load_adapter("vjepa", mask_token=1, **options)._predictor(context, predicted_count),
        arrays["context6_predicted_token1"],
    )


def test_present_features_use_first_time_entry(adapter, arrays):
    present = calls.extract_features(adapter, calls.to_frames(arrays["frames"])[:, -1])
    assert_matches_oracle(present, arrays["present"])
    assert np.abs(present.numpy() - arrays["present_time_interpolated"]).max() > 1e-2


def test_forecast_predicts_tubelets_up_to_target(adapter, arrays):
    clips = calls.to_frames(arrays["frames"])[:, -4:]
    assert_matches_oracle(context := adapter._online(normalize_imagenet(clips)), arrays["context4_encoded"])
    for tubelet_count in (1, 2):
        expected = arrays[f"context4_predict{tubelet_count}"]
        assert_matches_oracle(adapter._predictor(context, tubelet_count), expected)
        for step_count in (2 * tubelet_count - 1, 2 * tubelet_count):
            assert_matches_oracle(calls.forecast_features(adapter, clips, step_count), expected[:, -1])


def test_odd_context_drops_first_frame(adapter, arrays):
    clips, expected = calls.to_frames(arrays["frames"]), arrays["context7_predict3"]
    step_count = 2 * expected.shape[1] - 1
    selection = select_frames(range(clips.shape[1]), clips.shape[1] - 1 + step_count, adapter.constraints)
    selected = clips[:, list(selection.context)]
    assert_matches_oracle(context := adapter._online(normalize_imagenet(selected)), arrays["context7_encoded"])
    assert_matches_oracle(adapter._predictor(context, expected.shape[1]), expected)
    for frames in (selected, clips):
        assert_matches_oracle(calls.forecast_features(adapter, frames, selection.steps), expected[:, -1])


def test_positions_are_resized_in_space_only(adapter, directory):
    arrays = np.load(directory / "resized.npz")
    online, predictor = adapter._online, adapter._predictor
    for network, table, name in [
        (online, online.pos_embed, "encoder"),
        (predictor, predictor.predictor_pos_embed, "predictor"),
    ]:
        expected = arrays[f"{name}_pos"]
        assert_matches_oracle(
            network.architecture.add_positions(torch.zeros(1, *expected.shape), table).view(expected.shape), expected
        )


@pytest.mark.parametrize("recipe", calls.REAL_DATA)
def test_checkpoint_runs_end_to_end(wmeval, shared, options, recipe):
    calls.check_run(wmeval, shared, recipe, "vjepa", options)
