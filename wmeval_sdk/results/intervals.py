"""95% intervals by the bootstrap over episodes, since the samples of one episode are not independent."""

import functools
import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from wmeval_sdk.arrays import Array

RESAMPLE_COUNT = 1000
MIN_EPISODE_COUNT = 10
MAX_BLOCK_COUNT = 2000
"""Above this count, episodes are grouped into blocks, which are equally independent and faster to resample."""
ZERO_WIDTH_REASON = "no interval, since the episodes all agree"
_RESAMPLE_CHUNK_SIZE = 100
_MAX_ELONGATION = 5
"""Limit of the factor by which skewness lengthens one side. With a single outlier the factor has no finite value."""
_BIAS_FACTOR = 6
"""Resampling doubles the variance, as halving the episode count n does. A bias proportional to n**-a therefore equals
the shift of the resamples over 2**a - 1. This factor allows a = 0.22, since rare classes converge slowly."""


@functools.lru_cache(maxsize=2)
def generate_resampling_weights(block_count: int) -> Array:
    """Return (RESAMPLE_COUNT, block_count): how often each resample draws each block.

    The weights depend only on `block_count`, so two runs on the same samples get paired resamples.
    `RandomState` produces the same stream in every release of NumPy.
    """
    random = np.random.RandomState(block_count)
    chunks = (
        random.randint(block_count, size=(_RESAMPLE_CHUNK_SIZE, block_count), dtype=np.int32)
        for _ in range(RESAMPLE_COUNT // _RESAMPLE_CHUNK_SIZE)
    )
    counts = (np.bincount(draws, minlength=block_count) for chunk in chunks for draws in chunk)
    return np.fromiter(counts, (np.uint8, (block_count,)), RESAMPLE_COUNT)


def compute_resampled_sums(block_sums: Mapping[str, Array], block_count: int) -> dict[str, Array]:
    """Sum columns (blocks, ...) over all blocks in row 0, then over each resample if there are enough blocks."""
    sums = {name: [values.sum(0, keepdims=True)] for name, values in block_sums.items()}
    for chunk in (
        np.split(generate_resampling_weights(block_count), RESAMPLE_COUNT // _RESAMPLE_CHUNK_SIZE)
        if block_count >= MIN_EPISODE_COUNT
        else ()
    ):
        weights = chunk.astype(np.float64)
        for name, values in block_sums.items():
            sums[name].append(np.tensordot(weights, values, 1))
    return {name: np.concatenate(chunks) for name, chunks in sums.items()}


def _compute_tail_probability(episode_count: int) -> float:
    """Return the probability of each tail: below 2.5%, since unadjusted percentiles of few episodes are too narrow."""
    z, degrees_of_freedom = NormalDist().inv_cdf(0.975), episode_count - 1
    # Student's t by its series in 1 / freedom, so that a run need not import SciPy.
    terms = [z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    t_quantile = sum(term / degrees_of_freedom**power for power, term in enumerate(terms))
    return NormalDist().cdf(-t_quantile * math.sqrt(episode_count / degrees_of_freedom))


def format_jackknife_key(key: str) -> str:
    """Return the name under which a score's leave-one-out values are stored beside its resamples."""
    return f"jackknife:{key}"


def _estimate_standard_error(resampled: Array, jackknife: Array | None, episode_count: int) -> float:
    """Return the bootstrap's standard error, or the jackknife's where that is larger by more than resampling noise.

    The bootstrap underestimates the variance of a ratio whose denominator lies mostly in a few episodes.
    """
    bootstrap_error = float(resampled.std())
    if jackknife is None or not len(jackknife := jackknife[np.isfinite(jackknife)]):
        return bootstrap_error
    jackknife_error = float(jackknife.std()) * math.sqrt(len(jackknife)) * (episode_count - 1) / episode_count
    return jackknife_error if jackknife_error > 1.1 * bootstrap_error else bootstrap_error


def compute_interval(
    value: float, resampled: Array, episode_count: int, unit: str = "", jackknife: Array | None = None
) -> tuple[float, float] | str:
    """Compute a 95% interval: the bootstrap's percentiles, extended for skewness and for bias.

    Args:
        value: The score on all episodes.
        resampled: (RESAMPLE_COUNT,) The score on each resample, NaN where it is undefined.
        episode_count: The number of episodes in which the score is defined.
        unit: With `%`, a score whose resamples lie in [0, 100] has its interval clipped to that range.
        jackknife: (blocks,) The score with each block of episodes omitted, if it is known.

    Returns:
        The lower and the upper bound, or the reason that there is no interval.
    """
    if episode_count < MIN_EPISODE_COUNT:
        return f"an interval needs {MIN_EPISODE_COUNT} episodes, and this score has {episode_count}"
    resampled = resampled[np.isfinite(resampled)]
    if len(resampled) < RESAMPLE_COUNT // 2:
        return "no interval, since the score is undefined on most resamples"
    tail = _compute_tail_probability(episode_count)
    if math.isclose(*np.quantile(resampled, [tail, 1 - tail]), rel_tol=1e-9):
        return ZERO_WIDTH_REASON
    # Offsets in units of `scale`, so that their cubes cannot overflow. A power of two adds no rounding error.
    scale = 2.0 ** (math.frexp(np.abs(resampled - value).max())[1] - 1)
    offsets = (resampled - value) / scale
    shift, deviation, critical_value = offsets.mean(), offsets.std(), -NormalDist().inv_cdf(tail)
    jackknife = None if jackknife is None else (jackknife - value) / scale
    half_width = critical_value * _estimate_standard_error(offsets, jackknife, episode_count)
    low, high = np.quantile(offsets, [tail, 1 - tail])
    low, high = min(low, max(-half_width, offsets.min()), 0), max(high, min(half_width, offsets.max()), 0)

    # A sample that missed the long tail underestimates both the score and its standard error, which grows by
    # skewness / 2 per unit of the score. As in a score interval, use the standard error at the bound.
    skewness = np.mean(((offsets - shift) / deviation) ** 3)
    skewness *= math.sqrt(episode_count * (episode_count - 1)) / (
        episode_count - 2
    )  # the usual small-sample adjustment
    long_side = half_width / max(1 - critical_value * abs(skewness) / 2, 1 / _MAX_ELONGATION)
    low, high = (low, max(high, long_side)) if skewness > 0 else (min(low, -long_side), high)

    if abs(shift) > 4 * deviation / math.sqrt(len(offsets)):  # a smaller shift is resampling noise
        low, high = min(low, low - _BIAS_FACTOR * shift), max(high, high - _BIAS_FACTOR * shift)
    low, high = value + scale * float(low), value + scale * float(high)
    if not math.isfinite(high - low):
        return "no interval, since its bounds overflow float64"
    is_percentage = unit == "%" and resampled.min() >= 0 and resampled.max() <= 100
    return (max(low, 0.0), min(high, 100.0)) if is_percentage else (low, high)
