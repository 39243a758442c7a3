"""Any image-to-video or video-to-video pipeline of diffusers, as a pixel model."""

import inspect
import re
from annotationlib import Format
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, override

import attrs
lazy import numpy as np
lazy import torch
lazy from PIL import Image

import wmeval_sdk as wm
from wmeval_adapters.pipeline_loading import DEFAULT_PROMPT, Dtype, PipelineDirectory, import_diffusers, load_pipeline
from wmeval_sdk.storage import digest

if TYPE_CHECKING:
    from torch import Tensor

_CONTEXT_STRIDES = {
    "CogVideoXImageToVideoPipeline": 1,
    "Cosmos2VideoToWorldPipeline": 4,
    "CosmosVideoToWorldPipeline": 8,
    "HunyuanSkyreelsImageToVideoPipeline": 1,
    "HunyuanVideo15ImageToVideoPipeline": 1,
    "Kandinsky5I2VPipeline": 1,
    "LTX2ImageToVideoPipeline": 1,
    "LTXConditionPipeline": 8,
    "LTXImageToVideoPipeline": 1,
    "SanaImageToVideoPipeline": 1,
    "SkyReelsV2ImageToVideoPipeline": 1,
    "WanImageToVideoPipeline": 1,
}
"""The classes whose source conditions the first latent frames on the context, and decodes those frames too.

The value is the number of frames in each latent frame but the first. A partial latent frame is not conditioned on.
"""
_EDITING_CLASSES = frozenset({
    "AnimateDiffVideoToVideoPipeline", "CogVideoXVideoToVideoPipeline", "LucyEditPipeline", "WanVideoToVideoPipeline",
})  # fmt: skip
"""The classes that return one frame for each input frame."""
_MANAGED_ARGUMENTS = frozenset({
    "image", "video", "conditions", "frame_index", "prompt", "height", "width", "num_frames", "frames", "generator",
    "latents", "output_type", "return_dict",
})  # fmt: skip
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/[\w.-]+)(?:@(.+))?")


def _get_parameters(pipeline_class: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline_class.__call__, annotation_format=Format.STRING).parameters


def _get_component_identity(component: Any) -> Any:
    """Return what identifies a pipeline or one of its components, without the attributes that a call sets."""
    if hasattr(component, "get_vocab"):
        return type(component).__name__, component.get_vocab(), component.model_max_length
    config = getattr(component, "config", None)
    if not isinstance(config, Mapping):
        return component
    settings = {name: value for name, value in config.items() if not name.startswith("_")}
    return type(component), settings, component if isinstance(component, torch.nn.Module) else None


