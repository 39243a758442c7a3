"""Verifying stored rows by recomputation, since a digest cannot see every input of a user's code."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.rows import Ragged
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.engine.executor import Executor
from wmeval_sdk.engine.measure import MeasurementResult
from wmeval_sdk.results.evaluation_data import EvaluationData, WorkUnit
from wmeval_sdk.results.run_directory import WorkUnitSummary
from wmeval_sdk.results.scores import format_score_key

_MIN_ROW_COUNT = 4
"""The rows to recompute for each metric and part of a work unit. Batches are always complete."""
_MAX_REPEAT_COUNT = 4
_NOISE_FACTOR = 3

type _Values = dict[tuple[str, int], Array]
"""The values of a row, by the column's key and the sample's index."""


@attrs.frozen
class Tolerance:
    """Bounds the mean absolute difference of a column, relative to its mean magnitude and absolutely."""

    relative: float
    absolute: float


def select_tolerance(*, is_same_device: bool, is_float32: bool) -> Tolerance:
    """Return a tolerance for rounding, which depends on the kernels of a device and on the batch size."""
    if is_same_device:
        return Tolerance(1e-4, 1e-7) if is_float32 else Tolerance(5e-3, 1e-5)
    return Tolerance(1e-3, 1e-5) if is_float32 else Tolerance(2e-2, 1e-4)


def select_work_units(summaries: Mapping[int, WorkUnitSummary]) -> list[int]:
    """Select stored work units that cover every metric and part: from the start, and the last one of a long run."""
    # A failure may not recur, and bisection around it changed the batches and seeds of the other samples.
    candidates = [index for index, summary in summaries.items() if not summary.failure_count] or list(summaries)
    selected: list[int] = []
    covered: set[tuple[str, str]] = set()
    for index in candidates:
        if not selected or summaries[index].parts - covered:
            selected.append(index)
            covered |= summaries[index].parts
    return list(dict.fromkeys([*selected, *candidates[-1:] * (len(candidates) >= 8)]))


def _flatten(data: EvaluationData) -> _Values:
    values = {}
    for metric, rows in data.rows.items():
        for name, column in rows.columns.items():
            entries = list(column) if isinstance(column, Ragged) else column
            for sample_index, part, entry in zip(rows.samples.tolist(), rows.parts.tolist(), entries, strict=True):
                values[format_score_key(part, metric, name), sample_index] = np.asarray(entry, np.float64).ravel()
    return values


def _compute_distances(first: _Values, second: _Values) -> dict[str, dict[int, float]]:
    """Return the L1 distance of each row in both, by column and sample. NaN marks padding and undefined values."""
    distances: dict[str, dict[int, float]] = {}
    for key in filter(second.__contains__, first):
        left, right = (values[~np.isnan(values)] for values in (first[key], second[key]))
        distance = float(np.abs(left - right).sum()) if left.shape == right.shape else np.inf
        distances.setdefault(key[0], {})[key[1]] = distance
    return distances


def _find_mismatches(stored: _Values, runs: Sequence[_Values], tolerance: Tolerance) -> Iterator[tuple[str, int]]:
    """Yield the worst row of each column that differs by more than rounding and the variation among `runs`."""
    variations = [_compute_distances(runs[0], other) for other in runs[1:]]
    for column, distances in _compute_distances(stored, runs[0]).items():
        values = np.concatenate([stored[column, sample_index] for sample_index in distances])
        noise = max((sum(variation.get(column, {}).values()) for variation in variations), default=0.0)
        rounding = tolerance.relative * np.nansum(np.abs(values)) + tolerance.absolute * values.size
        if sum(distances.values()) > rounding + _NOISE_FACTOR * noise:
            yield column, max(distances, key=distances.__getitem__)


def _describe_values(stored: Array, actual: Array) -> str:
    stored, actual = stored[~np.isnan(stored)], actual[~np.isnan(actual)]
    if stored.shape != actual.shape:
        return f"has {stored.size} stored values, and now has {actual.size}"
    index = np.abs(stored - actual).argmax()
    return f"is stored as {stored[index]:.6g}, and is now {actual[index]:.6g}"


def _make_stop_condition(stored: EvaluationData) -> Callable[[MeasurementResult], bool]:
    row_counts = Counter((metric, part) for metric, rows in stored.rows.items() for part in rows.parts.tolist())

    def has_enough_rows(result: MeasurementResult) -> bool:
        actual: Counter[tuple[str, str]] = Counter()
        for measurement in result.measurements:
            actual[measurement.metric, measurement.part] += len(measurement.samples)
        return all(actual[key] >= min(count, _MIN_ROW_COUNT) for key, count in row_counts.items())

    # A later batch can skip a sample, which drops its earlier rows.
    return (lambda result: False) if stored.skipped or stored.failed else has_enough_rows


def find_stale_row(
    executor: Executor,
    samples: Sequence[Sample],
    indices: WorkUnit,
    stored: EvaluationData,
    get_tolerance: Callable[[], Tolerance],
) -> str | None:
    """Recompute the leading batches of a stored work unit, and describe a row that differs, if any does.

    A model that is not deterministic is run several times, and may differ from the stored rows about as much as it
    differs from itself.

    Args:
        executor: Computes the rows.
        samples: All samples of the run.
        indices: The samples of the work unit.
        stored: Its stored rows.
        get_tolerance: Called after the recomputation, when the device and precision are known.
    """
    recompute = functools.partial(executor.recompute, indices, _make_stop_condition(stored))
    actual = recompute()
    failed_ids = stored.failed.keys() | actual.failed.keys()
    if changed_ids := sorted((stored.skipped.keys() ^ actual.skipped.keys()) - failed_ids):
        before, now = ("skipped" if changed_ids[0] in unit.skipped else "scored" for unit in (stored, actual))
        return f"the sample {changed_ids[0]} was {before}, and is now {now}"
    expected, runs = _flatten(stored), [_flatten(actual)]
    if not failed_ids and (changed_keys := sorted({key for key, _ in expected} ^ {key for key, _ in runs[0]})):
        return f"only one of them has the column {changed_keys[0]}"
    while mismatch := next(_find_mismatches(expected, runs, get_tolerance()), None):
        is_deterministic = len(runs) > 1 and not any(
            any(distances.values()) for distances in _compute_distances(runs[0], runs[-1]).values()
        )
        if is_deterministic or len(runs) > _MAX_REPEAT_COUNT:
            column, sample_index = mismatch
            values = _describe_values(expected[mismatch], runs[0][mismatch])
            return f"{column} of the sample {samples[sample_index].id} {values}"
        runs.append(_flatten(recompute()))
    return None
