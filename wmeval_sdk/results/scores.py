"""Reduction of a metric's rows to scores and their resamples."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.metric import Better, Metric, Quantity
from wmeval_sdk.contracts.rows import Column, Ragged, Rows, Totals, concatenate
from wmeval_sdk.errors import UserError
from wmeval_sdk.results.intervals import (
    MAX_BLOCK_COUNT,
    MIN_EPISODE_COUNT,
    RESAMPLE_COUNT,
    compute_interval,
    compute_resampled_sums,
    format_jackknife_key,
    generate_resampling_weights,
)

_ROW_CHUNK_SIZE = 1024


@attrs.frozen(kw_only=True)
class Score:
    """One value of a `Result`, with its 95% confidence interval.

    `float(score)` and `f"{score:.2f}"` use its value. If that is None, one raises `UserError` and the other is `n/a`.

    Attributes:
        value: The score, or None if it is undefined.
        low: The interval's lower bound, or None if there is no interval.
        high: The interval's upper bound, or None if there is no interval.
        n: The number of samples that contribute to the value.
        unit: The unit of the value and the bounds, such as `%` or `m`.
        better: The direction of improvement: `higher`, `lower` or `neither`.
        reason: Why `value` is None, or else why there is no interval.
        episodes: The number of episodes that contribute to the value.
        series: For a point of a curve or a bar chart, the chart's title and the point's x value or label.
        warning: The metric's caveat about the value.
    """

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int
    unit: str = ""
    better: Better = "neither"
    reason: str | None = None
    episodes: int | None = None
    series: tuple[str, float | str] | None = None
    warning: str | None = None

    def __float__(self) -> float:
        if self.value is None:
            raise UserError(f"The score is undefined: {self.reason or 'it has no value'}. Check `score.value` first.")
        return self.value

    def __format__(self, specifier: str) -> str:
        if not specifier:
            return str(self)
        if self.value is None:  # formatted as NaN, which keeps the width and the alignment
            return re.sub("nan|NAN", "n/a", format(math.nan, specifier))
        return format(self.value, specifier)


class _ScoredDetail(NamedTuple):
    """One score of a metric, with its value on each resample and with each block omitted."""

    detail: str
    score: Score
    resampled: Array | None = None
    jackknife: Array | None = None


def format_score_key(part: str, metric: str, detail: str) -> str:
    """Return `[part/]metric[/detail]`."""
    return "/".join(filter(None, (part, metric, detail)))


def is_additive(metric: Metric) -> bool:
    """Return whether the metric's scores are functions of the sums of its rows."""
    return type(metric).summarize is Metric.summarize


def _to_quantities(output: Any) -> dict[str, Quantity]:
    """Normalize the output of `pool` or `summarize` to quantities by detail."""
    values = output if isinstance(output, Mapping) else {"": output}
    return {detail: value if isinstance(value, Quantity) else Quantity(value) for detail, value in values.items()}


def _pool_totals(metric: Metric, totals: Totals, set_count: int) -> dict[str, Quantity]:
    """Call `metric.pool`, and check that it returns one value for each set of totals."""
    with np.errstate(divide="ignore", invalid="ignore"):
        quantities = _to_quantities(metric.pool(totals))
    for detail, quantity in quantities.items():
        if np.shape(quantity.value) != (set_count,):
            raise UserError(
                f"`pool` of the metric {metric.name} returned the shape {np.shape(quantity.value)} for '{detail}'; "
                f"expected ({set_count},). Keep the first axis of the totals, and reduce over the others."
            )
    return quantities


def _compute_row_totals(metric: Metric, columns: Mapping[str, Column]) -> Totals:
    """Return one set of totals for each row. NaN adds to neither the sum nor the count."""
    sums, counts = {}, {}
    for name, column in columns.items():
        if isinstance(column, Ragged):
            raise UserError(f"The metric {metric.name} has ragged rows, so it must implement `summarize`.")
        values = column.astype(np.float64)
        if column.dtype.kind == "f" and (is_nan := np.isnan(values)).any():
            values[is_nan] = 0
            counts[name] = 1.0 - is_nan
        else:
            counts[name] = np.ones((len(values),) + (1,) * (values.ndim - 1))
        sums[name] = values
    return Totals(sums, counts)


def score_each_sample(metric: Metric, columns: Mapping[str, Column]) -> tuple[str, Array, Better]:
    """Return the detail, the per-sample values (N,) and the direction of an additive metric's first score."""
    sample_count = len(next(iter(columns.values())))
    detail, quantity = next(iter(_pool_totals(metric, _compute_row_totals(metric, columns), sample_count).items()))
    return detail, np.asarray(quantity.value, np.float64), quantity.better or metric.better


