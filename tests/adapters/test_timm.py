import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.testing import assert_close

import wmeval_sdk as wm
from tests.adapters import calls
from wmeval_sdk.storage import describe

FRAMES = calls.generate_noise(2, 3, 64, 96)


def save_model(directory, model_name, **arguments):
    torch.manual_seed(0)
    network = timm.create_model(model_name, **arguments).eval()
    safetensors.torch.save_file(network.state_dict(), path := directory / "model.safetensors")
    return network, path


def normalize(network, frames):
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return (frames - mean) / std


@pytest.mark.parametrize(
    ("model_name", "arguments", "patch"),
    [
        ("test_vit.r160_in1k", {"dynamic_img_size": True}, 16),
        ("deit_tiny_distilled_patch16_224", {"dynamic_img_size": True}, 16),
        ("test_resnet.r160_in1k", {"num_classes": 7}, 32),
        ("swin_tiny_patch4_window7_224", {"strict_img_size": False, "num_classes": 0}, 32),
    ],
)
@torch.no_grad()
def test_dense_features_match_timm(tmp_path, model_name, arguments, patch):
    network, path = save_model(tmp_path, model_name, **arguments)
    encoder = wm.extractor("timm", model_name=model_name, checkpoint=path)
    (expected,) = network.forward_intermediates(normalize(network, FRAMES), 1, norm=True, intermediates_only=True)
    assert (encoder.patch, encoder.encoder_name) == (patch, f"timm-{model_name}")
    assert expected.shape[2:] == (64 // patch, 96 // patch)
    assert_close(wm.Runtime("cpu").extractor(encoder)(FRAMES), expected.movedim(1, -1))


@torch.no_grad()
def test_fixed_size_model_is_resized_both_ways(tmp_path):
    network, path = save_model(tmp_path, "mixer_s32_224")
    pixels = normalize(network, interpolate(FRAMES, (224, 224), mode="bilinear", antialias=True))
    expected = interpolate(network.forward_features(pixels).mT.unflatten(2, (7, 7)), (2, 3), mode="bilinear")
    encode = wm.Runtime("cpu").extractor(wm.extractor("timm", model_name="mixer_s32_224", checkpoint=path))
    assert_close(encode(FRAMES), expected.movedim(1, -1))


@torch.no_grad()
def test_pooled_features_match_timm(tmp_path):
    network, path = save_model(tmp_path, "test_vit.r160_in1k")
    network.reset_classifier(0)
    frames = (FRAMES * 255).round().byte()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.fromarray(frame.movedim(0, -1).numpy())) for frame in frames]))
    extractor = wm.extractor("timm-pooled", model_name="test_vit.r160_in1k", checkpoint=path)
    assert_close(wm.Runtime("cpu").extractor(extractor)(frames), expected)


def test_frechet_distance_names_model_and_records_checksum(tmp_path):
    _, path = save_model(tmp_path, "test_resnet")
    extractor = wm.extractor("timm", model_name="timm/test_resnet.r160_in1k", checkpoint=path)
    videos = {"a": np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)}
    recipe = wm.recipe("video-quality", data=videos, metrics=[wm.metric("frechet_distance", extractor=extractor)])
    result = wm.evaluate(recipe, "copy-last")
    assert result["frechet_distance/timm-test_resnet.r160_in1k"].value > 0
    assert path.name in result.provenance["weights"]
    assert describe(extractor)["use"] == "timm"


def test_invalid_name_and_checkpoint_are_rejected(tmp_path):
    with pytest.raises(wm.UserError, match=r"nearest are resnet18\.a1_in1k"):
        wm.extractor("timm", model_name="resnet18.a1_in1")
    network, path = save_model(tmp_path, "test_resnet", num_classes=7)
    safetensors.torch.save_file(dict(list(network.state_dict().items())[1:]), path)
    with pytest.raises(wm.UserError, match=r"(?s)not a state dict of test_resnet.*Missing"):
        wm.extractor("timm", model_name="test_resnet", checkpoint=path).load(wm.Runtime("cpu"))


@pytest.mark.parametrize("size", ["large", "giant"])
def test_dinov2_sizes_name_timm_repositories(size):
    encoder = wm.extractor("dinov2", size=size)
    (weights,) = encoder.required_weights()
    assert weights.name == f"{timm.get_pretrained_cfg(encoder.encoder_name).hf_hub_id}/model.safetensors"
