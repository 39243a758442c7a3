"""A disk cache of named arrays, keyed by content."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
lazy import filelock
lazy import safetensors.numpy

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.digests import digest
from wmeval_sdk.storage.files import get_cache_root, write_atomic

_log = logging.getLogger("wmeval")


@functools.cache  # one warning for a directory, not one for each of its entries
def _warn_inaccessible(operation: str, directory: Path) -> None:
    _log.warning(
        "Cannot %s the cache directory %s, so its entries are recomputed. Scores are not affected. "
        "Set WMEVAL_CACHE to a writable directory with free space.",
        operation, directory,
    )  # fmt: skip


class CacheEntry:
    """Named arrays in one checksummed safetensors file. A file system error is a cache miss, and is never raised.

    Args:
        path: The file, which need not exist.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Array] | None:
        """Return the arrays by name, or None if the entry is absent, unreadable or damaged."""
        try:
            with safetensors.safe_open(self.path, "np") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if (file.metadata() or {}).get("checksum") == digest(arrays):
                    return arrays
        except OSError:
            if self.path.exists():
                _warn_inaccessible("read", self.path.parent)
            return None
        except safetensors.SafetensorError:
            pass
        _log.warning("The cache entry %s is damaged and will be rebuilt.", self.path)
        return None

    @staticmethod
    def pack(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
        """Serialize `arrays` and `metadata` to the bytes that `write` stores."""
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        return safetensors.numpy.save(contiguous, {**(metadata or {}), "checksum": digest(contiguous)})

    def write(self, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> None:
        """Replace the entry atomically, or log a warning if the cache is not writable.

        Args:
            arrays: Numeric or boolean arrays by name.
            metadata: Text for the safetensors header.
        """
        content = self.pack(arrays, metadata)
        try:
            write_atomic(self.path, content)
        except UserError:
            _warn_inaccessible("write to", self.path.parent)

    def delete(self) -> None:
        """Delete the entry, if it exists and the cache is writable."""
        with contextlib.suppress(OSError):
            self.path.unlink()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes inside the block, so that only one computes the entry.

        The block runs without the lock if the cache is not writable.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_name(f".{self.path.stem}.lock")))
            yield


def get_cache_entry(namespace: str, key: object) -> CacheEntry:
    """Return the cache entry for a key, whether or not it has been written.

    Args:
        namespace: The cache subdirectory, which `wmeval cache` lists.
        key: Everything that the arrays depend on. It is hashed with `digest`, so a `Path` counts by its content.
    """
    return CacheEntry(get_cache_root() / namespace / f"{digest(key)[:32]}.safetensors")


def cached_arrays(namespace: str, key: object, compute: Callable[[], Mapping[str, Array]]) -> Mapping[str, Array]:
    """Return the arrays cached for a key, computing and storing them on a cache miss.

    Args:
        namespace: The cache subdirectory, which `wmeval cache` lists.
        key: Everything that the arrays depend on. It is hashed with `digest`, so a `Path` counts by its content.
        compute: Returns numeric or boolean arrays by name.
    """
    entry = get_cache_entry(namespace, key)
    if (stored := entry.read()) is not None:
        return stored
    arrays = compute()
    entry.write(arrays)
    return arrays
