"""Fetching and loading the pipelines of diffusers."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, override

import attrs
lazy import torch

import wmeval_sdk as wm

type Dtype = Literal["auto", "float32", "bfloat16"]

DEFAULT_PROMPT = "The video continues."


def import_diffusers() -> ModuleType:
    """Import diffusers, or raise `Unavailable`."""
    return wm.import_extra("diffusers", extra="diffusers", feature="An adapter for a diffusion pipeline")


def describe_download_failure(name: str, error: Exception) -> str:
    """Format the `error` of downloading `name`, with the remedy for a gated repository."""
    return (
        f"Cannot download {name}: {(str(error).strip() or repr(error)).splitlines()[0]}\n"
        "If a repository is gated, accept its licence on the Hub, then log in with `hf auth login` or set HF_TOKEN."
    )


@attrs.frozen
class PipelineDirectory(wm.Weights):
    """A pipeline's files: a local directory, or a Hub repository if `revision` is set.

    Attributes:
        revision: A branch, tag or commit.
        patterns: The files whose checksums the run records.
        validate_class: Called with the saved class name, before the weights are downloaded.
    """

    revision: str | None = None
    patterns: tuple[str, ...] = ("*/*.safetensors", "*/*config.json")
    validate_class: Callable[[str], object] | None = attrs.field(default=None, eq=False)

    def _download(self, repository: str) -> Path:
        pipeline_class = import_diffusers().DiffusionPipeline
        try:
            if self.validate_class:
                self.validate_class(pipeline_class.load_config(repository, revision=self.revision)["_class_name"])
            return Path(pipeline_class.download(repository, revision=self.revision, use_safetensors=True))
        except wm.UserError:
            raise
        except Exception as error:  # the Hub's client propagates the exceptions of its HTTP library
            raise wm.UserError(
                f"{describe_download_failure(repository, error)} "
                f"Or pass a local copy with {wm.format_setting(self.option, 'DIRECTORY')}."
            ) from error

    @override
    def fetch(self) -> Path:
        (source,) = self.sources
        directory = self._download(source) if self.revision else Path(source)
        if not (directory / "model_index.json").is_file():
            raise wm.UserError(f"{directory} has no model_index.json. Pass a directory saved by diffusers.")
        for file in sorted(file for pattern in self.patterns for file in directory.glob(pattern)):
            wm.Weights(file).fetch()  # records its checksum
        return directory


def select_dtype(dtype: Dtype, device: torch.device) -> torch.dtype:
    """Resolve `auto` to bfloat16 on a CUDA device that supports it natively, and to float32 elsewhere."""
    is_native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and is_native) else torch.float32


def load_pipeline(
    select_class: Callable[[str], Any], directory: Path, device: torch.device, dtype: Dtype, *, offload: bool
) -> Any:
    """Load a saved pipeline from its safetensors files.

    Args:
        select_class: Maps the saved class name to the class to load, or raises `UserError`.
        directory: The directory that contains model_index.json.
        device: The device that the pipeline runs on.
        dtype: The dtype of its networks.
        offload: Whether each network is offloaded to the CPU while it is idle.
    """
    try:
        pipeline_class = select_class(import_diffusers().DiffusionPipeline.load_config(directory).get("_class_name"))
        pipeline = pipeline_class.from_pretrained(directory, dtype=select_dtype(dtype, device), use_safetensors=True)
    except ImportError as error:
        raise wm.Unavailable(f"The pipeline in {directory} cannot start: {error}") from error
    except (OSError, ValueError) as error:
        raise wm.UserError(f"Cannot load the pipeline in {directory}: {error}") from error
    if offload:  # hooks break on Cosmos's guardrail
        pipeline._exclude_from_cpu_offload = [*pipeline._exclude_from_cpu_offload, "safety_checker"]
        pipeline.enable_model_cpu_offload(device=device)
    else:
        pipeline.to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
