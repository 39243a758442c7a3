"""Evaluating every model of a suite on every recipe."""

import contextlib
import functools
import logging
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
lazy import torch

from wmeval_sdk.contracts.runtime import Precision
from wmeval_sdk.contracts.task import Task
from wmeval_sdk.distributed.ranks import Ranks, join_process_group
from wmeval_sdk.engine.evaluator import Evaluator
from wmeval_sdk.engine.run_plan import plan_run
from wmeval_sdk.engine.validation import list_weights
from wmeval_sdk.errors import ErrorCollector, UserError, first_few, format_setting, unknown
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.results.comparison import Benchmark, Comparison
from wmeval_sdk.results.grouping import check_group, check_score_patterns
from wmeval_sdk.results.run_directory import RunDirectory
from wmeval_sdk.storage.weights import Weights
from wmeval_sdk.suites import loading
from wmeval_sdk.suites.suite import Suite, name_models
from wmeval_sdk.text import escape_control_characters

_log = logging.getLogger("wmeval")


@attrs.frozen
class _Run:
    """One model on one recipe. Either `model` or `predictions` is None."""

    title: str
    name: str
    model: Any
    predictions: Any
    directory: Path | None


def _derive_directory_names(names: Iterable[str]) -> dict[str, str]:
    """Convert display names to names that are valid and distinct on every file system."""
    directory_names: dict[str, str] = {}
    for name in names:
        directory_name = re.sub(r"[^\w.+=]+", "-", name.lower()).strip("-.")
        if not directory_name:
            raise UserError(f"The name {name!r} has no letter or digit to name its directory after. Rename it.")
        if directory_name in directory_names:
            other = directory_names[directory_name]
            raise UserError(f"{other!r} and {name!r} would share the directory {directory_name}. Rename one.")
        directory_names[directory_name] = name
    return {name: directory_name for directory_name, name in directory_names.items()}


def _list_runs(suite: Suite, output_directory: Path | None) -> dict[str, list[_Run]]:
    """List the runs of each recipe, with the baseline last."""
    names = [*suite.predictions, *suite.models]
    if not names:
        raise UserError("The suite has no model. Pass `models`, or --model NAME=MODEL on the command line.")
    baseline = names[-1] if suite.baseline is None else suite.baseline
    if baseline not in names:
        raise unknown("baseline", baseline, names)
    if missing := [title for title in suite.recipes if title not in suite.predictions.get(baseline, suite.recipes)]:
        remedy = f"Add them, or choose another with {format_setting('baseline', 'NAME')}."
        raise UserError(f"The baseline {baseline} has no predictions for {first_few(missing)}. {remedy}")
    recipe_directories, model_directories = map(_derive_directory_names, (suite.recipes, names))
    return {
        title: [
            _Run(
                title,
                name,
                suite.models.get(name),
                suite.predictions.get(name, {}).get(title),
                output_directory and output_directory / recipe_directories[title] / model_directories[name],
            )
            for name in sorted(names, key=lambda name: name == baseline)
            if name in suite.models or title in suite.predictions[name]
        ]
        for title in suite.recipes
    }


@contextlib.contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}: {error}") from error


def _qualify_flags(message: str, title: str) -> str:
    """Rewrite the flags of `wmeval run` that a remedy names as those of `wmeval suite` for one recipe."""
    message = message.replace("--data PATH", f"--data {shlex.quote(title)}=PATH")
    return re.sub(r"--set (?=(dataset|task)\.)", lambda _: f"--set {shlex.quote(title)}:", message)


def _validate_recipe(recipe: Recipe, runs: Sequence[_Run], ranks: Ranks, errors: ErrorCollector) -> Iterator[Weights]:
    """Plan each run of one recipe, add its problems to `errors`, and yield the weights files that it reads."""
    title, sample_counts = runs[0].title, {}
    names_by_message: dict[str, list[str]] = {}
    for run in runs:
        directory = RunDirectory(run.directory) if run.directory else None
        try:
            plan = plan_run(recipe, run.model, run.predictions, ranks, directory, save_predictions=False)
            if directory:
                ranks.run_on_rank_zero(functools.partial(directory.check_identity, plan.identity))
        except UserError as error:
            names_by_message.setdefault(str(error), []).append(run.name)
            continue
        sample_counts[plan.identity["samples"]] = f"{run.name} has {len(plan.listing.samples)}"
        yield from list_weights(plan.recipe.task, plan.metrics, plan.model)
    for message, names in names_by_message.items():
        errors.add(f"{', '.join(names)} on {title}: {_qualify_flags(message, title)}")
    # A task with comparison keys lets each model bring its own samples.
    if len(sample_counts) > 1 and type(recipe.task).get_comparison_keys is Task.get_comparison_keys:
        errors.add(
            f"On {title}, the models would be scored on different samples ({first_few(sample_counts.values())}), so "
            "they cannot be compared. Evaluate them in separate suites, or use data that all of them can be scored on."
        )


