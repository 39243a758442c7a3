"""Parameter-free forecasts, of pixels or of the features of the recipe's encoder."""

from typing import TYPE_CHECKING, override

import wmeval_sdk as wm

if TYPE_CHECKING:
    from torch import Tensor


class PixelCopyLast(wm.PixelAdapter):
    """Repeats the last context frame."""

    name = "copy-last"
    constraints = wm.Constraints(context=1)

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        return past.frames[:, -1:].expand(-1, steps, -1, -1, -1)


class CopyLast(wm.LatentAdapter):
    """Repeats the last context frame: its features or its pixels, whichever the task's `accepts` lists last."""

    constraints = wm.Constraints(context=1)

    @override
    def adapt_to(self, capabilities: tuple[type[wm.ModelAdapter], ...]) -> wm.ModelAdapter:
        adapters = (self, PixelCopyLast())
        return next((adapter for kind in capabilities[::-1] for adapter in adapters if isinstance(adapter, kind)), self)

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        return past.latents[:, -1]


class Extrapolate(wm.LatentAdapter):
    """Extrapolates the features of the last two context frames linearly."""

    constraints = wm.Constraints(context=2)

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        previous, last = past.latents.unbind(1)
        # The closed form of a step-by-step rollout.
        return last + steps * (last - previous)
