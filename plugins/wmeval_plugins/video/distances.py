"""Distances between two sets of feature vectors, each an (N, D) array, a list of N vectors or `ConcatenatedRows`.

All arithmetic is in float64 and on chunks of rows, so that a complete set is never copied.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import scipy

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array, to_numpy

_EPSILON = float(np.finfo(np.float64).eps)
_ROW_CHUNK_SIZE = 1024


class ConcatenatedRows:
    """A lazy concatenation of per-video features (N, D). They dominate a run's memory, so only slices are copied."""

    def __init__(self, videos: Sequence[Any]) -> None:
        self._videos, self._starts = videos, [0, *itertools.accumulate(map(len, videos))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        video_indices = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return np.concatenate(
            [
                self._videos[index][max(start - self._starts[index], 0) : stop - self._starts[index]]
                for index in video_indices
            ]
        )


def _to_float64(rows: Any) -> Array:
    chunk = to_numpy(rows).astype(np.float64)
    if not np.isfinite(chunk.sum()):
        raise wm.UserError("The features must be finite, got NaN or infinity. Check the extractor that computed them.")
    return chunk


def _split_rows(row_count: int) -> list[slice]:
    return [slice(start, start + _ROW_CHUNK_SIZE) for start in range(0, row_count, _ROW_CHUNK_SIZE)]


def _validate_shapes(a: Any, b: Any) -> None:
    first, second = ((len(rows), *_to_float64(rows[:1]).shape[1:]) for rows in (a, b))
    if len(first) != 2 or first[1:] != second[1:] or min(len(a), len(b)) < 2:
        raise wm.UserError(f"The features must be two sets (N, D) with equal D and N >= 2, got {first} and {second}.")


def _reduce_rows(chunks: Iterable[Array], row_count: int, width: int) -> Array:
    """Reduce `row_count` rows to at most `width` rows with the same `rows.T @ rows`: the R of their QR factors."""
    if row_count <= width:
        return np.concatenate(list(chunks))
    triangle = np.zeros((width, width), order="F")
    for chunk in chunks:
        triangle = scipy.linalg.lapack.dtpqrt(0, min(width, 64), triangle, chunk, overwrite_a=True)[0]
    return triangle


@attrs.frozen(eq=False)
class _CentredFeatures:
    """A feature set that is centred and scaled on read, so that `rows.T @ rows` is its covariance."""

    rows: Any
    mean: Array
    scale: float

    @classmethod
    def create_pair(cls, a: Any, b: Any, ddof: int) -> Iterator[_CentredFeatures]:
        _validate_shapes(a, b)
        for rows in (a, b):
            total = np.sum([_to_float64(rows[row_slice]).sum(0) for row_slice in _split_rows(len(rows))], 0)
            yield cls(rows, total / len(rows), np.sqrt(len(rows) - ddof))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.mean)

    @property
    def is_tall(self) -> bool:
        return len(self.rows) > len(self.mean)

    def iterate_chunks(self) -> Iterator[Array]:
        for row_slice in _split_rows(len(self.rows)):
            rows = _to_float64(self.rows[row_slice])
            rows -= self.mean
            rows /= self.scale
            yield rows

    def compute_covariance(self) -> Array:
        """Return the lower triangle of the covariance (D, D)."""
        lower = np.zeros((len(self.mean),) * 2, order="F")
        for rows in self.iterate_chunks():
            lower = scipy.linalg.blas.dsyrk(1, rows.T, beta=1, c=lower, lower=True, overwrite_c=True)
        return lower

    def compute_factor(self) -> Array:
        """Return at most D rows with the same covariance, up to a regularization of 1e-12 of its trace."""
        if not self.is_tall:
            return np.concatenate(list(self.iterate_chunks()))
        covariance = self.compute_covariance()
        covariance[np.diag_indices_from(covariance)] += 1e-12 * covariance.trace() or 1e-100
        return np.linalg.cholesky(covariance).T