def _build_score(
    metric: Metric, quantity: Quantity, value: Any, sample_count: int, bounds: Any, episode_count: int
) -> Score:
    """Build a score. `bounds` is (low, high), the reason that there is no interval, or None."""
    is_defined = value is not None and math.isfinite(value)
    low, high = bounds if is_defined and isinstance(bounds, tuple) else (None, None)
    return Score(
        value=float(value) if is_defined else None,
        low=None if low is None else float(low),
        high=None if high is None else float(high),
        n=int(sample_count if quantity.n is None else quantity.n),
        unit=metric.unit if quantity.unit is None else quantity.unit,
        better=quantity.better or metric.better,
        reason=(bounds if isinstance(bounds, str) else None) if is_defined else quantity.reason or metric.reason,
        episodes=episode_count,
        series=quantity.series,
        warning=quantity.warning,
    )


class _BlockAccumulator:
    """Sums one part of a metric's rows by block of episodes. `layout` has the widest shape of each column."""

    def __init__(self, metric: Metric, layout: Rows, block_count: int) -> None:
        self._metric, self._layout = metric, layout.take(np.arange(0))
        self._sums: dict[str, Array] = {}
        self._counts: dict[str, Array] = {}
        self._sample_counts = np.zeros(block_count, np.int64)
        self._defined_counts: Counter[str] = Counter()

    def add_rows(self, rows: Rows, indices: Array) -> None:
        """Add the rows at `indices` sequentially, so that the chunk boundaries cannot change a sum."""
        block_count = len(self._sample_counts)
        for start in range(0, len(indices), _ROW_CHUNK_SIZE):
            chunk = rows.take(indices[start : start + _ROW_CHUNK_SIZE])
            padded = {name: concatenate([widest, chunk[name]]) for name, widest in self._layout.columns.items()}
            row_totals, block_indices = _compute_row_totals(self._metric, padded), chunk.episodes % block_count
            for detail, quantity in _pool_totals(self._metric, row_totals, len(chunk)).items():
                self._defined_counts[detail] += int(np.isfinite(quantity.value).sum())
            self._sample_counts += np.bincount(block_indices, minlength=block_count)
            for source, target in ((row_totals.sums, self._sums), (row_totals.counts, self._counts)):
                for name, values in source.items():
                    if name not in target or target[name][0].size < values[0].size:  # counts widen at the first NaN
                        target[name] = target.get(name, 0) + np.zeros((block_count, *values.shape[1:]))
                    _scatter_add(target[name], block_indices, values)

    def compute_scores(self) -> Iterator[_ScoredDetail]:
        """Pool the sums over all blocks, over each resample, and with each block omitted."""
        metric, block_count, has_samples = self._metric, len(self._sample_counts), self._sample_counts > 0
        block_totals, has_enough_blocks = (self._sums, self._counts), block_count >= MIN_EPISODE_COUNT
        resampled_totals = Totals(*(compute_resampled_sums(totals, block_count) for totals in block_totals))
        per_block = _pool_totals(metric, Totals(*block_totals), block_count)
        complements = Totals(*map(_sum_other_blocks, block_totals))
        leave_one_out = _pool_totals(metric, complements, block_count) if has_enough_blocks else {}
        for detail, quantity in _pool_totals(metric, resampled_totals, 1 + RESAMPLE_COUNT * has_enough_blocks).items():
            value, resampled = quantity.value[0], np.asarray(quantity.value[1:], np.float64)
            sample_count = self._defined_counts[detail]
            episode_count = int((np.isfinite(per_block[detail].value) & has_samples).sum())
            if np.isfinite(value) and not sample_count:  # undefined for a single sample, as a correlation is
                sample_count, episode_count = int(self._sample_counts.sum()), int(has_samples.sum())
            is_estimate = np.isfinite(value) and not quantity.exact
            jackknife = np.asarray(leave_one_out[detail].value, np.float64) if detail in leave_one_out else None
            unit = metric.unit if quantity.unit is None else quantity.unit
            bounds = compute_interval(float(value), resampled, episode_count, unit, jackknife) if is_estimate else None
            score = _build_score(metric, quantity, value, sample_count, bounds, episode_count)
            is_resampled = is_estimate and episode_count >= MIN_EPISODE_COUNT
            yield _ScoredDetail(detail, score, resampled, jackknife) if is_resampled else _ScoredDetail(detail, score)


def _sum_other_blocks(block_sums: Mapping[str, Array]) -> dict[str, Array]:
    """For each block of columns (blocks, ...), sum all the other blocks."""
    return {name: values.sum(0) - values for name, values in block_sums.items()}


def _scatter_add(totals: Array, indices: Array, values: Array) -> None:
    """Apply `np.add.at` along the first axis, on flattened arrays because only those are fast."""
    width = totals[0].size
    flat_indices = (indices[:, None] * width + np.arange(width)).ravel()
    np.add.at(totals.reshape(-1), flat_indices, np.broadcast_to(values, (len(indices), *totals.shape[1:])).ravel())


