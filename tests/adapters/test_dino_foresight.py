import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls, random_models, reference_implementation
from wmeval_adapters.dino_foresight import adapter as module
from wmeval_adapters.dinov2 import DinoV2
from wmeval_sdk.storage import digest

PCA_KEYS = ("mean", "std", "pca_mean", "pca_components")


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = random_models.save_checkpoint(content, tmp_path / "model.ckpt")
        return calls.load_adapter("dino-foresight", **{"checkpoint": path, "size": (28, 56)} | options)

    return load


@pytest.fixture(scope="module", params=[True, False], ids=["factorised", "joint"])
def adapter_and_reference(request, tmp_path_factory):
    content = random_models.build_dino_foresight(factorised=request.param)
    path = random_models.save_checkpoint(content, tmp_path_factory.mktemp("model") / "model.ckpt")
    return calls.load_adapter("dino-foresight", checkpoint=path), reference_implementation.DinoForesight(content)


@pytest.fixture
def save_pca(tmp_path, monkeypatch):
    """Pickles a class under scikit-learn's name, which cannot be imported afterwards."""

    def save(state):
        name = "sklearn.decomposition._pca"
        fake_module = types.SimpleNamespace(PCA=type("PCA", (), {"__module__": name}))
        model = fake_module.PCA()
        vars(model).update(mean_=state["pca_mean"].numpy(), components_=state["pca_components"].numpy())
        vars(model).update(noise_variance_=np.float64(1), n_components_=np.int64(10))
        with monkeypatch.context() as patch:
            for key in ("sklearn", "sklearn.decomposition", name):
                patch.setitem(sys.modules, key, fake_module)
            content = {"pca_model": model, "mean": state["mean"].numpy(), "std": state["std"].numpy()}
            return random_models.save_checkpoint(content, tmp_path / "pca.pth")

    return save


def remove_keys(content, *prefixes):
    return content | {"state_dict": {k: v for k, v in content["state_dict"].items() if not k.startswith(prefixes)}}


# At one column, torch's antialiased resize of DINOv2's positions depends on their layout in memory.
@given(row_count=st.integers(1, 4), column_count=st.integers(2, 6), step_count=st.integers(1, 3))
def test_batch_matches_reference_implementation(adapter_and_reference, row_count, column_count, step_count):
    adapter, model = adapter_and_reference
    clips = calls.generate_noise(2, 4, 3, 14 * row_count, 14 * column_count)
    assert_close(
        calls.extract_features(adapter, clips[:, 0])[1], model.extract_features(clips[1, 0]), atol=1e-4, rtol=0
    )
    assert_close(
        calls.forecast_features(adapter, clips, step_count)[1], model.forecast(clips[1], step_count), atol=1e-4, rtol=0
    )


def test_raw_head_features_match_reference_implementation(load):
    content, clips = random_models.build_dino_foresight(), calls.generate_noise(1, 4, 3, 28, 56)
    adapter, model = load(content, head_features="raw"), reference_implementation.DinoForesight(content)
    assert_close(
        calls.extract_features(adapter, clips[:, 0])[0], model.extract_layers(clips[0, 0])[..., -64:], atol=1e-4, rtol=0
    )
    assert_close(calls.forecast_features(adapter, clips, 3)[0], model.forecast(clips[0], 3), atol=1e-4, rtol=0)


def test_encoder_name_equals_dinov2_only_for_raw_features():
    assert wm.adapter("dino-foresight", head_features="raw").encoder_name == DinoV2().encoder_name
    assert wm.adapter("dino-foresight").encoder_name != DinoV2().encoder_name


def test_encoder_state_depends_only_on_encoder(load):
    content = random_models.build_dino_foresight()
    key = digest(load(content).encoder_state())
    content["state_dict"]["embed.bias"] += 1
    assert digest(load(content).encoder_state()) == key
    assert digest(load(content, head_features="raw").encoder_state()) != key
    assert digest(load(content, backbone_heads=2).encoder_state()) != key
    for name in ("pca_mean", "dino_v2.norm.bias"):
        content["state_dict"][name] += 1
        assert key != (key := digest(load(content).encoder_state()))


def test_published_checkpoint_without_encoder_loads_published_pca_and_backbone(save_pca, tmp_path, monkeypatch):
    content, frames = random_models.build_dino_foresight(), calls.generate_noise(1, 3, 28, 56)
    complete_adapter = calls.load_adapter(
        "dino-foresight", checkpoint=random_models.save_checkpoint(content, tmp_path / "complete.ckpt")
    )
    random_models.save_checkpoint(remove_keys(content, "dino_v2.", *PCA_KEYS), tmp_path / "dinof_lowres.ckpt")
    save_pca(content["state_dict"]).rename(tmp_path / "dinov2_pca_448_l[2_5_8_11]_1152.pth")
    monkeypatch.setattr(module, "_HUB", tmp_path)
    monkeypatch.setattr(DinoV2, "build_network", lambda self: complete_adapter._encoder.backbone)
    adapter = calls.load_adapter("dino-foresight", variant="lowres")
    assert adapter.constraints.size == (224, 448)
    assert_close(calls.extract_features(adapter, frames), calls.extract_features(complete_adapter, frames))


