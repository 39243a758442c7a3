"""Cosmos's autoregressive models with the diffusion decoder, under the forecasting protocol."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal, override

import attrs
lazy import torch

import wmeval_sdk as wm
from wmeval_adapters.cosmos.process import Worker

_CLIP_FRAME_COUNT = 33
_OFFLOAD_OPTIONS = ("offload_network", "offload_tokenizer", "offload_diffusion_decoder", "offload_guardrail_models")


@attrs.frozen(kw_only=True)
class _Release:
    """The pipeline package and the checkpoint directory names of one release of NVIDIA's code."""

    package: str
    model: str
    tokenizer: str
    decoder: str
    decoder_tokenizer: str


_PREDICT1 = _Release(
    package="cosmos_predict1.autoregressive",
    model="Cosmos-Predict1-{size}",
    tokenizer="Cosmos-Tokenize1-DV8x16x16-720p",
    decoder="Cosmos-Predict1-7B-Decoder-DV8x16x16ToCV8x8x8-720p",
    decoder_tokenizer="Cosmos-Tokenize1-CV8x8x8-720p",
)
_COSMOS1 = _Release(
    package="cosmos1.models.autoregressive",
    model="Cosmos-1.0-Autoregressive-{size}",
    tokenizer="Cosmos-1.0-Tokenizer-DV8x16x16",
    decoder="Cosmos-1.0-Diffusion-7B-Decoder-DV8x16x16ToCV8x8x8",
    decoder_tokenizer="Cosmos-1.0-Tokenizer-CV8x8x8",
)


class _InstalledWeights(wm.Weights):
    """A file that only NVIDIA's script can download."""

    @property
    @override
    def name(self) -> str:
        return "/".join(Path(self.sources[0]).parts[-2:])

    @override
    def fetch(self) -> Path:
        if not Path(self.sources[0]).is_file():
            raise wm.UserError(
                f"{self.sources[0]} is missing. Run the repository's download script, "
                f"or set its output directory with {wm.format_setting('model.checkpoint', 'DIRECTORY')}."
            )
        return super().fetch()


def build_worker_environment(device: torch.device, python: Path) -> dict[str, str]:
    """Return this process's environment variables, as if the environment of `python` had been activated.

    Args:
        device: The run's device. Only that GPU stays visible, because the pipeline always takes the first.
        python: The absolute path of the worker's interpreter.
    """
    # A virtual environment's interpreter is a symlink to its base interpreter, so it must not be resolved.
    bin_directory = (python if (python.parent.parent / "pyvenv.cfg").is_file() else python.resolve()).parent
    prefix, environment = bin_directory.parent, dict(os.environ)
    environment["PATH"] = os.pathsep.join([str(bin_directory), *os.get_exec_path()])
    environment.pop("CONDA_PREFIX", None)
    # NVIDIA's instructions install CUDA inside conda, where Transformer Engine finds it only through CUDA_HOME.
    if (prefix / "conda-meta").is_dir():
        environment["CONDA_PREFIX"] = str(prefix)
        if (bin_directory / "nvcc").exists() or not environment.get("CUDA_HOME"):
            environment["CUDA_HOME"] = str(prefix)
    if device.type == "cuda":
        visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = (
            visible_devices.split(",")[device.index] if visible_devices else str(device.index)
        )
    return environment


