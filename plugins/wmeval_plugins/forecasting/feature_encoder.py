"""The encoder whose features are scored: that of the model if it has one, or else that of the task."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeGuard

import attrs
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_sdk.arrays import copy_arrays
from wmeval_sdk.geometry import Windows
from wmeval_sdk.storage import describe, digest, is_user_defined


def provides_encoder(model: wm.ModelAdapter) -> TypeGuard[wm.LatentAdapter]:
    """Return whether `model` overrides `encode`, and so does not use the task's encoder."""
    return isinstance(model, wm.LatentAdapter) and type(model).encode is not wm.LatentAdapter.encode


def _get_extractor_state(encoder: wm.Encoder) -> object:
    # A local copy of the published weights is the same encoder, so files are identified by their content only.
    weight_files = [weights.fetch() for weights in encoder.required_weights()]
    options = {
        name: value
        for name, value in encoder.options().items()
        if value is not None and not (isinstance(value, Path) and value in weight_files)
    }
    return options, weight_files, describe(encoder) | {"options": None}


@attrs.frozen(eq=False, kw_only=True)
class FeatureEncoder:
    """A loaded encoder.

    Attributes:
        name: The encoder's name, as head files store it.
        provider_name: The name of the adapter or the extractor that provides it.
        get_state: Returns everything that the features depend on.
        patch: The side of a patch, in pixels.
        encode: Maps float crops (N, 3, H, W) to latents (N, h, w, C).
        to_features: Maps latents (N, h, w, C) to the features (N, h, w, D) that are scored.
        runtime: The run's device and precision.
        is_user_defined: Whether its code can change while its signature does not, so that it needs a `Probe`.
        max_batch_size: The largest number of crops in one call of `encode`.
    """

    name: str
    provider_name: str
    get_state: Callable[[], object]
    patch: int
    encode: Callable[[Tensor], Tensor]
    to_features: Callable[[Tensor], Tensor]
    runtime: wm.Runtime
    is_user_defined: bool
    max_batch_size: int | None = None

    @classmethod
    def load(cls, model: wm.ModelAdapter, task_encoder: wm.Encoder, runtime: wm.Runtime) -> Self:
        """Return the encoder of the loaded `model`, or load `task_encoder` if the model provides none."""
        if provides_encoder(model):
            adapter = model
            return cls(
                name=adapter.encoder_name,
                provider_name=adapter.name,
                get_state=adapter.encoder_state,
                patch=adapter.constraints.patch,
                # The adapter may reuse its output buffers.
                encode=lambda frames: copy_arrays(adapter.encode(frames)),
                to_features=lambda latents: copy_arrays(adapter.features(latents)),
                runtime=runtime,
                is_user_defined=is_user_defined(type(adapter)),
                max_batch_size=adapter.constraints.batch,
            )
        return cls(
            name=task_encoder.encoder_name,
            provider_name=task_encoder.name,
            get_state=lambda: _get_extractor_state(task_encoder),
            patch=task_encoder.patch,
            encode=runtime.extractor(task_encoder),
            to_features=lambda latents: latents,
            runtime=runtime,
            is_user_defined=is_user_defined(type(task_encoder)),
        )

    @functools.cached_property
    def signature(self) -> str:
        """The provider's name and a digest of the encoder's weights and settings."""
        return f"{self.provider_name}:{digest(self.get_state())[:32]}"

    def get_batch_size(self, windows: Windows) -> int:
        """Return the number of crops that saturates the device. It is low on a CPU, whose caches are small."""
        token_count = windows.tokens[0] * windows.tokens[1]
        return self.runtime.batch_size(
            cpu=min(max(2048 // token_count, 1), 16), gpu=min(max(65536 // token_count, 1), 256)
        )

    def compute_latents(self, frames: Tensor, windows: Windows) -> Tensor:
        """Encode float `frames` (N, 3, H, W), of the size that `windows` covers, to (N, windows, h, w, C)."""
        while True:
            try:
                crops = windows.extract_crops(frames).flatten(0, 1)  # a new copy for each attempt: `encode` may edit it
                batch_size = min(self.get_batch_size(windows), self.max_batch_size or len(crops))
                latents = torch.cat([self.encode(batch) for batch in crops.split(batch_size)])
                break
            except torch.OutOfMemoryError:  # the engine retries only work units, and heads train outside of them
                if not self.runtime.halve_batch_size():
                    raise
        if latents.ndim != 4 or latents.shape[:3] != (len(crops), *windows.tokens):
            raise wm.UserError(
                f"`encode` of {self.provider_name} returned {tuple(latents.shape)} for frames {tuple(crops.shape)}; "
                f"with a patch of {self.patch}, expected {(len(crops), *windows.tokens)} and then the channels. "
                "Declare the patch in its constraints, and make the channels the last axis."
            )
        return torch.unflatten(latents, 0, (len(frames), -1))

    def compute_features(self, latents: Tensor) -> Tensor:
        """Convert `latents` (N, windows, h, w, C) to float32 features (N, windows, h, w, D)."""
        return torch.unflatten(self.to_features(latents.flatten(0, 1)).float(), 0, latents.shape[:2])
