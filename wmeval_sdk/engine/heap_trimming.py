"""Returning freed heap memory to the operating system.

glibc often cannot reuse the block of a freed tensor for an aligned allocation of the same size. In a long run on a
CPU, those blocks add up to gigabytes.
"""

import ctypes
import mmap
import platform
from pathlib import Path

_GROWTH_THRESHOLD_BYTES = 1 << 24
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """Release all free heap pages."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Trims only when the resident size grows, since faulting a released page back in is slow."""

    def __init__(self) -> None:
        self._baseline_bytes: int | None = None
        """The resident size one batch after the last trim."""

    def trim_if_grown(self) -> None:
        """Trim the heap if the resident size exceeds the baseline. Call it after each batch."""
        if _HAS_GLIBC:
            resident_bytes = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
            self._baseline_bytes = self._baseline_bytes or resident_bytes
            if resident_bytes > self._baseline_bytes + _GROWTH_THRESHOLD_BYTES:
                trim_heap()
                self._baseline_bytes = None
