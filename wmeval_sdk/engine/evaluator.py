"""The entry points of an evaluation."""

import contextlib
from pathlib import Path
from typing import Any

lazy import torch

from wmeval_sdk.contracts.memory_cache import MemoryCache
from wmeval_sdk.contracts.runtime import Precision, Runtime
from wmeval_sdk.distributed.ranks import join_process_group
from wmeval_sdk.engine.global_state import configure_inference
from wmeval_sdk.engine.model_state import find_accelerator
from wmeval_sdk.engine.provenance import build_provenance, complete_provenance
from wmeval_sdk.engine.resumption import resume_run
from wmeval_sdk.engine.run_plan import RunPlan, plan_run
from wmeval_sdk.engine.stages import execute_work_units, finalize_run, prepare_run
from wmeval_sdk.errors import UserError
from wmeval_sdk.recipes import loading
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.run_directory import RunDirectory


class Evaluator:
    """Evaluates several models or checkpoints on one recipe, and retains what they share between calls.

    Built-in extractors stay loaded on the device. Heads and ground-truth features stay in host memory.

    Args:
        recipe: A `Recipe`, a registered name, or the path of a TOML file.
        device: A torch device. By default the one that the model is on, or else a GPU if there is one.
        precision: `auto` uses half precision where it is fast and known not to move the scores.
        distributed: Whether to share the work with the other ranks of a launcher or a process group.
        progress: Whether to show progress on standard error.
        memory_limit: The bytes of host memory that each rank may retain. Features beyond it are computed again.
    """

    def __init__(
        self,
        recipe: Recipe | str | Path,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        distributed: bool = True,
        progress: bool = True,
        memory_limit: int = 4 << 30,
    ) -> None:
        if memory_limit < 0:
            raise UserError(f"`memory_limit` must be at least 0 bytes, got {memory_limit}.")
        self.recipe = loading.recipe(recipe)
        self._device, self._precision = device, precision
        self._is_distributed, self._shows_progress = distributed, progress
        self._cache = MemoryCache(memory_limit)
        self._runtimes: dict[object, Runtime] = {}

    def _get_runtime(self, plan: RunPlan) -> Runtime:
        device = self._device or find_accelerator(plan.model)
        if device not in self._runtimes:  # a runtime on another device is dropped, with its networks
            self._runtimes = {device: Runtime(device, self._precision, self.recipe.task.allows_half)}
        if self._device is not None:
            _ = self._runtimes[device].device  # an unusable device is an error even if no network would run on it
        return self._runtimes[device]

    def evaluate(
        self,
        model: Any = None,
        *,
        predictions: Any = None,
        out: str | Path | None = None,
        save_predictions: bool = False,
    ) -> Result:
        """Score a model, or its saved predictions.

        Args:
            model: An adapter, its class, a registered name or `FILE.py:OBJECT`.
            predictions: Instead of `model`: a run directory that has saved predictions, or a path or in-memory
                predictions in a form that the recipe's task reads.
            out: The run directory. The same call resumes an interrupted run, after verifying its stored rows.
            save_predictions: Whether to store the model's frames or plans losslessly in `out`.

        Returns:
            The scores with their coverage and provenance, on every rank.

        Raises:
            UserError: If the input is invalid, a sample fails, or `out` contains another run.
        """
        directory = None if out is None else RunDirectory(Path(out).expanduser())
        with contextlib.ExitStack() as stack:
            ranks = stack.enter_context(join_process_group(self._is_distributed))
            plan = plan_run(self.recipe, model, predictions, ranks, directory, save_predictions=save_predictions)
            if directory:
                ranks.run_on_rank_zero(lambda: stack.enter_context(directory.lock_directory(plan.identity)))
            runtime = self._get_runtime(plan)
            job, executor, identity = stack.enter_context(
                prepare_run(plan, runtime, ranks, self._cache, directory, progress=self._shows_progress)
            )
            provenance = build_provenance(plan, job, identity)
            completed: set[int] = set()
            if directory:
                completed = ranks.run_on_rank_zero(lambda: resume_run(plan, job, executor, identity, directory))
            in_memory = execute_work_units(plan, job, executor, completed, directory)
            provenance = complete_provenance(provenance, plan, job)
            with configure_inference(runtime):
                result = ranks.run_on_rank_zero(lambda: finalize_run(plan, provenance, in_memory, directory))
        return result.using(plan.metrics)


def evaluate(
    recipe: Recipe | str | Path,
    model: Any = None,
    *,
    predictions: Any = None,
    out: str | Path | None = None,
    save_predictions: bool = False,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    distributed: bool = True,
    progress: bool = True,
) -> Result:
    """Score a model, or its saved predictions, on a recipe, and retain nothing afterwards.

    The arguments are those of `Evaluator` and `Evaluator.evaluate`.
    """
    evaluator = Evaluator(
        recipe, device=device, precision=precision, distributed=distributed, progress=progress, memory_limit=0
    )
    return evaluator.evaluate(model, predictions=predictions, out=out, save_predictions=save_predictions)
