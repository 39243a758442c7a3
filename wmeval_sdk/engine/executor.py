"""Executing work units on one rank."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.contracts.job import Job
from wmeval_sdk.contracts.task import Note, Runner, Sample, Skip
from wmeval_sdk.engine.failures import check_failure_limit, run_with_retries
from wmeval_sdk.engine.global_state import configure_inference
from wmeval_sdk.engine.heap_trimming import HeapTrimmer
from wmeval_sdk.engine.measure import MeasurementResult, measure_samples
from wmeval_sdk.engine.state_detection import StateDetector
from wmeval_sdk.engine.worst_samples import WorstSampleTracker, draw_picture, select_fixed_ids
from wmeval_sdk.results.evaluation_data import EvaluationData, WorkUnit


class Executor:
    """Runs a task's runner and the metrics on work units, which are ranges of indices into `job.samples`."""

    def __init__(self, job: Job, runner: Runner, max_failure_count: int, *, reads_ahead: bool) -> None:
        self._job, self._runner = job, runner
        self._max_failure_count, self._reads_ahead = max_failure_count, reads_ahead
        self._prefetched: dict[Sample, Iterable[Batch | Skip | Note]] = {}
        self._state_detector = StateDetector(job.metrics)
        self._fixed_ids = select_fixed_ids(job.samples)

    def _measure(
        self, indices: WorkUnit, advance: Callable[[int], None], should_stop: Callable[[MeasurementResult], bool]
    ) -> MeasurementResult:
        job = self._job

        def inspect_result(result: MeasurementResult) -> bool:
            self._state_detector.record(result.measurements)
            return should_stop(result)

        def attempt(samples: Sequence[Sample]) -> MeasurementResult:
            with configure_inference(job.runtime, job.seed_of(samples[0].id)):
                items = self._prefetched.pop(samples[0]) if samples[0] in self._prefetched else self._runner(samples)
                return measure_samples(
                    samples, items, job.metrics, job.runtime, advance=advance, should_stop=inspect_result,
                    fixed_ids=self._fixed_ids,
                )  # fmt: skip

        samples = job.samples[indices.start : indices.stop]
        return run_with_retries(attempt, samples, job.runtime, self._max_failure_count)

    def _map_ids(self, indices: WorkUnit) -> dict[str, int]:
        return {self._job.samples[index].id: index for index in indices}

    def _prefetch(self, indices: WorkUnit) -> None:
        samples = self._job.samples[indices.start : indices.stop]
        if samples[0] not in self._prefetched:
            # An error recurs when the work unit is executed, where it is attributed to its sample.
            with contextlib.suppress(Exception), configure_inference(self._job.runtime):
                self._prefetched[samples[0]] = self._runner(samples)

    def recompute(self, indices: WorkUnit, should_stop: Callable[[MeasurementResult], bool]) -> EvaluationData:
        """Compute the leading batches of a work unit, with the batching and seeds of `execute`."""
        return self._measure(indices, lambda sample_count: None, should_stop).to_evaluation_data(self._map_ids(indices))

    def execute(self, work_units: Sequence[WorkUnit], advance: Callable[[float], None]) -> Iterator[EvaluationData]:
        """Compute `work_units` in order, and call `advance` with the number of samples completed."""
        tracker, trimmer = WorstSampleTracker(), HeapTrimmer()
        failed: dict[str, str] = {}
        reported_count = 0

        def finish_batch(sample_count: int) -> None:
            nonlocal reported_count
            reported_count += sample_count
            advance(sample_count)
            trimmer.trim_if_grown()

        for order, indices in enumerate(work_units):
            for upcoming in work_units[order : order + 2] if self._reads_ahead else ():
                self._prefetch(upcoming)
            result = self._measure(indices, finish_batch, lambda result: False)
            failed |= result.failed
            check_failure_limit(failed, self._max_failure_count)
            with configure_inference(self._job.runtime):
                if order < 2 or order == len(work_units) - 1:
                    self._state_detector.check()
                pictures = tracker.draw_pictures(result.worst_samples)
                pictures += [draw_picture(item) for item in result.fixed_samples if item.sample not in result.skipped]
            yield result.to_evaluation_data(self._map_ids(indices), pictures)
            advance(len(indices) - reported_count)
            reported_count = 0
