"""Building a recipe from a name or a file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wmeval_sdk.recipes import serialization
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry.build import resolve_reference
from wmeval_sdk.registry.options import construct_with_options, replace_options
from wmeval_sdk.storage.files import get_hub_address
from wmeval_sdk.storage.hub import resolve_path


def recipe(
    source: str | Path | Recipe,
    /,
    *,
    data: Any = None,
    metrics: Iterable[Any] | None = None,
    head: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Recipe:
    """Load a recipe, and override its settings as the flags of `wmeval run` do.

    Args:
        source: A registered name, the path or Hub address of a TOML file, `FILE.py:FUNCTION` or a `Recipe`.
        data: The dataset's `root`: a path, or in-memory data where the dataset accepts it.
        metrics: Replaces the recipe's metrics; see `Recipe.with_metrics`.
        head: The path of a trained head, for the task's option `head`.
        options: Options of the parts, by the keys of `--set`; see `Recipe.with_options`.
        **settings: Fields of `Recipe`, such as `limit`, `seed` and `allow_failures`.
    """
    if isinstance(source, Recipe):
        base = source
    elif isinstance(source, Path) or get_hub_address(source) or source.lower().endswith(".toml"):
        base = construct_with_options(Recipe, serialization.load_recipe(resolve_path(source)), f"the recipe {source}")
    else:
        registered = resolve_reference("recipe", source)
        base = registered if isinstance(registered, Recipe) else registered()
        settings = {"name": source, **settings}
    if metrics is not None:
        base = base.with_metrics(metrics)
    data = Path(data) if isinstance(data, str | os.PathLike) else data
    shorthands = {key: value for key, value in [("dataset.root", data), ("task.head", head)] if value is not None}
    return replace_options(base, settings).with_options({**shorthands, **(options or {})})
