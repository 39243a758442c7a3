"""From a task's batches to validated rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, copy_arrays, to_numpy
from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.contracts.extractor import Extracted
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.rows import Column, Masked, Ragged, Rows, concatenate
from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.contracts.task import Note, Sample, Skip
from wmeval_sdk.engine.validation import list_extracted_needs
from wmeval_sdk.engine.worst_samples import (
    Candidate,
    FixedSample,
    find_candidates,
    find_fixed_samples,
    select_ranking_metric,
    select_worst_samples,
)
from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.results.evaluation_data import EvaluationData
from wmeval_sdk.results.row_buffer import RowBuffer
from wmeval_sdk.storage.introspection import is_user_defined

_encode_json = json.JSONEncoder(allow_nan=False, default=lambda array: array.tolist()).encode


@attrs.frozen(eq=False)
class Measurement:
    """The output of one metric on one batch."""

    metric: str
    part: str
    samples: Sequence[Sample]
    columns: Mapping[str, Column]
    records: Sequence[tuple[str, str]]
    """(sample id, JSON line). Thousands of nested objects would slow the garbage collector."""


@attrs.define(eq=False)
class MeasurementResult:
    """The output of all metrics on some samples."""

    measurements: list[Measurement] = attrs.field(factory=list)
    worst_samples: list[Candidate] = attrs.field(factory=list)
    skipped: dict[str, str] = attrs.field(factory=dict)
    failed: dict[str, str] = attrs.field(factory=dict)
    notes: Counter[str] = attrs.field(factory=Counter)
    fixed_samples: list[FixedSample] = attrs.field(factory=list)

    def __add__(self, other: MeasurementResult) -> MeasurementResult:
        return MeasurementResult(
            self.measurements + other.measurements,
            select_worst_samples(self.worst_samples + other.worst_samples),
            self.skipped | other.skipped,
            self.failed | other.failed,
            self.notes + other.notes,
            self.fixed_samples + other.fixed_samples,
        )

    def to_evaluation_data(
        self, sample_indices: Mapping[str, int], pictures: Sequence[dict[str, Any]] = ()
    ) -> EvaluationData:
        """Convert to the stored form. A sample that was skipped in one part is dropped from all parts."""
        buffers: dict[str, RowBuffer] = defaultdict(RowBuffer)
        records = []
        for measurement in self.measurements:
            sample_ids = [sample.id for sample in measurement.samples]
            indices = np.array([sample_indices[sample_id] for sample_id in sample_ids], dtype=np.int64)
            rows = Rows(measurement.columns, indices, indices, np.full(len(indices), measurement.part))
            if self.skipped:
                rows = rows.take(np.array([sample_id not in self.skipped for sample_id in sample_ids]))
            buffers[measurement.metric].append(rows)
            records += [line for sample_id, line in measurement.records if sample_id not in self.skipped]
        rows_by_metric = {metric: buffer.to_rows() for metric, buffer in buffers.items()}
        return EvaluationData(rows_by_metric, records, list(pictures), self.skipped, self.failed, dict(self.notes))


def _copy_numbers(values: Any) -> Array:
    array = np.array(to_numpy(values))  # a view would keep the entire field alive
    if array.dtype.kind not in "biuf":
        raise TypeError(f"has dtype {array.dtype}, which is not numeric")
    return array


def _convert_column(values: Any) -> tuple[Column, Array]:
    """Return a column on the CPU, and a (B,) mask of the samples with NaN or infinity among their defined values."""
    is_defined = None
    if isinstance(values, Masked):
        values, is_defined = values.values, _copy_numbers(values.where).astype(bool)
    if isinstance(values, list | tuple):
        entries = [_copy_numbers(entry) for entry in values]
        if is_defined is None and entries and entries[0].ndim:
            column = concatenate([Ragged(entry, np.array([len(entry)])) for entry in entries])
            return column, np.array([not np.isfinite(entry).all() for entry in entries])
        values = entries
    array = _copy_numbers(values)
    if not array.ndim:
        raise TypeError("is a single number for the entire batch")
    is_invalid = ~np.isfinite(array)
    if is_defined is not None:
        is_defined = is_defined.reshape(is_defined.shape + (1,) * (array.ndim - is_defined.ndim))
        array, is_invalid = np.where(is_defined, array, np.nan), is_invalid & is_defined
    return array, np.asarray(is_invalid.any(axis=tuple(range(1, is_invalid.ndim))))


def validate_columns(metric: str, batch: Batch, output: Any) -> Measurement:
    """Convert the `output` of `Metric.measure` to arrays with one finite row per sample, or raise `UserError`."""
    outputs = dict(output) if isinstance(output, Mapping) else {"": output}
    records = outputs.pop("records", ())
    columns = {}
    for name, values in outputs.items():
        label = f"The column '{name}' of the metric {metric}" if name else f"The result of the metric {metric}"
        try:
            columns[name], is_invalid = _convert_column(values)
        except (TypeError, ValueError) as error:
            raise UserError(f"{label} {error}. Return one row of numbers for each sample.") from error
        if len(is_invalid) != len(batch):
            raise UserError(f"{label} has {len(is_invalid)} rows for {len(batch)} samples. Return one for each.")
        if is_invalid.any():
            sample_ids = first_few(batch.samples[index].id for index in np.flatnonzero(is_invalid).tolist())
            raise UserError(
                f"{label} is NaN or infinite for {sample_ids}. "
                "Check the model's output; a metric marks undefined values with wm.defined(values, where=...)."
            )
    if len(records) not in (0, len(batch)):
        raise UserError(f"The metric {metric} returned {len(records)} lists of records for {len(batch)} samples.")
    lines = [
        (sample.id, _encode_json({"metric": metric, "part": batch.part, "sample": sample.id, **record}))
        for sample, sample_records in zip(batch.samples, records, strict=False)
        for record in sample_records
    ]
    return Measurement(metric, batch.part, batch.samples, columns, lines)


def add_extracted_fields(batch: Batch, needs: Iterable[Extracted], runtime: Runtime) -> Batch:
    """Add the extractor outputs that the task has not supplied, computed once for all metrics."""
    fields = dict(batch.fields)
    for need in needs:
        if need not in fields and need.field in fields:
            fields[need] = [need.compute(entry, runtime) for entry in fields[need.field]]
    return attrs.evolve(batch, fields=fields)


def _measure_batch(metric: Metric, batch: Batch) -> Measurement:
    inputs = batch.select_fields(metric.needs)
    if is_user_defined(type(metric)):  # it may edit its inputs in place; `wmeval check` shows that built-ins do not
        inputs = attrs.evolve(inputs, fields=copy_arrays(inputs.fields), shared=copy_arrays(inputs.shared))
    return validate_columns(metric.name, batch, metric.measure(inputs))


def measure_samples(
    samples: Sequence[Sample],
    items: Iterable[Batch | Skip | Note],
    metrics: Sequence[Metric],
    runtime: Runtime,
    *,
    advance: Callable[[int], None] = lambda sample_count: None,
    should_stop: Callable[[MeasurementResult], bool] = lambda result: False,
    fixed_ids: Collection[str] = (),
) -> MeasurementResult:
    """Run every metric on the batches that a task yields. Only the rows of a batch are retained.

    Args:
        samples: The samples that the task's runner was given.
        items: What the runner yields.
        metrics: Each measures the batches that have all of its needs.
        runtime: Runs the extractors.
        advance: Called after each item with the number of samples that it is the first to include.
        should_stop: Called after each item. If it returns True, the remaining items are not computed.
        fixed_ids: The samples to draw whatever their scores are.
    """
    result, ranking_metric = MeasurementResult(), select_ranking_metric(metrics)
    extracted_needs = list_extracted_needs(metrics)
    ids_by_part: dict[str, list[str]] = {}
    handled_ids: set[str] = set()
    for item in items:
        previous_count = len(handled_ids)
        if isinstance(item, Note):
            result.notes[item.text] += item.count
        elif isinstance(item, Skip):
            result.skipped[item.id] = item.reason
            handled_ids.add(item.id)
        else:
            batch = add_extracted_fields(item, extracted_needs, runtime)
            ranking_columns: Mapping[str, Column] = {}
            for metric in metrics:
                if all(need in batch for need in metric.needs):
                    result.measurements.append(measurement := _measure_batch(metric, batch))
                    if metric is ranking_metric:
                        candidates = find_candidates(batch, metric, ranking_columns := measurement.columns)
                        result.worst_samples = select_worst_samples(result.worst_samples + candidates)
            result.fixed_samples += find_fixed_samples(batch, fixed_ids, ranking_metric, ranking_columns)
            sample_ids = [sample.id for sample in batch.samples]
            ids_by_part.setdefault(batch.part, []).extend(sample_ids)
            handled_ids.update(sample_ids)
        advance(len(handled_ids) - previous_count)
        if should_stop(result):
            return result
    if mismatched_ids := handled_ids ^ {sample.id for sample in samples}:
        raise UserError(f"The task must score or skip exactly the given samples: {first_few(sorted(mismatched_ids))}.")
    if any(len(set(ids)) < len(ids) for ids in ids_by_part.values()):
        raise UserError("The task yielded a sample twice in one part. Give each of its rows a different `part`.")
    return result
