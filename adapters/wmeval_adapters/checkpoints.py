"""Infers a network's architecture from the keys and shapes of its checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import wmeval_sdk as wm
from wmeval_sdk.storage import load_strictly, strip_wrapper_prefixes


def get_required(content: Any, key: str, path: Path) -> Any:
    """Return `content[key]`, or raise a `UserError` that names the checkpoint's `path` and its keys."""
    entries = content if isinstance(content, Mapping) else {}
    if key not in entries:
        raise wm.UserError(
            f"{path} is not a checkpoint of this model: it has no '{key}' "
            f"(it has: {wm.first_few(entries) or 'no keys'}). Pass the file as the upstream training code saves it."
        )
    return entries[key]


def _unwrap_state(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    # Any other value has no keys, so the first lookup reports that the file is not a checkpoint of the model.
    return strip_wrapper_prefixes(tensors) if isinstance(tensors, Mapping) else {}


@attrs.frozen
class StateDict:
    """Named tensors without wrapper prefixes, and the path of their file."""

    tensors: Mapping[str, Tensor] = attrs.field(converter=_unwrap_state)
    path: Path

    def get_shape(self, key: str) -> torch.Size:
        """Return the shape of the required tensor `key`."""
        tensor: Tensor = get_required(self.tensors, key, self.path)
        return tensor.shape

    def select_prefix(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose keys start with `prefix`, with the prefix removed."""
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}

    def count_children(self, name: str) -> int:
        """Return the length of the module list or parameter list `name`."""
        return len({key.partition(".")[0] for key in self.select_prefix(f"{name}.")})

    def build_network[Network: nn.Module](self, factory: Callable[[], Network]) -> Network:
        """Call `factory`, load the tensors strictly, and return the frozen network in eval mode."""
        with torch.device("meta"):  # skips random initialization, which takes seconds
            network = factory()
        load_strictly(network, self.tensors, self.path)
        return network.eval().requires_grad_(False)
