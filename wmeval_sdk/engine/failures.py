"""Recovery from an exception in a work unit: smaller batches, or bisection to the failing samples."""

import logging
import time
import traceback
from collections.abc import Callable, Sequence

from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.engine.measure import MeasurementResult
from wmeval_sdk.errors import Refusal, UserError, explain, first_few, format_setting, out_of_memory

_log = logging.getLogger("wmeval")
_MAX_BISECTION_SECONDS = 10
"""A `UserError` already names its cause, so an attempt that took longer is not repeated to find the sample."""


def check_failure_limit(failed: dict[str, str], max_failure_count: int) -> None:
    """Raise `UserError` if `failed`, which maps sample ids to causes, has more than `max_failure_count` entries."""
    if len(failed) > max_failure_count:
        sample_id, cause = next(iter(failed.items()))
        raise UserError(
            f"{len(failed)} samples failed, and {format_setting('allow_failures')} allows {max_failure_count}. "
            f"The first is {sample_id}: {cause}"
        )


def run_with_retries(
    attempt: Callable[[Sequence[Sample]], MeasurementResult],
    samples: Sequence[Sample],
    runtime: Runtime,
    max_failure_count: int,
) -> MeasurementResult:
    """Evaluate `samples`, bisecting on an exception to isolate at most `max_failure_count` failures."""
    while True:
        start_time = time.monotonic()
        try:
            return attempt(samples)
        except Exception as raised:
            error = raised
            traceback.clear_frames(error.__traceback__)  # the frames reference tensors
        if not (out_of_memory(error) and runtime.halve_batch_size()):
            break
        _log.warning("The device ran out of memory, so batch sizes are halved.")
    if len(samples) == 1 and isinstance(error, Refusal):
        return MeasurementResult(skipped={samples[0].id: f"refused by the model: {error}"})
    if len(samples) == 1 and max_failure_count:
        return MeasurementResult(failed={samples[0].id: explain(error)})
    if len(samples) == 1:
        raise UserError(f"The sample {samples[0].id} failed: {explain(error)}") from error
    is_slow = time.monotonic() - start_time > _MAX_BISECTION_SECONDS
    if isinstance(error, UserError) and not max_failure_count and is_slow:
        raise UserError(f"A sample from {samples[0].id} to {samples[-1].id} failed: {error}") from error
    middle = len(samples) // 2
    result = run_with_retries(attempt, samples[:middle], runtime, max_failure_count)
    check_failure_limit(result.failed, max_failure_count)
    result += run_with_retries(attempt, samples[middle:], runtime, max_failure_count)
    if not result.failed and not isinstance(error, Refusal) and not out_of_memory(error):
        sample_ids = first_few(sample.id for sample in samples)
        message = f"The samples {sample_ids} failed together, but not when retried separately: {explain(error)}"
        if not max_failure_count:
            raise UserError(message) from error
        _log.warning("%s", message)
    return result
