"""Identifying a user-defined encoder by its output on a fixed input, since no digest covers all of its code."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Self, override

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wmeval_plugins.forecasting.feature_encoder import FeatureEncoder
from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.geometry import Fit, Size, Windows, as_floats
from wmeval_sdk.storage import CacheEntry

PROBE_KEYS = ("probe.size", "probe.values", "probe.tolerance")
_VALUE_COUNT = 32
_RELATIVE_TOLERANCES = {"float32": 0.01, "float16": 0.02, "bfloat16": 0.05}
"""As a fraction of the features' variation between tokens. They allow for another device's rounding."""


def render_probe_frames(size: Size, device: torch.device) -> torch.Tensor:
    """Return float (2, 3, H, W) blocks of colour with noise. Stored heads depend on these values."""
    rng = np.random.RandomState(0)  # unlike Generator, its stream is frozen across NumPy releases
    blocks = rng.randint(0, 192, (2, 7, 9, 3)).astype(np.uint8)
    images = [Image.fromarray(image).resize(size[::-1], Image.Resampling.NEAREST) for image in blocks]
    frames = np.stack([np.asarray(image) for image in images])
    return as_floats(torch.from_numpy((frames + rng.randint(0, 64, frames.shape)).astype(np.uint8)).to(device))


def _compute_sketch(values: Array) -> NDArray[np.float64]:
    """Return a count sketch of `values`, which approximately preserves Euclidean distances."""
    rng = np.random.RandomState(1)
    buckets, signs = rng.randint(0, _VALUE_COUNT, values.size), 2.0 * rng.randint(0, 2, values.size) - 1
    return np.bincount(buckets, signs * values.ravel(), _VALUE_COUNT).astype(np.float64)


@attrs.frozen
class Probe:
    """A summary of an encoder's features of two fixed frames.

    Attributes:
        size: The (H, W) of the frames.
        values: A random projection of the features.
        tolerance: The Euclidean distance up to which other `values` come from the same encoder.
    """

    size: Size
    values: tuple[float, ...]
    tolerance: float

    @classmethod
    def measure(cls, encoder: FeatureEncoder, size: Size) -> Self:
        """Run `encoder` at `size`, which it must accept. A second pass measures its nondeterminism."""
        frames = render_probe_frames(size, encoder.runtime.device)
        windows = Windows(Fit(size, size), encoder.patch)

        def compute_features() -> Array:
            features = encoder.compute_features(encoder.compute_latents(frames, windows))
            return np.nan_to_num(to_numpy(features.flatten(0, -2)).astype(float))

        first, second = compute_features(), compute_features()
        relative_tolerance = _RELATIVE_TOLERANCES[encoder.runtime.get_usage()["precision"]]
        rounding_error = relative_tolerance * np.linalg.norm(first - first.mean(0)) + 1e-6 * np.linalg.norm(first)
        return cls(
            size, tuple(_compute_sketch(first).tolist()), float(rounding_error + 2 * np.linalg.norm(first - second))
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self | None:
        """Return the probe that `to_arrays` stored among `arrays`, if there is one."""
        if not all(key in arrays for key in PROBE_KEYS):
            return None
        (height, width), values, tolerance = (arrays[key].tolist() for key in PROBE_KEYS)
        return cls((height, width), tuple(values), tolerance)

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays of `PROBE_KEYS`, for a head file."""
        return dict(zip(PROBE_KEYS, map(np.array, attrs.astuple(self)), strict=True))

    def matches(self, other: Probe) -> bool:
        """Return whether `other` comes from the same encoder, within the larger of the two tolerances."""
        is_comparable = self.size == other.size and len(self.values) == len(other.values)
        return is_comparable and math.dist(self.values, other.values) <= max(self.tolerance, other.tolerance)


class ProbedCacheEntry(CacheEntry):
    """A cache entry that is a miss unless its writer had a matching probe.

    Args:
        path: The entry's file.
        probe: The encoder's probe, or None for a built-in encoder, which the entry's key identifies.
    """

    def __init__(self, path: Path, probe: Probe | None) -> None:
        super().__init__(path)
        self.probe = probe

    @override
    def read(self) -> dict[str, Array] | None:
        """Return the arrays without the probe, or None on a miss."""
        if (arrays := super().read()) is None:
            return None
        if self.probe and not ((stored := Probe.from_arrays(arrays)) and self.probe.matches(stored)):
            return None
        return {key: array for key, array in arrays.items() if key not in PROBE_KEYS}

    def attach_probe(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return `arrays` with those of the probe."""
        return {**arrays, **(self.probe.to_arrays() if self.probe else {})}

    @override
    def write(self, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> None:
        """Replace the entry with `arrays` and the probe."""
        super().write(self.attach_probe(arrays), metadata)
