import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_plugins.video.physics.masks import crop_masks

BOXES = np.array([[30.0, 20, 130, 100], [0, 0, 9, 9]])


class FixedDetector(wm.Extractor):
    def load(self, runtime):
        return lambda frames: [{"boxes": BOXES, "scores": np.array([0.95, 0.2])}] * len(frames)


def test_sam2_segments_rendered_triangle():
    y, x = np.mgrid[:120, :200] + 0.5
    triangle = (x > 30) & (y < 100) & (y - 20 > 0.8 * (x - 30))
    frame = np.where(triangle, *np.uint8([[220, 30, 30], [90, 140, 200]])[..., None, None])
    need, *_ = wm.metric("object_permanence", detector=FixedDetector(), tracker="masks").needs
    (output,) = wm.Runtime("cpu").extractor(need.extractor)(torch.from_numpy(frame)[None])
    actual, expected = output["box_masks"][0], crop_masks(triangle[None], BOXES[:1])[0]
    assert (actual & expected).sum() / (actual | expected).sum() > 0.9
    assert not output["box_masks"][1].any()


def test_default_metric_requires_detr_and_sam2_weights():
    need, *_ = wm.metric("object_permanence").needs
    repositories = {str(weights.sources[0]).split("@")[0] for weights in need.extractor.required_weights()}
    assert repositories == {"hf://facebook/detr-resnet-50", "hf://facebook/sam2.1-hiera-tiny"}
