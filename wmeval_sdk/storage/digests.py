"""Content digests and JSON descriptions of values.

Stored runs are identified by these digests, so the token format must not change.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import logging
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array, is_tensor
from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.files import get_cache_root, get_hub_address, write_atomic
from wmeval_sdk.storage.introspection import (
    find_modules,
    find_referenced_values,
    get_attributes,
    is_module,
    is_runtime_detail,
    is_user_defined,
)
from wmeval_sdk.storage.lazy import Deferred, Files
from wmeval_sdk.storage.snapshots import record_files
from wmeval_sdk.storage.spool import Spool

_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))
_MIN_CACHED_BYTES = 1 << 25
_MIN_CACHED_FILE_COUNT = 2000
_PNG_END_BYTES = 4096
_FILE_CHUNK_SIZE = 512
_TOKEN_CHUNK_SIZE = 4096
_MAX_DESCRIBED_LENGTH = 32
_source_cache: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The keys are weak references, because a function's closure may contain a network."""


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_cached_digest(names: Sequence[str], compute: Callable[[], str]) -> str:
    """Return `compute()`, cached on disk until the inode, size or timestamps of a file in `names` change."""
    states_hash, last_change_ns = hashlib.sha256(), 0
    for file in map(Path, names):
        status = file.stat() if file.exists() else None
        state = status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        states_hash.update(ascii((str(file.absolute()), state)).encode())
        last_change_ns = max(last_change_ns, status.st_ctime_ns if status else 0)
    cache_path = get_cache_root() / "digests" / digest((len(names), states_hash.digest()))
    stored = b""
    with contextlib.suppress(OSError):
        stored = cache_path.read_bytes()
    if stored[64:] == hashlib.sha256(stored[:64]).digest():
        return stored[:64].decode()
    value = compute().encode()
    # A recently changed file could change again within the resolution of its timestamps.
    if time.time_ns() - last_change_ns > 2e9:
        with contextlib.suppress(UserError):  # with a read-only cache, the digest is recomputed
            write_atomic(cache_path, value + hashlib.sha256(value).digest())
    return value.decode()


