"""Tasks: evaluation protocols that cut episodes into samples, call the model, and yield batches."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.batch import Batch
from wmeval_sdk.contracts.dataset import Dataset, Episode
from wmeval_sdk.contracts.part import Part, overridable
from wmeval_sdk.errors import UserError, format_setting
from wmeval_sdk.storage.weights import Weights

if TYPE_CHECKING:
    from wmeval_sdk.contracts.job import Job
    from wmeval_sdk.recipes.recipe import Recipe


@attrs.frozen(eq=False)
class Sample[LocatorT = Any, EpisodeT: Episode = Any]:
    """The item that gets one row from each metric."""

    id: str
    """Unique in a run, and the same on every machine. The sample's seed derives from it."""
    episode: EpisodeT
    locator: LocatorT = attrs.field(default=None)
    """What the task needs to find the sample in its episode, such as a frame index."""
    cost: float = 1.0
    """The work relative to other samples, for balancing the ranks."""


@attrs.frozen
class Skip:
    """A sample that cannot be scored."""

    id: str
    reason: str
    """The result counts skips by reason, so it must not contain the id."""


@attrs.frozen
class Note:
    """A warning with a count, such as of invalid label pixels. Counts with the same text are summed."""

    text: str
    count: int = 1


@attrs.frozen(eq=False)
class Example:
    """A run of a few synthetic samples that needs no download. `wmeval check` tests plugins on it."""

    dataset: Dataset
    task: Task
    model: ModelAdapter
    metrics: Sequence[Any] = ()
    """Metrics that read the model's output, for a task that computes only the fields that its metrics need."""
    checks_adapters: bool = True
    """False if the example does not suit every adapter that the task accepts, so only metrics are checked on it."""


type Runner = Callable[[Sequence[Sample]], Iterable[Batch | Skip | Note]]
"""Evaluates a work unit, or after a failure any contiguous part of one. It must keep no state between calls."""


class Task(Part):
    """One evaluation protocol. It gives the model only the past, unless the adapter is privileged."""

    kind = "task"
    accepts: ClassVar[tuple[type[ModelAdapter], ...]] = (ModelAdapter,)
    """The adapter classes that it can call. A model with several capabilities uses the last one listed."""
    protocol_setup: ClassVar[tuple[str, ...]] = ()
    """The keys of `Job.record_setup` that runs must agree on to be compared."""
    allows_half: ClassVar[bool] = False
    """Whether its scores are known to tolerate half precision, so that the precision `auto` may use it."""
    reads_ahead: ClassVar[bool] = False
    """Whether the runner is called one work unit early, to prefetch. It must compute only when it is iterated."""

    @overridable
    def fields(self) -> Collection[str]:
        """The fields that its batches can have. A metric receives only the batches that have all of its needs."""
        return ()

    def samples(self, dataset: Dataset, model: ModelAdapter) -> Iterable[Sample | Skip | Note]:
        """List the samples, with those of one episode adjacent. By default, each episode is one sample.

        Args:
            dataset: The recipe's dataset.
            model: The adapter, not loaded yet.
        """
        return (Sample(episode.id, episode) for episode in dataset.episodes())

    def validate_input(self, recipe: Recipe, model: ModelAdapter, samples: Sequence[Sample]) -> None:
        """Check the input of a run, on rank 0 and before any weights are fetched.

        Args:
            recipe: The recipe that has this task.
            model: The adapter, not loaded yet.
            samples: The samples of the run, after its `limit`.

        Raises:
            UserError: With every problem that was found; see `ErrorCollector`.
        """

    def get_work_unit_size(self, model: ModelAdapter) -> tuple[int, int]:
        """Return two sample counts: episodes are packed into work units up to the first, and split above the second."""
        return 256, 4096

    def prepare(self, job: Job) -> Runner:
        """Prepare on every rank, for example by training a head, and return the function that evaluates samples."""
        raise NotImplementedError

    def get_comparison_keys(self, job: Job) -> dict[str, str]:
        """Return what runs must agree on to be compared, instead of their data, if a model brings its own samples.

        Only the keys that both runs have are compared.
        """
        return {}

    def plan(self, model: ModelAdapter) -> dict[str, Any]:
        """Describe as JSON how it would call `model`, without reading weights or data. `wmeval plan` prints this."""
        return {}

    def list_privileged_inputs(self, model: ModelAdapter) -> Sequence[str]:
        """Name the inputs of `model` that derive from the future, such as a route. Every table shows them."""
        return ()

    def weights_for(self, model: ModelAdapter) -> Iterable[Weights]:
        """List the task's weights files that a run with `model` reads."""
        return self.required_weights()

    def read_predictions(self, predictions: Any) -> ModelAdapter:
        """Return the `SavedPredictions` for the `predictions` argument of `evaluate`: a path or in-memory data."""
        raise UserError(f"The task {self.name} cannot score saved predictions. Pass {format_setting('model')}.")

    def export(self, samples: Sequence[Sample], model: ModelAdapter, out: Path) -> None:
        """Write the input that `model` would receive for `samples` to the directory `out`, for `wmeval export`."""
        raise UserError(f"The task {self.name} has nothing to export.")

    @classmethod
    def examples(cls, directory: Path, /) -> Iterable[Example]:
        """List small runs that together yield every field. Their files go in the empty `directory`."""
        return ()
