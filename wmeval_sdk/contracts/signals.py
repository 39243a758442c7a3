"""Adapters that read traffic lights."""

from collections.abc import Sequence

import attrs

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.adapter import ModelAdapter


@attrs.frozen(eq=False, kw_only=True)
class Sightings:
    """A signal adapter's input for B traffic lights."""

    ids: Sequence[str]
    seeds: Sequence[int]
    images: Sequence[Array]
    """Each (H, W, 3) uint8 RGB, at its original size."""
    boxes: Array
    """(B, 4) Left, top, right and bottom of the light in pixels. The entire image if the data has no box."""


class SignalAdapter(ModelAdapter):
    """A model that classifies the state of a traffic light."""

    def read(self, sightings: Sightings) -> Sequence[str | None]:
        """Return a signal for each light, such as `red`, `green_left` or `off`. None is scored as wrong."""
        raise NotImplementedError
