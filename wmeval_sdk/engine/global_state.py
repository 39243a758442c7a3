"""The process-wide settings of a run: random generators, gradients and float32 precision."""

import contextlib
import importlib.abc
import importlib.machinery
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
lazy import torch

from wmeval_sdk.contracts.runtime import Runtime


def _get_torch_generators() -> list[torch.Generator]:
    if "torch" not in sys.modules:
        return []
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators afterwards, so that an evaluation does not change a training run."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        for generator in _get_torch_generators():
            cleanup.callback(generator.set_state, generator.get_state())
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    # The getter also returns inherited values, so inheriting is tried before an explicit value.
    for candidate in ("none", precision):
        if backend.fp32_precision != precision:
            backend.fp32_precision = candidate


@contextlib.contextmanager
def _disable_reduced_float32() -> Iterator[None]:
    """Turn off TF32 and bfloat16 inside float32 operations, through both of torch's sets of switches."""
    root: Any = torch.backends
    cudnn, mkldnn = root.cudnn, root.mkldnn
    backends = [root, cudnn, mkldnn, root.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with contextlib.ExitStack() as cleanup:
        for backend in reversed(backends):  # so that a parent is restored before its children
            cleanup.callback(_restore_precision, backend, backend.fp32_precision)
        # The older getters raise if the caller has set the two sets inconsistently.
        with contextlib.suppress(RuntimeError):
            cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with contextlib.suppress(RuntimeError):
            cleanup.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for backend in backends:
            if backend.fp32_precision != "ieee":
                backend.fp32_precision = "ieee"
        yield


class _TorchImportHook(importlib.abc.MetaPathFinder):
    """Calls a function as soon as torch has been imported."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _TorchImportHook))
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            execute(module)
            self._callback()

        spec.loader.exec_module = execute_and_notify
        return spec


@contextlib.contextmanager
def configure_inference(runtime: Runtime, seed: int | None = None) -> Iterator[None]:
    """Disable gradients, autocast and TF32, and seed the global generators.

    A run that needs no torch does not import it. If a plugin imports it inside the block, lazily or in a function,
    the settings take effect at that moment.

    Args:
        runtime: Gives the device.
        seed: The seed of Python's, NumPy's and torch's global generators. None leaves them as they are.
    """
    with contextlib.ExitStack() as cleanup:

        def configure_torch() -> None:
            cleanup.enter_context(torch.inference_mode(False))  # a task may train a head
            cleanup.enter_context(torch.no_grad())
            cleanup.enter_context(torch.autocast(runtime.device.type, enabled=False))
            cleanup.enter_context(_disable_reduced_float32())
            if runtime.device.type == "cuda":
                cleanup.enter_context(torch.cuda.device(runtime.device))
            if seed is not None:
                for generator in _get_torch_generators():
                    generator.manual_seed(seed)

        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        if "torch" in sys.modules:
            configure_torch()
        else:
            sys.meta_path.insert(0, hook := _TorchImportHook(configure_torch))
            cleanup.callback(sys.meta_path.remove, hook)
        yield
