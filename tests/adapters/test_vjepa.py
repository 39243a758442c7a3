import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls, random_models, reference_implementation
from wmeval_sdk.storage import digest


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = random_models.save_checkpoint(content, tmp_path / "model.pth.tar")
        return calls.load_adapter("vjepa", **{"checkpoint": path, "heads": 2} | options)

    return load


@pytest.fixture(scope="module")
def adapter_and_reference(tmp_path_factory):
    content = random_models.build_vjepa()
    path = random_models.save_checkpoint(content, tmp_path_factory.mktemp("model") / "model.pth.tar")
    return calls.load_adapter("vjepa", checkpoint=path, heads=2), reference_implementation.VJepa(content, head_count=2)


@given(
    row_count=st.integers(1, 5),
    column_count=st.integers(1, 5),
    context=st.integers(2, 7),
    step_count=st.integers(1, 10),
)
def test_batch_matches_reference_implementation(adapter_and_reference, row_count, column_count, context, step_count):
    adapter, model = adapter_and_reference
    clips = calls.generate_noise(2, context, 3, 16 * row_count, 16 * column_count)
    assert_close(
        calls.extract_features(adapter, clips[:, 0])[1], model.extract_features(clips[1, 0]), atol=1e-4, rtol=0
    )
    expected = model.forecast(clips[1, context % 2 :], step_count)
    assert_close(calls.forecast_features(adapter, clips, step_count)[1], expected, atol=1e-4, rtol=0)


def test_forecast_beyond_position_table_is_rejected(adapter_and_reference):
    clips = calls.generate_noise(1, 4, 3, 16, 16)
    assert calls.forecast_features(adapter_and_reference[0], clips, 12).shape == (1, 1, 1, 16)
    with pytest.raises(wm.UserError, match=r"spans 16 frames.*take 18"):
        calls.forecast_features(adapter_and_reference[0], clips, 13)


@pytest.mark.parametrize(("width", "side"), [(1024, 14), (1280, 24)])
def test_published_widths_infer_architecture(load, width, side):
    content = random_models.build_vjepa(width=width, depth=0, predictor_width=384, grid=(8, side, side))
    adapter = load(content, heads=None)
    assert adapter._online.architecture.grid == (8, side, side)
    assert adapter._predictor.predictor_blocks[0].attn.num_heads == 16


def test_unrecorded_hyperparameters_require_options(load):
    with pytest.raises(wm.UserError, match=r"16 wide.*heads=N"):
        load(random_models.build_vjepa(), heads=None)
    with pytest.raises(wm.UserError, match=r"clip_frames=N"):
        load(random_models.build_vjepa(grid=(4, 3, 3)))
    assert load(random_models.build_vjepa(grid=(4, 3, 3)), clip_frames=8)._online.architecture.grid == (4, 3, 3)
    with pytest.raises(wm.UserError, match="2 mask tokens"):
        load(random_models.build_vjepa(), mask_token=2)


def test_clip_frames_that_contradicts_the_position_table_is_rejected(load):
    content = random_models.build_vjepa(grid=(32, 2, 2))  # as many positions as 8 x 4 x 4
    content["encoder"]["module.backbone.pos_embed"][0, :, 0] = torch.arange(32).sin().repeat_interleave(4)
    with pytest.raises(wm.UserError, match="clip_frames=64"):
        load(content)
    assert load(content, clip_frames=64)._online.architecture.grid == (32, 2, 2)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module.backbone.", "module._orig_mod.backbone."])
def test_wrapper_prefixes_do_not_change_the_forecast(load, adapter_and_reference, prefix):
    content, clips = random_models.build_vjepa(), calls.generate_noise(1, 4, 3, 32, 32)
    content = {
        name: {key.replace("module.backbone.", prefix): value for key, value in state.items()}
        for name, state in content.items()
    }
    assert torch.equal(
        calls.forecast_features(load(content), clips, 1), calls.forecast_features(adapter_and_reference[0], clips, 1)
    )


def test_loading_is_strict(load):
    content = random_models.build_vjepa()
    del content["target_encoder"]["module.backbone.norm.bias"]
    with pytest.raises(wm.UserError, match=r"missing: norm\.bias"):
        load(content)
    del content["target_encoder"]
    with pytest.raises(wm.UserError, match="no 'target_encoder'"):
        load(content)


def test_encoder_state_depends_only_on_target_encoder(load):
    content = random_models.build_vjepa()
    key = digest(load(content).encoder_state())
    content["encoder"]["module.backbone.norm.bias"] += 1
    content["predictor"]["module.backbone.predictor_norm.bias"] += 1
    assert digest(load(content).encoder_state()) == key
    assert digest(load(content, heads=4).encoder_state()) != key
    content["target_encoder"]["module.backbone.norm.bias"] += 1
    assert digest(load(content).encoder_state()) != key


def test_local_copy_has_published_encoder_name():
    published = wm.adapter("vjepa", size="huge")
    assert published.required_weights()[0].sources == ("https://dl.fbaipublicfiles.com/jepa/vith16/vith16.pth.tar",)
    assert wm.adapter("vjepa", checkpoint="copies/vith16.pth.tar").encoder_name == published.encoder_name
    assert wm.adapter("vjepa").encoder_name != published.encoder_name
