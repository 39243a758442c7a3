"""Failing a run whose input changes after it was digested."""

import time
from collections.abc import Callable

from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.storage.snapshots import FileSnapshot

_MIN_INTERVAL_SECONDS = 10
_MAX_TIME_FRACTION = 0.01


class DataChangedError(UserError):
    """The data or the saved predictions changed during a run."""


class DataMonitor:
    """Digests a run's input, and later checks that it is unchanged.

    Args:
        compute_digests: Returns a digest of each input, by name.
        is_in_memory: Whether the caller passed arrays, which have no timestamps.

    Attributes:
        digests: The value of `compute_digests` at the start.
    """

    def __init__(self, compute_digests: Callable[[], dict[str, str]], *, is_in_memory: bool) -> None:
        self._compute_digests, self._snapshot = compute_digests, FileSnapshot()
        with self._snapshot.record():
            self.digests = compute_digests()
        self._has_untracked_input = is_in_memory or not self._snapshot.is_complete
        self._next_check_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    @property
    def is_check_due(self) -> bool:
        """Whether a check now would keep the time spent on checks under 1% of the run."""
        return time.monotonic() > self._next_check_time

    def check(self) -> None:
        """Raise `DataChangedError` if the input has changed."""
        start_time = time.monotonic()
        written, suspect = self._snapshot.find_changes()
        changed = first_few(written, 3)
        if not written and (suspect or self._has_untracked_input):
            names = [name for name, value in self._compute_digests().items() if value != self.digests[name]]
            changed = (first_few(suspect, 3) or f"the {' and the '.join(names)}") if names else ""
        if changed:
            raise DataChangedError(
                f"The input changed during the run: {changed}. The rows computed since the last check are discarded. "
                "Run again when nothing writes to the input."
            )
        now = time.monotonic()
        self._next_check_time = now + max((now - start_time) / _MAX_TIME_FRACTION, _MIN_INTERVAL_SECONDS)
