"""The axes and the value range of a video array, which must be unambiguous before it is read."""

from collections.abc import Iterable
from typing import Any, Literal

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError, format_setting

type ValueRange = Literal["0..1", "-1..1", "0..255"]
"""The values of black and white in an array."""
type Axes = str
"""The letters T, H and W, with C and N (videos) where the array has those axes, in any order."""

_CHANNEL_COUNTS = (1, 3, 4)
_INFERRED_AXES = ("THWC", "TCHW", "CTHW", "THW")
_MAX_OVERSHOOT = 0.25
"""Values within this fraction of a stated range beyond its ends, such as a decoder's overshoot, are clipped."""
_MAX_OUTLIER_FRACTION = 0.01
_MAX_OUTLIER_OVERSHOOT = 4.0
"""Up to `_MAX_OUTLIER_FRACTION` of the values are clipped within this multiple of the range."""


def get_axis_sizes(axes: str, shape: tuple[int, ...]) -> dict[str, int]:
    """Return the size of each axis by its letter. An absent C or N has size 1."""
    return {"C": 1, "N": 1} | dict(zip(axes, shape, strict=True))


def _normalize_axes(axes: Axes | None) -> Axes | None:
    return None if axes is None else axes.upper()


@attrs.frozen
class ArrayLayout:
    """How to read arrays. A field that is None is inferred, and an array with two interpretations is rejected.

    Attributes:
        value_range: The values of black and white.
        axes: The order of the axes. Without N, an array with one more leading axis contains several videos.
    """

    value_range: ValueRange | None = None
    axes: Axes | None = attrs.field(default=None, converter=_normalize_axes)
    _owner: str = "dataset"
    """The part whose options these are, for messages."""

    def __attrs_post_init__(self) -> None:
        letters = set(self.axes or "")
        if self.axes is not None and not (set("THW") <= letters <= set("NTHWC") and len(letters) == len(self.axes)):
            raise UserError(
                f"{self._format_option('axes', self.axes)} is invalid. Give T, H and W, with C (channels) and N "
                "(videos) if the array has them, each once and in the array's order, such as TNHW."
            )

    def _format_option(self, name: str, value: str) -> str:
        # `format_setting` would treat upper-case axes as a placeholder, and leave them unquoted.
        return format_setting(f"{self._owner}.{name}", value.lower()).replace(value.lower(), value)

    def resolve_axes(self, shape: tuple[int, ...], source: object) -> str:
        """Return the order of an array's axes, as one letter for each.

        Args:
            shape: The array's shape.
            source: Its name or path, for error messages.

        Raises:
            UserError: If no order, or more than one, matches `shape`.
        """

        def is_plausible(axes: str) -> bool:
            sizes = get_axis_sizes(axes, shape)
            # Without a channel axis, a short one might be the channels of a single image.
            return min(sizes["H"], sizes["W"]) > 4 and ("C" in axes or (len(shape) == 3 and sizes["T"] > 4))

        orders = [self.axes] if self.axes else _INFERRED_AXES
        candidates = [
            axes
            for axes in (*orders, *(f"N{order}" for order in orders if "N" not in order))
            if len(axes) == len(shape)
            and get_axis_sizes(axes, shape)["C"] in _CHANNEL_COUNTS
            and (self.axes or is_plausible(axes))
        ]
        if len(candidates) != 1:
            cause = (
                f"could be {' or '.join(candidates)}"
                if candidates
                else f"is not that of a {self.axes or 'known'} video"
            )
            stack_hint = " If it is a single frame, stack the frames of its video into one array." * (len(shape) == 3)
            example = candidates[0] if candidates else {3: "THW", 4: "NTHW"}.get(len(shape), "NTHWC")
            raise UserError(
                f"The shape {shape} of {source} {cause}. Give the order of its axes, as in "
                f"{self._format_option('axes', example)}: N videos, T frames, H, W, and C of 1, 3 or 4.{stack_hint}"
            )
        return candidates[0]

    def resolve_bounds(self, dtype: np.dtype[Any], chunks: Iterable[Array], source: object) -> tuple[float, float]:
        """Return the values of black and white in an array.

        Args:
            dtype: The array's dtype.
            chunks: Its values, in one or more arrays.
            source: Its name or path, for error messages.

        Raises:
            UserError: If the values are not finite pixels in the range.
        """
        if dtype == np.uint8:  # whatever the stated range, unless the video is binary
            return 0, 1 if self.value_range == "0..1" and all(chunk.max() <= 1 for chunk in chunks) else 255
        if dtype.kind not in "iuf":
            raise UserError(f"{source} contains {dtype}, not pixels. Save it as uint8.")
        value_range = self.value_range or ("0..1" if dtype.kind == "f" else "0..255")
        black, white = map(float, value_range.split(".."))
        margin = _MAX_OVERSHOOT * (white - black) if self.value_range else 1e-6
        minimum, maximum, outlier_count, value_count = np.inf, -np.inf, 0, 0
        for chunk in chunks:
            low, high = float(chunk.min()), float(chunk.max())
            if not np.isfinite([low, high]).all():
                raise UserError(f"{source} contains NaN or infinity. Check the model that wrote it.")
            if low < black - margin or high > white + margin:
                outlier_count += int(np.count_nonzero((chunk < black - margin) | (chunk > white + margin)))
            minimum, maximum, value_count = min(minimum, low), max(maximum, high), value_count + chunk.size
        overshoot = max(black - minimum, maximum - white) / (white - black)
        is_clippable = outlier_count <= _MAX_OUTLIER_FRACTION * value_count and overshoot <= _MAX_OUTLIER_OVERSHOOT
        if outlier_count and not (self.value_range and is_clippable):
            likely_range = "0..255" if maximum > 5 else "-1..1" if minimum < -0.5 else "0..1"
            remedy = f"State the values of black and white, as in {self._format_option('value_range', likely_range)}"
            if likely_range == value_range and (self.value_range or (overshoot > _MAX_OVERSHOOT and maximum > 5)):
                remedy = "Rescale or clip it to 0..1, -1..1 or 0..255"
            raise UserError(
                f"{source} has values from {minimum:.4g} to {maximum:.4g}, outside {value_range}. {remedy}."
            )
        return black, white