@attrs.define(kw_only=True, eq=False)
class Diffusers(wm.PixelAdapter):
    """Runs an image-to-video or video-to-video pipeline of diffusers, one sample at a time."""

    pipeline: Any
    """A Hub id (`OWNER/NAME[@REVISION]`), a directory, or a loaded pipeline."""
    size: tuple[int, int]
    """(H, W) of the generated frames."""
    clip_frames: int = attrs.field(validator=attrs.validators.ge(1))
    """The pipeline's `num_frames`. It is the same at every horizon, since it affects quality."""
    context: int = attrs.field(default=1, validator=attrs.validators.ge(1))
    """The number of context frames. One is passed as `image` if the pipeline has that argument, and more as `video`."""
    repeats_context: bool | None = None
    """Whether the output starts with the context frames, which are then dropped. Required for an unknown class."""
    pad_context: bool = False
    """Whether the last context frame is repeated up to `clip_frames`, for a pipeline that edits a video."""
    pipeline_class: str | None = None
    """The name of the class to load, if it is not the saved one, such as `LTXImageToVideoPipeline`."""
    prompt: str = DEFAULT_PROMPT
    """The prompt for samples that have none."""
    arguments: Mapping[str, Any] = attrs.field(factory=dict)
    """Further arguments of the pipeline's call, such as `num_inference_steps`."""
    fit: Literal["stretch", "letterbox"] = "letterbox"
    """How frames are resized to `size`."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 on a CUDA device that supports it natively, and float32 elsewhere."""
    offload: bool = False
    """Whether each network is offloaded to the CPU while it is idle."""

    optional_conditions = ("prompt",)
    incidental = ("pipeline", "offload")

    _pipeline: Any = attrs.field(init=False, default=None, repr=False)
    _progress_bar_config: Any = attrs.field(init=False, default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.clip_frames <= self._repeated_count:
            raise ValueError(f"`clip_frames` must exceed `context`, got {self.clip_frames} and {self.context}")
        if self.pad_context and self.repeats_context is False:
            raise ValueError("`pad_context` makes the output start with the context, but `repeats_context` is false")
        if not isinstance(self.arguments, Mapping):
            raise ValueError(f"`arguments` must be a table such as {{num_inference_steps=20}}, got {self.arguments!r}")
        if managed_names := sorted(_MANAGED_ARGUMENTS & self.arguments.keys()):
            raise ValueError(f"`arguments` must not contain {managed_names[0]}, which the adapter controls")
        if self._is_live:
            if not isinstance(self.pipeline, import_diffusers().DiffusionPipeline):
                raise ValueError(f"`pipeline` must be a Hub id, a directory or a pipeline, got {self.pipeline!r}")
            if self.pipeline_class or self.offload or self.dtype != "auto":
                raise ValueError("`pipeline_class`, `dtype` and `offload` do not apply to a loaded pipeline")
            self._validate_class(type(self.pipeline))

    @property
    def _is_live(self) -> bool:
        return not isinstance(self.pipeline, str | Path)

    @property
    def _repeated_count(self) -> int:
        """The number of leading output frames to drop. `_validate_class` accepts None only if they are the context."""
        return 0 if self.repeats_context is False else self.context

    @property
    @override
    def constraints(self) -> wm.Constraints:
        return wm.Constraints(
            context=self.context, spacing=1, max_steps=self.clip_frames - self._repeated_count,
            size=self.size, fit=self.fit, batch=1, conditions=("prompt",),
        )  # fmt: skip

    @override
    def __wmeval_describe__(self) -> dict[str, Any]:
        description = super().__wmeval_describe__()
        if self._is_live:  # any other pipeline is identified by the checksums of its files
            components = self.pipeline.components | {"": self.pipeline}
            identity = digest({name: _get_component_identity(component) for name, component in components.items()})
            description["options"]["pipeline"] = f"{type(self.pipeline).__name__} sha256:{identity[:16]}"
        return description

    def _validate_alignment(self, pipeline_class: type) -> None:
        """Raise `UserError` unless it is known which output frame follows the context."""
        name = pipeline_class.__name__
        known_name = name if pipeline_class.__module__.startswith("diffusers.") else None
        if known_name in _EDITING_CLASSES and not self.pad_context:
            raise wm.UserError(
                f"{name} edits its input frames, and generates none after them. To let it edit copies of the last "
                f"context frame, use {wm.format_setting('model.pad_context', True)}."
            )
        if known_name in _CONTEXT_STRIDES:
            if self.repeats_context is False or self.pad_context:
                raise wm.UserError(f"{name} continues and repeats its context. Unset `repeats_context`, `pad_context`.")
            if (self.context - 1) % (stride := _CONTEXT_STRIDES[name]):
                raise wm.UserError(f"`context` of {name} must be {stride}k + 1, got {self.context}.")
        elif self.repeats_context is None and not self.pad_context:
            raise wm.UserError(
                f"It is not known whether the output of {name} starts with its conditioning frames, and a wrong "
                f"choice would shift every scored frame. Use {wm.format_setting('model.repeats_context', True)} if it "
                f"does, and {wm.format_setting('model.repeats_context', False)} if it starts with the next frame."
            )

    def _select_input_name(self, pipeline_class: type) -> str:
        """Return the argument that receives the context."""
        names = ("image", "video") if self.context == 1 and not self.pad_context else ("video",)
        if name := next((name for name in names if name in _get_parameters(pipeline_class)), None):
            return name
        raise wm.UserError(
            f"{pipeline_class.__name__} has no argument {' or '.join(names)} for a `context` of {self.context}. Change "
            f"that, or select a class that has one with {wm.format_setting('model.pipeline_class', 'CLASS')}."
        )

    def _validate_class(self, pipeline_class: type) -> None:
        parameters = _get_parameters(pipeline_class)
        self._select_input_name(pipeline_class)
        with wm.ErrorCollector() as errors:
            for name in sorted(self.arguments.keys() - parameters.keys()):
                errors.add_error(wm.unknown(f"argument of {pipeline_class.__name__}:", name, parameters))
            self._validate_alignment(pipeline_class)

    def _select_class(self, saved_name: str) -> type:
        name, diffusers = str(self.pipeline_class or saved_name), import_diffusers()
        if not name.endswith("Pipeline") or not isinstance(pipeline_class := getattr(diffusers, name, None), type):
            raise wm.UserError(f"diffusers has no pipeline class {name}. Load it in Python, and pass the object.")
        self._validate_class(pipeline_class)
        return pipeline_class

    @override
    def required_weights(self) -> list[wm.Weights]:
        if self._is_live:
            return []
        source, revision = str(Path(self.pipeline).expanduser()), None
        if isinstance(self.pipeline, str) and not Path(source).exists() and (match := _HUB_ID.fullmatch(self.pipeline)):
            source, revision = match[1], match[2] or "main"
        return [
            PipelineDirectory(
                source, option="model.pipeline", revision=revision, validate_class=self._select_class,
                patterns=("model_index.json", "*/*.json", "*/*.safetensors", "*/*.model"),
            )
        ]  # fmt: skip

    @override
    def load(self, runtime: wm.Runtime) -> None:
        if self._is_live:  # the engine moves its networks to the device, and back
            self._pipeline = self.pipeline
            self._progress_bar_config = getattr(self.pipeline, "_progress_bar_config", {})
            self.pipeline.set_progress_bar_config(disable=True)
        else:
            directory = self.required_weights()[0].fetch()
            self._pipeline = load_pipeline(
                self._select_class, directory, runtime.device, self.dtype, offload=self.offload
            )

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        prompts = past.conditions.get("prompt", [None] * len(past.frames))
        clips = [self._generate_clip(*sample) for sample in zip(past.frames, prompts, past.seeds, strict=True)]
        return torch.stack([clip[:steps] for clip in clips]).to(past.frames.device, torch.float32)

    def _generate_clip(self, context_frames: Tensor, prompt: str | None, seed: int) -> Tensor:
        """Return all (T, 3, H, W) frames that the pipeline generates after `context_frames`."""
        pipeline_class, device = type(self._pipeline), context_frames.device
        images = list(map(Image.fromarray, (context_frames * 255).round().byte().movedim(1, -1).cpu().numpy()))
        images += images[-1:] * (self.clip_frames - len(images)) * self.pad_context
        input_name, parameters = self._select_input_name(pipeline_class), _get_parameters(pipeline_class)
        # LTXConditionPipeline takes a list of videos.
        video: Any = [images] if "frame_index" in parameters else images
        available_arguments = {
            input_name: images[0] if input_name == "image" else video,
            "prompt": prompt or self.prompt,
            "height": self.size[0],
            "width": self.size[1],
            "num_frames" if "num_frames" in parameters else "frames": self.clip_frames,
            "generator": torch.Generator().manual_seed(seed),
            "output_type": "np",
        }
        arguments = {name: value for name, value in available_arguments.items() if name in parameters}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed + 1)  # some pipelines sample their VAE's posterior without `generator`
            clip = np.asarray(self._pipeline(**arguments, **self.arguments)[0][0])
        if clip.shape[1:] != (*self.size, 3) or len(clip) < self.clip_frames:
            raise wm.UserError(
                f"{pipeline_class.__name__} returned frames of shape {clip.shape}; expected "
                f"{(self.clip_frames, *self.size, 3)}. Set `clip_frames` and `size` to values that it supports."
            )
        return torch.from_numpy(clip[self._repeated_count :]).movedim(-1, 1)

    @override
    def close(self) -> None:
        if self._progress_bar_config is not None:
            self.pipeline.set_progress_bar_config(**self._progress_bar_config)
        self._pipeline = self._progress_bar_config = None
