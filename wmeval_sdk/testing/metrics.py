"""The contract check for metrics."""

import copy
from collections.abc import Sequence
from typing import Any, cast

from wmeval_sdk.arrays import is_tensor
from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.engine.measure import MeasurementResult, validate_columns
from wmeval_sdk.engine.state_detection import STATE_REMEDY, StateDetector
from wmeval_sdk.engine.validation import find_missing_fields
from wmeval_sdk.errors import Unavailable, UserError
from wmeval_sdk.registry import build
from wmeval_sdk.results.aggregation import ListingSummary, aggregate_result
from wmeval_sdk.results.evaluation_data import SampleIndex
from wmeval_sdk.storage.digests import digest
from wmeval_sdk.storage.introspection import find_modules, get_attributes
from wmeval_sdk.testing.example_runner import NotChecked, is_close, iterate_examples, prepare_example, select_samples


def _digest_state(metric: Metric) -> str:
    subclasses = [base for base in type(metric).__mro__ if base not in Metric.__mro__]
    class_attributes = [
        value for base in subclasses for value in vars(base).values() if type(value) in (list, dict, set, int, float)
    ]
    # A torch module's digest omits attributes that are neither parameters nor buffers, where torchmetrics sums.
    modules = [module for network in find_modules(metric).values() for module in network.modules()]
    accumulators = [
        [value for value in vars(module).values() if is_tensor(value) or type(value) is list] for module in modules
    ]
    return digest((get_attributes(metric), class_attributes, accumulators))


def _evaluate_batches(metric: Metric, samples: Sequence[Sample], batches: Sequence[Batch]) -> Any:
    """Return the rows and the scores that the engine computes from `batches`."""
    measured = [validate_columns(metric.name, batch, metric.measure(batch)) for batch in batches]
    data = MeasurementResult(measured).to_evaluation_data({sample.id: index for index, sample in enumerate(samples)})
    result = aggregate_result(
        data, SampleIndex.from_samples(samples), [metric], ListingSummary(), cast(Any, {"samples": ""})
    )
    return {(row["sample"], row["part"]): row for row in result.rows()}, result.scalars()


def _check_on_batches(metric: Metric, samples: Sequence[Sample], batches: Sequence[Batch]) -> None:
    def digest_inputs() -> str:
        return digest([(list(batch.fields.values()), list(batch.shared.values())) for batch in batches])

    input_digest, state_digest = digest_inputs(), _digest_state(metric)
    detector, first = StateDetector([metric]), select_samples(batches[0], [0])
    detector.record([validate_columns(metric.name, first, metric.measure(first))])
    expected = _evaluate_batches(metric, samples, batches)
    detector.check()
    if digest_inputs() != input_digest:
        raise UserError("`measure` changes its inputs, which other metrics read too. Work on a copy.")
    if _digest_state(metric) != state_digest or not is_close(_evaluate_batches(metric, samples, batches), expected):
        raise UserError(
            f"It keeps state or draws random numbers, so a resumed or sharded run would differ. {STATE_REMEDY}"
        )
    arrangements = {
        "alone": [select_samples(batch, [index]) for batch in batches for index in range(len(batch))],
        "in reverse order": [select_samples(batch, list(range(len(batch)))[::-1]) for batch in batches[::-1]],
    }
    for arrangement, rearranged in arrangements.items():
        if not is_close(_evaluate_batches(metric, samples, rearranged), expected):
            raise UserError(
                f"Samples score differently when measured {arrangement}. Compute each row from its own sample: "
                "reduce over every axis but the first."
            )


def check_metric(metric: Any) -> None:
    """Check a metric on the examples of each task that provides its fields.

    It must read only the fields in `needs`, not modify them, retain no state, and return the same rows for any
    batching or order of the samples.

    Args:
        metric: A metric, its class, a registered name or `FILE.py:OBJECT`.

    Raises:
        UserError: If the metric violates its contract, or no task provides its fields. The message gives the remedy.
        NotChecked: If it is unavailable or inapplicable for every example.
    """
    metric, is_checked, reasons = build.metric(metric), False, []

    def may_provide_fields(task: Any) -> bool:
        return not isinstance(task.fields, tuple | frozenset | set | list) or not find_missing_fields(metric, task)

    for example in iterate_examples(may_provide_fields):
        if find_missing_fields(metric, example.task):
            continue
        try:
            configured = copy.deepcopy(metric).configure(example.dataset, example.task)
        except Unavailable as error:
            reasons.append(str(error))
            continue
        with prepare_example(example, [configured]) as (samples, compute_batches):
            batches = [
                batch.select_fields(configured.needs)
                for batch in compute_batches(samples)
                if all(need in batch for need in configured.needs)
            ]
            if batches:
                _check_on_batches(configured, samples, batches)
                is_checked = True
    if reasons and not is_checked:
        raise NotChecked(reasons[0])
    if not is_checked:
        needs = ", ".join(str(getattr(need, "field", need)) for need in metric.needs)
        raise UserError(f"No task yields all that it needs ({needs}). Check the names against `wmeval list fields`.")
