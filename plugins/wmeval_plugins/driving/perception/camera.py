"""The model of a vehicle's forward camera."""

from typing import Literal

import attrs
import numpy as np
from attrs.validators import ge, gt, lt

from wmeval_sdk.arrays import Array

type Resize = Literal["stretch", "crop", "letterbox"]


@attrs.frozen(kw_only=True)
class Camera:
    """A forward pinhole camera without distortion. Pixel centres have integer coordinates, as in OpenCV.

    Attributes:
        size: (H, W) of the frames that the intrinsics describe.
        fx: The horizontal focal length, in pixels.
        fy: The vertical focal length, in pixels.
        cx: The principal point's column.
        cy: The principal point's row.
        height: Metres above the road.
        pitch: Radians below the horizontal.
        ahead: Metres in front of the vehicle's reference point, such as the rear axle.
        hood: The fraction of the frame's height, from the bottom, that shows the vehicle itself.
    """

    size: tuple[int, int]
    fx: float = attrs.field(validator=gt(0))
    fy: float = attrs.field(validator=gt(0))
    cx: float
    cy: float
    height: float = attrs.field(validator=gt(0))
    pitch: float = attrs.field(default=0.0, validator=[gt(-1), lt(1)])
    ahead: float = 0.0
    hood: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])

    @property
    def projection(self) -> Array:
        """The (3, 3) matrix from camera coordinates (forward, left, up) to homogeneous pixels."""
        return np.array([[self.cx, -self.fx, 0], [self.cy, 0, -self.fy], [1, 0, 0]])

    def matches_aspect_ratio(self, size: tuple[int, int]) -> bool:
        """Return whether the aspect ratio of `size` (H, W) is within 2% of the camera's."""
        return abs(size[0] * self.size[1] / (size[1] * self.size[0]) - 1) < 0.02

    def resized(self, size: tuple[int, int], how: Resize = "stretch") -> Camera:
        """Return the camera for frames resized to `size` (H, W) by stretching, centre cropping or letterboxing."""
        scale_y, scale_x = size[0] / self.size[0], size[1] / self.size[1]
        if how != "stretch":
            scale_y = scale_x = max(scale_y, scale_x) if how == "crop" else min(scale_y, scale_x)
        return attrs.evolve(
            self,
            size=size,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=(self.cx - (self.size[1] - 1) / 2) * scale_x + (size[1] - 1) / 2,
            cy=(self.cy - (self.size[0] - 1) / 2) * scale_y + (size[0] - 1) / 2,
            hood=max(0.5 - (0.5 - self.hood) * self.size[0] * scale_y / size[0], 0.0),
        )