@attrs.define(kw_only=True, eq=False)
class Cosmos(wm.PixelAdapter):
    """Runs NVIDIA's autoregressive pipeline in a persistent worker process, in a separate Python environment."""

    size: Literal["4B", "12B"] = "4B"
    """The model's parameter count."""
    python: str | None = None
    """The interpreter of the environment that NVIDIA's code is installed in."""
    repository: Path | None = None
    """A clone of cosmos-predict1, or of Cosmos 1.0."""
    checkpoint: Path | None = None
    """The output directory of NVIDIA's download script. By default, `checkpoints` in the repository."""
    context: Literal[1, 9] = 9
    """The number of context frames."""
    temperature: float = attrs.field(default=1.0, validator=attrs.validators.ge(0))
    """The sampling temperature."""
    top_p: float = attrs.field(default=0.8, validator=[attrs.validators.gt(0), attrs.validators.le(1)])
    """The probability mass of nucleus sampling."""
    decoder: bool = True
    """Whether the diffusion decoder runs."""
    guardrail: bool = True
    """Whether the guardrail runs. It blocks unsafe videos, and blurs faces in all others."""
    offload: bool = False
    """Whether each network is offloaded to the CPU while it is idle."""
    timeout: float = attrs.field(default=1800.0, validator=attrs.validators.gt(0))
    """The timeout for loading, and for each video, in seconds."""

    incidental = ("python", "repository", "checkpoint", "offload", "timeout")

    _start_worker: Callable[[], Worker] = attrs.field(init=False, default=None, repr=False)
    _worker: Worker | None = attrs.field(init=False, default=None, repr=False)

    @property
    @override
    def constraints(self) -> wm.Constraints:
        return wm.Constraints(
            context=self.context, spacing=1, max_steps=_CLIP_FRAME_COUNT - self.context,
            size=(640, 1024), fit="letterbox", batch=1,
        )  # fmt: skip

    def _find_installation(self, repository: Path) -> tuple[_Release, Path]:
        """Return the release in `repository`, and the checkpoint directory."""
        for release in (_PREDICT1, _COSMOS1):
            if repository.joinpath(*release.package.split(".")).is_dir():
                return release, (self.checkpoint or repository / "checkpoints").absolute()
        raise wm.UserError(
            f"{repository} contains neither cosmos_predict1 nor cosmos1. "
            f"Set the clone's root with {wm.format_setting('model.repository', 'DIRECTORY')}."
        )

    @override
    def required_weights(self) -> list[wm.Weights]:
        # Listed so that they are checked for and their checksums recorded.
        if not self.repository:
            return []
        release, directory = self._find_installation(self.repository)
        files = [f"{release.model.format(size=self.size)}/model.pt"]
        files += [f"{release.tokenizer}/{name}" for name in ("encoder.jit", "decoder.jit")]
        if self.decoder:
            files += [f"{release.decoder}/{name}" for name in ("model.pt", "aux_vars.pt")]
            files += [f"{release.decoder_tokenizer}/{name}" for name in ("encoder.jit", "decoder.jit", "mean_std.pt")]
        return [_InstalledWeights(directory / file) for file in files]

    @override
    def load(self, runtime: wm.Runtime) -> None:
        if not (self.python and self.repository):
            raise wm.Unavailable(
                "cosmos runs NVIDIA's code in a separate environment. "
                "Install github.com/nvidia-cosmos/cosmos-predict1, "
                f"and set both {wm.format_setting('model.repository', 'DIRECTORY')} "
                f"and {wm.format_setting('model.python', 'INTERPRETER')}."
            )
        if not (python := shutil.which(Path(self.python).expanduser())):
            raise wm.UserError(
                f"{wm.format_setting('model.python', self.python)} is not executable. Pass the path of an interpreter."
            )
        python = str(Path(python).absolute())  # not resolved: a symlink target may be outside the environment
        release, directory = self._find_installation(self.repository)
        arguments = dict.fromkeys(_OFFLOAD_OPTIONS, self.offload) | {
            "checkpoint_dir": str(directory),
            "checkpoint_name": release.model.format(size=self.size),
            "disable_diffusion_decoder": not self.decoder,
        }
        if not self.guardrail:
            if release is _COSMOS1:
                raise wm.UserError(
                    f"Cosmos 1.0 always runs its guardrail. Omit {wm.format_setting('model.guardrail', False)}."
                )
            arguments["disable_guardrail"] = True
        settings = release.package, arguments, {"temperature": self.temperature, "top_p": self.top_p}
        environment = build_worker_environment(runtime.device, Path(python))
        self._start_worker = functools.partial(Worker, python, self.repository, settings, environment, self.timeout)
        self._worker = self._start_worker()

    @override
    def forecast(self, past: wm.Past, steps: int) -> torch.Tensor:
        if not (self._worker and self._worker.is_running):  # an allowed failure stopped the previous worker
            self.close()
            self._worker = self._start_worker()
        contexts = (past.frames * 255).round().byte().cpu().numpy()
        videos = [
            torch.from_numpy(self._worker.generate(context, seed % 2**32, steps))  # Cosmos also seeds NumPy
            for context, seed in zip(contexts, past.seeds, strict=True)
        ]
        return torch.stack(videos).to(past.frames.device).movedim(-1, 2)

    @override
    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
