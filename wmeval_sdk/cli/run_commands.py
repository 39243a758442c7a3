"""Commands that take a recipe."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import wmeval_sdk as wm
from wmeval_sdk.cli import arguments
from wmeval_sdk.errors import UserError
from wmeval_sdk.registry.discovery import list_entries
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.distributed.ranks import get_global_rank
lazy from wmeval_sdk.engine.schedule import list_samples
lazy from wmeval_sdk.engine.stages import finalize_run
lazy from wmeval_sdk.engine.validation import check_compatibility, list_weights
lazy from wmeval_sdk.recipes.hub_options import resolve_hub_options
lazy from wmeval_sdk.reporting.terminal import print_comparison, print_results
lazy from wmeval_sdk.storage.files import check_local_path
lazy from wmeval_sdk.storage.hub import resolve_path

app = typer.Typer()


@contextlib.contextmanager
def suppress_result_warnings() -> Iterator[None]:
    """Drop the engine's log records of `Result.warnings()`, for a command that prints them under its table."""

    def should_log(record: logging.LogRecord) -> bool:
        return record.funcName != finalize_run.__name__

    logger = logging.getLogger("wmeval")
    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


@app.command("demo")
def run_demo(
    out: Annotated[Path | None, typer.Option(help="The output directory. By default, a new one in runs/.")] = None,
    device: arguments.Device = None,
) -> None:
    """Score the baselines on a small synthetic world. Needs no dataset."""
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        out = Path(os.path.relpath(tempfile.mkdtemp(prefix="demo-", dir="runs")))
    results = []
    for entry in sorted(list_entries("recipe"), key=lambda entry: entry.name, reverse=True):
        if entry.name.startswith("demo-"):
            recipe = wm.recipe(entry.name)
            with suppress_result_warnings():
                runs = [
                    wm.evaluate(recipe, model, out=out / entry.name / model, device=device)
                    for model in recipe.baselines
                ]
            print_results(runs)
            results += [*runs[1:], runs[0]]  # the last run is the baseline
    print(f"\nThe runs are in {out}. Open {wm.report(*results, out=out / 'report.html')} in a browser.")


@app.command("run")
def run_recipe(
    recipe: arguments.RecipeName,
    data: arguments.Data = None,
    model: arguments.Model = None,
    predictions: Annotated[Path | None, typer.Option(help="Saved predictions, or a run that saved them.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Also score this model, such as constant-velocity, and show the differences."
        ),
    ] = None,
    head: Annotated[Path | None, typer.Option(help="A trained head. By default, one is trained.")] = None,
    metrics: arguments.Metrics = None,
    settings: arguments.Settings = None,
    limit: arguments.Limit = None,
    seed: arguments.Seed = None,
    subset_seed: Annotated[int | None, typer.Option(help="Seeds the subset of --limit. By default, --seed.")] = None,
    allow_failures: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="The fraction of samples that may fail, from 0 to 1.")
    ] = None,
    device: arguments.Device = None,
    precision: Annotated[
        str, typer.Option(metavar="auto|float32", help="auto uses half precision where it is fast and safe.")
    ] = "auto",
    out: Annotated[Path | None, typer.Option(help="The run directory. The same command resumes it.")] = None,
    save_predictions: Annotated[
        bool, typer.Option("--save-predictions", help="Store the model's frames or plans in --out, for --predictions.")
    ] = False,
    distributed: Annotated[
        bool, typer.Option(help="Distribute the work over the ranks that RANK or Slurm's variables define.")
    ] = True,
    plugins: arguments.Plugins = None,
    as_json: arguments.Json = False,
) -> None:
    """Score a model, or its saved predictions."""
    with (
        contextlib.redirect_stdout(sys.stderr),  # a model's output must not corrupt the JSON document
        contextlib.nullcontext() if as_json else suppress_result_warnings(),
    ):
        loaded_recipe, adapter = arguments.build_recipe_and_adapter(
            recipe, model, settings, plugins, metrics,
            data=data, head=head, limit=limit, seed=seed, subset_seed=subset_seed, allow_failures=allow_failures,
        )  # fmt: skip
        baseline_adapter = None if baseline is None else wm.adapter(baseline).adapt_to(loaded_recipe.task.accepts)
        if baseline_adapter is not None:
            check_compatibility(loaded_recipe, baseline_adapter)  # before the model's run, which may take hours
        evaluate = functools.partial(
            wm.evaluate, loaded_recipe, device=device, precision=cast(Any, precision), distributed=distributed
        )
        result = evaluate(adapter, predictions=predictions, out=out, save_predictions=save_predictions)
        is_printing_rank = not (result.provenance["ranks"] > 1 and get_global_rank())
        baseline_result = comparison = baseline_error = None
        if baseline_adapter is not None:
            try:
                comparison = wm.compare(result, baseline_result := evaluate(baseline_adapter))
            except UserError as error:  # the model's scores are still printed
                baseline_result, baseline_error = None, error
    if is_printing_rank and as_json:
        arguments.print_json(
            result.to_json() | ({} if baseline_result is None else {"baseline": baseline_result.to_json()})
        )
    elif is_printing_rank and comparison is not None:
        print_comparison(comparison)
    elif is_printing_rank:
        print_results([result])
    if baseline_error is not None:
        raise UserError(f"--baseline {baseline}: {baseline_error}") from baseline_error


