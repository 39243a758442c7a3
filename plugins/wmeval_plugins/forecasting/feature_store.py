"""A size-limited directory of features, which all processes on a machine may read and write concurrently."""

import contextlib
import functools
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array
from wmeval_sdk.media import prefetch
from wmeval_sdk.storage import CacheEntry, get_cache_root

LIMIT_VARIABLE = "WMEVAL_FEATURE_CACHE_GB"
_DEFAULT_LIMIT_GB = 4
_MAX_DISK_FRACTION = 1 / 4
"""Of the space that would be free without the store."""
_MIN_ENTRY_BYTES = 1 << 16
"""A smaller entry counts as this size, which limits the number of files."""
_SCANS_PER_LIMIT = 32
"""Other processes write too, so the directory is measured again after each such fraction of the limit."""


def read_size_limit() -> int:
    """Return the store's limit in bytes, from the environment."""
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    raise wm.UserError(f"{LIMIT_VARIABLE} must be a number of GiB, or 0 to disable the cache; got {text!r}.")


class FeatureStore:
    """Arrays by key, for one run. A file system error is a cache miss.

    Each run scans the same data, so entries that were used since this run began are never evicted: the store declines
    new ones instead. The others are evicted in the order of their last use.

    Args:
        max_bytes: The limit of the directory's size.
    """

    def __init__(self, max_bytes: int) -> None:
        self._directory, self._max_bytes = get_cache_root() / "features", max_bytes
        self._start_time = time.time() - 0.05  # file timestamps come from a coarser clock
        self._reserved_bytes, self._is_full = 0, False
        self._pending_writes: Iterator[None] = iter(())

    def _get_entry(self, key: str) -> CacheEntry:
        return CacheEntry(self._directory / f"{key}.safetensors")

    def read(self, key: str) -> Array | None:
        """Return the array of `key` after verifying its checksum, or None."""
        entry = self._get_entry(key)
        with contextlib.suppress(OSError):
            os.utime(entry.path)
        return (entry.read() or {}).get("values")

    def _list_files(self) -> list[tuple[float, int, str]]:
        """Return the time of last use, the size and the path of each file."""
        files = []
        for file in list(os.scandir(self._directory)):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                files.append((file.stat().st_mtime, max(file.stat().st_size, _MIN_ENTRY_BYTES), file.path))
        return files

    def _reserve_space(self, byte_count: int) -> int:
        """Evict entries until `byte_count` bytes fit, and return how many may be written before the next scan."""
        self._directory.mkdir(parents=True, exist_ok=True)
        files = sorted(self._list_files(), reverse=True)
        used_bytes = sum(size for _, size, _ in files)
        limit = min(self._max_bytes, int(_MAX_DISK_FRACTION * (used_bytes + shutil.disk_usage(self._directory).free)))
        requested_bytes = max(byte_count, limit // _SCANS_PER_LIMIT)
        while files and used_bytes + requested_bytes > limit and files[-1][0] < self._start_time:
            _, size, path = files.pop()
            with contextlib.suppress(FileNotFoundError):
                Path(path).unlink()
            used_bytes -= size
        return min(requested_bytes, limit - used_bytes)

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Start writing `arrays` on worker threads, if they fit. They must not be modified afterwards."""
        self.flush()
        byte_count = sum(max(array.nbytes + 1024, _MIN_ENTRY_BYTES) for array in arrays.values())  # with the header
        if byte_count > self._reserved_bytes and not self._is_full:
            with contextlib.suppress(OSError):
                self._reserved_bytes = self._reserve_space(byte_count)
        self._is_full = self._is_full or byte_count > self._reserved_bytes
        if not self._is_full:
            self._reserved_bytes -= byte_count
            writers = [functools.partial(self._get_entry(key).write, {"values": arrays[key]}) for key in arrays]
            self._pending_writes = prefetch(writers, len(writers))

    def flush(self) -> None:
        """Wait until the pending writes have finished."""
        list(self._pending_writes)
