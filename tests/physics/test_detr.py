import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from matplotlib import cbook
from PIL import Image

import wmeval_sdk as wm
from tests.physics.scenes import evaluate_metric, make_blank_video

SMALL = wm.extractor("detr", size=192, merged=())


@pytest.fixture(scope="module")
def checkpoint_directory():
    """The Hub cache directory of the published files."""
    config, _ = (file.fetch() for file in SMALL.required_weights())
    return config.parent


@pytest.fixture(scope="module")
def portrait():
    """The 600x512 photograph in Matplotlib's sample data."""
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return np.array(image)


@pytest.fixture
def offline(checkpoint_directory, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_detr_matches_transformers_pipeline_offline(checkpoint_directory, offline, portrait):
    import transformers

    image = portrait
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 192, "longest_edge": 319})
    with torch.no_grad():
        output = transformers.DetrForObjectDetection.from_pretrained(checkpoint_directory)(
            **processor(image, return_tensors="pt")
        )
    (expected,) = processor.post_process_object_detection(output, 0.5, [image.shape[:2]])
    (actual,) = wm.Runtime("cpu").extractor(SMALL)(torch.from_numpy(image).movedim(-1, 0)[None])
    best = expected["scores"].argmax()
    assert SMALL.classes[actual["labels"][0]] == SMALL.classes[expected["labels"][best]] == "tie"
    # The processor rounds the resized image to integer levels.
    assert actual["scores"][0] == pytest.approx(expected["scores"][best].item(), abs=2e-3)
    np.testing.assert_allclose(actual["boxes"][0], expected["boxes"][best].numpy().clip(0, [512, 600] * 2), atol=1)


@pytest.mark.parametrize("size", [(375, 1242), (480, 854), (427, 241), (600, 600), (900, 1600), (33, 1000)])
def test_input_size_matches_image_processor(size):
    from transformers.image_transforms import get_size_with_aspect_ratio

    assert wm.extractor("detr")._compute_input_size(*size) == get_size_with_aspect_ratio(size, 800, 1333)


def test_vanishing_person_is_detected_from_pixels(portrait):
    intact = np.full((8, 150, 200, 3), 200, np.uint8)
    intact[:, 25:125, 55:141] = portrait[::6, ::6]
    vanishing = intact.copy()
    vanishing[2:] = 200
    metric = wm.metric("object_permanence", detector=wm.extractor("detr", size=150), tracker="boxes")
    result = evaluate_metric(metric, {"portrait": vanishing}, {"portrait": intact[:2]})
    assert (result["object_permanence"].value, result["reference/object_permanence"].value) == (25, 100)
    assert ("vanished", "person") in [(record["event"], record["object"]) for record in result.records]


def test_checkpoint_with_missing_weights_is_rejected(checkpoint_directory, tmp_path):
    shutil.copy(checkpoint_directory / "config.json", tmp_path)
    safetensors.torch.save_file({"bbox_predictor.layers.0.bias": torch.zeros(256)}, tmp_path / "model.safetensors")
    with pytest.raises(wm.UserError, match=r"not a checkpoint of this DETR \(missing_keys"):
        wm.Runtime("cpu").extractor(wm.extractor("detr", checkpoint=tmp_path))


def test_detr_is_unavailable_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(wm.Unavailable, match=r"wmeval-sdk\[transformers\]"):
        evaluate_metric("object_permanence", {"a": make_blank_video(2)})
