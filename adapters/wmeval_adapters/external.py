"""A placeholder for a model that runs outside wmeval."""

from typing import Literal, override

import attrs

import wmeval_sdk as wm


@attrs.frozen(kw_only=True)
class External(wm.PixelAdapter):
    """Declares the `Constraints` that `wmeval export` fits each context to. It cannot forecast.

    Attributes:
        context: The number of context frames. By default, the protocol's.
        spacing: The stride between context frames. By default, the protocol's.
        size: (H, W) of the model's input. By default, the data's.
        fit: How frames are resized to `size`.
        patch: The multiple that both sides of a frame are padded to.
    """

    context: int | None = None
    spacing: int | None = None
    size: tuple[int, int] | None = None
    fit: Literal["stretch", "letterbox"] = "stretch"
    patch: int = 1

    @property
    @override
    def constraints(self) -> wm.Constraints:
        return wm.Constraints(**self.options())

    @override
    def load(self, runtime: wm.Runtime) -> None:
        raise wm.Unavailable(
            "This model runs elsewhere. Export its inputs with `wmeval export`, "
            f"then score its outputs with {wm.format_setting('predictions', 'PATH')}."
        )
