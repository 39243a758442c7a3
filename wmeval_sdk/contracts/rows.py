"""Rows: the sufficient statistics that a metric stores for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array


@attrs.frozen(eq=False)
class Masked:
    """A column that is defined for some samples only."""

    values: Any
    where: Any


def defined(values: Any, *, where: Any) -> Masked:
    """Mark where a column has values. The other entries are excluded from sums; any unmarked NaN is an error.

    Args:
        values: (B, ...) An array or a tensor.
        where: A boolean mask over the leading axes of `values`.
    """
    return Masked(values, where)


@attrs.frozen(eq=False)
class Ragged:
    """A column with any number of entries for each sample, such as the features of a video's clips."""

    values: Array
    """(sum of lengths, ...) The concatenated entries of all samples."""
    lengths: Array
    """(N,) The number of entries of each sample."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Array]:
        return iter(np.split(self.values, np.cumsum(self.lengths))[:-1])

    def __getitem__(self, rows: Array) -> Ragged:
        lengths = self.lengths[rows]
        shift = np.cumsum(self.lengths)[rows] - np.cumsum(lengths)
        return Ragged(self.values[np.repeat(shift, lengths) + np.arange(lengths.sum())], lengths)


type Column = Array | Ragged


def concatenate(columns: Sequence[Column]) -> Column:
    """Concatenate the chunks of a column. Rows of different widths, such as curves, are padded as undefined."""
    ragged = [column for column in columns if isinstance(column, Ragged)]
    if ragged:
        entries = [column.values for column in ragged if len(column.values)] or [ragged[0].values]
        return Ragged(np.concatenate(entries), np.concatenate([column.lengths for column in ragged]))
    arrays = [np.asarray(column) for column in columns]
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        max_shape = np.max(list(shapes), axis=0)
        arrays = [
            np.pad(array * 1.0, [(0, 0), *((0, n) for n in max_shape - array.shape[1:])], constant_values=np.nan)
            for array in arrays
        ]
    return np.concatenate(arrays)


@attrs.frozen(eq=False)
class Rows:
    """One metric's rows, in the order of the samples. In a column, NaN marks an undefined value."""

    columns: Mapping[str, Column]
    samples: Array
    """(N,) The index of each row's sample in the run."""
    episodes: Array
    """(N,) The index of each row's episode."""
    parts: Array
    """(N,) The part of each row."""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, column: str) -> Any:
        return self.columns[column]

    def take(self, rows: Array) -> Rows:
        """Return a copy of the rows that an index array or a mask selects."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Rows(columns, self.samples[rows], self.episodes[rows], self.parts[rows])

    def part(self, name: str) -> Rows:
        """Return a copy of the rows of the part `name`."""
        return self.take(self.parts == name)


@attrs.frozen(eq=False)
class Totals:
    """Column sums over R sets of samples: the complete run, each bootstrap resample, or each single sample."""

    sums: Mapping[str, Array]
    """(R, ...) float64, by column."""
    counts: Mapping[str, Array]
    """The number of defined values in each sum, in a shape that broadcasts against it."""

    def mean(self, column: str) -> Array:
        """Return the mean (R, ...) of the defined values of `column`, or NaN where there is none."""
        return self.ratio(self.sums[column], self.counts[column])

    @staticmethod
    def ratio(numerator: Any, denominator: Any) -> Array:
        """Divide, with NaN (undefined) where `denominator` is 0."""
        return np.asarray(numerator / np.where(denominator == 0, np.nan, denominator))
