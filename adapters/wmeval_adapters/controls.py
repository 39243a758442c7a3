"""Controls: ground-truth frames with one known degradation, to show which metric detects it."""

from typing import TYPE_CHECKING, override

import attrs
lazy import torch
lazy from torch.nn.functional import conv2d, pad

import wmeval_sdk as wm

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Control(wm.PixelAdapter):
    """Returns a degraded copy of the ground-truth future."""

    privileged = True

    def degrade(self, frames: Tensor, generator: Generator) -> Tensor:
        """Return a degraded copy of one video.

        Args:
            frames: (T, 3, H, W) in [0, 1].
            generator: A CPU generator with the sample's seed.

        Returns:
            (T, 3, H, W) in [0, 1].
        """
        raise NotImplementedError

    @override
    def forecast(self, past: wm.Past, steps: int) -> Tensor:
        videos = zip(past.future, past.seeds, strict=True)
        return torch.stack([self.degrade(frames, torch.Generator().manual_seed(seed)) for frames, seed in videos])


@attrs.frozen
class Frozen(Control):
    """Repeats the first ground-truth frame."""

    @override
    def degrade(self, frames: Tensor, generator: Generator) -> Tensor:
        return frames[:1].expand_as(frames)


@attrs.frozen
class Shuffled(Control):
    """Permutes the ground-truth frames randomly."""

    @override
    def degrade(self, frames: Tensor, generator: Generator) -> Tensor:
        return frames[torch.randperm(len(frames), generator=generator)]


@attrs.frozen(kw_only=True)
class Flickering(Control):
    """Alternately brightens and darkens the ground-truth frames."""

    strength: float = attrs.field(default=0.2, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    """The relative change of each frame's brightness."""

    @override
    def degrade(self, frames: Tensor, generator: Generator) -> Tensor:
        gains = frames.new_tensor([1 + self.strength * (-1) ** index for index in range(len(frames))])
        return (frames * gains[:, None, None, None]).clamp_(0, 1)


@attrs.frozen(kw_only=True)
class Blurred(Control):
    """Applies a Gaussian blur to the ground-truth frames."""

    sigma: float = attrs.field(default=2.0, validator=[attrs.validators.gt(0), attrs.validators.le(100)])
    """The Gaussian's standard deviation, in pixels."""

    @override
    def degrade(self, frames: Tensor, generator: Generator) -> Tensor:
        radius = round(4 * self.sigma)
        taps = (-torch.arange(-radius, radius + 1).to(frames).square() / (2 * self.sigma**2)).softmax(0).repeat(3, 1, 1)
        padded = (pad(frame, [radius] * 4, "replicate") for frame in frames)
        return torch.stack([conv2d(conv2d(x, taps[..., None], groups=3), taps[:, None], groups=3) for x in padded])
