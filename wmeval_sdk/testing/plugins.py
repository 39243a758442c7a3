"""Resolution of the argument of `wmeval check` to parts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wmeval_sdk.errors import UserError, explain, unknown
from wmeval_sdk.registry import build
from wmeval_sdk.registry.discovery import add_plugin, import_file, list_entries
from wmeval_sdk.testing.adapters import check_adapter
from wmeval_sdk.testing.datasets import check_dataset
from wmeval_sdk.testing.metrics import check_metric

_CHECKS = {"metric": check_metric, "adapter": check_adapter, "dataset": check_dataset}


def _normalize_package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def find_parts(name: str) -> list[tuple[str, str, Any]]:
    """Return (kind, label, source) for the part `name`, or for each part of the package or file `name`."""
    if name.endswith(".py"):
        module = import_file(Path(name))
        if any(member.startswith("wmeval_") and callable(value) for member, value in vars(module).items()):
            add_plugin(name)  # its metrics may need its tasks' examples
        members = {
            key: value for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
        }
    elif ".py:" in name:
        members = {name: build.resolve_reference("part", name)}
    else:
        entries = [entry for entry in list_entries() if entry.kind in _CHECKS]
        package = _normalize_package_name(name)
        from_package = [
            entry for entry in entries if package in re.split(r"[ ()]", _normalize_package_name(entry.origin))
        ]
        if matches := from_package or [entry for entry in entries if entry.name == name]:
            return [(entry.kind, entry.name, entry.name) for entry in matches]
        raise unknown("metric, adapter, dataset or plugin", name, {entry.name for entry in entries})
    if parts := [(part.kind, label, part) for label, part in members.items() if getattr(part, "kind", 0) in _CHECKS]:
        return parts
    raise UserError(f"{name} defines no metric, adapter or dataset.")


def check_part(kind: str, source: Any, options: Mapping[str, Any]) -> None:
    """Build a part and run the check for its kind. Any failure is raised as `UserError`."""
    try:
        _CHECKS[kind](build.build_part(kind, source, options))
    except UserError:
        raise
    except Exception as error:
        raise UserError(explain(error)) from error