def _compute_squared_norms(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _compute_from_covariances(covariance_a: Array, covariance_b: Array, mean_term: float) -> float | None:
    """Return the distance from two covariances, or None if it is inaccurate (singular or nearly equal sets)."""
    additive_terms = mean_term + covariance_a.trace() + covariance_b.trace()
    try:
        eigenvalues = scipy.linalg.eigh(
            covariance_a, covariance_b, type=2, eigvals_only=True, overwrite_a=True, overwrite_b=True
        )
    except np.linalg.LinAlgError:
        return None
    if eigenvalues[0] <= 0:
        return None
    distance = float(additive_terms - 2 * np.sqrt(eigenvalues).sum())
    rounding_error = _EPSILON * eigenvalues[-1] * np.sqrt((1 / eigenvalues).sum())
    return distance if rounding_error <= 1e-9 * distance else None


def frechet_distance(a: Any, b: Any, *, ddof: int = 1) -> float:
    """Compute the Frechet distance |mean_a - mean_b|² + tr(S_a + S_b - 2 (S_a S_b)^½).

    The trace of the root is the sum of the singular values of the centred rows' product. That needs no
    matrix square root, so it stays accurate with fewer rows than features.

    Args:
        a: Features (N, D), N >= 2.
        b: Features (M, D), M >= 2.
        ddof: Covariances are divided by the row count minus `ddof`.

    Returns:
        The distance, which is never negative.
    """
    smaller, larger = sorted(_CentredFeatures.create_pair(a, b, ddof), key=lambda side: side.shape)
    mean_term = float(np.square(smaller.mean - larger.mean).sum())
    if (
        smaller.is_tall
        and (
            distance := _compute_from_covariances(smaller.compute_covariance(), larger.compute_covariance(), mean_term)
        )
        is not None
    ):
        return distance
    reduced = _reduce_rows(smaller.iterate_chunks(), *smaller.shape)
    # Use SciPy's BLAS throughout: NumPy has a separate thread pool, which would busy-wait while SciPy's runs.
    products = (scipy.linalg.blas.dgemm(1, rows.T, reduced.T, trans_a=True) for rows in larger.iterate_chunks())
    product = _reduce_rows(products, len(larger.rows), len(reduced))
    traces = _compute_squared_norms(reduced).sum() + sum(
        _compute_squared_norms(rows).sum() for rows in larger.iterate_chunks()
    )
    return max(float(mean_term + traces - 2 * scipy.linalg.svdvals(product).sum()), 0.0)


def compute_frechet_influences(a: Any, b: Any, *, ddof: int = 1) -> tuple[Array, Array]:
    """Return the derivatives (N,) and (M,) of `frechet_distance` by each row's weight. Each array sums to 0."""
    a, b = _CentredFeatures.create_pair(a, b, ddof)
    factors, shift = (a.compute_factor(), b.compute_factor()), a.mean - b.mean
    left, singular, right = scipy.linalg.svd(factors[0] @ factors[1].T, full_matrices=False)
    is_significant = singular > 1e-9 * singular[0]

    def compute_influences(side: _CentredFeatures, mean_difference: Array, other_factor: Array) -> Array:
        transport = other_factor[is_significant].T / np.sqrt(singular[is_significant])
        terms = [
            (rows @ mean_difference, _compute_squared_norms(rows) - _compute_squared_norms(rows @ transport))
            for rows in side.iterate_chunks()
        ]
        mean_terms, covariance_terms = np.concatenate(terms, axis=1)
        return np.asarray(2 * mean_terms * side.scale / len(mean_terms) + covariance_terms - covariance_terms.mean())

    return compute_influences(a, shift, right @ factors[1]), compute_influences(b, -shift, left.T @ factors[0])


def kernel_distance(a: Any, b: Any) -> float:
    """Compute the unbiased squared MMD of KID, with the kernel (x·y / D + 1)³, over all pairs of rows.

    Args:
        a: Features (N, D), N >= 2.
        b: Features (M, D), M >= 2.

    Returns:
        The estimate, which may be negative.
    """
    return compute_grouped_kernel_distance(a, b, np.arange(len(a)), len(a) + np.arange(len(b)))[0]


def _sum_kernel(x: Any, y: Any, groups_x: Array, groups_y: Array, group_count: int) -> tuple[Array, Array]:
    """For each group, return the kernel sum and the count of the cross-group row pairs that include it."""
    sums, is_symmetric = np.zeros(group_count), x is y and groups_x is groups_y
    for chunk_index, row_slice in enumerate(_split_rows(len(x))):
        rows = _to_float64(x[row_slice])
        for column_slice in _split_rows(len(y))[chunk_index * is_symmetric :]:
            on_diagonal = is_symmetric and column_slice == row_slice
            kernel = rows @ (rows if on_diagonal else _to_float64(y[column_slice])).T / rows.shape[1] + 1
            kernel *= kernel * kernel
            kernel[groups_x[row_slice, None] == groups_y[column_slice]] = 0
            group_sums = np.bincount(groups_x[row_slice], kernel.sum(1), group_count) + np.bincount(
                groups_y[column_slice], kernel.sum(0), group_count
            )
            sums += group_sums * (2 if is_symmetric and not on_diagonal else 1)
    counts_x, counts_y = np.bincount(groups_x, minlength=group_count), np.bincount(groups_y, minlength=group_count)
    return sums, counts_x * (len(y) - counts_y) + counts_y * (len(x) - counts_x)


def compute_grouped_kernel_distance(a: Any, b: Any, groups_a: Array, groups_b: Array) -> tuple[float, Array]:
    """Compute `kernel_distance` without the pairs of rows from one group, whose correlation would bias it.

    Args:
        a: Features (N, D).
        b: Features (M, D).
        groups_a: The zero-based group (N,) of each row of `a`, such as its video.
        groups_b: The groups (M,) of `b`, in the same index space.

    Returns:
        The distance, and its leave-one-group-out values (G,).
    """
    _validate_shapes(a, b)
    group_count = max(groups_a.max(), groups_b.max()) + 1
    terms = (a, a, groups_a, groups_a), (b, b, groups_b, groups_b), (a, b, groups_a, groups_b)
    distance, leave_one_out = 0.0, np.zeros(group_count)
    for weight, term in zip((1, 1, -2), terms, strict=True):
        sums, counts = _sum_kernel(*term, group_count)
        distance += weight * float(sums.sum() / counts.sum())
        leave_one_out += weight * wm.Totals.ratio(sums.sum() / 2 - sums, counts.sum() / 2 - counts)
    return distance, leave_one_out