@pytest.mark.parametrize(
    ("missing_prefixes", "expected_names"),
    [
        ((), []),
        (PCA_KEYS, ["Sta8is/DINO-Foresight/dinov2_pca_448_l[2_5_8_11]_1152.pth"]),
        (("dino_v2.",), ["timm/vit_base_patch14_reg4_dinov2.lvd142m/model.safetensors"]),
    ],
)
def test_fetch_downloads_only_missing_components(tmp_path, monkeypatch, missing_prefixes, expected_names):
    path = random_models.save_checkpoint(
        remove_keys(random_models.build_dino_foresight(), *missing_prefixes), tmp_path / "model.ckpt"
    )
    fetched = []
    monkeypatch.setattr(wm.Weights, "fetch", lambda weights: fetched.append(weights) or path)
    for weights in wm.adapter("dino-foresight").required_weights():
        weights.fetch()
    assert [weights.name for weights in fetched] == ["Sta8is/DINO-Foresight/dinof_highres.ckpt", *expected_names]
    assert "@9174a31e86c0ccd4df68c8c51f92ccce3313657a/" in fetched[0].sources[0]


def test_compiled_checkpoint_with_numpy_arguments_preserves_forecast(load):
    content, clips = random_models.build_dino_foresight(), calls.generate_noise(1, 4, 3, 28, 56)
    expected = calls.forecast_features(load(content), clips, 1)
    vars(content["hyper_parameters"]["args"]).update(
        heads=np.int64(2), d_layers=np.array([0, 2]), colours=np.zeros((19, 3), np.uint8), data_path=Path("/data")
    )
    content["state_dict"] = {
        f"module.{key.replace('maskvit.', 'maskvit._orig_mod.')}": value for key, value in content["state_dict"].items()
    }
    assert torch.equal(calls.forecast_features(load(content), clips, 1), expected)


def test_size_defaults_to_training_size(load, caplog):
    assert load(random_models.build_dino_foresight(grid=(16, 32)), size=None).constraints.size == (224, 448)
    assert not caplog.text


def test_incomplete_user_checkpoint_is_rejected(load, save_pca):
    content = random_models.build_dino_foresight()
    with pytest.raises(wm.UserError, match=r"contains no PCA.*pca=PATH"):
        load(remove_keys(content, *PCA_KEYS))
    with pytest.raises(wm.UserError, match=r"contains no backbone.*backbone='dinov2'"):
        load(remove_keys(content, "dino_v2."))
    with pytest.raises(wm.UserError, match="another PCA"):
        load(content, pca=save_pca(random_models.build_dino_foresight(seed=1)["state_dict"]))
    with pytest.raises(wm.UserError, match=r"24 wide.*backbone_heads=N"):
        load(random_models.build_dino_foresight(backbone=24))
    with pytest.raises(wm.UserError, match=r"context=4"):
        load(content, context=3)


def test_loading_is_strict_except_for_attached_head(load):
    content = random_models.build_dino_foresight()
    content["state_dict"]["head.scratch.weight"] = torch.zeros(1)
    load(content)
    with pytest.raises(wm.UserError, match=r"missing: maskvit\.transformer\.layers\.1\.2\.norm\.bias"):
        load(remove_keys(content, "maskvit.transformer.layers.1.2.norm.bias"))
    content["state_dict"]["maskvit.first_layer.0.weight"] = torch.zeros(1)
    with pytest.raises(wm.UserError, match=r"unexpected: maskvit\.first_layer\.0\.weight"):
        load(content)
    with pytest.raises(wm.UserError, match=r"no 'state_dict' .*encoder, target_encoder"):
        load(random_models.build_vjepa())


@pytest.mark.parametrize(("flag", "value"), [("seperable_window_size", 2), ("output_activation", "sigmoid")])
def test_unsupported_training_flag_is_rejected(load, flag, value):
    content = random_models.build_dino_foresight()
    setattr(content["hyper_parameters"]["args"], flag, value)
    with pytest.raises(wm.UserError, match=f"trained with {flag}="):
        load(content)


def test_size_mismatch_logs_warning(load, caplog):
    load(random_models.build_dino_foresight())
    assert not caplog.text
    load(random_models.build_dino_foresight(), size=(448, 896))
    assert "trained at 28x56" in caplog.text


@pytest.mark.parametrize("option", ["checkpoint", "pca"])
def test_pickled_code_is_not_run(load, tmp_path, option):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"pca_model": FileCreator()}, tmp_path / "bad.pth")
    with pytest.raises(wm.UserError, match="code would run"):
        load(random_models.build_dino_foresight(), **{option: tmp_path / "bad.pth"})
    assert not (tmp_path / "touched").exists()
