"""The contract check for model adapters."""

from collections.abc import Sequence
from typing import Any

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.errors import UserError
from wmeval_sdk.registry import build
from wmeval_sdk.testing.example_runner import is_close, iterate_examples, prepare_example, select_samples


def _index_by_sample(batches: Sequence[Batch]) -> dict[tuple[str, str], Any]:
    """Return the fields of each (sample id, part)."""
    return {
        (sample.id, batch.part): select_samples(batch, [index]).fields
        for batch in batches
        for index, sample in enumerate(batch.samples)
    }


def check_adapter(adapter: Any) -> None:
    """Check an adapter on an example of each task that accepts it.

    Its output must have valid shapes and ranges, be reproducible from the seeds, and not depend on the other
    samples in a batch.

    Args:
        adapter: An adapter, its class, a registered name or `FILE.py:OBJECT`.

    Raises:
        UserError: If the adapter violates its contract, or no task accepts it. The message gives the remedy.
        NotChecked: If a dependency is unavailable.
    """
    adapter, checked_tasks = build.adapter(adapter), set()

    def accepts_adapter(task: Any) -> bool:
        return isinstance(adapter, task.accepts) and task.accepts != (ModelAdapter,)

    for example in iterate_examples(accepts_adapter):
        if not example.checks_adapters or type(example.task) in checked_tasks:
            continue
        checked_tasks.add(type(example.task))
        metrics = [build.metric(metric) for metric in example.metrics]
        # The task validates shapes and ranges, as it does in any run.
        with prepare_example(attrs.evolve(example, model=adapter), metrics) as (samples, compute_batches):
            expected = _index_by_sample(compute_batches(samples))
            if not is_close(_index_by_sample(compute_batches(samples)), expected):
                raise UserError(
                    "Two runs with one seed differ. Retain no state between calls, and draw random numbers "
                    "from the `seeds` argument."
                )
            single_sample_batches = [batch for sample in samples for batch in compute_batches([sample])]
            if not is_close(_index_by_sample(single_sample_batches), expected):
                raise UserError(
                    "A prediction depends on the other samples in its batch. Compute no statistic over the first "
                    "axis, and draw each sample's random numbers from its own entry of `seeds`."
                )
    if not checked_tasks:
        raise UserError(
            "No task accepts the adapter. Subclass one capability, such as wm.PixelAdapter or wm.PlannerAdapter."
        )
