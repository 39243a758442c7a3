"""Selecting the frames that a model reads and predicts in order to reach a target frame."""

from collections.abc import Sequence

import attrs

from wmeval_sdk.contracts.forecasters import Constraints
from wmeval_sdk.errors import UserError, format_setting


@attrs.frozen
class Selection:
    """Frame indices relative to the start of a sample's window.

    Attributes:
        context: The frames that the model reads. An index is negative if the context starts before the window.
        future: The frames that the model predicts. The last is the target.
    """

    context: tuple[int, ...]
    future: tuple[int, ...]

    @property
    def steps(self) -> int:
        """The number of prediction steps up to and including the target."""
        return len(self.future)


def select_frames(context: Sequence[int], target: int, constraints: Constraints) -> Selection:
    """Adapt a protocol's context to a model's constraints. The last context frame and the target never change.

    Args:
        context: The protocol's evenly spaced, ascending frame indices.
        target: The index of the frame to predict.
        constraints: The model's constraints, of which `context`, `context_multiple`, `spacing` and `max_steps` apply.

    Returns:
        The indices of the frames that the model reads and predicts.

    Raises:
        UserError: If the context is too short for the model, or its steps cannot reach the target.
    """
    last_index = context[-1]
    spacing = constraints.spacing or (last_index - context[-2] if len(context) > 1 else target - last_index)
    frame_count = constraints.context or len(context)
    frame_count -= frame_count % constraints.context_multiple
    step_count, remainder = divmod(target - last_index, spacing)
    if not frame_count:
        raise UserError(
            f"The model needs at least {constraints.context_multiple} frames of context. "
            f"Set `context` in its constraints to a multiple of {constraints.context_multiple}."
        )
    if remainder:
        raise UserError(
            f"The target is {target - last_index} frames ahead, which is not a multiple of the model's spacing, "
            f"{spacing}. Change `spacing` in its constraints, or pass {format_setting('task.spacing', spacing)}."
        )
    if step_count > (constraints.max_steps or step_count):
        raise UserError(
            f"The target is {step_count} steps ahead, and the model's `max_steps` is {constraints.max_steps}. "
            f"Choose shorter horizons with {format_setting('task.horizons')}."
        )
    return Selection(
        tuple(range(last_index - (frame_count - 1) * spacing, last_index + 1, spacing)),
        tuple(range(last_index + spacing, target + 1, spacing)),
    )
