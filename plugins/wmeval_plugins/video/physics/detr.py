"""The DETR ResNet-50 detector of COCO's classes."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

import attrs
import torch
from torch.nn.functional import interpolate
from torch.nn.utils.fusion import fuse_conv_bn_weights
lazy from torchvision.ops import batched_nms

import wmeval_sdk as wm
from wmeval_plugins.video.physics.detections import colour_signatures
from wmeval_plugins.video.physics.pretrained import IMAGENET_STATISTICS, PretrainedNetwork
from wmeval_sdk.arrays import Array

_DETR = PretrainedNetwork(
    name="DETR",
    class_name="DetrForObjectDetection",
    repository="hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    checksums={
        "config.json": "e7bcf3992363f27717a863f14b193140ad2e41d4338ee012730e58a92cae17e6",
        "model.safetensors": "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
    },
    option="object_permanence.detector.checkpoint",
)
_MIN_SCORE = 0.1
_NMS_IOU_THRESHOLD = 0.7  # the IoU above which the lower-scoring of two boxes of a class is a duplicate


def _fold_batch_norms(network: torch.nn.Module) -> None:
    """Merge each frozen batch norm into the convolution before it, which saves a pass over its output."""
    for (_, convolution), (name, norm) in itertools.pairwise(list[Any](network.named_modules())):
        if isinstance(convolution, torch.nn.Conv2d) and hasattr(norm, "running_var"):
            convolution.weight, convolution.bias = fuse_conv_bn_weights(
                convolution.weight, convolution.bias, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
            )
            network.set_submodule(name, torch.nn.Identity())


def _select_detections(
    frame: torch.Tensor, boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor
) -> dict[str, Array]:
    """Return a frame's detections after non-maximum suppression, in descending order of score."""
    indices = batched_nms(boxes, scores, labels, _NMS_IOU_THRESHOLD)
    indices = indices[scores[indices] >= _MIN_SCORE]
    detections = {"boxes": boxes[indices].numpy(), "scores": scores[indices].numpy(), "labels": labels[indices].numpy()}
    return detections | {"appearance": colour_signatures(frame.numpy(), detections["boxes"])}


@attrs.frozen(kw_only=True, slots=False)
class Detr(wm.Extractor):
    """For each frame: `boxes` in its pixels, `scores`, `labels` that index `classes`, and an `appearance`."""

    size: int = attrs.field(default=800, validator=[attrs.validators.ge(32), attrs.validators.le(2048)])
    """The short side that frames are scaled to, unless the long one would exceed 1333/800 of it."""
    merged: tuple[str, ...] = ("car", "truck", "bus")
    """Classes that count as the first of them. DETR alternates between these, which would end a track."""
    checkpoint: Path | None = None
    """A directory with config.json and model.safetensors, to use instead of the published ones."""

    def check_installed(self) -> None:
        """Raise `Unavailable` if transformers is missing, without importing it."""
        _DETR.check_installed()

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return _DETR.list_weights(self.checkpoint)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return _DETR.read_config(self.checkpoint)

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        names = self._config["id2label"]
        return [names[str(label)] for label in range(len(names))]

    def _compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the network's input (H, W), rounded as DetrImageProcessor does."""
        short_side, long_side = sorted((height, width))
        side = min(self.size, self.size * 1333 // 800 * short_side / long_side)
        sides = round(side), int(side * long_side / short_side)
        return sides if height <= width else sides[::-1]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[torch.Tensor], list[dict[str, Array]]]:
        classes = self.classes
        for name in set(self.merged) - set(classes):
            raise wm.unknown("class to merge", name, classes)
        network = _DETR.load_network(self.checkpoint)
        _fold_batch_norms(network)
        network.to(runtime.device, memory_format=torch.channels_last)
        merged_indices = [classes.index(self.merged[0]) if name in self.merged else i for i, name in enumerate(classes)]
        merge = torch.eye(len(classes), device=runtime.device)[merged_indices]
        mean, deviation = merge.new_tensor(IMAGENET_STATISTICS)[..., None, None]

        def detect(frames: torch.Tensor) -> list[dict[str, Array]]:
            height, width = frames.shape[-2:]
            outputs: list[dict[str, Array]] = []
            for chunk in frames.split(runtime.batch_size(cpu=1, gpu=16)):
                pixels = chunk.to(runtime.device, memory_format=torch.channels_last) / 255
                pixels = interpolate(pixels, self._compute_input_size(height, width), mode="bilinear", antialias=True)
                output = network((pixels - mean) / deviation)
                scores, labels = (output.logits.softmax(-1)[..., :-1] @ merge).max(-1)  # the last class is "none"
                centres, sizes = output.pred_boxes.chunk(2, -1)
                boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1).clamp(0, 1)
                boxes = boxes * boxes.new_tensor([width, height] * 2)
                outputs += map(
                    _select_detections, *(tensor.cpu() for tensor in (chunk, boxes, scores, labels)), strict=False
                )
            return outputs

        return torch.no_grad()(detect)
