"""A size-limited cache that outlives one run."""

from collections.abc import Hashable
from typing import Any

import attrs


@attrs.define
class _Entry:
    value: Any
    byte_count: int
    last_run_index: int


class MemoryCache:
    """Values that the runs of one `Evaluator` share, such as heads and ground-truth features.

    Each run scans the same data, which would make a least-recently-used cache evict every entry just before its next
    use. This one evicts only entries that the current run has not used, and otherwise declines new ones.

    Args:
        max_bytes: The limit of the entries' total size. With 0, as in `evaluate`, nothing is stored.
    """

    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[Hashable, _Entry] = {}
        """In the order of their last use."""
        self._byte_count = self._run_index = 0

    def begin_run(self) -> None:
        """Make the entries of earlier runs evictable, until they are used again."""
        self._run_index += 1

    def get(self, key: Hashable) -> Any:
        """Return the value stored for `key`, or None. The caller must not modify it."""
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key], entry.last_run_index = entry, self._run_index
        return entry.value

    def put(self, key: Hashable, value: Any, byte_count: int) -> None:
        """Store `value` if there is room.

        Args:
            key: Must identify everything that the value depends on, by content.
            value: Must not be modified afterwards. Keep tensors on the CPU, where the limit applies.
            byte_count: The memory that the value retains.
        """
        if byte_count > self.max_bytes or key in self._entries:
            return
        while self._byte_count + byte_count > self.max_bytes:
            oldest_key = next(iter(self._entries))
            if self._entries[oldest_key].last_run_index == self._run_index:
                return
            self._byte_count -= self._entries.pop(oldest_key).byte_count
        self._entries[key] = _Entry(value, byte_count, self._run_index)
        self._byte_count += byte_count
