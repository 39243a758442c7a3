"""A cache of extractor outputs on reference data, so that they are computed once for all models."""

import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
lazy import torch

from wmeval_sdk.arrays import Array, is_tensor, to_numpy
from wmeval_sdk.contracts.extractor import Extractor
from wmeval_sdk.contracts.part import Part
from wmeval_sdk.contracts.rows import Ragged
from wmeval_sdk.storage.cache import get_cache_entry
from wmeval_sdk.storage.digests import describe, digest
from wmeval_sdk.storage.introspection import is_user_defined

_log = logging.getLogger("wmeval")
_NAMESPACE = "reference-videos"
_DECODER_VERSION = 3
"""Increment it whenever a file can decode to different frames."""
_LIBRARIES = ("wmeval-sdk", "av", "numpy", "pillow", "timm", "torch", "torchvision")


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biuf"


def _is_array_dict(value: Any) -> bool:
    return type(value) is dict and all(isinstance(key, str) and _is_numeric_array(item) for key, item in value.items())


def _pack_output(output: Any) -> dict[str, Array]:
    """Convert an output to named arrays, or to an empty dict if it could not be restored from them."""
    if is_tensor(output):
        return {} if str(output.dtype) == "torch.bfloat16" else {"tensor": output.numpy(force=True)}
    if _is_numeric_array(output):
        return {"array": output}
    if _is_array_dict(output):
        return {f"dict/{key}": value for key, value in output.items()}
    if not isinstance(output, list) or not all(map(_is_array_dict, output)):
        return {}
    if len({tuple((key, value.dtype, value.shape[1:]) for key, value in item.items()) for item in output}) != 1:
        return {}
    values = {f"values/{key}": np.concatenate([item[key] for item in output]) for key in output[0]}
    return values | {f"lengths/{key}": np.array([len(item[key]) for item in output]) for key in output[0]}


def _unpack_output(arrays: Mapping[str, Array]) -> Any:
    def select(prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    if "tensor" in arrays:
        return torch.from_numpy(arrays["tensor"])
    if "array" in arrays:
        return arrays["array"]
    columns = {key: Ragged(values, arrays[f"lengths/{key}"]) for key, values in select("values/").items()}
    return select("dict/") or [dict(zip(columns, item, strict=True)) for item in zip(*columns.values(), strict=True)]


def _contains_user_code(part: Part) -> bool:
    """Return whether `part`, or a part among its options, is user-defined."""
    nested = [value for value in part.options().values() if isinstance(value, Part)]
    return is_user_defined(type(part)) or any(map(_contains_user_code, nested))


def _digest_probe(extractor: Extractor, probe: Callable[[], Any]) -> str | None:
    """Return the digest of the probe's output, or None if that output could not reveal a changed extractor."""
    try:
        output = probe()
        rows = [digest(row if isinstance(row, dict) else to_numpy(row)) for row in output]
    except Exception as error:  # the extractor may require another frame size, and still work on the real data
        _log.debug("The outputs of %s are not cached: it raised %r on the probe input.", extractor.name, error)
        return None
    return digest(rows) if len(set(rows)) > 1 else None


class ReferenceCache:
    """Stores one extractor's outputs, keyed by its options, weights, library versions and behavior.

    No digest of source code covers every input of a user-defined extractor, such as a helper function or a
    configuration file. Its key therefore includes its output on a fixed probe input. If the probe raises or all rows
    of its output are equal, nothing is cached.

    Args:
        extractor: The extractor whose outputs are stored.
        probe: Runs the extractor on a fixed input and returns at least two rows of output. The constructor calls
            it once, and only if the extractor contains user-defined code.
        settings: Anything else that every output depends on, such as the device type.
    """

    def __init__(self, extractor: Extractor, probe: Callable[[], Any], settings: object = None) -> None:
        extractors = [extractor, *filter(None, [extractor.source])]
        probe_digest = _digest_probe(extractor, probe) if any(map(_contains_user_code, extractors)) else ""
        weights = [file.sha256 or file.fetch() for part in extractors for file in part.required_weights()]
        versions = [_DECODER_VERSION, cv2.__version__, *map(importlib.metadata.version, _LIBRARIES)]
        self._is_enabled = probe_digest is not None
        self._identity = digest([describe(extractors), probe_digest, weights, versions, settings])

    def read(self, key: object) -> Any:
        """Return the output stored for `key`, which identifies the input by its content, or None."""
        arrays = get_cache_entry(_NAMESPACE, [key, self._identity]).read() if self._is_enabled else None
        return _unpack_output(arrays) if arrays else None

    def write(self, key: object, output: Any) -> None:
        """Store an array, a tensor, a dict of arrays or a list of such dicts. Any other output is not cached."""
        if self._is_enabled and (arrays := _pack_output(output)):
            get_cache_entry(_NAMESPACE, [key, self._identity]).write(arrays)
