"""The specification of a suite."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.recipes import loading
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry import build
from wmeval_sdk.results.published import Published


def _check_unique(names: Iterable[str], parameter: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{count} of `{parameter}` are named {name}. Pass a dict, whose keys are display names.")


def _build_recipes(sources: Any) -> dict[str, Recipe]:
    if isinstance(sources, Mapping):
        return {str(title): loading.recipe(source) for title, source in sources.items()}
    recipes = list(map(loading.recipe, [sources] if isinstance(sources, str | Path | Recipe) else sources))
    _check_unique((recipe.name for recipe in recipes), "recipes")
    return {recipe.name: recipe for recipe in recipes}


def name_models(models: Any) -> dict[str, Any]:
    """Return `models` by display name. Those in a list, or a single one, are named after their adapters."""
    if isinstance(models, Mapping):
        return {str(name): model for name, model in models.items()}
    sources = models if isinstance(models, list | tuple) else [models]
    names = [build.adapter(source).name for source in sources]
    _check_unique(names, "models")
    return dict(zip(names, sources, strict=True))


def _to_patterns(scores: str | Iterable[str]) -> tuple[str, ...]:
    return (scores,) if isinstance(scores, str) else tuple(scores)


@attrs.frozen(kw_only=True)
class Suite:
    """The recipes of a table, and optionally its models and published rows. `evaluate_suite` runs it."""

    recipes: Mapping[str, Recipe] = attrs.field(converter=_build_recipes)
    """By the title of their columns. Those in a list are titled with their names."""
    models: Mapping[str, Any] = attrs.field(factory=dict, converter=name_models)
    """By display name, each as `evaluate` takes it."""
    predictions: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    """Saved predictions of further models, by display name and then by recipe title."""
    baseline: str | None = None
    """The name of the model that the others are tested against. By default, the last one."""
    scores: tuple[str, ...] = attrs.field(default=(), converter=_to_patterns)
    """Keys or glob patterns of the scores to show, as in `compare`."""
    published: Published = attrs.field(factory=Published)

    def __attrs_post_init__(self) -> None:
        if not self.recipes:
            raise UserError("`recipes` of the suite is empty. Name at least one recipe.")
        if not isinstance(self.predictions, Mapping):
            raise UserError(f"`predictions` must be a dict by model name, got {self.predictions!r}.")
        for name, row in (*self.predictions.items(), *self.published.rows.items()):
            if not isinstance(row, Mapping):
                raise UserError(f"The predictions of {name} must be a dict by recipe title, got {row!r}.")
            if unknown_titles := [title for title in row if title not in self.recipes]:
                raise unknown(f"recipe in the row {name}:", unknown_titles[0], self.recipes)
        if shared_names := [name for name in self.predictions if name in self.models]:
            raise UserError(f"{shared_names[0]} is in both `models` and `predictions`. Rename one.")

    def find_title(self, name: str) -> str:
        """Return the title of the recipe that `name` refers to, in any letter case."""
        matches = [title for title in self.recipes if title.casefold() == name.casefold()]
        if name not in self.recipes and len(matches) != 1:
            raise unknown("recipe of the suite:", name, self.recipes)
        return name if name in self.recipes else matches[0]

    def with_recipes(self, titles: Iterable[str]) -> Suite:
        """Return a copy with only the recipes of `titles`, and only their predictions and published numbers."""
        selected = [self.find_title(title) for title in titles]

        def select_columns(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
            return {name: {title: row[title] for title in selected if title in row} for name, row in rows.items()}

        recipes = {title: self.recipes[title] for title in selected}
        published = attrs.evolve(self.published, rows=select_columns(self.published.rows))
        return attrs.evolve(self, recipes=recipes, predictions=select_columns(self.predictions), published=published)
