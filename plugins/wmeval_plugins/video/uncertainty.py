"""Confidence intervals and bias estimates for distances between two sets of videos.

The bootstrap is unsuitable: a resample repeats videos, which reduces its effective size and raises a
Frechet distance, so that the interval often excludes the point estimate.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from wmeval_plugins.video.distances import ConcatenatedRows, frechet_distance
from wmeval_sdk.arrays import Array

MIN_VIDEO_COUNT = 10
_FLOOR_VIDEO_COUNT = 512
"""The floor is averaged over enough shuffles to use about this many videos."""


def compute_interval(value: float, influences: Array, video_count: int) -> tuple[float, float]:
    """Return a 95% interval for `value` from each episode's influence. `video_count` is that of the smaller set."""
    standard_error = np.sqrt(influences @ influences * video_count / (video_count - 1))
    margin = float(scipy.special.stdtrit(video_count - 1, 0.975) * standard_error)
    # A distance that is low by chance also understates its error, so the upper bound uses a log scale.
    scale = max(value, margin) or 1.0
    return value - margin, value + scale * math.expm1(margin / scale)


def estimate_floor(real: Sequence[Any], generated_row_counts: Sequence[int], ddof: int = 1) -> float | None:
    """Estimate the Frechet distance that an independent set of real videos would score.

    The real videos are split into two sets in the proportion of the two sides, and again at half that size.
    The power law through those two distances is extrapolated to the actual sizes.

    Args:
        real: The features (N, D) of each real video.
        generated_row_counts: The number of feature vectors of each generated video.
        ddof: As in `frechet_distance`.

    Returns:
        The estimate, or None if there are too few real videos to split.
    """
    surrogate_count = round(len(real) * len(generated_row_counts) / (len(real) + len(generated_row_counts)))
    sizes = surrogate_count // 2, (len(real) - surrogate_count) // 2
    if min(sizes) < 2:
        return None
    random = np.random.RandomState(0)
    full_distances, half_distances = [], []
    for _ in range(min(-(-_FLOOR_VIDEO_COUNT // len(real)), 16)):
        order = iter(random.permutation(len(real)))
        # A surrogate has no more rows than a generated video, which is often the shorter.
        surrogate_halves = [
            [real[next(order)][:row_count] for row_count in random.choice(generated_row_counts, sizes[0])]
            for _ in range(2)
        ]
        real_halves = [[real[next(order)] for _ in range(sizes[1])] for _ in range(2)]
        full_distances.append(
            frechet_distance(
                ConcatenatedRows(surrogate_halves[0] + surrogate_halves[1]),
                ConcatenatedRows(real_halves[0] + real_halves[1]),
                ddof=ddof,
            )
        )
        half_distances += [
            frechet_distance(*map(ConcatenatedRows, half), ddof=ddof)
            for half in zip(surrogate_halves, real_halves, strict=True)
        ]
    if not np.mean(half_distances):
        return 0.0
    doubling_ratio = np.clip(np.mean(full_distances) / np.mean(half_distances), 0.5, 1)
    doubling_count = np.log2((1 / sizes[0] + 1 / sizes[1]) / 2 / (1 / len(generated_row_counts) + 1 / len(real)))
    return float(np.mean(full_distances) * doubling_ratio**doubling_count)
