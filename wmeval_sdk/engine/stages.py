"""The stages of a run that follow its planning: prepare, execute and finalize."""

import contextlib
import heapq
import logging
from collections.abc import Iterable, Iterator
from operator import itemgetter

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.job import Job
from wmeval_sdk.contracts.memory_cache import MemoryCache
from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.contracts.task import Runner, Task
from wmeval_sdk.distributed.ranks import Ranks
from wmeval_sdk.engine.executor import Executor
from wmeval_sdk.engine.failures import check_failure_limit
from wmeval_sdk.engine.global_state import configure_inference, preserve_random_state
from wmeval_sdk.engine.heap_trimming import trim_heap
from wmeval_sdk.engine.model_state import load_adapter
from wmeval_sdk.engine.provenance import identify_run
from wmeval_sdk.engine.resumption import guard_input
from wmeval_sdk.engine.run_plan import RunPlan, check_ranks_agree
from wmeval_sdk.engine.schedule import assign_work_units
from wmeval_sdk.engine.validation import list_adapters, list_extracted_needs, list_weights
from wmeval_sdk.errors import UserError, explain
from wmeval_sdk.results.aggregation import ListingSummary, aggregate_result, merge_without_additive_rows
from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.run_directory import RunDirectory
from wmeval_sdk.results.schema import Provenance, RunIdentity
from wmeval_sdk.storage import weights

_log = logging.getLogger("wmeval")


@contextlib.contextmanager
def prepare_task(task: Task, job: Job, model: ModelAdapter) -> Iterator[Runner]:
    """Load `model` and every other network, and yield the task's runner. Afterwards, restore the caller's state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserve_random_state())
        try:
            with configure_inference(job.runtime, job.seed_of("load")):
                for adapter in list_adapters(task, model):
                    stack.enter_context(load_adapter(adapter, job.runtime, job.ranks))
                for need in list_extracted_needs(job.metrics):
                    job.runtime.extractor(need.extractor)
                runner = task.prepare(job)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Preparing {job.model.name} for the task {task.name} failed: {explain(error)}") from error
        yield runner


@contextlib.contextmanager
def prepare_run(
    plan: RunPlan, runtime: Runtime, ranks: Ranks, cache: MemoryCache, directory: RunDirectory | None, *, progress: bool
) -> Iterator[tuple[Job, Executor, RunIdentity]]:
    """Fetch the weights, load the networks and prepare the task, for the duration of the block."""
    task = plan.recipe.task
    job = Job(
        dataset=plan.recipe.dataset,
        model=plan.recorder or plan.model,
        metrics=plan.metrics,
        samples=plan.listing.samples,
        runtime=runtime,
        ranks=ranks,
        cache=cache,
        seed=plan.recipe.seed,
        directory=directory.path if directory else None,
        quiet=not progress or ranks.rank > 0,
    )
    if plan.predictions_digest is not None:
        job.record_setup("predictions", plan.predictions_digest)
    with weights.record_checksums() as checksums:
        for file in list_weights(task, plan.metrics, plan.model):
            file.fetch()
        runtime.begin_run(checksums)
        cache.begin_run()
        with prepare_task(task, job, plan.model) as runner:
            identity = identify_run(plan, job, checksums)
            # The digest of a class's code includes the script's globals, which may differ between ranks.
            check_ranks_agree(ranks, {**identity, "model": identity["model"] | {"code": None}})
            yield job, Executor(job, runner, plan.max_failure_count, reads_ahead=task.reads_ahead), identity


def execute_work_units(
    plan: RunPlan, job: Job, executor: Executor, completed: set[int], directory: RunDirectory | None
) -> EvaluationData:
    """Execute this rank's part of the remaining work units, and wait for the other ranks.

    Returns:
        The output of all ranks, or nothing if it was committed to `directory`.
    """
    costs = (
        (index, sum(job.samples[sample_index].cost for sample_index in indices))
        for index, indices in enumerate(plan.work_units)
        if index not in completed
    )
    assigned = assign_work_units(costs, job.ranks.size)[job.ranks.rank]
    if plan.recorder:
        plan.recorder.is_recording = True
    work_units = [plan.work_units[index] for index in assigned]
    with (
        guard_input(plan, job.ranks, directory) as check_input,
        job.progress(f"Scoring {job.model.name}", sum(map(len, work_units))) as advance,
    ):

        def commit_outputs() -> Iterator[tuple[int, EvaluationData]]:
            for index, output in zip(assigned, executor.execute(work_units, advance), strict=True):
                if directory:
                    directory.commit_work_unit(index, output)
                else:
                    yield index, output
                check_input()

        outputs: Iterable[tuple[int, EvaluationData]] = commit_outputs()
        if job.ranks.size > 1:
            outputs = heapq.merge(*job.ranks.gather(list(outputs)), key=itemgetter(0))
        return EvaluationData.merge(output for _, output in outputs)


def finalize_run(
    plan: RunPlan, provenance: Provenance, in_memory: EvaluationData, directory: RunDirectory | None
) -> Result:
    """Aggregate the rows into scores, write the result, and log its warnings."""
    trim_heap()  # the rows then reuse the memory of the batches
    data = merge_without_additive_rows(directory.read_work_units(), plan.metrics) if directory else in_memory
    check_failure_limit(data.failed, plan.max_failure_count)
    index = SampleIndex.from_samples(plan.listing.samples)
    listing = ListingSummary(
        skipped=plan.listing.skipped, notes=plan.listing.notes, omitted_metrics=plan.omitted_metrics
    )
    streamed = directory.read_work_units() if directory else ()
    result = aggregate_result(data, index, plan.metrics, listing, provenance, streamed=streamed)
    if directory:
        directory.write_result(result.to_json(), result.resamples, has_records=bool(data.records))
        result = Result(result.scores, result.coverage, result.provenance, directory.path.resolve())
    for text in result.warnings():
        _log.warning("%s", text)
    return result
