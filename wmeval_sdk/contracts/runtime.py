"""Where and how networks run. Torch is imported only when something reads the device."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast

lazy import torch

from wmeval_sdk.arrays import copy_arrays
from wmeval_sdk.contracts.extractor import Extractor
from wmeval_sdk.contracts.half_precision import MAX_RELATIVE_ERROR, are_finite, measure_float16_error, run_in_float16
from wmeval_sdk.distributed.launchers import get_local_rank
from wmeval_sdk.errors import UserError, format_setting, unknown
from wmeval_sdk.storage.digests import describe, digest
from wmeval_sdk.storage.introspection import is_user_defined
lazy from wmeval_sdk.synthetic import render_probe_frames

type Precision = Literal["auto", "float32"]
_log = logging.getLogger("wmeval")


def _isolate_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's function, which may edit its input in place or reuse its output buffer."""
    return lambda *args, **kwargs: copy_arrays(function(*copy_arrays(args), **copy_arrays(kwargs)))


class Runtime:
    """The device, the precision and the loaded extractors of one run.

    Args:
        device: A torch device. By default, this rank's GPU if there is one.
        precision: `auto` or `float32`.
        allows_half: Whether `auto` may select bfloat16 for `dtype`. `guard_float16` does not depend on it.
    """

    def __init__(
        self, device: str | torch.device | None = None, precision: Precision = "auto", allows_half: bool = True
    ) -> None:
        if precision not in ("auto", "float32"):
            raise unknown("precision", precision, ("auto", "float32"))
        self._requested_device, self._precision = device, precision if allows_half else "float32"
        self._allows_float16 = precision == "auto"
        self.network_precisions: dict[str, str] = {}
        """The precision that `guard_float16` has selected for each network of the current run."""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._function_keys: dict[int, str] = {}
        """Keys of `_functions`, by the `id` of each live extractor."""
        self._persistent_functions: dict[str, tuple[Callable[..., Any], bool, dict[str, str]]] = {}
        """For each built-in extractor of any run: its function, whether it read `dtype`, and its precisions."""
        self._checksums: Mapping[str, str] = {}
        self._halving_count = 0
        self._max_batch_size = 1

    @functools.cached_property
    def device(self) -> torch.device:
        """The device of the run's networks."""
        name = self._requested_device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.device(name)
            if device.type == "cuda" and device.index is None:
                index = torch.cuda.current_device() if (local_rank := get_local_rank()) is None else local_rank
                device = torch.device("cuda", index % torch.cuda.device_count())
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError, ZeroDivisionError) as error:
            cause, remedy = str(error).splitlines()[0], format_setting("device", "cpu")
            raise UserError(f"The device '{name}' cannot be used ({cause}). Try {remedy}.") from error
        return device

    @property
    def precision(self) -> str:
        """The lowest precision of the run's networks. Read it after they are loaded."""
        if self.network_precisions:
            return "float16" if "float16" in self.network_precisions.values() else "float32"
        return self._select_autocast_precision()

    def _select_autocast_precision(self) -> Literal["bfloat16", "float32"]:
        if self._precision == "float32":
            return "float32"
        if self.device.type == "cuda":
            is_native = torch.cuda.get_device_capability(self.device) >= (8, 0)
        else:
            is_native = self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return "bfloat16" if is_native else "float32"

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """bfloat16 if that is allowed and native to the device. A run in which nothing reads this is float32."""
        return torch.bfloat16 if self._select_autocast_precision() == "bfloat16" else torch.float32

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that autocasts to `dtype`. Use it only for a network whose scores tolerate that."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def guard_float16[F: Callable[..., Any]](
        self, name: str, network: F, prepare_probe: Callable[[torch.Tensor], Any]
    ) -> F:
        """Run a network under float16 autocast on a GPU, if a probe shows that it agrees with float32 there.

        A network that fails the probe stays in float32, with a warning. A batch that overflows is repeated in float32.

        Args:
            name: Identifies the network in the warning and in the result's provenance.
            network: Returns a tensor or a list of tensors. Keep resizing and reductions outside of it.
            prepare_probe: Converts a fixed video, uint8 (16, 3, 224, 224) on the device, to a small input of `network`.

        Returns:
            A function with float32 outputs: `network` itself on any other device, or with the precision `float32`.
        """
        if not self._allows_float16 or self.device.type != "cuda":
            return network
        frames = torch.from_numpy(render_probe_frames(16)).movedim(-1, 1).to(self.device)
        error = measure_float16_error(network, "cuda", prepare_probe(frames))
        self.network_precisions[name] = "float16" if error <= MAX_RELATIVE_ERROR else "float32"
        if self.network_precisions[name] == "float32":
            _log.warning("%s runs in float32: its float16 error is %.2g, above %g.", name, error, MAX_RELATIVE_ERROR)
            return network

        def run_network(*inputs: Any) -> Any:
            output = run_in_float16(network, "cuda", *inputs)
            return output if are_finite(output) else network(*inputs)

        return cast(F, run_network)

    def batch_size(self, *, cpu: int, gpu: int) -> int:
        """Return the batch size for this device. Call it at each use: it halves after an out-of-memory error.

        Args:
            cpu: The initial size on a CPU.
            gpu: The initial size on any other device.
        """
        size = max((cpu if self.device.type == "cpu" else gpu) >> self._halving_count, 1)
        self._max_batch_size = max(self._max_batch_size, size)
        return size

    def halve_batch_size(self) -> bool:
        """Halve all batch sizes. Return False if they were all 1 already."""
        can_halve, self._max_batch_size = self._max_batch_size > 1, 1
        self._halving_count += can_halve
        return can_halve

    def begin_run(self, checksums: Mapping[str, str]) -> None:
        """Forget the previous run, except for its built-in extractors. `checksums` are those of the fetched weights."""
        self._functions.clear()
        self._function_keys.clear()
        self._checksums, self.network_precisions = checksums, {}
        vars(self).pop("dtype", None)

    def _load_extractor(self, extractor: Extractor, key: str) -> Callable[..., Any]:
        if is_user_defined(type(extractor)):  # its code may have changed since the previous run
            return _isolate_arrays(extractor.load(self))
        key += str([self._checksums.get(file.name) for file in extractor.required_weights()])
        previous_dtype, previous_precisions = vars(self).pop("dtype", None), self.network_precisions
        self.network_precisions = {}
        if key not in self._persistent_functions:
            self._persistent_functions[key] = extractor.load(self), "dtype" in vars(self), self.network_precisions
        function, reads_dtype, precisions = self._persistent_functions[key]
        self.network_precisions = previous_precisions | precisions
        if reads_dtype or previous_dtype:
            _ = self.dtype
        return function

    def extractor(self, extractor: Extractor) -> Callable[..., Any]:
        """Return the function of `extractor`, which is loaded once and shared with all equal extractors."""
        if id(extractor) not in self._function_keys:  # describing it may hash an entire network
            self._function_keys[id(extractor)] = digest(describe(extractor))
            weakref.finalize(extractor, self._function_keys.pop, id(extractor), None)  # one may be built per batch
        if (key := self._function_keys[id(extractor)]) not in self._functions:
            self._functions[key] = self._load_extractor(extractor, key)
        return self._functions[key]

    def get_usage(self) -> dict[str, str]:
        """Return the `device` name and the `precision` that have been used so far, without importing torch."""
        precision = str(vars(self).get("dtype", "float32")).removeprefix("torch.")
        if precision == "float32" and self.network_precisions:
            precision = self.precision
        if "device" in vars(self) and self.device.type == "cuda":
            return {"device": torch.cuda.get_device_name(self.device), "precision": precision}
        return {"device": str(vars(self).get("device", "cpu")), "precision": precision}
