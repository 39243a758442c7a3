"""Checks of a recipe and a model that need no weights."""

from collections.abc import Iterable, Iterator, Sequence

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.extractor import Extracted
from wmeval_sdk.contracts.forecasters import Constraints, Forecaster
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.task import Task
from wmeval_sdk.errors import Inapplicable, Unavailable, UserError, format_setting, unknown
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.storage.weights import Weights

_DIRECTIONS = ("higher", "lower", "neither")


def find_missing_fields(metric: Metric, task: Task) -> list[str]:
    """Return the fields that `metric` needs and `task` does not yield."""
    if isinstance(metric.needs, str) or not metric.needs:
        raise UserError(f"The metric {metric.name} must declare `needs` as a tuple of field names.")
    if metric.better not in _DIRECTIONS:
        raise unknown(f"`better` of the metric {metric.name}:", str(metric.better), _DIRECTIONS)
    fields = [need.field if isinstance(need, Extracted) else need for need in metric.needs]
    return [field for field in fields if field not in task.fields]


def check_compatibility(recipe: Recipe, model: ModelAdapter) -> None:
    """Raise `UserError` if the recipe's task does not accept `model`, or lacks a field that a metric needs."""
    task = recipe.task
    if not isinstance(model, task.accepts):
        kinds = " or ".join(kind.__name__ for kind in task.accepts)
        hint = f" Try {format_setting('model', recipe.baselines[0])}." if recipe.baselines else ""
        raise UserError(f"The task {task.name} takes a {kinds}, and {model.name} is not one.{hint}")
    if isinstance(model, Forecaster) and not isinstance(model.constraints, Constraints):
        raise UserError(f"`constraints` of {model.name} must be a wm.Constraints, got {model.constraints!r}.")
    for metric in recipe.metrics:
        if missing := find_missing_fields(metric, task):
            raise UserError(
                f"The metric {metric.name} needs the field '{missing[0]}', which the task {task.name} does not "
                f"yield. It yields: {', '.join(sorted(task.fields))}. Choose another metric or task."
            )


def configure_metrics(recipe: Recipe) -> tuple[list[Metric], dict[str, str]]:
    """Return the metrics configured for the data, and by name the reason for each optional one that is omitted."""
    metrics, omitted = [], {}
    for metric in recipe.metrics:
        try:
            metrics.append(configured := metric.configure(recipe.dataset, recipe.task))
            if configured.name != metric.name == metric.options().get("name"):  # a copy loses the alias
                configured.set_alias(metric.name)
        except Unavailable as error:
            if metric.name not in recipe.optional:
                raise
            if not isinstance(error, Inapplicable):
                omitted[metric.name] = str(error)
    if not metrics:
        raise UserError(f"None of the recipe's metrics is available. {' '.join(omitted.values())}")
    return [*metrics, *_find_missing_companions(metrics)], omitted


def _find_missing_companions(metrics: Sequence[Metric]) -> Iterable[Metric]:
    """Of two companions with one name, prefer the one whose needs the run already computes."""
    names, needs = {metric.name for metric in metrics}, [need for metric in metrics for need in metric.needs]
    missing = [companion for metric in metrics for companion in metric.companions if companion.name not in names]
    preferred = [companion for companion in missing if all(need in needs for need in companion.needs)]
    return {companion.name: companion for companion in missing + preferred}.values()


def list_extracted_needs(metrics: Iterable[Metric]) -> list[Extracted]:
    """Return the needs of `metrics` that are outputs of extractors."""
    return [need for metric in metrics for need in metric.needs if isinstance(need, Extracted)]


def list_adapters(task: Task, model: ModelAdapter) -> list[ModelAdapter]:
    """Return `model`, followed by the adapters among the options of `task`."""
    return [model, *(option for option in task.options().values() if isinstance(option, ModelAdapter))]


def list_weights(task: Task, metrics: Sequence[Metric], model: ModelAdapter | None) -> Iterator[Weights]:
    """Yield every weights file that a run reads."""
    yield from (*model.required_weights(), *task.weights_for(model)) if model else task.required_weights()
    for metric in metrics:
        yield from metric.required_weights()
        for need in list_extracted_needs([metric]):
            yield from need.extractor.required_weights()
