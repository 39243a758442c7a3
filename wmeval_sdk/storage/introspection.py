"""Introspection of user-defined objects, without importing torch."""

import argparse
import contextlib
import dataclasses
import dis
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

_LIBRARY_PREFIXES = (
    "wmeval_sdk.",
    "wmeval_plugins.",
    "wmeval_adapters.",
    "torch.",
    "torchvision.",
    "timm.",
    "transformers.",
    "diffusers.",
)
_MAX_SEARCH_DEPTH = 4
_MAX_CONTAINER_LENGTH = 256


def is_module(value: object) -> bool:
    """Return whether `value` is a `torch.nn.Module`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def get_attributes(value: Any) -> dict[str, Any]:
    """Return an object's instance attributes by name, from its slots and its `__dict__`."""
    slots = [getattr(base, "__slots__", ()) for base in type(value).__mro__]
    names = [name for group in slots if not isinstance(group, str) for name in group if not name.startswith("__")]
    fields = [field.name for field in attrs.fields(type(value))] if attrs.has(type(value)) else names
    return {name: getattr(value, name) for name in fields if hasattr(value, name)} | getattr(value, "__dict__", {})


def is_user_defined(cls: type | types.FunctionType) -> bool:
    """Return whether a class or function may have been edited without a version change.

    Args:
        cls: A class or a function.

    Returns:
        False if it is defined in wmeval, the standard library, torch, torchvision, timm, transformers or diffusers.
    """
    return (
        not cls.__module__.startswith(_LIBRARY_PREFIXES)
        and cls.__module__.partition(".")[0] not in sys.stdlib_module_names
    )


def find_referenced_values(function: Any) -> dict[str, Any]:
    """Return the global and closure variables that `function` references, by name."""

    def iter_global_names(code: Any) -> Iterator[str]:
        yield from (
            instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"
        )
        for nested_code in filter(inspect.iscode, code.co_consts):
            yield from iter_global_names(nested_code)

    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return {}
    values = {
        name: function.__globals__[name]
        for name in iter_global_names(function.__code__)
        if name in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            values[name] = cell.cell_contents
    return {name: value.resolve() if type(value) is types.LazyImportType else value for name, value in values.items()}


def _is_setting(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is pure data, whose digest is the same in every process."""
    if isinstance(value, str | int | float | None) or hasattr(value, "__array__"):
        return True
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = get_attributes(value)
    items = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, Mapping | list | tuple | set | frozenset)
    return is_container and depth < _MAX_SEARCH_DEPTH and all(_is_setting(item, depth + 1) for item in items)


def find_dependencies(cls: type) -> dict[str, Any]:
    """Return, by name, the settings and the code of the helper functions that a user-defined class reads."""
    members = {
        name: member for base in cls.__mro__[::-1] if is_user_defined(base) for name, member in vars(base).items()
    }
    pending: dict[str, Any] = {
        name: member for name, member in members.items() if not name.startswith("_") or name == "__wrapped__"
    }
    visited: set[str] = set()
    dependencies: dict[str, Any] = {}
    while pending:
        name, value = pending.popitem()
        visited.add(name)
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if inspect.isfunction(value) and is_user_defined(value) and not _is_installed(value.__code__.co_filename):
            dependencies[name] = (value.__code__.co_code, value.__code__.co_names, _list_constants(value))
            for key, item in find_referenced_values(value).items():
                if inspect.ismodule(item) and not _is_installed(getattr(item, "__file__", None)):
                    used_names = vars(item).keys() & set(value.__code__.co_names)
                    pending |= {f"{key}.{attribute}": vars(item)[attribute] for attribute in used_names}
                elif not is_runtime_detail(key):
                    pending[key] = item
            pending = {key: item for key, item in pending.items() if key not in visited}
        elif _is_setting(value):
            dependencies[name] = value
    return dependencies


def _list_constants(function: types.FunctionType) -> list[Any]:
    constants = (*function.__code__.co_consts, *(function.__defaults__ or ()))
    return [constant for constant in constants if constant is not function.__doc__ and _is_setting(constant)]


def _is_installed(filename: str | None) -> bool:
    return filename is None or "site-packages" in filename or filename.startswith(sysconfig.get_path("stdlib"))


def is_runtime_detail(name: str) -> bool:
    """Return whether an attribute or global `name` describes a model's device, rank or mode, not its identity."""
    return name.lower() in ("training", "rank", "local_rank", "global_rank", "world_size") or "device" in name.lower()


def find_modules(root: object) -> dict[str, Any]:
    """Return the torch modules reachable from `root` through attributes, containers and globals, by dotted path."""
    user_classes = filter(is_user_defined, reversed(type(root).__mro__))
    members = {name: value for base in user_classes for name, value in vars(base).items() if not name.startswith("__")}
    level = {"self": root} | members | get_attributes(root)
    modules: dict[str, Any] = {}
    visited_ids: set[int] = set()
    for _ in range(_MAX_SEARCH_DEPTH):
        next_level: dict[str, Any] = {}
        for name, value in level.items():
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                if is_module(value):
                    modules[name] = value
                else:
                    next_level |= {f"{name}.{key}": item for key, item in _get_children(value).items()}
        level = next_level
    return modules


def _get_children(value: Any) -> Mapping[Any, Any]:
    """Return the objects that `find_modules` searches below `value`, by name."""
    if inspect.isfunction(value):
        return find_referenced_values(value)
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_CONTAINER_LENGTH:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    is_opaque = inspect.ismodule(value) or isinstance(value, type) or type(value).__module__.startswith("wmeval_sdk.")
    return {} if is_opaque else get_attributes(value)
