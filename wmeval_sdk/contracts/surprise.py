"""Adapters that measure how unexpected the end of a video window is, given its start."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.part import overridable

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(eq=False, kw_only=True)
class SurpriseInput:
    """A surprise adapter's input for B windows of T frames."""

    frames: Tensor
    """(B, T, 3, H, W) float32 RGB in [0, 1], on the run's device. A copy, which the adapter may edit."""
    frame_keys: Sequence[tuple[bytes, ...]]
    """(B, T) Equal exactly where the frames are, so that windows with one context can share its prediction."""
    context_lengths: Sequence[int]
    """The numbers of leading frames to condition on, each less than T."""


class SurpriseAdapter(ModelAdapter):
    """A model with its own definition of surprise, such as a masked prediction error or a token perplexity.

    A pixel or latent forecaster needs none: its default surprise is the feature error of its forecast.
    """

    frame_multiple: ClassVar[int] = 1
    """The window and each context length must be a multiple of this."""

    @overridable
    def surprise_protocol(self) -> str | None:
        """The name of its definition, which prefixes the score keys. With None, a forecaster gets the default."""
        return "custom"

    @overridable
    def surprise_resolution(self) -> int:
        """The side in pixels of the square frames that it reads. It is read after `load`."""
        return 224

    def measure_surprise(self, windows: SurpriseInput) -> Tensor:
        """Measure the surprise of the frames that follow each context. It must draw no random numbers.

        Args:
            windows: The complete windows, and the context lengths.

        Returns:
            (B, number of context lengths) Higher values for less expected frames.
        """
        raise NotImplementedError