def _validate_suite(suite: Suite, runs_by_title: Mapping[str, Sequence[_Run]], ranks: Ranks) -> None:
    """Raise `UserError` with the problems of all runs, and then fetch their weights, so that none fails hours later."""
    files: dict[Weights, None] = {}
    with ErrorCollector() as errors:
        for title, runs in runs_by_title.items():
            files |= dict.fromkeys(_validate_recipe(suite.recipes[title], runs, ranks, errors))
    with ErrorCollector() as errors:
        for file in files:
            with errors.catch():
                ranks.run_on_rank_zero(file.fetch)


def _build_suite(recipes: Any, models: Any, predictions: Any, baseline: str | None, scores: Sequence[str]) -> Suite:
    base = loading.suite(recipes) if isinstance(recipes, str | Path | Suite) else Suite(recipes=recipes)
    added = {} if models is None else name_models(models)
    return attrs.evolve(
        base,
        models=added | {name: model for name, model in base.models.items() if name not in added},
        predictions=base.predictions if predictions is None else {**base.predictions, **predictions},
        baseline=base.baseline if baseline is None else baseline,
        scores=scores or base.scores,
    )


def evaluate_suite(
    recipes: Suite | str | Path | Mapping[str, Recipe | str | Path] | Sequence[Recipe | str | Path],
    models: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    predictions: Mapping[str, Mapping[str, Any]] | None = None,
    baseline: str | None = None,
    scores: Sequence[str] = (),
    output_directory: str | Path | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    distributed: bool = True,
    progress: bool = True,
    memory_limit: int = 4 << 30,
) -> Comparison:
    """Score every model on every recipe, after validating all pairs.

    The models of a recipe share one `Evaluator`, and so its encoder, head and ground-truth features.

    Args:
        recipes: A list of recipes, or a dict by the title of their columns. Or a suite, as `wm.suite` takes it.
        models: A list of models, or a dict by display name. They are added to those of a suite.
        predictions: Saved predictions of further models, by display name and then by recipe title.
        baseline: The name of the model that the others are tested against. By default the suite's, or the last model.
        scores: Keys or glob patterns of the scores to show, as in `compare`.
        output_directory: Gets the run directory `RECIPE/MODEL` for each pair. The same call resumes them.
        device: As in `Evaluator`.
        precision: As in `Evaluator`.
        distributed: As in `Evaluator`.
        progress: As in `Evaluator`.
        memory_limit: As in `Evaluator`. It is released after each recipe.

    Returns:
        The comparison, on every rank. `comparison.benchmarks[index].runs[name]` is a `Result`.

    Raises:
        UserError: If a pair is invalid, a run fails, or the runs of a recipe cannot be compared.
    """
    suite = _build_suite(recipes, models, predictions, baseline, scores)
    runs_by_title = _list_runs(suite, None if output_directory is None else Path(output_directory).expanduser())
    with join_process_group(distributed) as ranks:
        _validate_suite(suite, runs_by_title, ranks)
    benchmarks = []
    for title, runs in runs_by_title.items():
        evaluator = Evaluator(
            suite.recipes[title], device=device, precision=precision, distributed=distributed, progress=progress,
            memory_limit=memory_limit if len(runs) > 1 else 0,
        )  # fmt: skip
        results = {}
        for run in runs:
            if progress and ranks.rank == 0:
                print(escape_control_characters(f"Evaluating {run.name} on {title}"), file=sys.stderr, flush=True)
            with _prefix_errors(f"{run.name} on {title}"):
                results[run.name] = evaluator.evaluate(run.model, predictions=run.predictions, out=run.directory)
        with _prefix_errors(title):
            check_group(list(results.values()))
        benchmarks.append(Benchmark(title, results))
    check_score_patterns(benchmarks, suite.scores)
    try:
        suite.published.check_keys({benchmark.title: benchmark.list_score_keys() for benchmark in benchmarks})
    except UserError as error:  # an option such as other horizons may have removed the score
        if ranks.rank == 0:
            _log.warning("A published number has no measured column, and is not shown. %s", error)
    return Comparison(benchmarks, suite.scores, suite.published)
