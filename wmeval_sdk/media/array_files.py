"""Reading arrays from npy, npz and torch files, without running their code."""

import contextlib
import functools
import math
import pickle
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
lazy import torch

from wmeval_sdk.arrays import Array, is_tensor, to_numpy
from wmeval_sdk.errors import UserError
from wmeval_sdk.media.limits import check_unpacked_size

TORCH_SUFFIXES = frozenset({".pt", ".pth"})
ARRAY_SUFFIXES = frozenset({".npy", ".npz"}) | TORCH_SUFFIXES
_MAX_IN_MEMORY_BYTES = 16 << 20


@contextlib.contextmanager
def _translate_read_errors(source: object) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{source} is damaged, or contains objects other than tensors, which are not loaded. "
            "Save it again with torch.save(tensor, path)."
        ) from error
    except (OSError, ValueError, EOFError, RuntimeError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{source} is truncated or not a readable array ({cause}). Save it again.") from error


def _read_member_header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """Return the shape, the Fortran order, the dtype and the data offset of an npz member, without unpacking it."""
    with archive.open(member) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        return shape, is_fortran, dtype, file.tell()


class _UnpackedMember:
    """An npz member, in memory if it is small and otherwise in a temporary file."""

    def __init__(self, path: Path, member: str) -> None:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            self._shape, self._is_fortran, self._dtype, self._offset = _read_member_header(archive, member)
            byte_count = math.prod(self._shape) * self._dtype.itemsize
            check_unpacked_size(byte_count, f"{member} in {path}")
            if self._dtype.hasobject or self._offset + byte_count != archive.getinfo(member).file_size:
                raise ValueError(f"its content is not {self._dtype} {self._shape} pixels")
            self._array = np.lib.format.read_array(file) if byte_count <= _MAX_IN_MEMORY_BYTES else None
            if self._array is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.raw.close)
                try:
                    shutil.copyfileobj(file, self._file)
                    self._file.flush()
                except OSError as error:
                    raise UserError(
                        f"Cannot unpack {path}: {error.strerror}. Set TMPDIR to a directory with free space."
                    ) from error

    def read(self) -> Array:
        if self._array is not None:
            return self._array
        return np.memmap(self._file, self._dtype, "r", self._offset, self._shape, "F" if self._is_fortran else "C")


@functools.lru_cache(maxsize=2)  # one real and one generated array, whose videos are read sequentially
def _unpack_member(path: Path, member: str, file_state: tuple[int, int]) -> _UnpackedMember:
    return _UnpackedMember(path, member)


@functools.lru_cache(maxsize=2)
def _load_tensors(path: Path, file_state: tuple[int, int]) -> dict[str, Array]:
    """Return the tensors of a torch file by key or list index. A bare tensor has the empty name."""
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if isinstance(content, list | tuple) and content and all(map(is_tensor, content)):
        is_frame_list = len({item.shape for item in content}) == 1 and is_frame_shape(content[0].shape)
        content = torch.stack(list(content)) if is_frame_list else dict(enumerate(content))
    items = content.items() if isinstance(content, Mapping) else [("", content)]
    return {str(name): to_numpy(item) for name, item in items if is_tensor(item)}


def is_frame_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of one RGB image, with its channels first or last."""
    return len(shape) == 3 and 3 in (shape[0], shape[-1])


def get_file_state(path: Path) -> tuple[int, int]:
    """Return a cache key that changes with the content of `path`."""
    status = path.stat()
    return status.st_ctime_ns, status.st_size


@attrs.frozen
class ArrayFile:
    """An npy file, or a member of an npz or a torch file. It is opened at each use, since there may be thousands."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    def read(self) -> Array:
        """Return the array, memory-mapped unless it is small."""
        with _translate_read_errors(self):
            if self.member is None:
                return np.lib.format.open_memmap(self.path, "r")
            if self.path.suffix.lower() in TORCH_SUFFIXES:
                return _load_tensors(self.path, get_file_state(self.path))[self.member]
            return _unpack_member(self.path, self.member, get_file_state(self.path)).read()


def read_shapes(path: Path) -> dict[ArrayFile, tuple[int, ...]]:
    """Return the shape of each array in a file. No npz member is unpacked."""
    with _translate_read_errors(path):
        if path.suffix.lower() == ".npy":
            return {ArrayFile(path): ArrayFile(path).read().shape}
        if path.suffix.lower() in TORCH_SUFFIXES:
            arrays = _load_tensors(path, get_file_state(path))
            return {ArrayFile(path, name): array.shape for name, array in arrays.items()}
        with zipfile.ZipFile(path) as archive:
            return {ArrayFile(path, name): _read_member_header(archive, name)[0] for name in archive.namelist()}
