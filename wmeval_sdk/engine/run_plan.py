"""Planning a run: everything that is decided and validated before any weights load."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.forecasters import PixelAdapter
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.planner import PlannerAdapter
from wmeval_sdk.contracts.predictions import SavedPredictions
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.distributed.ranks import Ranks
from wmeval_sdk.engine.data_monitor import DataMonitor
from wmeval_sdk.engine.model_state import reject_sharded_modules
from wmeval_sdk.engine.prediction_store import PredictionStore
from wmeval_sdk.engine.replay import Replay, load_replay, make_recorder
from wmeval_sdk.engine.schedule import SampleListing, list_samples, partition_samples
from wmeval_sdk.engine.validation import check_compatibility, configure_metrics, list_adapters
from wmeval_sdk.errors import ErrorCollector, UserError, first_few, format_setting
from wmeval_sdk.recipes.hub_options import resolve_hub_options
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry import build
from wmeval_sdk.results.evaluation_data import WorkUnit
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.run_directory import RunDirectory, find_differences
from wmeval_sdk.results.schema import RecipeIdentity
from wmeval_sdk.storage.digests import describe, digest
from wmeval_sdk.storage.files import check_local_path, get_hub_address
from wmeval_sdk.storage.hub import resolve_path


@attrs.frozen(eq=False, kw_only=True)
class RunPlan:
    """A validated recipe and model, with the samples and work units of their run."""

    recipe: Recipe
    """With local paths for its Hub addresses."""
    data_address: str | None
    """The dataset's Hub address, if it has one."""
    model: ModelAdapter
    recorder: Replay | None
    """The wrapper of `model` that the task calls, if predictions are saved."""
    metrics: Sequence[Metric]
    """As configured for the data, with their companions."""
    omitted_metrics: Mapping[str, str]
    """The reason for each optional metric that is unavailable."""
    listing: SampleListing
    work_units: Sequence[WorkUnit]
    """Ranges of indices into `listing.samples`."""
    identity: RecipeIdentity
    predictions_digest: str | None
    data_monitor: DataMonitor | None
    """On rank 0 only."""

    @property
    def max_failure_count(self) -> int:
        """The number of samples that may fail."""
        return int(self.recipe.allow_failures * len(self.listing.samples) + 1e-9)


def check_ranks_agree(ranks: Ranks, description: Mapping[str, Any]) -> None:
    """Raise `UserError` on every rank unless all have the same `description`."""
    first, *others = ranks.gather(description)
    if mismatches := [mismatch for other in others for mismatch in find_differences(first, other)]:
        raise UserError(f"The ranks differ in {first_few(mismatches, 3)}. Give each the same model, recipe and data.")


def _build_model(recipe: Recipe, model: Any, predictions: Any) -> ModelAdapter:
    if (model is None) == (predictions is None):
        hint = f", such as {format_setting('model', recipe.baselines[0])}" if recipe.baselines else ""
        raise UserError(f"Give either a model or predictions{hint}.")
    if predictions is None:
        adapter: ModelAdapter = resolve_hub_options(build.adapter(model))
        return adapter.adapt_to(recipe.task.accepts)
    if isinstance(predictions, Result) and predictions.directory:
        predictions = predictions.directory
    if isinstance(predictions, str | os.PathLike):
        path = Path(predictions).expanduser()
        if (path / "run.json").is_file() and (path / "samples.json").is_file():
            return load_replay(path)
    try:
        return recipe.task.read_predictions(Path(predictions) if isinstance(predictions, str) else predictions)
    except UserError as error:
        with ErrorCollector() as errors:  # report the problems of the data too
            errors.add_error(error)
            if getattr(recipe.dataset, "root", None) is not None:
                list(recipe.dataset.episodes())
        raise


def _validate_input(recipe: Recipe, model: ModelAdapter, metrics: Sequence[Metric], samples: Sequence[Sample]) -> None:
    with ErrorCollector() as errors:
        with errors.catch():
            recipe.task.validate_input(recipe, model, samples)
        if isinstance(model, SavedPredictions):
            with errors.catch():
                model.validate(recipe.task, samples)
        for metric in metrics:
            with errors.catch():
                metric.validate_input(recipe.task, samples)


def _build_recorder(model: ModelAdapter, directory: RunDirectory | None, *, is_requested: bool) -> Replay | None:
    if directory is None and is_requested:
        raise UserError(
            f"{format_setting('save_predictions', True)} needs a run directory. Pass {format_setting('out', 'DIR')}."
        )
    if directory is None:
        return None
    # A run that has started to save its predictions must go on, or they would be incomplete.
    is_saving = PredictionStore(directory.path).exists and isinstance(model, PixelAdapter | PlannerAdapter)
    return make_recorder(model, directory.path) if is_requested or is_saving else None


def plan_run(
    recipe: Recipe,
    model: Any,
    predictions: Any,
    ranks: Ranks,
    directory: RunDirectory | None,
    *,
    save_predictions: bool,
) -> RunPlan:
    """Download and validate the input, list and partition the samples, and digest the data."""
    if directory:
        check_local_path(directory.path)
    data_address = get_hub_address(getattr(recipe.dataset, "root", None))
    recipe = resolve_hub_options(recipe)
    predictions = resolve_path(predictions) if get_hub_address(predictions) else predictions
    task, adapter = recipe.task, _build_model(recipe, model, predictions)
    check_compatibility(recipe, adapter)
    recorder = _build_recorder(adapter, directory, is_requested=save_predictions)
    for part in list_adapters(task, adapter):
        reject_sharded_modules(part)
    metrics, omitted_metrics = configure_metrics(recipe)
    listing = list_samples(recipe, adapter)
    samples = listing.samples
    samples_digest = digest("\n".join(sample.id for sample in samples))[:16]
    check_ranks_agree(ranks, {"samples": samples_digest})

    def compute_digests() -> dict[str, str]:
        digests = {"data": digest(list({sample.episode.id: sample.episode for sample in samples}.values()))[:16]}
        if isinstance(adapter, SavedPredictions):
            digests["predictions"] = adapter.compute_digest(task, samples)
        return digests

    data_monitor = None

    def identify_recipe() -> tuple[RecipeIdentity, str | None]:
        nonlocal data_monitor
        _validate_input(recipe, adapter, metrics, samples)
        sources = (getattr(recipe.dataset, "root", None), predictions)
        is_in_memory = not all(isinstance(source, str | os.PathLike | Result | None) for source in sources)
        data_monitor = DataMonitor(compute_digests, is_in_memory=is_in_memory)
        identity = RecipeIdentity(
            dataset={key: value for key, value in describe(recipe.dataset).items() if key != "state"},
            task=describe(task),
            metrics={metric.name: describe(metric) for metric in metrics},
            seed=recipe.seed,
            limit=recipe.limit,
            samples=samples_digest,
            data=data_monitor.digests["data"],
        )
        return identity, data_monitor.digests.get("predictions")

    identity, predictions_digest = ranks.run_on_rank_zero(identify_recipe)
    return RunPlan(
        recipe=recipe,
        data_address=data_address,
        model=adapter,
        recorder=recorder,
        metrics=metrics,
        omitted_metrics=omitted_metrics,
        listing=listing,
        work_units=partition_samples(samples, *task.get_work_unit_size(adapter)),
        identity=identity,
        predictions_digest=predictions_digest,
        data_monitor=data_monitor,
    )
