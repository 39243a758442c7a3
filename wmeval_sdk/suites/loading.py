"""Building a suite from a name or a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.errors import UserError
from wmeval_sdk.recipes import loading, serialization
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry.build import resolve_reference
from wmeval_sdk.registry.options import construct_with_options
from wmeval_sdk.storage.files import get_hub_address
from wmeval_sdk.storage.hub import resolve_path
from wmeval_sdk.suites.suite import Suite


def _check_table(value: Any, label: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UserError(f"{label} must be a table, got {value!r}.")
    return value


def _build_recipe(entry: Any, label: str) -> Recipe:
    """Build a recipe from its name, a table of the arguments of `wm.recipe`, or the table of a recipe file."""
    settings = dict(_check_table({"use": entry} if isinstance(entry, str) else entry, label))
    if "use" not in settings:
        return construct_with_options(Recipe, settings, label)
    options: dict[str, Any] = {}
    for key, value in _check_table(settings.pop("options", {}), f"`options` of {label}").items():
        # TOML reads an unquoted `task.stride = 2` as a nested table.
        is_nested = "." not in key and isinstance(value, Mapping)
        options |= {f"{key}.{option}": item for option, item in value.items()} if is_nested else {key: value}
    return loading.recipe(str(settings.pop("use")), options=options, **settings)


def _read_suite(path: Path) -> Suite:
    table = serialization.load_recipe(path)  # the same limits, and it rejects a reference to code
    entries = _check_table(table.get("recipes"), f"`recipes` of the suite {path}")
    recipes = {title: _build_recipe(entry, f"the recipe {title} of {path}") for title, entry in entries.items()}
    return construct_with_options(Suite, table | {"recipes": recipes}, f"the suite {path}")


def suite(
    source: str | Path | Suite,
    /,
    *,
    data: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Suite:
    """Load a suite, and override the settings of its recipes as the flags of `wmeval suite` do.

    Args:
        source: A registered name, the path of a TOML file, `FILE.py:FUNCTION` or a `Suite`.
        data: The root of each recipe's dataset, by the recipe's title.
        options: Options of the parts, as in `wm.recipe`. A key applies to every recipe, or as `TITLE:KEY` to one.
        **settings: Fields of every `Recipe`, such as `limit` and `seed`.
    """
    if isinstance(source, Suite):
        base = source
    elif isinstance(source, Path) or get_hub_address(source) or source.lower().endswith(".toml"):
        base = _read_suite(resolve_path(source))
    else:
        registered = resolve_reference("suite", source)
        base = registered() if callable(registered) else registered
        if not isinstance(base, Suite):
            raise UserError(f"{source} must be a wm.Suite or a function that returns one, got {type(base).__name__}.")
    if not isinstance(data, Mapping | None):
        raise UserError(f"`data` must be a dict with the keys {', '.join(base.recipes)}; got {data!r}.")
    roots = {base.find_title(name): root for name, root in (data or {}).items()}
    options_by_title: dict[str, dict[str, Any]] = {title: {} for title in base.recipes}
    for key in sorted(options or {}, key=lambda key: ":" in key):  # a recipe's option overrides a common one
        name, _, option = key.rpartition(":")
        for title in [base.find_title(name)] if name else base.recipes:
            options_by_title[title][option] = (options or {})[key]
    recipes = {
        title: loading.recipe(recipe, data=roots.get(title), options=options_by_title[title], **settings)
        for title, recipe in base.recipes.items()
    }
    return attrs.evolve(base, recipes=recipes)
