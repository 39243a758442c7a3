"""How frames are resized, padded and tiled for a forecasting model and its encoder."""

from typing import Any

import attrs

import wmeval_sdk as wm
from wmeval_sdk.geometry import Fit, Size, Windows, scale_to_short_side


def has_aspect_ratio(shape: tuple[int, ...], expected: Size) -> bool:
    """Return whether the (H, W) that `shape` starts with is proportional to `expected`, within 2%."""
    return abs(shape[0] * expected[1] / (shape[1] * expected[0]) - 1) <= 0.02


def _describe_fit(fit: Fit) -> dict[str, Any]:
    pad = dict(zip(("top", "bottom", "left", "right"), fit.pad, strict=True))
    return {"resize": list(fit.content), "pad": pad, "size": list(fit.size)}


@attrs.frozen
class FrameGeometry:
    """The geometry for frames of one size.

    Attributes:
        label_size: The (H, W) of the scored grid.
        windows: The encoder's input windows.
        pixel_fit: The transform to a pixel model's input, or None for a latent model.
    """

    label_size: Size
    windows: Windows
    pixel_fit: Fit | None

    def describe(self, encoder_name: str) -> dict[str, Any]:
        """Return the geometry as the JSON of `wmeval plan`."""
        windows = self.windows
        return {
            **({"model_input": _describe_fit(self.pixel_fit)} if self.pixel_fit else {}),
            "encoder": {
                "name": encoder_name,
                "frame": list(windows.fit.size),
                "window": list(windows.window),
                "window_rows": windows.get_starts(0),
                "window_columns": windows.get_starts(1),
                "pad": _describe_fit(windows.padded)["pad"],
                "size": list(windows.padded.size),
                "tokens": list(windows.tokens),
            },
            "label_size": list(self.label_size),
        }


@attrs.frozen(kw_only=True)
class GeometryPolicy:
    """The settings of a task and of a model that determine the geometry for frames of any size.

    Attributes:
        constraints: The model's constraints.
        generates_pixels: Whether the model is a pixel model.
        patch: The encoder's patch size, in pixels.
        short_side: The task's `short_side`.
        sliding_window: The side and the stride of the sliding windows in pixels, or None for full frames.
        overrides_resizable: Whether a `resizable` latent model gets the task's frame size, and not its declared one.
        has_native_labels: Whether the scored grid has the size of the source frames.
    """

    constraints: wm.Constraints
    generates_pixels: bool
    patch: int
    short_side: int | None
    sliding_window: tuple[int, int] | None = None
    overrides_resizable: bool = False
    has_native_labels: bool = False

    @property
    def fixed_size(self) -> Size | None:
        """The frame size that a latent model requires, which replaces the task's sliding windows."""
        uses_task_size = self.generates_pixels or (self.constraints.resizable and self.overrides_resizable)
        return None if uses_task_size else self.constraints.size

    def fit_to_fixed_size(self, source_size: Size) -> Fit:
        """Return the transform from `source_size` to `fixed_size`, before any padding to a multiple of the patch."""
        return Fit.of(source_size, attrs.evolve(self.constraints, patch=1))

    def compute_geometry(self, source_size: Size) -> FrameGeometry:
        """Return the geometry for frames of the (H, W) `source_size`."""
        scaled_size = scale_to_short_side(source_size, self.short_side)
        if self.fixed_size:
            windows = Windows(self.fit_to_fixed_size(source_size), self.patch)
        else:
            windows = Windows(Fit(scaled_size, scaled_size), self.patch, *self.sliding_window or ())
        pixel_fit = Fit.of(source_size, self.constraints) if self.generates_pixels else None
        return FrameGeometry(source_size if self.has_native_labels else scaled_size, windows, pixel_fit)

    def format_fit(self) -> str:
        """Return the run's setup value `fit`."""
        size = self.constraints.size if self.generates_pixels else self.fixed_size
        return f"{self.constraints.fit} to {size[0]}x{size[1]}" if size else "the protocol's"
