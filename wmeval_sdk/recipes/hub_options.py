"""Replacing the Hub addresses among parts' options by local paths."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.contracts.part import Part
from wmeval_sdk.errors import UserError
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry.options import replace_options
from wmeval_sdk.storage.digests import describe
from wmeval_sdk.storage.files import get_hub_address
from wmeval_sdk.storage.hub import resolve_path


def _resolve_part(part: Part, resolve: Callable[[str], Path]) -> Part:
    changes = {}
    for name, value in part.options().items():
        # Any other string may be a source of `Weights`, which the part fetches itself.
        option = Path(value) if name == "root" and get_hub_address(value) else value
        if (resolved := resolve_hub_options(option, resolve)) is not option:
            changes[name] = resolved
    if not changes:
        return part
    if describe(replace_options(part, {})) != describe(part):
        raise UserError(
            f"The option `{next(iter(changes))}` of {part.name} has a Hub address, so the {part.kind} must be rebuilt, "
            "which would lose what was set after its construction. Pass wmeval_sdk.storage.resolve_path(ADDRESS)."
        )
    return replace_options(part, changes)


def resolve_hub_options(value: Any, resolve: Callable[[str], Path] = resolve_path) -> Any:
    """Return a recipe, a part or an option with each Hub `Path` downloaded, or `value` itself if it has none.

    Args:
        value: It is not modified.
        resolve: Returns the local path of an address.
    """

    def resolve_item(item: Any) -> Any:  # nested containers are in-memory data, which may be large
        return resolve_hub_options(item, resolve) if isinstance(item, Path | Part) else item

    if isinstance(value, Path) and (address := get_hub_address(value)):
        return resolve(address)
    if isinstance(value, Part):
        return _resolve_part(value, resolve)
    if isinstance(value, Recipe):
        parts = {name: resolve_hub_options(getattr(value, name), resolve) for name in ("dataset", "task", "metrics")}
        return (
            value if all(part is getattr(value, name) for name, part in parts.items()) else attrs.evolve(value, **parts)
        )
    if type(value) in (tuple, list, dict):
        items = value.values() if isinstance(value, dict) else value
        resolved = list(map(resolve_item, items))
        if any(map(operator.is_not, resolved, items, strict=True)):
            return dict(zip(value, resolved, strict=True)) if isinstance(value, dict) else type(value)(resolved)
    return value