def digest_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`. From 32 MiB, it is cached until the file changes."""
    is_small = path.stat().st_size < _MIN_CACHED_BYTES
    return _compute_sha256(path) if is_small else _get_cached_digest([str(path)], lambda: _compute_sha256(path))


def _digest_paths(names: Sequence[str]) -> str:
    """Return one digest of the content of all the files and directories in `names`."""

    def compute() -> str:
        hasher = _Hasher()
        hasher.add([len(names)])
        with ThreadPoolExecutor() as pool:  # in chunks, because each pending future uses over a kilobyte
            for start in range(0, len(names), _FILE_CHUNK_SIZE):
                hasher.add(pool.map(_digest_path, map(Path, names[start : start + _FILE_CHUNK_SIZE])))
        return hasher.finish()

    should_cache = len(names) >= _MIN_CACHED_FILE_COUNT and not any(Path(name).is_dir() for name in names)
    return _get_cached_digest(names, compute) if should_cache else compute()


def _digest_path(path: Path) -> str:
    try:
        if path.is_dir():
            children = sorted(item for item in path.iterdir() if not item.name.startswith((".", "__pycache__")))
            return digest([(item.name, _digest_path(item)) for item in children])
        if path.suffix.lower() != ".png":
            return digest_file(path)
        # A PNG ends with a checksum of all its pixels, so its header, trailer and size identify it.
        with path.open("rb") as file:
            header, size = file.read(_PNG_END_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(size - _PNG_END_BYTES, 0))
            return f"{size}:{hashlib.sha256(header + file.read()).hexdigest()}"
    except FileNotFoundError:
        return "missing"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error


@functools.cache
def _get_public_fields(cls: Any) -> tuple[str, ...] | None:
    """Return the public field names of an attrs class, or None if it is not one or describes itself."""
    if not attrs.has(cls) or hasattr(cls, "__wmeval_describe__"):
        return None
    return tuple(field.name for field in attrs.fields(cls) if not field.name.startswith("_"))


def _read_source(code: Any) -> str:
    try:
        return inspect.getsource(getattr(code, "__wrapped__", code))
    except OSError, TypeError:  # defined interactively, or built in
        functions = [code, *(vars(code).values() if isinstance(code, type) else ())]
        code_objects = [function.__code__ for function in functions if inspect.isfunction(function)]
        return repr(
            [(body.co_code, [item for item in body.co_consts if type(item) in _SCALARS]) for body in code_objects]
        )


def _get_source(code: Any) -> str:
    """Return the source of a class or function as first read, because its file may be edited during a run."""
    if not (isinstance(code, type) or inspect.isfunction(code)):
        return _read_source(code)
    if code not in _source_cache:
        _source_cache[code] = _read_source(code)
    return _source_cache[code]


class _Hasher:
    """Hashes values as the `ascii` text of a flat token list. A path is an index, and `finish` reads all files."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(), "["
        self._tokens: list[Any] = []
        self._file_indices: dict[str, int] = {}
        self._object_indices = itertools.count()
        self._deferred_depth = 0
        self._visited: dict[int, tuple[int, object]] = {}  # by id: its index, and a reference that reserves the id

    def _flush(self) -> None:
        self._hash.update((self._separator + ascii(self._tokens)[1:-1]).encode())
        self._separator = ", "
        self._tokens.clear()

    def _create_weak_reference(self, value: Any) -> object:
        """Reference `value` weakly if possible, and evict it when it is freed, because its id may be reused."""
        key, visited = id(value), self._visited
        return weakref.ref(value, lambda _: visited.pop(key, None)) if type(value).__weakrefoffset__ else value

    def add(self, values: Iterable[Any]) -> None:
        append = self._tokens.append
        for value in values:
            if (cls := type(value)) in _SCALARS:
                append(value)
            elif cls is tuple or cls is list or cls is Files:
                append(len(value))
                self.add(value)
            elif cls is dict:
                append(len(value))
                self.add(sorted(value.items(), key=lambda item: str(item[0])) if len(value) > 1 else value.items())
            elif cls is Deferred:
                record_files([str(value.path)] if value.path else [], is_complete=value.path is not None)
                self._deferred_depth += 1
                self.add([value.load()])
                self._deferred_depth -= 1
            elif cls is Spool:
                self.add([(value.dtype.str, value.shape, value.compute_sha256())])
            elif isinstance(value, Path):
                append((self._file_indices.setdefault(str(value), len(self._file_indices)),))
            elif isinstance(value, (np.ndarray, np.generic)):
                array = np.ascontiguousarray(value)
                is_object = array.dtype == object
                self.add([array.tolist() if is_object else (array.dtype.str, array.shape, _hash_array(array))])
            elif id(value) in self._visited:  # a shared object, such as a road map, or a cycle
                append(self._visited[id(value)][0])
            else:
                reference = self._create_weak_reference(value) if self._deferred_depth else value
                self._visited[id(value)] = next(self._object_indices), reference
                self.add([_decompose(value)])
        if len(self._tokens) > _TOKEN_CHUNK_SIZE:
            self._flush()

    def finish(self) -> str:
        self._visited.clear()
        if self._file_indices:
            record_files(self._file_indices)
            self._tokens.append(_digest_paths(list(self._file_indices)))
        if self._tokens:
            self._flush()
        self._hash.update(b"]")
        return self._hash.hexdigest()


def _hash_array(array: Array) -> bytes:
    return hashlib.sha256(array.reshape(-1).view(np.uint8)).digest()


def _select_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Select the public values that are scalars or tuples of scalars."""

    def is_scalar_tree(value: Any) -> bool:
        return type(value) in _SCALARS or (type(value) is tuple and all(map(is_scalar_tree, value)))

    return {
        name: value
        for name, value in values.items()
        if is_scalar_tree(value) and not name.startswith("_") and not is_runtime_detail(name)
    }


def _decompose_network(network: Any) -> Any:
    """Return a network's weights, its scalar attributes (such as a sampler's step count) and its classes."""
    settings = [_select_settings(vars(module)) for module in network.modules()]
    return dict(network.state_dict()), settings, list(dict.fromkeys(map(type, network.modules())))


def _decompose(value: Any) -> Any:
    """Return the components that identify an object for which `_Hasher` has no token."""
    if (fields := _get_public_fields(value.__class__)) is not None:
        # A field that was added after format 1 is omitted while empty, so that stored digests remain valid.
        added_fields = getattr(value, "__wmeval_added_fields__", ())
        return [getattr(value, name, None) for name in fields if name not in added_fields or getattr(value, name)]
    if hasattr(type(value), "__wmeval_describe__"):
        return describe(value)
    if is_tensor(value):
        tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
        tensor_bytes = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return str(value.dtype), tuple(value.shape), _hash_array(tensor_bytes.numpy())
    if is_module(value):
        return _decompose_network(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, enum.Enum | str | range):
        return str(value)
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        user_classes = list(filter(is_user_defined, value.__mro__))
        functions = [member for base in user_classes for member in vars(base).values() if inspect.isfunction(member)]
        return (
            value.__name__,
            list(map(_get_source, user_classes)),
            [_select_settings(find_referenced_values(function)) for function in functions],
        )
    if inspect.isroutine(value):
        referenced_values = {
            name: item
            for name, item in find_referenced_values(value).items()
            if type(item) in _SCALARS or is_module(item)
        }
        instance = value.__self__ if inspect.ismethod(value) else None
        return _get_source(getattr(value, "__func__", value)), referenced_values, instance
    if inspect.ismodule(value) or isinstance(value, logging.Logger):
        return type(value).__name__
    scheduling_utils = sys.modules.get("diffusers.schedulers.scheduling_utils")
    if scheduling_utils and isinstance(value, scheduling_utils.SchedulerMixin):
        value = type(value).from_config(value.config)  # a call leaves its timesteps and model outputs in attributes
    public_attributes = {name: item for name, item in get_attributes(value).items() if not name.startswith("_")}
    text = "" if public_attributes else repr(value)  # a dtype or a date has no public attributes
    return type(value).__name__, public_attributes, "" if " at 0x" in text else text


def digest(value: object) -> str:
    """Hash a value by its content.

    Args:
        value: Any object. An attrs record counts by its public fields, an array or tensor by its dtype, shape and
            bytes, a network by its weights and settings, a `Path` by the content of its file or directory, and a
            function or user-defined class by its source.

    Returns:
        A SHA-256 of 64 hexadecimal digits.

    Raises:
        UserError: If a file exists but cannot be read.
    """
    hasher = _Hasher()
    hasher.add([value])
    return hasher.finish()


def describe_part(part: Any) -> dict[str, Any]:
    """Describe a `Part` by its name, version and options, its code if user-defined, and its other state."""
    options = part.options()
    described_options = {name: describe(value) for name, value in options.items() if name not in part.incidental}
    description = {"name": part.name, "version": part.version, "options": described_options}
    if is_user_defined(type(part)):  # its author may not increment the version at each edit
        description["code"] = digest(type(part))[:16]
    # Attributes that were set after construction, such as the weights of a network in training.
    state = {
        name: value
        for name, value in get_attributes(part).items()
        if (name not in options or value is not options[name])
        and (not name.startswith("_") or is_tensor(value))
        and not (name in part.incidental or is_runtime_detail(name))
    }
    described_ids = {id(value) for value in (*options.values(), *state.values())}
    if is_user_defined(type(part)):  # a built-in loads its networks from files, whose checksums the run records
        state |= {
            name: [_decompose_network(module)]
            for name, module in find_modules(part).items()
            if id(module) not in described_ids
        }
    state = {name: digest(value)[:16] if isinstance(value, dict | list) else value for name, value in state.items()}
    return description | ({"state": describe(state)} if state else {})


def describe(value: Any) -> Any:
    """Convert a value to readable JSON data, by which two runs can be compared.

    Args:
        value: Any object.

    Returns:
        Scalars unchanged, records and small containers as dicts and lists, and anything else as a string of its file
        name or type name and a shortened digest.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        if address := get_hub_address(value):  # not downloaded yet
            return address
        return f"{value.name} sha256:{(digest_file(value) if value.is_file() else digest(value))[:16]}"
    if hasattr(type(value), "__wmeval_describe__"):
        return value.__wmeval_describe__()
    if isinstance(value, Files | Deferred):
        return describe(tuple(value) if isinstance(value, Files) else value.load())
    if (fields := _get_public_fields(value.__class__)) is not None:
        return {name: describe(getattr(value, name)) for name in fields}
    if isinstance(value, Mapping) and len(value) <= _MAX_DESCRIBED_LENGTH:
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and (
        len(value) <= _MAX_DESCRIBED_LENGTH or all(isinstance(item, str) for item in value)
    ):
        return [describe(item) for item in value]
    return f"{type(value).__name__} sha256:{digest(value)[:16]}"
