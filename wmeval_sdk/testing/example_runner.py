"""Execution of the tasks' examples, which provides real batches for the contract checks."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, is_tensor, to_numpy
from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.contracts.extractor import Extracted
from wmeval_sdk.contracts.job import Job
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.contracts.task import Example, Sample
from wmeval_sdk.engine.global_state import configure_inference
from wmeval_sdk.engine.measure import add_extracted_fields
from wmeval_sdk.engine.stages import prepare_task
from wmeval_sdk.errors import Unavailable, UserError, explain
from wmeval_sdk.registry.discovery import list_entries


class NotChecked(UserError):
    """Raised if a check cannot run, because the part's data or a dependency is missing."""


def iterate_examples(accepts_task: Callable[[Any], bool]) -> Iterator[Example]:
    """Yield the examples of each registered task class for which `accepts_task` is true."""
    for entry in list_entries("task"):
        if accepts_task(task := entry.load()):
            with tempfile.TemporaryDirectory() as directory:
                yield from task.examples(Path(directory))


@contextlib.contextmanager
def prepare_example(
    example: Example, metrics: Sequence[Metric] = ()
) -> Iterator[tuple[list[Sample], Callable[[Sequence[Sample]], list[Batch]]]]:
    """Prepare an example's task, and yield its samples and a function from samples to batches."""
    samples = [item for item in example.task.samples(example.dataset, example.model) if isinstance(item, Sample)]
    job = Job(
        dataset=example.dataset, model=example.model, metrics=metrics, samples=samples, runtime=Runtime(None, "float32")
    )
    extracted = [need for metric in metrics for need in metric.needs if isinstance(need, Extracted)]
    try:
        with prepare_task(example.task, job, example.model) as runner, configure_inference(job.runtime):

            def compute_batches(selected: Sequence[Sample]) -> list[Batch]:
                with configure_inference(job.runtime, job.seed_of(selected[0].id)):
                    items = (item for item in runner(selected) if isinstance(item, Batch))
                    return [add_extracted_fields(item, extracted, job.runtime) for item in items]

            yield samples, compute_batches
    except Unavailable as error:
        raise NotChecked(str(error)) from error
    except Exception as error:
        raise UserError(f"On the example of the task {example.task.name}: {explain(error)}") from error


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _select_rows(field: Any, indices: list[int]) -> Any:
    if _is_array(field):
        return field[indices]
    if isinstance(field, list | tuple):
        return [field[index] for index in indices]
    if attrs.has(type(field)):
        members = {member.alias: getattr(field, member.name) for member in attrs.fields(type(field)) if member.init}
        return type(field)(**{name: _select_rows(value, indices) for name, value in members.items()})
    return field


def select_samples(batch: Batch, indices: list[int]) -> Batch:
    """Return a batch of the samples at `indices`, in that order."""
    fields = {name: _select_rows(field, indices) for name, field in batch.fields.items()}
    return Batch(_select_rows(batch.samples, indices), fields, batch.part, batch.shared)


def is_close(first: Any, second: Any) -> bool:
    """Return whether two nested values are equal, ignoring rounding errors and NaN padding."""
    if is_tensor(first) and is_tensor(second):
        first, second = to_numpy(first), to_numpy(second)
    if isinstance(first, np.ndarray | np.number | float) and isinstance(second, np.ndarray | np.number | float):
        return _are_arrays_close(np.asarray(first), np.asarray(second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(is_close(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_close, first, second, strict=False))
    if first is not second and attrs.has(type(first)) and type(first) is type(second):
        return is_close(attrs.astuple(first, recurse=False), attrs.astuple(second, recurse=False))
    return first is second or bool(first == second)


def _are_arrays_close(first: Array, second: Array) -> bool:
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        # Rounding may change a label or an intensity level, so allow 0.5% of the elements to differ.
        return bool(first.shape == second.shape and np.count_nonzero(first != second) <= first.size // 200)
    first, second = first[~np.isnan(first)], second[~np.isnan(second)]
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=1e-4 * scale + 1e-7)
