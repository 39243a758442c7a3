"""Training a head on frozen features, in rounds: encode a chunk of crops, then take optimizer steps on them.

Encoding is nearly all of the cost. A large training set uses each crop once, and a small one reuses its crops. The
ranks divide each round's crops and sum their gradients, so any number of ranks takes the same steps.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import wmeval_sdk as wm
from wmeval_plugins.forecasting.augmentation import Crop, render_crops
from wmeval_plugins.forecasting.crops import POOL_SIZE, CropSampler
from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_plugins.forecasting.heads import Head
from wmeval_plugins.forecasting.uploads import upload_tensor
from wmeval_sdk.arrays import to_numpy
from wmeval_sdk.geometry import Fit, Windows
from wmeval_sdk.storage import CacheEntry

_LARGE_DATASET_FRAME_COUNT = 2000
_CROPS_PER_ROUND = 256
_WARMUP_FRACTION = 1500 / 40_000
POSITIVE_OR_NONE: Any = attrs.validators.optional(attrs.validators.gt(0))

type _EncodedCrop = tuple[Tensor, Tensor]
"""Features (1, h, w, D) and ground truth (H, W), on the device."""


@attrs.frozen(kw_only=True)
class Training:
    """The settings for training a head. Those that are None depend on the size of the training set.

    Attributes:
        steps: The number of optimizer steps.
        crops: The number of distinct crops that are encoded.
        batch: The number of crops in a step.
        learning_rate: The peak learning rate of AdamW.
        augment: Whether to jitter the colours, and for segmentation the scale. Crops are always mirrored at random.
    """

    steps: int | None = attrs.field(default=None, validator=POSITIVE_OR_NONE)
    crops: int | None = attrs.field(default=None, validator=POSITIVE_OR_NONE)
    batch: int = attrs.field(default=16, validator=POSITIVE_OR_NONE)
    learning_rate: float | None = attrs.field(default=None, validator=POSITIVE_OR_NONE)
    augment: bool | None = None

    def build_schedule(self, frame_count: int) -> TrainingSchedule:
        """Resolve the defaults for `frame_count` training frames. From 2,000 they are DINOv2's linear protocol."""
        is_large = frame_count >= _LARGE_DATASET_FRAME_COUNT
        # A head that is fitted closely to a few frames overfits their scene.
        step_count = self.steps or (40_000 if is_large else min(1000, 8 * frame_count))
        max_crop_count = step_count * self.batch
        default_crop_count = max_crop_count if is_large else max(frame_count // 3, min(4 * frame_count, 32))
        crop_count = min(self.crops or default_crop_count, max_crop_count)
        return TrainingSchedule(
            step_count=step_count,
            crop_count=crop_count,
            batch_size=min(self.batch, crop_count),
            learning_rate=self.learning_rate or (1e-3 if is_large else 3e-3),
            augment=is_large if self.augment is None else self.augment,
        )


@attrs.frozen
class TrainingSchedule:
    """A `Training` with its defaults resolved. The order of the fields is part of a head's cache key."""

    step_count: int
    crop_count: int
    batch_size: int
    learning_rate: float
    augment: bool

    def list_rounds(self) -> list[tuple[range, range]]:
        """Return the crop indices and the step indices of each round."""
        round_count = min(math.ceil(self.crop_count / max(_CROPS_PER_ROUND, 2 * self.batch_size)), self.step_count)

        def split_evenly(count: int) -> list[range]:
            return [range(count * i // round_count, count * (i + 1) // round_count) for i in range(round_count)]

        return list(zip(split_evenly(self.crop_count), split_evenly(self.step_count), strict=True))

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: a linear warm-up, and linear decay to 0."""
        warmup = min((step + 1) / (_WARMUP_FRACTION * self.step_count), 1)
        return self.learning_rate * warmup * (1 - step / self.step_count)


@attrs.frozen(eq=False, kw_only=True)
class Objective:
    """The outputs and the loss of a head.

    Attributes:
        output_count: The number of outputs for each pixel.
        compute_loss: Maps predictions (B, H, W, outputs) and ground truth (B, H, W) to the summed loss and the number
            of pixels that it covers.
        pixel_stride: The loss uses every nth row and column from a random offset, which is an unbiased estimate.
        initial_output: The output before training.
    """

    output_count: int
    compute_loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    pixel_stride: int = 1
    initial_output: float = 0.0


def _build_head(parameters: Tensor, moments: Tensor, objective: Objective) -> Head:
    """Build a head from a flat vector of `parameters`, and the features' mean and mean square (2, D)."""
    width, output_count = moments.shape[1], objective.output_count
    scale, shift, weight, bias = parameters.split([width, width, output_count * width, output_count])
    statistics = torch.stack([moments[0], (moments[1] - moments[0] ** 2).clamp(min=0)])
    mean, variance = upload_tensor(statistics.float(), scale.device)
    return Head(scale, shift, mean, variance, weight.view(-1, width), bias + objective.initial_output)


@attrs.frozen(eq=False, kw_only=True)
class Trainer:
    """Trains one head on the features that `encoder` computes for the crops of `sampler`."""

    job: wm.Job
    encoder: FeatureEncoder
    sampler: CropSampler
    schedule: TrainingSchedule
    objective: Objective

    @property
    def _windows(self) -> Windows:
        return Windows(Fit(self.sampler.crop_size, self.sampler.crop_size), self.encoder.patch)

    def train(self, checkpoint: CacheEntry) -> Head:
        """Train the head, resuming from `checkpoint` and updating it after each round."""
        ranks, device, rounds = self.job.ranks, self.job.runtime.device, self.schedule.list_rounds()
        arrays = ranks.run_on_rank_zero(checkpoint.read) or {}
        state = {name: torch.from_numpy(arrays[name]).to("cpu" if name == "moments" else device) for name in arrays}
        rounds = rounds[int(state.get("rounds", 0)) :]
        # Each slot of the pool belongs to one rank, so that a frame is decoded once.
        local_indices = [[i for i in indices if i % POOL_SIZE % ranks.size == ranks.rank] for indices, _ in rounds]
        crops = self.sampler.iterate_sources(list(itertools.chain.from_iterable(local_indices)), device)
        with self.job.progress("Training the head", sum(map(len, local_indices))) as advance:
            for (crop_indices, steps), indices in zip(rounds, local_indices, strict=True):
                local_crops = {}
                for index, crop in zip(indices, self._encode_crops(itertools.islice(crops, len(indices))), strict=True):
                    local_crops[index - crop_indices.start] = crop
                    advance(1)
                moments = self._compute_moments(local_crops, len(crop_indices))
                state = state or self._initialize_state(moments.shape[-1])
                self._take_steps(state, local_crops, moments, steps)
                state["moments"] += moments.sum(0) / self.schedule.crop_count
                state["rounds"] += 1
                if ranks.rank == 0:
                    checkpoint.write({name: to_numpy(tensor) for name, tensor in state.items()})
        return _build_head(state["parameters"], state["moments"], self.objective)

    def _encode_crops(self, crops: Iterator[tuple[Tensor, Tensor, Crop]]) -> Iterator[_EncodedCrop]:
        encoder, windows = self.encoder, self._windows
        # The batch size is read for each batch, since an out-of-memory error halves it.
        while batch := list(itertools.islice(crops, encoder.get_batch_size(windows))):
            frames, ground_truth = render_crops(batch, windows.window, self.sampler.void_value)
            features = encoder.compute_features(encoder.compute_latents(frames, windows))
            yield from zip(features, ground_truth, strict=True)

    def _compute_moments(self, local_crops: Mapping[int, _EncodedCrop], crop_count: int) -> Tensor:
        """Return each crop's mean and mean square (crop_count, 2, D), which determine any batch's statistics.

        They stay on the CPU, since subtracting them needs float64, which MPS does not support.
        """
        local_width = max((features.shape[-1] for features, _ in local_crops.values()), default=0)
        moments = torch.zeros(crop_count, 2, max(self.job.ranks.gather(local_width)), dtype=torch.float64)
        pairs = [torch.var_mean(features.flatten(0, 2), 0, correction=0) for features, _ in local_crops.values()]
        if pairs:  # one copy, since each waits for the device
            variance, mean = torch.stack([torch.stack(pair) for pair in pairs], 1).cpu().double()
            moments[list(local_crops)] = torch.stack([mean, variance + mean.square()], 1)
        return self.job.ranks.sum(moments)

    def _initialize_state(self, width: int) -> dict[str, Tensor]:
        device, output_count = self.job.runtime.device, self.objective.output_count
        parameters = torch.zeros((2 + output_count) * width + output_count, device=device)
        parameters[:width] = 1
        return {
            "parameters": parameters,
            "exp_avg": torch.zeros_like(parameters),
            "exp_avg_sq": torch.zeros_like(parameters),
            "moments": torch.zeros(2, width, dtype=torch.float64),
            "rounds": torch.zeros((), dtype=torch.int64, device=device),
        }

    def _take_steps(
        self, state: dict[str, Tensor], local_crops: Mapping[int, _EncodedCrop], moments: Tensor, steps: range
    ) -> None:
        parameters, windows, stride = state["parameters"].detach(), self._windows, self.objective.pixel_stride
        optimizer = torch.optim.AdamW([parameters.requires_grad_()], weight_decay=1e-4)
        optimizer.state[parameters] = {name: state[name] for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameters]["step"] = torch.tensor(float(steps.start))
        rng = np.random.default_rng([self.job.seed_of("batches"), steps.start])
        crop_order = itertools.chain.from_iterable(rng.permutation(len(moments)).tolist() for _ in itertools.count())
        for step in steps:
            batch_indices = list(itertools.islice(crop_order, min(self.schedule.batch_size, len(moments))))
            rows, columns = (slice(int(start), None, stride) for start in rng.integers(stride, size=2))
            totals = parameters.new_zeros(len(parameters) + 1)  # the gradient, and then the pixel count
            if local_batch := [local_crops[index] for index in batch_indices if index in local_crops]:
                features, ground_truth = (torch.stack(tensors) for tensors in zip(*local_batch, strict=True))
                with torch.enable_grad():
                    head = _build_head(parameters, moments[batch_indices].mean(0), self.objective)
                    predicted = windows.merge(head(features), windows.fit.size, rows, columns)
                    loss, pixel_count = self.objective.compute_loss(predicted, ground_truth[:, rows, columns])
                    totals[:-1], totals[-1] = torch.autograd.grad(loss, parameters)[0], pixel_count
            totals = self.job.ranks.sum(totals)
            parameters.grad = totals[:-1] / totals[-1].clamp(min=1)
            optimizer.param_groups[0]["lr"] = self.schedule.compute_learning_rate(step)
            optimizer.step()
