"""Keeping a run directory consistent: only verified rows are reused, and only rows of unchanged input are kept."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from wmeval_sdk.contracts.job import Job
from wmeval_sdk.distributed.ranks import Ranks
from wmeval_sdk.engine.data_monitor import DataChangedError
from wmeval_sdk.engine.executor import Executor
from wmeval_sdk.engine.prediction_store import PredictionStore
from wmeval_sdk.engine.run_plan import RunPlan
from wmeval_sdk.engine.verification import Tolerance, find_stale_row, select_tolerance, select_work_units
from wmeval_sdk.errors import UserError, format_setting
from wmeval_sdk.results.evaluation_data import SampleIndex
from wmeval_sdk.results.run_directory import RunDirectory
from wmeval_sdk.results.schema import RunIdentity

_log = logging.getLogger("wmeval")


def resume_run(plan: RunPlan, job: Job, executor: Executor, identity: RunIdentity, directory: RunDirectory) -> set[int]:
    """Start or resume the run in `directory`, and return the indices of the work units that need no computing.

    Raises:
        UserError: If the stored run has another identity, or its rows differ from recomputed ones. Nothing is written.
    """
    directory.check_identity(identity)
    summaries = directory.summarize_work_units(len(plan.work_units))
    stored_devices = directory.read_devices() if summaries else []

    def get_tolerance() -> Tolerance:
        used = job.runtime.get_usage()
        return select_tolerance(
            is_same_device=stored_devices == [used["device"]], is_float32=used["precision"] == "float32"
        )

    for index in select_work_units(summaries):
        stored = directory.read_work_unit(index)
        if mismatch := find_stale_row(executor, job.samples, plan.work_units[index], stored, get_tolerance):
            raise UserError(
                f"{directory.path} contains another run, which is unchanged: {mismatch}. The model, a metric, or code "
                f"or a file that they use has changed. Choose another {format_setting('out')}, or delete the directory."
            )
    # If too many samples have failed, their work units are retried.
    should_retry = sum(summary.failure_count for summary in summaries.values()) > plan.max_failure_count
    completed = {index for index, summary in summaries.items() if not (summary.failure_count and should_retry)}
    store = PredictionStore(directory.path)
    starts_saving = plan.recorder is not None and not store.exists
    if starts_saving:  # the predictions of the stored rows are gone
        completed.clear()
    if completed:
        message = "Reusing %d of %d work units from %s, after recomputing a part to verify them."
        _log.warning(message, len(completed), len(plan.work_units), directory.path, extra={"prefix": "Note"})
    if len(completed) < len(plan.work_units):
        devices = sorted({*stored_devices, job.runtime.get_usage()["device"]})
        directory.begin_run(
            identity, SampleIndex.from_samples(job.samples), len(plan.work_units), devices, job.artifacts
        )
    if plan.recorder and (starts_saving or not summaries):
        for path in directory.list_work_unit_files() | set(store.list_files()):
            path.unlink()
        plan.recorder.write_manifest()
    return completed


@contextlib.contextmanager
def guard_input(plan: RunPlan, ranks: Ranks, directory: RunDirectory | None) -> Iterator[Callable[[], None]]:
    """Check that the input is unchanged when the block ends, and yield a function that checks it periodically.

    A failed check deletes the work units that were committed since the last successful one.
    """
    monitor = plan.data_monitor
    verified = directory.list_work_unit_files() if directory and monitor else set()

    def check() -> None:
        nonlocal verified
        if monitor is None:
            return
        committed = directory.list_work_unit_files() if directory else set()
        try:
            monitor.check()
        except DataChangedError:
            for path in committed - verified:
                path.unlink()
            raise
        verified = committed

    def check_if_due() -> None:
        # Other ranks would go on committing after a failed check, so with several it waits for all of them.
        if monitor and monitor.is_check_due and ranks.size == 1:
            check()

    try:
        yield check_if_due
    except DataChangedError:
        raise
    except UserError, KeyboardInterrupt:
        if directory:
            check()
        raise
    ranks.run_on_rank_zero(check)
