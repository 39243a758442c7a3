"""Arguments that several commands share, and their parsing."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wmeval_sdk.errors import UserError
from wmeval_sdk.registry import build
from wmeval_sdk.registry.discovery import add_plugin
from wmeval_sdk.registry.options import CommandLineValue
lazy from wmeval_sdk.recipes.loading import recipe as load_recipe

if TYPE_CHECKING:
    from wmeval_sdk import ModelAdapter, Recipe

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A registered recipe, a TOML file or FILE.py:FUNCTION.")
]
Data = Annotated[Path | None, typer.Option(help="The dataset's directory or file.")]
Model = Annotated[str | None, typer.Option(metavar="NAME|FILE.py:OBJECT", help="The model adapter.")]
Metrics = Annotated[str | None, typer.Option(metavar="A,B", help="Score these metrics instead of the recipe's.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Set model.OPTION, dataset.OPTION, task.OPTION or METRIC.OPTION. Repeatable."
    ),
]
Limit = Annotated[int | None, typer.Option(min=1, help="Use a seeded subset of this many samples.")]
Seed = Annotated[int | None, typer.Option(help="The seed of the subset, head training and the model.")]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", help="A Python file with hooks to register. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]
Device = Annotated[str | None, typer.Option(help="A torch device. By default a GPU, if there is one.")]


def add_plugins(files: list[Path] | None) -> None:
    """Register the files of `--plugin`."""
    for file in files or ():
        add_plugin(file)


def split_names(names: str | None) -> list[str]:
    """Split a comma-separated list, and drop empty items."""
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    """Split each `KEY=VALUE` of `--set`. A value is parsed later, when its option's type is known."""
    options: dict[str, Any] = {}
    for setting in settings or ():
        key, separator, value = (text.strip() for text in setting.partition("="))
        if not separator:
            raise UserError(f"--set {setting} has no value. Write it as KEY=VALUE, such as task.stride=300.")
        options[key] = CommandLineValue(value)
    return options


def build_recipe_and_adapter(
    recipe: str,
    model: str | None,
    settings: list[str] | None,
    plugins: list[Path] | None,
    metrics: str | None = None,
    **flags: Any,
) -> tuple[Recipe, ModelAdapter | None]:
    """Build the recipe, and the adapter if `model` is set. Each of `flags` that is not None overrides the recipe."""
    add_plugins(plugins)
    options = parse_settings(settings)
    model_options = {key.removeprefix("model."): options.pop(key) for key in list(options) if key.startswith("model.")}
    if model_options and model is None:
        raise UserError(f"--set model.{next(iter(model_options))} needs a --model to apply to.")
    names = None if metrics is None else split_names(metrics)
    overrides = {flag: value for flag, value in flags.items() if value is not None}
    loaded_recipe = load_recipe(recipe, metrics=names, options=options, **overrides)
    return loaded_recipe, None if model is None else build.adapter(model, **model_options).adapt_to(
        loaded_recipe.task.accepts
    )


def print_json(document: Any) -> None:
    """Print strict JSON."""
    print(json.dumps(document, indent=2, allow_nan=False))
