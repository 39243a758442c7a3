"""Loading checkpoint files without running their code, and assigning their tensors to a network."""

import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

lazy import safetensors.torch
lazy import torch

from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.storage.downloads import is_html
lazy from wmeval_sdk.storage.inert_values import allow_inert_values
lazy from wmeval_sdk.storage.legacy_checkpoints import load_legacy_checkpoint

_ZIP_SIGNATURE = b"PK\x03\x04"


def load_tensors(path: Path, allow: Iterable[Any] = ()) -> Any:
    """Load a safetensors or `torch.save` file on the CPU, without running its code.

    A pickle may contain tensors, built-in values, NumPy arrays and scalars, paths (loaded as pure paths) and
    namespaces.

    Args:
        path: The file. The suffix `.safetensors` selects that format.
        allow: Further trusted classes or functions, in the form that `torch.serialization.safe_globals` takes.

    Returns:
        The object that was saved.

    Raises:
        UserError: The file is unreadable, is not a checkpoint, or contains any other object.
    """
    try:
        with path.open("rb") as file:
            header = file.read(64)
        _validate_file_type(path, header)
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with allow_inert_values(allow):
            if header.startswith(_ZIP_SIGNATURE):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return load_legacy_checkpoint(path)
    except pickle.UnpicklingError as error:
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". Please")[0]
        raise UserError(
            f"{path} is damaged, or contains objects whose code would run on loading ({cause}). "
            "Save only its tensors, as safetensors."
        ) from error
    except (
        OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, AttributeError,
        struct.error, zipfile.BadZipFile, safetensors.SafetensorError,
    ) as error:  # fmt: skip
        raise UserError(f"{path} is not a readable checkpoint ({error}). Download it again.") from error


def _validate_file_type(path: Path, header: bytes) -> None:
    """Reject the files that are commonly mistaken for a checkpoint, naming what they are."""
    if is_html(path):
        raise UserError(f"{path} is an HTML page, not a checkpoint. Download the file itself, not its web page.")
    if header.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull` in its repository.")
    if header.startswith(_ZIP_SIGNATURE):
        with zipfile.ZipFile(path) as archive:
            if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
                raise UserError(
                    f"{path} is a TorchScript archive, which contains code and which this version of torch cannot "
                    "load. Use a file that contains the network's state dict."
                )


def strip_wrapper_prefixes[T](state: Mapping[str, T]) -> dict[str, T]:
    """Remove from a state dict's keys what `torch.compile` and data-parallel wrappers add.

    Args:
        state: A state dict. `_orig_mod.` is removed at any depth, and `module.` if every key starts with it.

    Returns:
        The same values under the keys of the unwrapped network. If two keys would collide, none is changed.
    """
    keys = [".".join(part for part in str(key).split(".") if part != "_orig_mod") for key in state]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return dict(zip(keys, state.values(), strict=True)) if len(set(keys)) == len(keys) else dict(state)


def load_strictly(network: torch.nn.Module, state: Mapping[str, Any], path: Path) -> None:
    """Assign exactly the tensors of `state` to a network, converted to the network's dtypes.

    Args:
        network: The network, which may be on the meta device.
        state: Its state dict, with or without the prefixes that `strip_wrapper_prefixes` removes.
        path: The file that `state` came from, for the error message.

    Raises:
        UserError: A key is missing, is unexpected or has another shape.
    """
    network_state = network.state_dict()
    expected, actual = strip_wrapper_prefixes(network_state), strip_wrapper_prefixes(state)
    mismatches = {
        "missing": [key for key in expected if key not in actual],
        "unexpected": [key for key in actual if key not in expected],
        "of another shape": [key for key in expected if key in actual and actual[key].shape != expected[key].shape],
    }
    if descriptions := [f"{kind}: {first_few(keys)}" for kind, keys in mismatches.items() if keys]:
        raise UserError(f"{path} is not a checkpoint of this network. Keys {'; '.join(descriptions)}.")
    tensors = (actual[key].to(tensor.dtype) for key, tensor in expected.items())
    network.load_state_dict(dict(zip(network_state, tensors, strict=True)), assign=True)