@app.command("plan")
def show_plan(
    recipe: arguments.RecipeName,
    model: arguments.Model = None,
    metrics: arguments.Metrics = None,
    settings: arguments.Settings = None,
    plugins: arguments.Plugins = None,
    as_json: arguments.Json = False,
) -> None:
    """Show what a run would do: frames, sizes and padding. Needs neither weights nor data."""
    loaded_recipe, adapter = arguments.build_recipe_and_adapter(recipe, model, settings, plugins, metrics)
    if adapter is None:
        raise UserError("`wmeval plan` requires --model. `wmeval list adapters` lists the models.")
    check_compatibility(loaded_recipe, adapter)
    document = {
        "recipe": loaded_recipe.name,
        "model": adapter.name,
        **loaded_recipe.task.plan(adapter),
        "metrics": [metric.name for metric in loaded_recipe.metrics],
        "weights": sorted({file.name for file in list_weights(loaded_recipe.task, loaded_recipe.metrics, adapter)}),
    }
    if as_json:
        arguments.print_json(document)
    else:
        print("\n".join(map(escape_control_characters, _format_outline(document))))


def _format_outline(document: dict[str, Any]) -> list[str]:
    lines = []
    for key, value in document.items():
        if isinstance(value, dict):
            lines += [f"{key}:", *(f"  {line}" for line in _format_outline(value))]
        else:
            text = ", ".join(map(str, value)) or "none" if isinstance(value, list | tuple) else value
            lines.append(f"{key}: {text}")
    return lines


@app.command("export")
def export_contexts(
    recipe: arguments.RecipeName,
    out: Annotated[Path, typer.Option(help="A new or empty directory for the contexts and their manifest.")],
    data: arguments.Data = None,
    model: Annotated[str, typer.Option(help="The adapter whose constraints the contexts must satisfy.")] = "external",
    settings: arguments.Settings = None,
    limit: arguments.Limit = None,
    seed: arguments.Seed = None,
    plugins: arguments.Plugins = None,
) -> None:
    """Write each sample's context, for a model that runs elsewhere. `run --predictions` scores its output."""
    loaded_recipe, adapter = arguments.build_recipe_and_adapter(
        recipe, model, settings, plugins, data=data, limit=limit, seed=seed
    )
    assert adapter is not None
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Choose a new --out.")
    check_local_path(out)
    loaded_recipe, adapter = resolve_hub_options(loaded_recipe), resolve_hub_options(adapter)
    samples = list_samples(loaded_recipe, adapter).samples
    loaded_recipe.task.export(samples, adapter, out)
    print(f"Wrote {len(samples)} samples to {out}.")


@app.command("fetch")
def fetch_weights(
    recipe: arguments.RecipeName,
    data: arguments.Data = None,
    model: arguments.Model = None,
    predictions: Annotated[Path | None, typer.Option(help="The Hub address of saved predictions.")] = None,
    head: Annotated[Path | None, typer.Option(help="The Hub address of a trained head.")] = None,
    metrics: arguments.Metrics = None,
    settings: arguments.Settings = None,
    plugins: arguments.Plugins = None,
) -> None:
    """Download the weights and the hf:// paths that a run needs, for a machine with no network."""

    def download(address: str) -> Path:
        print(escape_control_characters(f"{address}: {(path := resolve_path(address))}"))
        return path

    loaded_recipe, adapter = arguments.build_recipe_and_adapter(
        recipe, model, settings, plugins, metrics, data=data, head=head
    )
    loaded_recipe, adapter, _ = (resolve_hub_options(item, download) for item in (loaded_recipe, adapter, predictions))
    failures = []
    files = dict.fromkeys(list_weights(loaded_recipe.task, loaded_recipe.metrics, adapter))
    for file in files:
        try:
            print(f"{file.name}: {file.fetch()}")
        except UserError as error:
            failures.append(str(error))
    if failures:
        raise UserError("\n".join(failures))
    if not files:
        print("This run needs no weights.")
