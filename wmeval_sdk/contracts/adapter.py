"""The base class of model adapters. Each subclass defines one capability."""

from typing import TYPE_CHECKING, ClassVar

from wmeval_sdk.contracts.part import Part

if TYPE_CHECKING:
    from wmeval_sdk.contracts.runtime import Runtime


class ModelAdapter(Part):
    """Wraps one model.

    During a run, the torch modules in its attributes are in eval mode on the run's device. Their weights are part of
    the run's identity, and their mode and device are restored afterwards.
    """

    kind = "adapter"
    privileged: ClassVar[bool] = False
    """Whether it receives the ground-truth future, as log replay and controls do. Its results are marked."""

    def adapt_to(self, capabilities: tuple[type[ModelAdapter], ...]) -> ModelAdapter:
        """Return the adapter to run on a task that accepts `capabilities`. Override it for a model with several."""
        return self

    def load(self, runtime: Runtime) -> None:
        """Load the weights. Called once per run, after the input is validated, and never by `wmeval plan`.

        Args:
            runtime: Gives the device and the precision.
        """

    def close(self) -> None:
        """Release what `load` acquired, such as a worker process. Called even if the run fails."""
