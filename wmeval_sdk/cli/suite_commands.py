"""The command that runs a suite."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import wmeval_sdk as wm
from wmeval_sdk.cli import arguments, result_commands
from wmeval_sdk.errors import UserError, unknown
lazy from wmeval_sdk.distributed.ranks import get_global_rank
lazy from wmeval_sdk.reporting.tables import FORMATTERS
lazy from wmeval_sdk.reporting.terminal import print_paper_table

app = typer.Typer()


def _parse_pairs(flag: str, items: list[str] | None, form: str) -> dict[str, str]:
    """Split each item at its first `=`."""
    pairs: dict[str, str] = {}
    for item in items or ():
        name, _, value = (text.strip() for text in item.partition("="))
        if not name or not value:
            raise UserError(f"Write {flag} {item} as {flag} {form}.")
        if name in pairs:
            raise UserError(f"{flag} has the name {name} twice. Rename or remove one.")
        pairs[name] = value
    return pairs


def _configure_models(models: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Apply the keys of `--set` that have the form `NAME:model.OPTION`."""
    options_by_name: dict[str, dict[str, Any]] = {}
    for key, value in options.items():
        name, _, option = key.rpartition(":")
        if name not in models:
            raise unknown(f"model (as NAME:model.OPTION) in --set {key}:", name, models)
        options_by_name.setdefault(name, {})[option.removeprefix("model.")] = value
    return models | {name: wm.adapter(models[name], **values) for name, values in options_by_name.items()}


@app.command("suite")
def run_suite(
    source: Annotated[
        str, typer.Argument(metavar="SUITE", help="A registered suite, a TOML file or FILE.py:FUNCTION.")
    ],
    data: Annotated[
        list[str] | None, typer.Option(metavar="TITLE=PATH", help="The data of one recipe. Repeatable.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=MODEL", help="Add a registered model or FILE.py:OBJECT as the row NAME. Repeatable."
        ),
    ] = None,
    baseline: Annotated[str | None, typer.Option(metavar="NAME", help="The model to test the others against.")] = None,
    only: Annotated[str | None, typer.Option(metavar="A,B", help="Run only the recipes with these titles.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set an option of every recipe, TITLE:KEY of one, or NAME:model.OPTION of a model. Repeatable.",
        ),
    ] = None,
    limit: arguments.Limit = None,
    seed: arguments.Seed = None,
    device: arguments.Device = None,
    precision: Annotated[str, typer.Option(metavar="auto|float32", help="As in `wmeval run`.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="The directory of the runs. The same command resumes them.")] = None,
    output_format: result_commands.OutputFormat = "terminal",
    scores: result_commands.Scores = None,
    intervals: result_commands.Intervals = False,
    differences: result_commands.Differences = False,
    distributed: Annotated[bool, typer.Option(help="As in `wmeval run`.")] = True,
    plugins: arguments.Plugins = None,
) -> None:
    """Score several models on several recipes, and print one table."""
    if output_format not in (formats := ["terminal", *FORMATTERS]):
        raise unknown("format", output_format, formats)
    with contextlib.redirect_stdout(sys.stderr):  # a model's output must not corrupt the table
        arguments.add_plugins(plugins)
        options = arguments.parse_settings(settings)
        model_options = {key: options.pop(key) for key in list(options) if key.rpartition(":")[2].startswith("model.")}
        overrides: dict[str, Any] = {
            key: value for key, value in (("limit", limit), ("seed", seed)) if value is not None
        }
        suite = wm.suite(source, data=_parse_pairs("--data", data, "TITLE=PATH"), options=options, **overrides)
        suite = suite.with_recipes(arguments.split_names(only) or suite.recipes)
        added = _parse_pairs("--model", model, "NAME=MODEL")
        comparison = wm.evaluate_suite(
            suite, _configure_models({**added, **suite.models, **added}, model_options), baseline=baseline,
            scores=arguments.split_names(scores), output_directory=out, device=device,
            precision=cast(Any, precision), distributed=distributed,
        )  # fmt: skip
    if distributed and get_global_rank():
        return
    if output_format == "terminal":
        print_paper_table(comparison)
    else:
        print(
            result_commands.format_comparison(comparison, output_format, intervals=intervals, differences=differences),
            end="",
        )
