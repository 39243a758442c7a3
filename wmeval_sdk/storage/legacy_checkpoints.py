"""Reading the checkpoint format of torch before 1.6, in which FID's Inception network is published.

`torch.load` reads this format only by running its code, so this module drives torch's restricted unpickler itself.
A file is five pickles (magic number, protocol, system, content, storage keys), then each storage's length and bytes.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._weights_only_unpickler import Unpickler


def load_legacy_checkpoint(path: Path) -> Any:
    """Return the content of a checkpoint that is not a zip archive, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: It contains an object that is not on torch's allowlist.
        ValueError: It has another format, or its storages do not match its tensors.
    """
    buffers: dict[str, tuple[int, torch.Tensor]] = {}
    remaining_byte_count = path.stat().st_size

    class StorageUnpickler(Unpickler):
        def persistent_load(self, saved_id: Any) -> Any:
            nonlocal remaining_byte_count
            _, storage_type, key, _, element_count, view = saved_id
            if view is not None:
                raise pickle.UnpicklingError("storage views of torch before 0.4 are not supported")
            if key not in buffers:
                byte_count = element_count * storage_type.dtype.itemsize
                remaining_byte_count -= byte_count
                if byte_count < 0 or remaining_byte_count < 0:
                    raise ValueError("its tensors are larger than the file")
                # A storage from NumPy cannot be resized, so no tensor can extend past it.
                buffers[key] = element_count, torch.from_numpy(np.zeros(byte_count, np.uint8))
            storage = buffers[key][1].untyped_storage()
            return torch.storage.TypedStorage(wrap_storage=storage, dtype=storage_type.dtype, _internal=True)

    with path.open("rb") as file:
        pickles = (StorageUnpickler(file, encoding="utf-8").load() for _ in range(5))  # type: ignore[no-untyped-call]
        if next(pickles) != torch.serialization.MAGIC_NUMBER:
            raise ValueError("it was not written by torch.save")
        _, _, content, keys = pickles
        if sorted(keys) != sorted(buffers):
            raise ValueError("its storages do not match its tensors")
        for key in keys:
            element_count, buffer = buffers[key]
            if file.read(8) != element_count.to_bytes(8, "little") or file.readinto(buffer.numpy()) != len(buffer):
                raise ValueError(f"storage {key} is truncated")
    return content
