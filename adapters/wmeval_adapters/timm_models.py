"""Any timm model, as a dense encoder or as an extractor of pooled features."""

import difflib
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import attrs
lazy import timm
lazy import torch
lazy from PIL import Image
lazy from torch.nn.functional import interpolate

import wmeval_sdk as wm
from wmeval_sdk.storage import load_tensors, strip_wrapper_prefixes

if TYPE_CHECKING:
    from torch import Tensor

_ANY_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}
"""The constructor arguments with which timm's ViTs and Swins accept any input size."""


def _convert_model_name(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


@functools.cache
def _inspect_architecture(model_name: str) -> tuple[int | None, dict[str, bool]]:
    """Return the stride of the last feature map, and the applicable `_ANY_SIZE_ARGUMENTS`. No weights are read."""
    with torch.device("meta"):
        network = timm.create_model(model_name)
    bases: Any = type(network).__mro__
    signatures = [inspect.signature(base.__init__, annotation_format=Format.STRING) for base in bases]
    names = {name for signature in signatures for name in signature.parameters}
    stages = getattr(network, "feature_info", None)
    stride = stages[len(stages) - 1]["reduction"] if stages else None
    return stride, {name: value for name, value in _ANY_SIZE_ARGUMENTS.items() if name in names}


@attrs.frozen(kw_only=True)
class _TimmModel(wm.Extractor):
    model_name: str = attrs.field(converter=_convert_model_name)
    """A name in timm's registry, such as `resnet50.a1_in1k`. Its tag selects the weights and the normalization."""
    checkpoint: Path | None = None
    """A state dict that replaces the published weights. Its classifier may have any number of classes."""

    def __attrs_post_init__(self) -> None:
        known_names = timm.list_pretrained() if "." in self.model_name else timm.list_models()
        if self.model_name not in known_names:
            nearest_names = difflib.get_close_matches(self.model_name, known_names)
            raise ValueError(
                f"`model_name` must be in timm.list_pretrained() or timm.list_models(), got '{self.model_name}'"
                + f"; the nearest are {', '.join(nearest_names)}" * bool(nearest_names)
            )

    @property
    def _registered_name(self) -> str:
        return super().name

    @property
    @override
    def name(self) -> str:
        return f"{self._registered_name}-{self.model_name}"

    @override
    def __wmeval_describe__(self) -> dict[str, Any]:
        return super().__wmeval_describe__() | {"use": self._registered_name}

    @override
    def required_weights(self) -> Iterable[wm.Weights]:
        if self.checkpoint:
            return [wm.Weights(self.checkpoint)]
        config = timm.get_pretrained_cfg(self.model_name)
        if config and config.hf_hub_id:
            return [wm.Weights(f"hf://{config.hf_hub_id}/{config.hf_hub_filename or 'model.safetensors'}")]
        if config and config.url:
            return [wm.Weights(config.url)]
        raise wm.UserError(f"timm has no weights for {self.model_name}. Set the extractor's option `checkpoint`.")

    def _build_network(self, device: torch.device, **arguments: Any) -> Any:
        (weights,) = self.required_weights()
        path = weights.fetch()
        state = strip_wrapper_prefixes(load_tensors(path))
        overlay: dict[str, Any] = {"state_dict": state}
        if self.checkpoint:  # timm loads strictly only if the class count equals that of the configuration
            names = getattr(timm.get_pretrained_cfg(self.model_name), "classifier", None) or "head"
            classifier = state.get(f"{names if isinstance(names, str) else names[0]}.weight", ())
            overlay |= {"num_classes": len(classifier), "label_offset": 0}
            arguments["num_classes"] = len(classifier)
        try:
            network = timm.create_model(self.model_name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
        except (RuntimeError, KeyError, AttributeError) as error:
            raise wm.UserError(f"{path} is not a state dict of {self.model_name}: {str(error)[:400]}") from error
        network.pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
        return network.eval().requires_grad_(False).to(device)


@attrs.frozen(kw_only=True)
class Timm(_TimmModel, wm.Encoder):
    """Maps frames (N, 3, H, W) to the output of `forward_features`, as (N, H / patch, W / patch, C)."""

    @property
    @override
    def patch(self) -> int:
        if (stride := _inspect_architecture(self.model_name)[0]) is None:
            raise wm.UserError(f"{self.model_name} declares no feature map. Use the extractor timm-pooled.")
        return stride

    def _compute_feature_map(self, network: Any, pixels: Tensor) -> Tensor:
        """Return the last feature map as (N, C, h, w), whatever the layout of the architecture."""
        features = network.forward_features(pixels)
        if isinstance(features, torch.Tensor) and features.ndim == 4:
            is_channels_last = getattr(network, "output_fmt", None) == "NHWC" or (
                features.shape[1] != network.num_features == features.shape[3]
            )
            return features.movedim(-1, 1) if is_channels_last else features
        grid = pixels.shape[2] // self.patch, pixels.shape[3] // self.patch
        prefix_count = getattr(network, "num_prefix_tokens", 0)
        if isinstance(features, torch.Tensor) and features.shape[1:-1] == (prefix_count + grid[0] * grid[1],):
            return torch.unflatten(features[:, prefix_count:].mT, 2, grid)
        if not hasattr(network, "forward_intermediates"):
            raise wm.UserError(f"The output of {self.model_name} is not a grid. Use the extractor timm-pooled.")
        return network.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)[0]

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        any_size_arguments = _inspect_architecture(self.model_name)[1]
        network = self._build_network(runtime.device, **any_size_arguments)
        config = network.pretrained_cfg
        has_fixed_size = config.get("fixed_input_size") and not any_size_arguments
        mean, std = torch.tensor([config["mean"], config["std"]], device=runtime.device)[..., None, None]

        def encode(frames: Tensor) -> Tensor:
            frames = frames.to(runtime.device)
            frames = frames / 255 if frames.dtype == torch.uint8 else frames
            grid = frames.shape[2] // self.patch, frames.shape[3] // self.patch
            if has_fixed_size:
                frames = interpolate(frames, config["input_size"][1:], mode="bilinear", antialias=True)
            features = self._compute_feature_map(network, (frames - mean) / std)
            if features.shape[2:] != grid:  # a fixed input size, or unpadded convolutions
                features = interpolate(features, grid, mode="bilinear")
            return features.movedim(1, -1).contiguous()

        return encode


@attrs.frozen(kw_only=True)
class PooledTimm(_TimmModel):
    """Maps T frames to the (T, C) input of the classifier, after timm's evaluation transform for the model."""

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Tensor], Tensor]:
        network = self._build_network(runtime.device)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

        def extract_features(frames: Tensor) -> Tensor:
            images = map(Image.fromarray, frames.movedim(1, -1).cpu().numpy())
            pixels = torch.stack([transform(image) for image in images]).to(runtime.device)
            return network.forward_head(network.forward_features(pixels), pre_logits=True).clone()

        return extract_features
