"""The sequence of crops that a head is trained on.

Decoding a frame costs more than a GPU takes to encode a crop of it. A long training therefore draws its crops in turn
from the slots of a pool, and replaces the frame in a slot after several crops.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from wmeval_plugins.forecasting.augmentation import (
    MAX_SCALE,
    Crop,
    sample_colour_factors,
    sample_crop,
    sample_scaled_crop,
)
from wmeval_plugins.forecasting.clips import Clip, FrameReference
from wmeval_plugins.forecasting.frame_geometry import GeometryPolicy
from wmeval_plugins.forecasting.uploads import upload_arrays
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size, resize, resize_labels, scale_to_short_side
from wmeval_sdk.media import Frame, prefetch

POOL_SIZE = 128
_MAX_CROPS_PER_FRAME = 10
_MIN_DRAW_COUNT = 2000
"""Frames are reused only as far as the training still draws this many."""


@functools.lru_cache(maxsize=4)
def _shuffle_indices(seed: int, epoch: int, frame_count: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(frame_count)


@attrs.frozen(eq=False, kw_only=True)
class CropSampler:
    """A sequence of training crops that is the same on every rank.

    Attributes:
        frames: The training set, which is shuffled in each epoch.
        crop_count: The length of the sequence.
        geometry_policy: The geometry of the model's frames.
        max_crop_size: The (H, W) of a crop, unless the frames are smaller or the model has a fixed size.
        read_ground_truth: Returns the ground truth for a clip, a frame index and the frame's size.
        void_value: The ground truth of padding.
        jitters_colours: Whether to change the colours at random.
        jitters_scale: Whether to change the scale at random, which needs class labels.
        derive_seed: Returns the run's seed for a label.
    """

    frames: Sequence[FrameReference]
    crop_count: int
    geometry_policy: GeometryPolicy
    max_crop_size: Size
    read_ground_truth: Callable[[Clip, int, Size], Array]
    void_value: float
    jitters_colours: bool
    jitters_scale: bool
    derive_seed: Callable[[str], int]

    @property
    def crop_size(self) -> Size:
        """The (H, W) of every crop."""
        height, width = scale_to_short_side(self.frames[0][0].size, self.geometry_policy.short_side)
        max_height, max_width = self.max_crop_size
        return self.geometry_policy.fixed_size or (min(max_height, height), min(max_width, width))

    def _get_draw_index(self, crop_index: int) -> int:
        """Return the index of a crop's frame in the concatenated epochs. The slots are replaced at staggered times."""
        crops_per_frame = min(max(self.crop_count // _MIN_DRAW_COUNT, 1), _MAX_CROPS_PER_FRAME)
        cycle, slot = divmod(crop_index, POOL_SIZE)
        return (cycle + slot % crops_per_frame) // crops_per_frame * POOL_SIZE + slot

    def _read_frame(self, draw_index: int) -> tuple[Frame, Array, Size]:
        """Return a frame and its ground truth at the largest size that a crop needs, and their size at a scale of 1."""
        epoch, offset = divmod(draw_index, len(self.frames))
        clip, index = self.frames[_shuffle_indices(self.derive_seed("order"), epoch, len(self.frames))[offset]]
        frame, policy = clip.video.read_frame(index), self.geometry_policy
        source_size = (frame.shape[0], frame.shape[1])
        ground_truth = self.read_ground_truth(clip, index, source_size)
        if policy.fixed_size:  # the model receives full frames, so its head is trained on them
            fit = policy.fit_to_fixed_size(source_size)
            resized = resize_labels(ground_truth, fit.content)
            padded = np.pad(resized, (fit.pad[:2], fit.pad[2:]), constant_values=self.void_value)
            return fit.apply(frame), padded, fit.size
        size = scaled_size = scale_to_short_side(source_size, policy.short_side)
        if self.jitters_scale:
            size = min(source_size, (MAX_SCALE * size[0], MAX_SCALE * size[1]))
        return resize(frame, size), resize_labels(ground_truth, size), scaled_size

    def _load_frame(self, first_crop_index: int) -> tuple[Frame, Array, dict[int, Crop]]:
        """Return the frame of a crop, its ground truth, and by index its crops from that one on."""
        draw_index, crop_size, crops = self._get_draw_index(first_crop_index), self.crop_size, {}
        frame, ground_truth, scaled_size = self._read_frame(draw_index)
        slot_indices = range(first_crop_index, self.crop_count, POOL_SIZE)
        for index in itertools.takewhile(lambda index: self._get_draw_index(index) == draw_index, slot_indices):
            rng = np.random.default_rng([self.derive_seed("crops"), index])
            if self.jitters_scale and not self.geometry_policy.fixed_size:
                crop = sample_scaled_crop(ground_truth, scaled_size, crop_size, rng)
            else:
                crop = sample_crop(scaled_size, scaled_size, crop_size, rng)
            crops[index] = (
                attrs.evolve(crop, colour_factors=sample_colour_factors(rng)) if self.jitters_colours else crop
            )
        return frame, ground_truth, crops

    def iterate_sources(
        self, crop_indices: Sequence[int], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor, Crop]]:
        """Yield the entries for `render_crops` of ascending `crop_indices`, which include all later ones of a slot."""

        def list_first_uses() -> Iterable[int]:
            draws_by_slot: dict[int, int] = {}
            for index in crop_indices:
                if draws_by_slot.get(index % POOL_SIZE) != (draw_index := self._get_draw_index(index)):
                    draws_by_slot[index % POOL_SIZE] = draw_index
                    yield index

        loaders = (functools.partial(self._load_frame, index) for index in list_first_uses())
        loaded_frames = prefetch(loaders, None if device.type == "cpu" else POOL_SIZE // 2)
        pending: dict[int, tuple[Tensor, Tensor, Crop]] = {}  # a frame is freed with its last crop
        for index in crop_indices:
            if index not in pending:
                frame, ground_truth, crops = next(loaded_frames)
                tensors = upload_arrays([frame], device), upload_arrays([ground_truth], device)
                pending |= {crop_index: (*tensors, crop) for crop_index, crop in crops.items()}
            yield pending.pop(index)
