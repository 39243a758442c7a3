"""The context in which a task prepares itself."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.dataset import Dataset
from wmeval_sdk.contracts.memory_cache import MemoryCache
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.distributed.ranks import Ranks
from wmeval_sdk.progress import show_progress


def derive_seed(seed: int, name: str) -> int:
    """Return a 63-bit seed that depends only on a run's `seed` and on `name`."""
    return int.from_bytes(hashlib.blake2b(ascii((seed, name)).encode(), digest_size=8).digest()) >> 1


@attrs.frozen(eq=False, kw_only=True)
class Job[ModelT: ModelAdapter = Any, SampleT: Sample[Any, Any] = Sample[Any, Any]]:
    """One run, as `Task.prepare` receives it. The model is loaded, as is any adapter among the task's options.

    The type parameters are the adapters that the task accepts and the samples that it lists, as in
    `Job[PixelAdapter, Sample[int, Clip]]`.
    """

    dataset: Dataset
    model: ModelT
    metrics: Sequence[Metric]
    samples: Sequence[SampleT]
    """All samples of the run, including those of other ranks."""
    runtime: Runtime
    ranks: Ranks = attrs.field(factory=Ranks)
    cache: MemoryCache = attrs.field(factory=MemoryCache)
    """For values that the next run of the same `Evaluator` can reuse."""
    seed: int = 0
    directory: Path | None = None
    """The run directory, if there is one. Only read from it; write with `add_artifact`."""
    quiet: bool = True
    """Whether `progress` displays nothing."""
    _setup: dict[str, Any] = attrs.field(init=False, factory=dict)
    _artifacts: dict[str, bytes] = attrs.field(init=False, factory=dict)

    @property
    def setup(self) -> Mapping[str, Any]:
        """A read-only view of what `record_setup` has recorded."""
        return MappingProxyType(self._setup)

    @property
    def artifacts(self) -> Mapping[str, bytes]:
        """A read-only view of what `add_artifact` has added."""
        return MappingProxyType(self._artifacts)

    def record_setup(self, key: str, value: Any) -> None:
        """Record how the model is evaluated, such as its encoder or head.

        A run resumes only with the same setup, and comparisons list it in a footnote.

        Args:
            key: Can be recorded once. Runs must agree on a key in `Task.protocol_setup` to be compared.
            value: A string, or anything else that `storage.describe` converts to JSON.
        """
        if key in self._setup:
            raise ValueError(f"The setup key '{key}' is already recorded, as {self._setup[key]!r}.")
        self._setup[key] = value

    def add_artifact(self, name: str, content: bytes) -> None:
        """Add a file that a resumed run needs, such as a trained head. It is written to the run directory.

        Args:
            name: The file's name. Can be added once.
            content: The file's bytes.
        """
        if name in self._artifacts:
            raise ValueError(f"The artifact '{name}' is already added.")
        self._artifacts[name] = content

    def seed_of(self, name: str) -> int:
        """Return the seed for `name`, which is usually a sample id. It depends only on that and on `seed`."""
        return derive_seed(self.seed, name)

    def progress(self, description: str, total: float) -> contextlib.AbstractContextManager[Callable[[float], None]]:
        """Return a context manager that shows progress toward `total`, and yields the function that advances it."""
        return contextlib.nullcontext(lambda amount: None) if self.quiet else show_progress(description, total)
