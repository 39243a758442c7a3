"""Discovery of plugins and their entries, without importing the modules that the entries refer to."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.registry import hookspecs

KINDS = ("recipe", "suite", "dataset", "task", "adapter", "metric", "extractor")
_log = logging.getLogger("wmeval")


class Entry(NamedTuple):
    """A registered name, with its object or `module:object` reference, and the plugin that registered it."""

    kind: str
    name: str
    target: Any
    summary: str
    origin: str

    def load(self) -> Any:
        """Return the registered class or function, importing it if necessary."""
        if not isinstance(self.target, str):
            return self.target
        try:
            return pkgutil.resolve_name(self.target)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"The {self.kind} {self.name} from {self.origin} cannot be imported "
                f"({type(error).__name__}: {error}). Repair or reinstall that plugin."
            ) from error


def _collect_entries(plugin: object, origin: str) -> list[Entry]:
    # A manager for each plugin, so that a broken one leaves nothing half registered.
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    entries = []
    for kind in KINDS:
        for registered in getattr(manager.hook, f"wmeval_{kind}s")():
            for name, value in registered.items():
                summary = "" if isinstance(value, str | tuple) else inspect.cleandoc(value.__doc__ or "")
                target, summary = value if isinstance(value, tuple) else (value, summary.partition("\n")[0])
                entries.append(Entry(kind, name, target, summary, origin))
    return entries


@functools.cache
def _load_installed_entries() -> list[Entry]:
    # pluggy's own loader stops at the first broken plugin, and drops a second one of the same name.
    entries = []
    for entry_point in importlib.metadata.entry_points(group=hookspecs.PROJECT):
        origin = f"{entry_point.dist.name if entry_point.dist else entry_point.name} ({entry_point.module})"
        try:
            plugin = entry_point.load()
            if not (plugin_entries := _collect_entries(plugin, origin)):
                raise LookupError(f"{getattr(plugin, '__file__', plugin)} registers nothing with @wm.hookimpl")
            entries += plugin_entries
        except (Exception, SystemExit) as error:
            _log.warning("The plugin %s is broken and was skipped: %s: %s", origin, type(error).__name__, error)
    return entries


_added_entries: dict[object, list[Entry]] = {}


def import_file(path: Path) -> ModuleType:
    """Import a user's Python file once, and add its directory to `sys.path` as for a script."""
    if not path.is_file():
        raise UserError(f"There is no Python file {path}. Check the path.")
    path = path.resolve()
    name = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UserError(f"{path} is not a Python file. Its name must end in .py.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"{path} cannot be imported: {type(error).__name__}: {error}") from error
    return sys.modules[name]


def add_plugin(plugin: str | Path | ModuleType) -> None:
    """Register the hooks of a plugin that is not installed, as `--plugin` does.

    Args:
        plugin: The path of a Python file, which is executed, or an imported module.

    Raises:
        UserError: If the plugin cannot be imported, has an invalid hook, or registers nothing.
    """
    module = plugin if isinstance(plugin, ModuleType) else import_file(Path(plugin))
    origin = module.__name__ if isinstance(plugin, ModuleType) else str(plugin)
    try:
        _added_entries[module] = _collect_entries(module, origin)
    except Exception as error:
        raise UserError(f"The plugin {origin} is broken: {type(error).__name__}: {error}") from error
    if not _added_entries[module]:
        raise UserError(f"{origin} registers nothing. Define a hook such as wmeval_metrics, with @wm.hookimpl.")


def list_entries(kind: str | None = None) -> list[Entry]:
    """List the entries of `kind`, or of every kind."""
    entries = [*_load_installed_entries(), *(entry for added in _added_entries.values() for entry in added)]
    return [entry for entry in entries if kind in (None, entry.kind)]


def find_entry(kind: str, name: str) -> Entry:
    """Return the entry of `kind` with `name`. Raises `UserError` unless there is exactly one."""
    matches = [entry for entry in list_entries(kind) if entry.name == name]
    if not matches:
        raise unknown(kind, name, {entry.name for entry in list_entries(kind)})
    if len(matches) > 1:
        origins = " and ".join(entry.origin for entry in matches)
        raise UserError(f"The {kind} name '{name}' is registered by both {origins}. Rename or uninstall one.")
    return matches[0]


def find_entry_for_class(kind: str, cls: type) -> Entry | None:
    """Return the entry that registers `cls`, or None."""
    for entry in list_entries(kind):
        target = entry.target
        if isinstance(target, str):
            module, _, attribute = target.partition(":")
            if attribute == cls.__name__ and module in sys.modules:
                target = getattr(sys.modules[module], attribute, None)
        if target is cls:
            return entry
    return None


def get_registered_name(kind: str, cls: type) -> str | None:
    """Return the name that `cls` is registered under, or None."""
    entry = find_entry_for_class(kind, cls)
    return entry.name if entry else None
