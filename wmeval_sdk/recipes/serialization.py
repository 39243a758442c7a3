"""Recipes as TOML. A file has only registered names and plain values, so loading it runs none of its own code."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import tomli_w

from wmeval_sdk.contracts.part import Part
from wmeval_sdk.errors import UserError
from wmeval_sdk.registry.discovery import get_registered_name
from wmeval_sdk.storage.files import check_format, get_hub_address, write_atomic

_FORMAT_VERSION = 1
_NONE = {"none": True}  # TOML has no null
_MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH = 32


def _encode(value: Any) -> Any:
    if isinstance(value, Part):
        name = get_registered_name(value.kind, type(value))
        if name is None:
            raise UserError(
                f"The {value.kind} {value.name} is not registered, so a file cannot name it. "
                f"Return it from a wmeval_{value.kind}s hook."
            )
        return {"use": name, **_encode(value.options())}
    if attrs.has(type(value)):
        return _encode(attrs.asdict(value, recurse=False))
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, os.PathLike):
        return get_hub_address(value) or os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return _NONE if value is None else value
    raise UserError(f"A recipe file cannot store a {type(value).__name__}. Save it to a file, and give its path.")


def _decode(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return None if value == _NONE else {key: _decode(item, depth + 1) for key, item in value.items()}
    if isinstance(value, str) and ".py:" in value:
        raise UserError(f"A recipe file cannot name code to run ({value}). Register it as a plugin, and use its name.")
    return [_decode(item, depth + 1) for item in value] if isinstance(value, list) else value


def save_recipe(recipe: Any, path: Path) -> None:
    """Write `recipe` with every option explicit, so that a later change of a default does not affect it."""
    write_atomic(path, tomli_w.dumps({"format": _FORMAT_VERSION, **_encode(recipe)}).encode())


def load_recipe(path: Path) -> dict[str, Any]:
    """Return the arguments of the `Recipe` in the file at `path`."""
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise UserError(f"The recipe {path} has {size:,} bytes, and the limit is {_MAX_FILE_BYTES:,}.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        check_format(table.pop("format", 1), _FORMAT_VERSION, path)
        return dict(_decode(table))
    except RecursionError:
        raise UserError(f"The recipe {path} nests arrays or tables more than {_MAX_DEPTH} levels deep.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the recipe {path}: {error}. It must be TOML, in UTF-8.") from error
