"""Interpreting the numbers that a file gives for each mode."""

import numpy as np

from wmeval_sdk.arrays import Array

_ROUNDING_ERROR = 0.005  # of a probability that was saved with two decimals


def is_distribution(probabilities: Array) -> Array:
    """Return (N,) whether each row of (N, K) is the probabilities of K modes, which may be the top K of more."""
    sums = probabilities.sum(1)
    is_bounded = ((probabilities >= 0) & (probabilities <= 1)).all(1)
    return np.asarray(is_bounded & (sums > 0) & (sums <= 1 + _ROUNDING_ERROR * probabilities.shape[1]))


def convert_to_probabilities(scores: Array, is_mode: Array) -> Array | None:
    """Return the probabilities that `scores` (N, K) are or are the logarithms of, or None if they are neither.

    Args:
        scores: A number for each mode.
        is_mode: (N, K) False for padding, which gets the probability 0.
    """
    probabilities = np.where(is_mode, scores, 0)
    if is_distribution(probabilities).all():
        return probabilities
    if (probabilities > 0).any():
        return None
    probabilities = np.where(is_mode, np.exp(probabilities), 0)
    # Only a sum of 1 distinguishes logarithms from negative costs.
    return probabilities if np.allclose(probabilities.sum(1), 1, atol=0.02) else None
