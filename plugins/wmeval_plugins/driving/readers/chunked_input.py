"""Incremental access to the members of a JSON or npz file."""

import contextlib
import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import files
from wmeval_sdk.arrays import Array, to_numpy

type Member = tuple[str | None, Any]
"""A key, or None in a list, and its value."""

_MIN_STREAMED_KEY_COUNT = 256
"""An object with this many keys is keyed by sample id."""


@attrs.frozen(eq=False)
class MemberStream:
    """The members of a long list or object, which can be iterated once. `iterator` includes `first`."""

    first: Member
    iterator: Iterator[Member]


def collect_members(members: Iterator[Member], source: object) -> MemberStream | list[Any] | dict[str, Any]:
    """Return a list of fewer than two `members`, a dict of few keys, or else a stream."""
    head = list(itertools.islice(members, 2))
    is_list = bool(head) and head[0][0] is None
    min_streamed_count = 2 if is_list else _MIN_STREAMED_KEY_COUNT
    head += itertools.islice(members, min_streamed_count - 2)
    if len(head) == min_streamed_count:
        return MemberStream(head[0], itertools.chain(head, members))
    return [value for _, value in head] if is_list else files.build_unique_dict(head, source)


def to_float_array(values: Any) -> Array:
    """Convert an array, a tensor or nested lists to float64, with NaN for masked values. It may share their memory.

    Raises:
        ValueError: If the values are complex.
    """
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.nan, to_float_array(values.data))
    if np.iscomplexobj(array := to_numpy(values)):
        raise ValueError(f"expected real numbers, got {array.dtype}")
    return array.astype(np.float64, copy=False)


class NpzArrays(Mapping[str, Array]):
    """The arrays of an npz file, each decoded only when it is accessed. Pickled arrays are rejected."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._translate_errors():
            self._arrays = np.lib.npyio.NpzFile(path)  # type: ignore[arg-type]
            archive = cast(zipfile.ZipFile, self._arrays.zip)
            files.check_value_count(sum(_count_values(archive, member) for member in archive.infolist()), path)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise wm.UserError(f"{self._path} does not fit in memory ({error}). Split it.") from error
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise wm.UserError(
                f"{self._path} is not an npz file of plain arrays ({error}). "
                "Save numbers and text with np.savez, not objects."
            ) from error

    @override
    def __getitem__(self, key: str) -> Array:
        with self._translate_errors():
            return self._arrays[key]

    @override
    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    @override
    def __len__(self) -> int:
        return len(self._arrays)


def _count_values(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Return the number of 8-byte values that a member's header declares, which is what NumPy allocates."""
    if not member.filename.endswith(".npy"):
        return member.file_size // 8
    with archive.open(member) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return math.prod(shape) * max(math.ceil(dtype.itemsize / 8), 1)
