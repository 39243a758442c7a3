"""The values besides tensors that training scripts save in a checkpoint, for torch's restricted unpickler.

NumPy's own constructors are not allowed: given a forged dtype, they read a file's bytes as object pointers.
"""

import argparse
import contextlib
import math
import pathlib
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, Self, cast

import numpy as np
import torch


class _PickledDtype:
    """Replaces `numpy.dtype`. Only the type code and the byte order are taken from the file."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def to_dtype(self) -> np.dtype[Any]:
        dtype = np.dtype(str(self.code))
        if dtype.kind not in "biufcSUO":
            raise ValueError(f"NumPy dtype {self.code} is not supported")
        return dtype.newbyteorder(self.byte_order)


class _PickledArray(np.ndarray[Any, Any]):
    """Replaces `numpy.ndarray` and its reconstructor."""

    def __new__(cls, *arguments: object) -> Self:
        return cast(Self, super().__new__(cls, 0, np.uint8))

    def __setstate__(self, state: Any) -> None:
        _, shape, pickled_dtype, is_fortran, data = state
        dtype = _PickledDtype.to_dtype(pickled_dtype)
        if len(data) != math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize):
            raise ValueError(f"a NumPy array of shape {shape} has data of length {len(data)}")
        super().__setstate__((1, shape, dtype, is_fortran, data))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # so that a checkpoint can be saved again


def _create_scalar(pickled_dtype: _PickledDtype, data: bytes) -> Any:
    return np.frombuffer(data, _PickledDtype.to_dtype(pickled_dtype))[0] if data else ""


def _create_empty_bytes() -> bytes:
    """Replaces `bytes`, which pickle protocol 2 calls for the data of an empty array."""
    return b""


_INERT_GLOBALS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "builtins.bytes": _create_empty_bytes,
    "numpy.dtype": _PickledDtype,
    "numpy.ndarray": _PickledArray,
    **{
        f"numpy.{package}.multiarray.{name}": replacement
        for package in ("core", "_core")  # NumPy 1 and NumPy 2
        for name, replacement in (("_reconstruct", _PickledArray), ("scalar", _create_scalar))
    },
    **{
        f"{module}.{prefix}{system}Path": getattr(pathlib, f"Pure{system}Path")
        for module in ("pathlib", "pathlib._local")  # Python 3.13 writes the second
        for prefix in ("", "Pure")
        for system in ("Posix", "Windows")
    },
}
_allowlist_lock = threading.Lock()


def _get_pickled_name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


@contextlib.contextmanager
def allow_inert_values(extra_globals: Iterable[Any]) -> Iterator[None]:
    """Extend torch's process-wide allowlist inside the block, and restore it afterwards.

    Args:
        extra_globals: Further entries, in the form that `torch.serialization.safe_globals` takes.
    """
    serialization = torch.serialization
    with _allowlist_lock:
        previous = serialization.get_safe_globals()
        # Of two entries with one name torch picks either, so other registrations of these names are suspended.
        allowed = {_get_pickled_name(entry): entry for entry in (*previous, *extra_globals)}
        allowed |= {name: (value, name) for name, value in _INERT_GLOBALS.items()}
        try:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(list(allowed.values()))
            yield
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(previous)
