"""Operations on NumPy arrays and torch tensors that do not import torch."""

import copy
import sys
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(values: Any) -> Array:
    """Convert a tensor on any device, an array or nested lists to an array, which may share their memory.

    Half-precision tensors become float32, since NumPy has no bfloat16.
    """
    if is_tensor(values):
        is_half = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if is_half else values).numpy(force=True)
    return np.asarray(values)


def copy_arrays[T](value: T) -> T:
    """Copy the arrays and tensors in `value`, so that the receiver's in-place edits affect nothing else.

    Args:
        value: An array, a tensor, or lists, tuples, dicts and attrs records of them. Other objects are shared, as is
            a record whose class sets `is_read_only = True` because its arrays already reject writes.

    Returns:
        A value of the same structure.
    """
    source: Any = value
    if isinstance(source, np.ndarray):
        source = source.copy(order="K")
    elif is_tensor(source):
        source = source.clone()
    elif type(source) in (list, tuple):
        source = type(source)(map(copy_arrays, source))
    elif isinstance(source, tuple) and hasattr(source, "_make"):
        source = source._make(map(copy_arrays, source))
    elif type(source) is dict:
        source = {key: copy_arrays(item) for key, item in source.items()}
    elif attrs.has(type(source)) and not getattr(source, "is_read_only", False):
        source = copy.copy(source)
        for field in attrs.fields(type(source)):
            object.__setattr__(source, field.name, copy_arrays(getattr(source, field.name)))
    result: T = source
    return result
