"""The base class of adapters that replay a model's saved predictions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wmeval_sdk.contracts.adapter import ModelAdapter

if TYPE_CHECKING:
    from wmeval_sdk.contracts.task import Sample, Task


class SavedPredictions(ModelAdapter):
    """Predictions that a model saved, as returned by `Task.read_predictions`.

    The engine calls `validate` and then `compute_digest` on rank 0, before any network loads.
    """

    def validate(self, task: Task, samples: Sequence[Sample]) -> None:
        """Check that the predictions of `samples` can be scored.

        Args:
            task: The task that scores them.
            samples: The samples of the run, after its `limit`.

        Raises:
            UserError: With every problem that was found; see `ErrorCollector`.
        """

    def compute_digest(self, task: Task, samples: Sequence[Sample]) -> str:
        """Return a short digest of the predictions of `samples`, which a resumed run must match."""
        raise NotImplementedError
