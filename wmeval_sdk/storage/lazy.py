"""Compact representations of a dataset's values. Each has the digest of the value that it represents."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, override

import attrs


@attrs.frozen(eq=False)
class Deferred[T]:
    """A value that is loaded at each use and never retained, for an episode field too large to store in memory.

    Attributes:
        load: Returns the value.
        path: The file that `load` reads. A run fails if it changes. Without it, the run digests its data twice.
    """

    load: Callable[[], T]
    path: Path | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(init=False)
class Files(Sequence[Path]):
    """An immutable sequence of paths that uses a few bytes for each, where a `Path` uses hundreds.

    Args:
        paths: The paths. Their common prefix is stored once.
    """

    _prefix: str
    _suffixes: str = attrs.field(repr=False)
    """The remainders of all paths, each padded with NUL to `_width` characters."""
    _width: int = attrs.field(repr=False)

    def __init__(self, paths: Iterable[Path]) -> None:
        names = list(map(str, paths))
        first, last = min(names, default=""), max(names, default="")
        prefix = first[: next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
        width = max(map(len, names), default=0) - len(prefix) or 1
        self.__attrs_init__(prefix, "".join(name[len(prefix) :].ljust(width, "\0") for name in names), width)

    @override
    def __len__(self) -> int:
        return len(self._suffixes) // self._width

    @override
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[item_index] for item_index in range(len(self))[index])
        offset = range(0, len(self._suffixes), self._width)[index]
        return Path(self._prefix + self._suffixes[offset : offset + self._width].rstrip("\0"))
