import json

import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.video.networks.i3d import I3d
from wmeval_sdk.storage import digest_file


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "oracles" / "fvd" / "expected.json").read_text())


@pytest.fixture(scope="module")
def clips(shared, expected):
    def read_clip(directory, start, step):
        paths = sorted((shared / directory).glob("*.jpg"))
        return np.stack([np.asarray(Image.open(paths[start + step * index]).convert("RGB")) for index in range(16)])

    return {
        side: {f"{side}{index}": read_clip(**entry) for index, entry in enumerate(entries)}
        for side, entries in expected["clips"].items()
    }


class FeatureRecorder(wm.Metric):
    """Stores the features that another metric's extractor computes in the same run."""

    def __init__(self, metric):
        self.needs, self._features = metric.needs, {}

    def measure(self, batch):
        self._features |= {sample.id: row for sample, row in zip(batch.samples, batch[self.needs[0]], strict=True)}
        return [0] * len(batch)


@pytest.mark.parametrize("preprocessing", ["stretch", "crop"])
def test_fvd_matches_oracle_with_published_weights(shared, expected, clips, preprocessing):
    checkpoint = shared / "data" / "weights" / "i3d_pretrained_400.pt"
    metric = wm.metric("fvd", checkpoint=checkpoint, preprocessing=preprocessing)
    recorder = FeatureRecorder(metric)
    recipe = wm.recipe("video-quality", data=clips["reference"], metrics=[metric, recorder])
    result = wm.evaluate(recipe, predictions=clips["generated"])

    expected_features = np.load(shared / "oracles" / "fvd" / "features.npz")
    for side, videos in clips.items():
        features = torch.cat([recorder._features[name] for name in videos]).numpy()
        reference = expected_features[f"{preprocessing}/{side}"]
        assert np.abs(features - reference).max() <= 1e-4 * np.abs(reference).max()
        assert result[f"fvd/n_{side}"].value == len(videos)
    matches = [name for name, value in expected["fvd"].items() if result["fvd"].value == pytest.approx(value, rel=1e-4)]
    assert matches == [preprocessing]


def test_default_download_matches_oracle_checkpoint(shared):
    (default,) = I3d().required_weights()
    assert default.name == "i3d_pretrained_400.pt"
    assert default.sha256 == digest_file(shared / "data" / "weights" / default.name)
