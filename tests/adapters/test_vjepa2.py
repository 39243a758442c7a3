"""Each test reproduces one defect of forecasting with `VJEPA2Model`, and checks that the adapter avoids it."""

import copy

import pytest
import torch
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls, random_models, reference_implementation


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    return random_models.build_vjepa2()


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    model.save_pretrained(directory := tmp_path_factory.mktemp("vjepa2"))
    return calls.load_adapter("vjepa2", checkpoint=directory)


def compute_distance(first, second):
    return float((first - second).abs().mean())


def test_context_encoding_excludes_future_frames(adapter, model):
    reference, clip = reference_implementation.VJepa2(copy.deepcopy(model)), calls.generate_noise(6, 3, 48, 48)
    other_future = torch.cat([clip[:4], 1 - clip[4:]])
    token_indices = torch.arange(27)[None]
    masks = {"context_mask": [token_indices[:, :18]], "target_mask": [token_indices[:, 18:]]}
    leaky = [
        reference.model(reference_implementation.normalize(frames)[None], **masks).predictor_output.last_hidden_state
        for frames in (clip, other_future)
    ]
    assert compute_distance(*leaky) > 1e-3
    assert_close(
        calls.forecast_features(adapter, clip[None, :4], 1)[0], reference.forecast(clip[:4], 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("step_count", [1, 2, 3])
def test_predictor_uses_mask_token_0(adapter, model, step_count):
    clips = calls.generate_noise(2, 4, 3, 48, 48)
    trained, default = (
        reference_implementation.VJepa2(copy.deepcopy(model), token).forecast(clips[1], step_count) for token in (0, 1)
    )
    assert compute_distance(trained, default) > 1e-2
    assert_close(calls.forecast_features(adapter, clips, step_count)[1], trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("row_count", "column_count"), [(2, 5), (6, 1), (4, 4)])
def test_positions_match_non_square_grid(adapter, model, row_count, column_count):
    clip = calls.generate_noise(4, 3, 16 * row_count, 16 * column_count)
    square_reference = reference_implementation.VJepa2(copy.deepcopy(model))

    # Pass the actual positions directly to the rotary embedding, bypassing the decoding of token indices.
    def get_position_ids(hidden, masks=None):
        tubelet_count = hidden.shape[1] // (row_count * column_count)
        return torch.cartesian_prod(
            torch.arange(tubelet_count), torch.arange(row_count), torch.arange(column_count)
        ).unbind(1)

    grid_reference = reference_implementation.VJepa2(copy.deepcopy(model))
    for layer in (*grid_reference.model.encoder.layer, *grid_reference.model.predictor.layer):
        layer.attention.get_position_ids = get_position_ids
    assert compute_distance(square_reference.forecast(clip, 3), grid_reference.forecast(clip, 3)) > 1e-2
    assert_close(
        calls.extract_features(adapter, clip[:1])[0], grid_reference.extract_features(clip[0]), atol=1e-4, rtol=0
    )
    assert_close(
        calls.forecast_features(adapter, clip[None], 3)[0], grid_reference.forecast(clip, 3), atol=1e-4, rtol=0
    )


def test_incompatible_checkpoint_directory_is_rejected(tmp_path):
    random_models.build_vjepa2(patch_size=8).save_pretrained(tmp_path)
    with pytest.raises(wm.UserError, match="8 pixels"):
        calls.load_adapter("vjepa2", checkpoint=tmp_path)
    random_models.build_vjepa2(num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.raises(wm.UserError, match=r"missing: encoder\.layer\.2"):
        calls.load_adapter("vjepa2", checkpoint=tmp_path)
    (tmp_path / "config.json").write_text("<html>")
    with pytest.raises(wm.UserError, match="not a V-JEPA 2 configuration"):
        calls.load_adapter("vjepa2", checkpoint=tmp_path)


def test_pretrained_predictor_beats_copy_last():
    adapter = calls.load_adapter("vjepa2")
    tokens = adapter._predictor.network.embeddings.mask_tokens
    assert tokens[0].any()
    assert not tokens[1:].any()

    scene = torch.nn.functional.interpolate(calls.generate_noise(1, 3, 6, 14), (96, 224), mode="bicubic")[0].clamp(0, 1)
    pan = torch.stack([scene[..., left : left + 160] for left in range(0, 60, 12)])
    last, future = calls.extract_features(adapter, pan[3:])
    assert compute_distance(calls.forecast_features(adapter, pan[None, :4], 1)[0], future) < compute_distance(
        last, future
    )
