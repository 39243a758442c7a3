"""Preparing a caller's torch modules for evaluation, and restoring them afterwards."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

lazy import torch

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.runtime import Runtime
from wmeval_sdk.distributed.ranks import Ranks, get_global_rank
from wmeval_sdk.errors import UserError
from wmeval_sdk.storage.introspection import find_modules


def _get_devices(modules: Iterable[Any]) -> list[torch.device]:
    tensors = (tensor for module in modules for tensor in itertools.chain(module.parameters(), module.buffers()))
    return list(dict.fromkeys(tensor.device for tensor in tensors))


def find_accelerator(model: ModelAdapter) -> torch.device | None:
    """Return the device that the modules of `model` are already on, unless it is the CPU."""
    return next((d for d in _get_devices(find_modules(model).values()) if d.type not in ("cpu", "meta")), None)


def _is_sharded(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel | fsdp.FSDPModule):
        return True
    # DTensors, and the parameters that DeepSpeed's ZeRO-3 partitions.
    return any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in module.parameters(recurse=False))


def reject_sharded_modules(adapter: ModelAdapter) -> None:
    """Raise `UserError` if a forward pass of `adapter` needs every rank, which would deadlock."""
    if get_global_rank() is None or torch.distributed.get_world_size() == 1:
        return
    for name, module in find_modules(adapter).items():
        if any(map(_is_sharded, module.modules())):
            raise UserError(
                f"`{name}` of {adapter.name} is sharded across the ranks (FSDP, DTensor or ZeRO-3). Ranks evaluate "
                "different samples, so its collectives would deadlock. Pass an unwrapped copy with the full weights, "
                "from torch.distributed.checkpoint.state_dict.get_model_state_dict with full_state_dict=True."
            )


def _broadcast_norm_statistics(module: torch.nn.Module, ranks: Ranks, cleanup: contextlib.ExitStack) -> None:
    """Use the batch norm statistics of rank 0, since those of the ranks diverge in training."""
    buffers = [buffer for name, buffer in module.named_buffers() if "running_" in name or "num_batches" in name]
    for buffer, source in zip(
        buffers, ranks.run_on_rank_zero(lambda: [tensor.cpu() for tensor in buffers]), strict=True
    ):
        cleanup.callback(buffer.data.copy_, buffer.clone())
        buffer.data.copy_(source)


@contextlib.contextmanager
def load_adapter(adapter: ModelAdapter, runtime: Runtime, ranks: Ranks) -> Iterator[None]:
    """Load `adapter`, and keep its modules in eval mode on the run's device until the block ends."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(adapter.close)
        adapter.load(runtime)
        reject_sharded_modules(adapter)
        modules = list(find_modules(adapter).values())
        submodules = list({id(inner): inner for module in modules for inner in module.modules()}.values())
        for submodule in submodules:
            cleanup.callback(setattr, submodule, "training", submodule.training)
            if isinstance(submodule, torch.nn.parallel.DistributedDataParallel):
                # Its forward broadcasts buffers, and the ranks make unequal numbers of calls.
                vars(submodule)["forward"] = submodule.module.__call__
                cleanup.callback(vars(submodule).pop, "forward")
        devices = _get_devices(modules)
        # Modules that span devices, or that accelerate offloads, stay where the caller put them.
        is_placed = len(devices) != 1 or any(hasattr(submodule, "_hf_hook") for submodule in submodules)
        for module in modules:
            module.eval()
            if not is_placed and devices != [runtime.device]:
                cleanup.callback(module.to, *devices)
                module.to(runtime.device)
            if ranks.size > 1:
                _broadcast_norm_statistics(module, ranks, cleanup)
        yield
