"""Adapters that forecast video, in pixels or in a feature space."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
lazy import torch

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.extractor import Extractor
from wmeval_sdk.contracts.part import overridable
from wmeval_sdk.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_positive: Any = attrs.validators.optional(attrs.validators.ge(1))


def _convert_size(size: Sequence[int] | None) -> tuple[int, int] | None:
    if size is not None and not (isinstance(size, Sequence) and len(size) == 2 and min(size) > 0):
        raise UserError(f"`size` of a model's constraints must be (height, width), got {size!r}.")
    return None if size is None else (size[0], size[1])


@attrs.frozen(kw_only=True)
class Constraints:
    """The input that a model accepts. The SDK selects and fits frames accordingly, and `wmeval plan` prints how."""

    context: int | None = attrs.field(default=None, validator=_positive)
    """The number of frames that it reads. By default, the protocol's."""
    spacing: int | None = attrs.field(default=None, validator=_positive)
    """The stride, in video frames, between the frames that it reads and predicts. By default, the protocol's."""
    context_multiple: int = attrs.field(default=1, validator=_positive)
    """The oldest context frames are dropped until their number is a multiple of this."""
    max_steps: int | None = attrs.field(default=None, validator=_positive)
    """The maximum number of frames that it predicts in one call."""
    size: tuple[int, int] | None = attrs.field(default=None, converter=_convert_size)
    """(H, W) of its frames. By default, the data's for a pixel model and the protocol's for a latent one."""
    fit: Literal["stretch", "letterbox"] = attrs.field(
        default="stretch", validator=attrs.validators.in_(("stretch", "letterbox"))
    )
    """How a frame is resized to `size`: by changing its aspect ratio, or by padding with black."""
    resizable: bool = False
    """Whether a latent model with a `size` also accepts other sizes, where the protocol needs uncropped frames."""
    patch: int = attrs.field(default=1, validator=_positive)
    """Frames are padded symmetrically to a multiple of this. For a latent model, the side of a token in pixels."""
    joint: bool = False
    """Whether a latent model encodes its context as one clip, and therefore receives `Past.frames`."""
    batch: int | None = attrs.field(default=None, validator=_positive)
    """The maximum number of samples in a call."""
    conditions: tuple[str, ...] = ()
    """The inputs besides frames, such as `prompt`, `actions` or `command`. It is an error if the data lacks one."""


@attrs.frozen(eq=False, kw_only=True)
class Past:
    """A forecaster's input for B samples, oldest frame first and on the run's device."""

    ids: Sequence[str]
    """The id of each forecast: its sample, followed by its horizon if the task has several."""
    seeds: Sequence[int]
    """One per sample. A model that samples from these gives the same output however the samples are batched."""
    frames: Tensor = attrs.field(default=None)
    """(B, T, 3, H, W) float32 RGB in [0, 1], for a pixel model or a `joint` latent one."""
    latents: Tensor = attrs.field(default=None)
    """(B, T, h, w, C) The output of `encode`, for any other latent model."""
    conditions: Mapping[str, Any] = attrs.field(factory=dict)
    """The conditions that the adapter declares, each with one entry per sample."""
    future: Tensor = attrs.field(default=None)
    """(B, steps, ...) The ground-truth frames or latents, for a privileged adapter only."""
    states: Sequence[dict[str, Any]] = attrs.field(default=None)
    """In a rollout of several calls, a dict per sample that is empty at first and is passed to each of its calls."""
    # Not a constructor argument, so that a copy with other frames starts with no cached results.
    _caches: list[dict[Any, Tensor]] = attrs.field(init=False, factory=list)

    def once(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Memoize a function of the context, which overlapping windows and their horizons then share.

        Args:
            compute: A method or a module that maps `frames` or `latents` of N samples to (N, ...). It must depend on
                nothing else, and draw no random numbers.

        Returns:
            (B, ...) Its output for this batch.
        """
        context = self.latents if self.frames is None else self.frames
        if not self._caches:
            return compute(context)
        if missing := [index for index, cache in enumerate(self._caches) if compute not in cache]:
            for index, output in zip(missing, compute(context[missing]), strict=True):
                self._caches[index][compute] = output.clone()  # `compute` may reuse its output buffer
        return torch.stack([cache[compute] for cache in self._caches])

    def attach_caches(self, caches: Sequence[dict[Any, Tensor]]) -> Past:
        """Return a copy whose `once` stores results in `caches`. A task passes one dict per distinct context."""
        copy = attrs.evolve(self)
        copy._caches.extend(caches)
        return copy

    def take(self, entries: slice) -> Past:
        """Return a slice of the batch."""
        fields = attrs.asdict(self, recurse=False)
        conditions = {name: values[entries] for name, values in fields.pop("conditions").items()}
        sliced = {name: values[entries] for name, values in fields.items() if values is not None}
        caches = sliced.pop("_caches")
        return Past(conditions=conditions, **sliced).attach_caches(caches)


class Forecaster(ModelAdapter):
    """The base class of pixel and latent adapters."""

    optional_conditions: ClassVar[tuple[str, ...]] = ()
    """The entries of `constraints.conditions` for which the model has a default."""

    @overridable
    def constraints(self) -> Constraints:
        """The input that the model accepts."""
        return Constraints()


class PixelAdapter(Forecaster):
    """A model that generates frames. Dense tasks score them through the recipe's encoder."""

    def forecast(self, past: Past, steps: int) -> Tensor:
        """Generate the frames that follow the context.

        Args:
            past: The context, in `past.frames`.
            steps: The number of frames to generate.

        Returns:
            (B, steps, 3, H, W) at the size of the context: uint8, or floats in [0, 1].
        """
        raise NotImplementedError


class LatentAdapter(Forecaster):
    """A model that predicts features: those of the recipe's encoder, unless it implements `encode`."""

    def forecast(self, past: Past, steps: int) -> Tensor:
        """Predict the latents of one future frame.

        Args:
            past: The context, in `past.latents`, or in `past.frames` if `constraints.joint` is set.
            steps: How many frames ahead to predict.

        Returns:
            (B, h, w, C)
        """
        raise NotImplementedError

    def encode(self, frames: Tensor) -> Tensor:
        """Encode single frames, (N, 3, H, W) float32 RGB in [0, 1], as latents (N, h, w, C)."""
        raise NotImplementedError

    def features(self, latents: Tensor) -> Tensor:
        """Map encoded or predicted latents (N, h, w, C) to the input of heads, (N, h, w, D)."""
        return latents

    @overridable
    def encoder_name(self) -> str:
        """The name of the feature space, in head files and footnotes."""
        return self.name

    def encoder_state(self) -> object:
        """Return what `encode` and `features` depend on. If that omits the predictor, its checkpoints share a head."""
        return self


class Encoder(Extractor):
    """An extractor of dense features. `load` returns a function with the signature of `LatentAdapter.encode`."""

    @overridable
    def patch(self) -> int:
        """The side of a token in pixels."""
        raise NotImplementedError

    @overridable
    def encoder_name(self) -> str:
        """The name of the feature space, in head files and footnotes."""
        return self.name
