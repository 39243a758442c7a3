"""The conditions of a forecast: cutting them from an episode, and selecting those that a model declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
lazy import torch

from wmeval_sdk.arrays import Array, copy_arrays
from wmeval_sdk.contracts.forecasters import Forecaster
from wmeval_sdk.errors import ErrorCollector, first_few


def _concatenate_actions(actions: Array, start: int, step_count: int, stride: int) -> Array:
    return actions[start : start + step_count * stride].reshape(step_count, stride * actions.shape[1])


def cut_conditions(
    episode: Mapping[str, Any], context: Sequence[int], future: Sequence[int], names: Collection[str] | None = None
) -> dict[str, Any]:
    """Cut the conditions of one clip from those of its episode.

    Args:
        episode: Any of `actions` (T, A), `states` (T, S) and `prompt`, as in `Video.conditions`. The action in row t
            leads from frame t to frame t + 1.
        context: The indices of the C frames that the model reads.
        future: The indices of the H frames that it predicts. All frames of the clip are `stride` apart.
        names: The conditions to cut, such as those that a model declares. By default, all. No other is read.

    Returns:
        Those that the episode provides of: `actions` (H, stride x A), starting with that of the last context frame
        and with the skipped ones concatenated; `context_actions` (C - 1, stride x A), which lead from each context
        frame to the next; `context_states` (C, S); and `prompt`. Without a context, there is only `prompt`.
    """

    def is_available(name: str, source: str) -> bool:
        # A rollout moves `actions` into `context_actions`.
        is_requested = names is None or name in names or (name == "actions" and "context_actions" in names)
        return is_requested and episode.get(source) is not None

    conditions = {"prompt": episode["prompt"]} if is_available("prompt", "prompt") else {}
    if not len(context) or not len(future):
        return conditions
    stride = future[0] - context[-1]
    if is_available("actions", "actions"):
        conditions["actions"] = _concatenate_actions(episode["actions"], context[-1], len(future), stride)
    if is_available("context_actions", "actions"):
        conditions["context_actions"] = _concatenate_actions(episode["actions"], context[0], len(context) - 1, stride)
    if is_available("context_states", "states"):
        conditions["context_states"] = episode["states"][list(context)]
    return conditions


def advance_conditions(conditions: Mapping[str, Any], offset: int, step_count: int) -> dict[str, Any]:
    """Return the conditions of a call that predicts `step_count` frames, after `offset` frames were generated.

    Args:
        conditions: Those of the entire forecast of one sample; see `cut_conditions`.
        offset: The number of generated frames, which the context has advanced by.
        step_count: The number of frames that the call predicts.

    Returns:
        The same names. The state of a generated frame is NaN, since the recorded one would reveal the future.
    """
    advanced = dict(conditions)
    if isinstance(actions := conditions.get("actions"), np.ndarray):
        advanced["actions"] = actions[offset : offset + step_count]
        if isinstance(previous := conditions.get("context_actions"), np.ndarray):
            advanced["context_actions"] = np.concatenate([previous, actions[:offset]])[offset:]
    if isinstance(states := conditions.get("context_states"), np.ndarray):
        advanced["context_states"] = np.concatenate([states, np.full((offset, *states.shape[1:]), np.nan)])[offset:]
    return advanced


def select_conditions(
    model: Forecaster, ids: Sequence[str], conditions: Sequence[Mapping[str, Any]], device: torch.device | str = "cpu"
) -> dict[str, Any]:
    """Build `Past.conditions` from the conditions that a model declares.

    Args:
        model: The adapter, which need not be loaded.
        ids: The id of each sample, for error messages.
        conditions: For each sample, the conditions that the data provides.
        device: The device of array-valued conditions.

    Returns:
        By name, a float32 tensor (B, ...) for arrays, and otherwise a list. An optional condition is absent if no
        sample has it, and None for the samples without it.

    Raises:
        UserError: If a required condition is missing from a sample.
    """
    declared_names = model.constraints.conditions
    with ErrorCollector() as errors:
        for name in (name for name in declared_names if name not in model.optional_conditions):
            if missing := [id_ for id_, available in zip(ids, conditions, strict=True) if name not in available]:
                errors.add(
                    f"The model {model.name} declares the condition '{name}', which the data lacks for "
                    f"{first_few(missing)} (available: {first_few(conditions[ids.index(missing[0])]) or 'none'}). "
                    "Add it to the data, or list it in the adapter's `optional_conditions` if it has a default."
                )
    selected: dict[str, Any] = {}
    for name in declared_names:
        values: list[Any] = [available.get(name) for available in conditions]
        if all(isinstance(value, np.ndarray) for value in values):
            selected[name] = torch.from_numpy(np.stack(values).astype(np.float32)).to(device)
        elif any(value is not None for value in values):
            selected[name] = copy_arrays(values)
    return selected
