"""The result pickles of VAD, UniAD and GPT-Driver, read without running their code."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.navsim import unpickler
from wmeval_plugins.driving.readers import files
from wmeval_sdk.arrays import Array

_NUSCENES_CONVENTION = {"interval": 0.5, "frame": "y-forward"}
_LAYOUT = "the results of VAD, UniAD or GPT-Driver"
_STORAGE_DTYPES = {
    "DoubleStorage": "f8", "FloatStorage": "f4", "HalfStorage": "f2", "BFloat16Storage": "u2",
    "LongStorage": "i8", "IntStorage": "i4", "ByteStorage": "u1", "BoolStorage": "b1",
}  # fmt: skip


def _decode_storage(content: bytes) -> Array:
    """Decode a storage in the legacy format of `torch.save`, which `torch.load` reads only by running its code."""
    # Five pickles: a magic number, a version, system information, the storage's description and its key.
    stream = io.BytesIO(content)
    _, _, system, description, _ = (unpickler.load_pickle(stream, allow_unknown=True) for _ in range(5))
    _, storage_type, _, _, value_count = description[:5]
    dtype = ("<" if system["little_endian"] else ">") + _STORAGE_DTYPES[storage_type.__name__]
    values = np.frombuffer(content, dtype, value_count, stream.tell() + 8)  # after the count as an int64
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype.endswith("u2") else values


def _decode_tensor(stored: unpickler.StoredObject) -> Array:
    storage, offset, shape, strides = stored.args[:4]
    files.check_value_count(np.prod(shape, dtype=float), "A pickled tensor")
    values = _decode_storage(storage.args[0])
    byte_strides = [stride * values.itemsize for stride in strides]
    return np.ndarray(shape, values.dtype, values.data, offset * values.itemsize, byte_strides).copy()


def _decode(value: Any) -> Any:
    """Replace the stubs of arrays, tensors and NumPy scalars in nested containers by their values."""
    if isinstance(value, Mapping):
        return {unpickler.decode_string(key): _decode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_decode, value))
    match type(value).__name__:
        case "_rebuild_tensor_v2":
            return _decode_tensor(value)
        case "_reconstruct" | "_frombuffer":
            return unpickler.decode_array(value)
        case "scalar":
            return (
                unpickler.decode_string(value)
                if value.args[0].args[0].startswith("U")
                else unpickler.decode_scalar(value)
            )
    return value


def _select_vad_plan(token: str, result: Any) -> Array:
    """Return the positions (T, 2) of the command's mode, from offsets (3, T, 2) and a one-hot command."""
    offsets, command = (np.squeeze(values) for values in result)
    if offsets.ndim != 3 or command.shape != offsets.shape[:1] or np.count_nonzero(command) != 1:
        raise ValueError(f"{token} has offsets {offsets.shape} and the command {command}, not one-hot over their modes")
    return np.asarray(offsets[command.argmax()].cumsum(0, np.float64))


def _select_plans(content: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(content, Mapping) and "plan_results" in content:
        results = _decode(content["plan_results"])
        return {token: _select_vad_plan(token, result) for token, result in results.items()}, _NUSCENES_CONVENTION
    entries = content.get("bbox_results") if isinstance(content, Mapping) else content
    if isinstance(entries, list) and entries and (entries is not content or "planning_traj" in entries[0]):
        tokens = [unpickler.decode_string(entry["token"]) for entry in entries]
        plans = [_decode(entry["planning_traj"]) for entry in entries]
        return {"ids": tokens, "trajectories": [np.asarray(plan)[..., :2] for plan in plans]}, _NUSCENES_CONVENTION
    return _decode(content), {}


def read_planner_pickle(path: Path) -> tuple[Any, dict[str, Any]]:
    """Read a pickle of plans.

    Returns:
        The plans in a JSON layout of trajectories, and the `interval` and `frame` that the layout defines.
    """
    try:
        with path.open("rb") as file, files.translate_format_errors(_LAYOUT, path):
            return _select_plans(unpickler.load_pickle(file, allow_unknown=True))
    except (OSError, EOFError, MemoryError, pickle.UnpicklingError) as error:
        raise wm.UserError(f"{path} is not a readable pickle ({error}). Write it with pickle.dump.") from error
