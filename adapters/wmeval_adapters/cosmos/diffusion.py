"""The Cosmos video-to-world pipelines of diffusers, under the forecasting protocol."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, override

import attrs
lazy import torch
lazy from huggingface_hub import constants

import wmeval_sdk as wm
from wmeval_adapters.pipeline_loading import (
    DEFAULT_PROMPT,
    Dtype,
    PipelineDirectory,
    describe_download_failure,
    import_diffusers,
    load_pipeline,
)

if TYPE_CHECKING:
    from torch import Tensor

_OPTIONAL_POSITIVE: Any = attrs.validators.optional(attrs.validators.ge(1))


@attrs.frozen
class _Variant:
    """A published model."""

    pipeline: str
    repository: str
    clip_frame_count: int
    stride: int
    """Frames per latent frame. The first is encoded alone, so clips and contexts have `stride * k + 1` frames."""
    revision: str = "main"


_VARIANTS = {
    "1.0-7B": _Variant("CosmosVideoToWorldPipeline", "Cosmos-1.0-Diffusion-7B-Video2World", 121, 8),
    "2-2B": _Variant("Cosmos2VideoToWorldPipeline", "Cosmos-Predict2-2B-Video2World", 93, 4),
    "2-14B": _Variant("Cosmos2VideoToWorldPipeline", "Cosmos-Predict2-14B-Video2World", 93, 4),
    "2.5-2B": _Variant("Cosmos2_5_PredictBasePipeline", "Cosmos-Predict2.5-2B", 93, 4, "diffusers/base/post-trained"),
}


@attrs.frozen
class _Guardrail(wm.Weights):
    """The Hub repositories of a pipeline's safety checker.

    They differ between releases of cosmos_guardrail, so the checker is constructed once, which downloads them.
    """

    pipeline: str = attrs.field(kw_only=True)

    @override
    def fetch(self) -> Path:
        try:
            sys.modules[getattr(import_diffusers(), self.pipeline).__module__].CosmosSafetyChecker()
        except ImportError as error:  # the licence requires the guardrail, which is a separate package
            raise wm.Unavailable(f"cosmos-predict cannot start: {error}") from error
        except OSError as error:
            raise wm.UserError(describe_download_failure("the weights of Cosmos's guardrail", error)) from error
        return Path(constants.HF_HUB_CACHE)


def _patch_safety_checker(checker: Any) -> None:
    """Make `checker` raise `Refusal` when it blocks. The pipelines otherwise fail with a generic error."""
    check_text, check_video = checker.check_text_safety, checker.check_video_safety

    def require_safe_text(prompt: str) -> bool:
        if not check_text(prompt):
            raise wm.Refusal("Cosmos's guardrail blocked the prompt")
        return True

    def require_safe_video(frames: Any) -> Any:
        if (filtered_frames := check_video(frames)) is None:
            raise wm.Refusal("Cosmos's guardrail blocked the video")
        return filtered_frames

    checker.check_text_safety, checker.check_video_safety = require_safe_text, require_safe_video


@attrs.define(kw_only=True, eq=False)
class CosmosPredict(wm.PixelAdapter):
    """Runs a video-to-world diffusion pipeline. Options left at None take the pipeline's defaults."""

    variant: Literal["1.0-7B", "2-2B", "2-14B", "2.5-2B"] = "2-2B"
    """The published model."""
    checkpoint: Path | None = None
    """A directory with a pipeline of the variant's class, which replaces the published one."""
    size: tuple[int, int] = (704, 1280)
    """(H, W) of the generated frames, in multiples of 16."""
    context: int | None = attrs.field(default=None, validator=_OPTIONAL_POSITIVE)
    """The number of context frames. By default two latent frames: 9 frames for 1.0, and 5 for the others."""
    clip_frames: int | None = attrs.field(default=None, validator=_OPTIONAL_POSITIVE)
    """The generated clip's length, including its context. It is the same at every horizon, since it affects quality."""
    prompt: str = DEFAULT_PROMPT
    """The prompt for samples that have none."""
    inference_steps: int | None = attrs.field(default=None, validator=_OPTIONAL_POSITIVE)
    """The number of denoising steps."""
    guidance: float | None = None
    """The classifier-free guidance scale."""
    fps: int | None = attrs.field(default=None, validator=_OPTIONAL_POSITIVE)
    """The frame rate that the model is conditioned on."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 on a CUDA device that supports it natively, and float32 elsewhere."""
    offload: bool = False
    """Whether each network is offloaded to the CPU while it is idle."""

    version = 2
    optional_conditions = ("prompt",)
    incidental = ("checkpoint", "offload")

    _pipeline: Any = attrs.field(init=False, default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        stride, (context_count, clip_count) = _VARIANTS[self.variant].stride, self._frame_counts
        if (context_count - 1) % stride or (clip_count - 1) % stride or clip_count <= context_count:
            raise ValueError(
                f"`context` and `clip_frames` must be 1 more than a multiple of {stride}, and `clip_frames` larger; "
                f"got {context_count} and {clip_count}"
            )
        if self.variant == "2.5-2B" and (context_count > 5 or self.fps):
            raise ValueError(f"2.5-2B requires a `context` of 1 or 5 and no `fps`; got {context_count} and {self.fps}")
        if min(self.size) < 16 or self.size[0] % 16 or self.size[1] % 16:
            raise ValueError(f"both sides of `size` must be positive multiples of 16, got {self.size}")

    @property
    def _frame_counts(self) -> tuple[int, int]:
        """The lengths of the context and of the complete clip."""
        variant = _VARIANTS[self.variant]
        return self.context or variant.stride + 1, self.clip_frames or variant.clip_frame_count

    @property
    @override
    def constraints(self) -> wm.Constraints:
        context_count, clip_count = self._frame_counts
        return wm.Constraints(
            context=context_count, spacing=1, max_steps=clip_count - context_count,
            size=self.size, fit="letterbox", batch=1, conditions=("prompt",),
        )  # fmt: skip

    def _get_pipeline_weights(self) -> wm.Weights:
        if self.checkpoint:
            return PipelineDirectory(self.checkpoint)
        variant = _VARIANTS[self.variant]
        return PipelineDirectory(f"nvidia/{variant.repository}", option="model.checkpoint", revision=variant.revision)

    @override
    def required_weights(self) -> list[wm.Weights]:
        # The guardrail is first, so that a missing package is reported before the largest download.
        return [_Guardrail("cosmos_guardrail", pipeline=_VARIANTS[self.variant].pipeline), self._get_pipeline_weights()]

    def _select_class(self, saved_name: str) -> Any:
        if saved_name != (name := _VARIANTS[self.variant].pipeline):
            raise wm.UserError(
                f"{self.checkpoint} contains a {saved_name}, not a {name}. "
                f"Set {wm.format_setting('model.variant', 'VARIANT')} to match."
            )
        return getattr(import_diffusers(), name)

    @override
    def load(self, runtime: wm.Runtime) -> None:
        directory = self._get_pipeline_weights().fetch()
        pipeline = load_pipeline(self._select_class, directory, runtime.device, self.dtype, offload=self.offload)
        pipeline.safety_checker.to(runtime.device)
        if not pipeline.safety_checker.check_text_safety(self.prompt):  # every sample would be skipped
            raise wm.UserError(
                f"Cosmos's guardrail blocks the prompt {self.prompt!r}. "
                f"Set another with {wm.format_setting('model.prompt', 'TEXT')}."
            )
        _patch_safety_checker(pipeline.safety_checker)
        self._pipeline = pipeline

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        prompts = past.conditions.get("prompt", [None] * len(past.frames))
        clips = [self._generate_clip(*sample) for sample in zip(past.frames, prompts, past.seeds, strict=True)]
        return torch.stack([clip[:steps] for clip in clips]).to(past.frames.device, torch.float32)

    def _generate_clip(self, context_frames: Tensor, prompt: str | None, seed: int) -> Tensor:
        """Return all (T, 3, H, W) frames that the pipeline generates after `context_frames`."""
        settings = {"num_inference_steps": self.inference_steps, "guidance_scale": self.guidance, "fps": self.fps}
        if self.variant == "2.5-2B":
            settings["num_latent_conditional_frames"] = 1 if len(context_frames) == 1 else 2
        clips: Tensor = self._pipeline(
            video=list(context_frames),
            prompt=prompt or self.prompt,
            height=self.size[0],
            width=self.size[1],
            num_frames=self._frame_counts[1],
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
            **{name: value for name, value in settings.items() if value is not None},
        ).frames
        return clips[0, len(context_frames) :]

    @override
    def close(self) -> None:
        self._pipeline = None
