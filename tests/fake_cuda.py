"""A fake CUDA device, so that a machine without a GPU still finds tensors on the wrong device.

All arithmetic stays on the CPU. A tensor's storage is marked as being on the GPU, and torch is made to report
that and to reject what CUDA rejects. It shows nothing of speed, memory, streams or CUDA's own kernels.
"""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_GPU_PROPERTIES = {
    torch.Tensor.device.__get__: GPU,
    torch.Tensor.is_cuda.__get__: True,
    torch.Tensor.is_cpu.__get__: False,
}
_MOVES = {"to", "cpu", "cuda", "type_as", "as_tensor", "asarray", "tensor"}
_MIXING = {"copy_", "__set__", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}


def _on_gpu(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda", "meta")))


def _destination(name, arguments, options):
    """The type of the device that a call asks for its result to be on, if it does."""
    if name in ("cpu", "cuda"):
        return name
    for value in (options.get("device"), *(arguments[1:2] if name in ("to", "type_as") else ())):
        if _is_device(value):
            return torch.device(value).type
        if isinstance(value, torch.Tensor):
            return "cuda" if _on_gpu(value) else value.device.type
    return None


def _check_devices(name, arguments, options):
    if name in ("numpy", "__array__") and not options.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if options.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _INDEXING:  # indices may be on the CPU, and assigning to a slice copies across devices
        if not _on_gpu(arguments[0]) and any(_on_gpu(index) and index.ndim for index in _tensors(arguments[1])):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if name == "__getitem__" or not _tensors(arguments[1]):
            return
        arguments = arguments[::2]
    if name not in _MOVES | _MIXING and any(t.ndim and not _on_gpu(t) for t in _tensors(arguments, options)):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


class _FakeCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if function in _GPU_PROPERTIES and _on_gpu(arguments[0]):
            return _GPU_PROPERTIES[function]
        if name in ("device", "_parse_to", "__get__", "__set__"):
            return function(*arguments, **options)
        inputs = _tensors(arguments, options)
        from_gpu, destination = any(map(_on_gpu, inputs)), _destination(name, arguments, options)
        if from_gpu or destination == "cuda":
            _check_devices(name, arguments, options)
        options.pop("pin_memory", None)
        if destination == "cuda":
            options |= {"device": "cpu"} if "device" in options else {}
            arguments = ["cpu" if _is_device(value) else value for value in arguments]
        result = arguments[0] if name in ("cuda", "pin_memory") else function(*arguments, **options)
        follows_first = name in _MIXING | _INDEXING
        to_gpu = destination == "cuda" if destination else _on_gpu(arguments[0]) if follows_first else from_gpu
        if destination and isinstance(result, torch.Tensor) and any(result is tensor for tensor in inputs):
            result = result if _on_gpu(result) == to_gpu else result.clone()
        for tensor in _tensors(list(result) if isinstance(result, tuple) else result) if to_gpu else ():
            tensor.untyped_storage().on_gpu = True
        return result


@contextlib.contextmanager
def fake_cuda(capability=(7, 0)):
    """Make torch, in this thread, act as if it had one GPU. From capability 8 on, wmeval uses bfloat16."""
    autocast = torch.autocast
    return_values = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "fake GPU",
        "get_device_capability": lambda device=None: capability,
        "is_current_stream_capturing": lambda: False,
        "device": contextlib.nullcontext,
    }
    with pytest.MonkeyPatch.context() as patch, _FakeCudaMode():
        for name, return_value in return_values.items():
            patch.setattr(torch.cuda, name, return_value)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **options: None)  # or optimisers ask it
        patch.setattr(torch, "autocast", lambda device_type, *rest, **options: autocast("cpu", *rest, **options))
        yield GPU
