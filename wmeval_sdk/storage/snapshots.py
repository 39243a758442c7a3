"""Detecting that files have changed since they were digested."""

import contextlib
import contextvars
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.storage.lazy import Files

_active_snapshot: contextvars.ContextVar[FileSnapshot | None] = contextvars.ContextVar("snapshot", default=None)


def _read_states(paths: Iterable[Path]) -> Array:
    """Return (N, 3): the size, modification time and status change time of each file, or -1 if it is missing."""

    def read_state(path: Path) -> tuple[int, int, int]:
        try:
            status = path.stat()
        except OSError:
            return -1, -1, -1
        return (0, 0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    return np.fromiter(map(read_state, paths), np.dtype((np.int64, 3)))


class FileSnapshot:
    """The sizes and timestamps of the files that digests read inside `record`.

    Attributes:
        is_complete: False if a digest read a `Deferred` value with no `path`.
    """

    def __init__(self) -> None:
        self._chunks: list[tuple[Files, Array]] = []
        self.is_complete = True

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Add the files that are digested inside the block."""
        with _active_snapshot.set(self):
            yield

    def add(self, paths: Iterable[Path]) -> None:
        """Add files, and the visible files below any directory among them."""
        files = Files(path.absolute() for path in paths)
        if not files:
            return
        states = _read_states(files)
        self._chunks.append((files, states))
        for index in np.flatnonzero((states == 0).all(axis=1)).tolist():
            with contextlib.suppress(OSError), os.scandir(files[index]) as entries:
                self.add(Path(entry) for entry in entries if not entry.name.startswith((".", "__pycache__")))

    def find_changes(self) -> tuple[list[Path], list[Path]]:
        """Return the files changed since the last call: those written to, and those with only a new status time.

        The status time changes with permissions and links, but also with a copy that preserves the modification time.
        """
        modified_paths: list[Path] = []
        status_changed_paths: list[Path] = []
        for files, states in self._chunks:
            current_states = _read_states(files)
            for index in np.flatnonzero((current_states != states).any(axis=1)).tolist():
                is_modified = (current_states[index, :2] != states[index, :2]).any()
                (modified_paths if is_modified else status_changed_paths).append(files[index])
            states[:, 2] = current_states[:, 2]
        return modified_paths, status_changed_paths


def record_files(names: Iterable[str], *, is_complete: bool = True) -> None:
    """Add files to the snapshot that is recording, if there is one."""
    if snapshot := _active_snapshot.get():
        snapshot.add(map(Path, names))
        snapshot.is_complete &= is_complete
