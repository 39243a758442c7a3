"""Arrays that are too large for memory, in temporary files."""

import contextlib
import hashlib
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError

_CHUNK_BYTES = 1 << 20


def _split_rows(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[slice]:
    """Split the first axis into chunks of about `_CHUNK_BYTES`. An empty array has one empty chunk."""
    row_count = max(_CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize or 1), 1)
    return (slice(start, min(start + row_count, shape[0])) for start in range(0, shape[0] or 1, row_count))


@contextlib.contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a directory with free space."
        ) from error


class Spool:
    """An append-only array in an anonymous temporary file, which is deleted however the process ends.

    Indexing follows NumPy and returns a copy. A spool has the digest of the equal array.

    Args:
        chunks: The initial rows; see `extend`.

    Attributes:
        dtype: The dtype of the rows.
        shape: (N, ...), where N is the number of rows.
    """

    def __init__(self, chunks: Iterable[Array] = ()) -> None:
        self.dtype: np.dtype[Any] = np.dtype(np.float64)
        self.shape: tuple[int, ...] = (0,)
        with _translate_write_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self.extend(chunks)

    def extend(self, chunks: Iterable[Array]) -> None:
        """Append arrays along the first axis.

        Args:
            chunks: Arrays of shape (n, ...), with the dtype and row shape of the existing rows.

        Raises:
            ValueError: If a chunk has another dtype or row shape.
            UserError: If the temporary file cannot be written.
        """
        for chunk in chunks:
            if len(self) and (chunk.dtype, chunk.shape[1:]) != (self.dtype, self.shape[1:]):
                raise ValueError(
                    f"rows of {chunk.dtype} {chunk.shape[1:]} follow rows of {self.dtype} {self.shape[1:]}"
                )
            with _translate_write_errors():
                self._file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
                self._file.flush()
            self.dtype, self.shape = chunk.dtype, (len(self) + len(chunk), *chunk.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | Sequence[int] | Array) -> Array:
        if not math.prod(self.shape):  # an empty file cannot be mapped
            return np.empty(self.shape, self.dtype)[rows]
        # Mapped at each access, because the pages that a mapping has touched stay in the process's resident memory.
        return np.array(np.memmap(self._file, self.dtype, "r", shape=self.shape)[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def iter_chunks(self) -> Iterator[Array]:
        """Iterate over copies of all rows, in chunks of about 1 MiB."""
        return (self[rows] for rows in _split_rows(self.shape, self.dtype))

    def compute_sha256(self) -> bytes:
        """Return the SHA-256 of the array's bytes in C order."""
        checksum = hashlib.sha256()
        for chunk in self.iter_chunks():
            checksum.update(chunk.reshape(-1).view(np.uint8).data)
        return checksum.digest()


def read_npy(file: IO[bytes], *, spool_from_axes: int) -> Array | Spool:
    """Read an npy stream, such as a member of an npz archive, into memory or into a `Spool`.

    Args:
        file: A seekable binary stream, at its start.
        spool_from_axes: The minimum number of axes of an array that is spooled.

    Returns:
        A `Spool` for a non-empty, C-ordered array with that many axes, and otherwise an array.

    Raises:
        ValueError: If the stream is truncated or contains pickled objects.
    """
    if np.lib.format.read_magic(file) == (1, 0):  # later versions are only for very large or non-Latin record dtypes
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if len(shape) >= spool_from_axes and math.prod(shape) > 0 and not (is_fortran or dtype.hasobject):
            shapes = ((rows.stop - rows.start, *shape[1:]) for rows in _split_rows(shape, dtype))
            return Spool(
                np.frombuffer(file.read(math.prod(chunk_shape) * dtype.itemsize), dtype).reshape(chunk_shape)
                for chunk_shape in shapes
            )
    file.seek(0)
    return np.lib.format.read_array(file)
