"""Instance segmentation with SAM 2.1, prompted by a detector's boxes.

Each frame is segmented separately, so that identity is measured by the tracker and not assumed by SAM's video memory.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np
lazy import torch

import wmeval_sdk as wm
from wmeval_plugins.video.physics.detections import Detections, colour_signatures
from wmeval_plugins.video.physics.masks import MASK_SIZE
from wmeval_plugins.video.physics.pretrained import IMAGENET_STATISTICS, PretrainedNetwork
from wmeval_sdk.arrays import Array

SAM2 = PretrainedNetwork(
    name="SAM 2",
    class_name="Sam2Model",
    repository="hf://facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5",
    checksums={
        "config.json": "860aff9751b139d83a4ad7df1e5535416fded533e0ead02625edbefcb9953cce",
        "model.safetensors": "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    },
    option="object_permanence.segmenter_checkpoint",
)
_PROMPT_CHUNK_SIZE = 16


def _segment_frame(network: Any, frame: torch.Tensor, boxes: torch.Tensor) -> Array:
    """Return the masks (N, 32, 32) within `boxes` (N, 4), which are fractions of a uint8 frame (3, H, W)."""
    side = network.config.prompt_encoder_config.image_size
    mean, deviation = boxes.new_tensor(IMAGENET_STATISTICS)[..., None, None]
    pixels = torch.nn.functional.interpolate(frame[None] / 255, (side, side), mode="bilinear", antialias=True)
    embeddings = network.get_image_embeddings((pixels - mean) / deviation)
    offsets = (torch.arange(MASK_SIZE, device=boxes.device) + 0.5) / MASK_SIZE
    grid = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), -1)
    masks = []
    for chunk in boxes.split(_PROMPT_CHUNK_SIZE):
        output = network(image_embeddings=embeddings, input_boxes=chunk[None] * side, multimask_output=False)
        points = torch.lerp(chunk[:, None, None, :2], chunk[:, None, None, 2:], grid)
        logits = torch.nn.functional.grid_sample(
            output.pred_masks[0], 2 * points - 1, padding_mode="border", align_corners=False
        )
        masks.append(logits[:, 0] > 0)
    return torch.cat(masks).cpu().numpy()


@attrs.frozen(kw_only=True, slots=False)
class Sam2(wm.Extractor):
    """For each frame: a detector's output, with `box_masks` and the colours within them as the `appearance`."""

    detector: wm.Extractor = attrs.field(converter=wm.extractor)
    """An extractor that returns a dict with image `boxes` for each frame."""
    min_score: float = 0.5
    """Less confident boxes are not segmented, and have empty masks."""
    checkpoint: Path | None = None
    """A directory with config.json and model.safetensors, to use instead of the published ones."""

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        return [*self.detector.required_weights(), *SAM2.list_weights(self.checkpoint)]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[torch.Tensor], list[dict[str, Any]]]:
        detect, network = runtime.extractor(self.detector), SAM2.load_network(self.checkpoint).to(runtime.device)

        def add_masks(frame: torch.Tensor, output: dict[str, Any]) -> dict[str, Any]:
            detections = Detections.from_frames([output], f"The detector {self.detector.name}")
            if len(detections) and not detections.boxes.size:
                raise wm.UserError(f"The detector {self.detector.name} must return image `boxes` to prompt SAM 2.")
            boxes, is_confident = detections.boxes.reshape(-1, 4), detections.scores >= self.min_score
            masks = np.zeros((len(boxes), MASK_SIZE, MASK_SIZE), bool)
            if is_confident.any():
                fractions = boxes[is_confident] / np.tile(frame.shape[:0:-1], 2)
                prompts = torch.tensor(fractions, dtype=torch.float32, device=runtime.device)
                masks[is_confident] = _segment_frame(network, frame.to(runtime.device), prompts)
            return {**output, "box_masks": masks, "appearance": colour_signatures(frame.cpu().numpy(), boxes, masks)}

        return torch.no_grad()(lambda frames: list(map(add_masks, frames, detect(frames), strict=True)))