def _score_summary(metric: Metric, rows: Rows, summary: Any, block_count: int) -> Iterator[_ScoredDetail]:
    """Convert the output of `summarize` to scores. It gets no jackknife, which is inconsistent for a median."""
    episode_count = len(np.unique(rows.episodes))
    resamples = []
    if metric.resample and episode_count >= MIN_EPISODE_COUNT:
        for weights in generate_resampling_weights(block_count):
            resampled_rows = rows.take(np.repeat(np.arange(len(rows)), weights[rows.episodes % block_count]))
            resamples.append(_to_quantities(metric.summarize(resampled_rows)) if len(resampled_rows) else {})
    for detail, quantity in _to_quantities(summary).items():
        bounds: Any = quantity.interval or (None if quantity.exact else "the metric gives no interval")
        resampled = None
        if metric.resample and not quantity.exact and quantity.value is not None and np.isfinite(quantity.value):
            resampled = np.array([resample.get(detail, Quantity(None)).value for resample in resamples], np.float64)
            bounds = compute_interval(float(quantity.value), resampled, episode_count, quantity.unit or metric.unit)
        elif not quantity.interval and quantity.reason:
            bounds = quantity.reason
        score = _build_score(metric, quantity, quantity.value, len(rows), bounds, episode_count)
        yield _ScoredDetail(detail, score, resampled if resamples else None)


def _view_read_only(rows: Rows) -> Rows:
    def view_column(column: Any) -> Any:
        if isinstance(column, Ragged):
            return Ragged(view_column(column.values), view_column(column.lengths))
        return np.broadcast_to(column, column.shape) if isinstance(column, np.ndarray) else column

    columns = {name: view_column(column) for name, column in rows.columns.items()}
    return Rows(columns, *map(view_column, (rows.samples, rows.episodes, rows.parts)))


def _group_by_part(metric: Metric, rows: Rows) -> dict[str, Array]:
    """Return the indices of each part's rows, in sample order."""
    order = np.argsort(rows.samples, kind="stable")
    if metric.across_parts and len(rows):
        return {"": order}
    return {part: order[(rows.parts == part)[order]] for part in dict.fromkeys(rows.parts.tolist())}


def _score_non_additive(metric: Metric, rows: Rows, indices: Array, block_count: int) -> Iterator[_ScoredDetail]:
    """Score the rows at `indices` with `summarize`, or with `pool` if that returns None."""
    # Pass read-only views: a copy of the feature arrays would double peak memory.
    selects_all = metric.across_parts and np.array_equal(indices, np.arange(len(rows)))
    selected = _view_read_only(rows) if selects_all else rows.take(indices)
    if (summary := metric.summarize(selected)) is not None:
        yield from _score_summary(metric, selected, summary, block_count)
    else:
        accumulator = _BlockAccumulator(metric, rows, block_count)
        accumulator.add_rows(rows, indices)
        yield from accumulator.compute_scores()


def score_rows(
    metrics: Mapping[str, Metric],
    rows: Mapping[str, Rows],
    episode_count: int,
    streamed: Iterable[Mapping[str, Rows]] = (),
) -> tuple[dict[str, Score], dict[str, Array]]:
    """Reduce each metric's rows to scores.

    Args:
        metrics: The metrics, by name.
        rows: Each metric's rows, with episode indices in [0, `episode_count`).
        episode_count: The number of episodes that have a scored sample.
        streamed: Further chunks of rows for additive metrics, with columns no wider than those in `rows`.

    Returns:
        The scores by key, ordered by part; and their resampled and jackknife values by key.
    """
    block_count = min(episode_count, MAX_BLOCK_COUNT)
    accumulators: dict[str, dict[str, _BlockAccumulator]] = {
        name: {} for name in metrics if name in rows and is_additive(metrics[name])
    }
    for chunk in itertools.chain([rows], streamed) if accumulators else ():
        for name in filter(chunk.__contains__, accumulators):
            for part, indices in _group_by_part(metrics[name], chunk[name]).items():
                if part not in accumulators[name]:
                    accumulators[name][part] = _BlockAccumulator(metrics[name], rows[name], block_count)
                accumulators[name][part].add_rows(chunk[name], indices)

    scores_by_part: dict[str, dict[str, Score]] = {}
    resamples = {}
    for name, metric in metrics.items():
        details = {part: accumulator.compute_scores() for part, accumulator in accumulators.pop(name, {}).items()}
        if name in rows and not is_additive(metric):
            parts = _group_by_part(metric, rows[name]).items()
            details = {part: _score_non_additive(metric, rows[name], indices, block_count) for part, indices in parts}
        if not details:
            scores_by_part.setdefault("", {})[name] = _build_score(metric, Quantity(None), None, 0, None, 0)
        for part, part_details in details.items():
            for detail, score, resampled, jackknife in part_details:
                key = format_score_key(part, name, detail)
                scores_by_part.setdefault(part, {})[key] = score
                if resampled is not None:
                    resamples[key] = resampled
                if jackknife is not None:
                    resamples[format_jackknife_key(key)] = jackknife
    return {key: score for scores in scores_by_part.values() for key, score in scores.items()}, resamples
