"""The checks of `wmeval doctor`: each network and metric on a device, against float32 on the CPU."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
import numpy as np
import torch
from huggingface_hub import constants

from wmeval_sdk.arrays import Array, to_numpy
from wmeval_sdk.contracts.extractor import Extracted, Extractor
from wmeval_sdk.contracts.forecasters import Encoder
from wmeval_sdk.contracts.half_precision import MAX_RELATIVE_ERROR
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.runtime import Precision, Runtime
from wmeval_sdk.contracts.task import Example
from wmeval_sdk.engine.evaluator import evaluate
from wmeval_sdk.engine.global_state import configure_inference
from wmeval_sdk.engine.validation import find_missing_fields, list_extracted_needs, list_weights
from wmeval_sdk.errors import UserError, explain
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.registry.build import build_part
from wmeval_sdk.registry.discovery import list_entries
from wmeval_sdk.synthetic import render_probe_frames
from wmeval_sdk.testing.example_runner import iterate_examples

_TOLERANCES = {"float32": 1e-3, "float16": MAX_RELATIVE_ERROR, "bfloat16": 4 * MAX_RELATIVE_ERROR}
_SCORE_TOLERANCE = 5e-3
_MIN_TIMING_SECONDS = 0.5


@attrs.frozen
class Finding:
    """The outcome of one check."""

    status: Literal["passed", "FAILED", "skipped"]
    subject: str
    detail: str


def _build_default_parts(kind: str) -> Iterator[Any]:
    for entry in sorted(list_entries(kind), key=lambda entry: entry.name):
        with contextlib.suppress(UserError):  # it has a required option
            yield build_part(kind, entry.name, {})


@contextlib.contextmanager
def _disable_downloads(*, is_disabled: bool) -> Iterator[None]:
    previous = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = previous or is_disabled
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = previous


def _flatten(output: Any) -> Array:
    items = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | list | tuple):
        return np.concatenate([np.empty(0), *map(_flatten, items)])
    return to_numpy(output).astype(np.float64).ravel()


def _compute_relative_error(expected: Array, actual: Array) -> float:
    if expected.shape != actual.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _run_check(subject: str, check: Callable[..., tuple[bool, str]], *arguments: Any) -> Finding:
    try:
        has_passed, detail = check(*arguments)
    except Exception as error:
        return Finding("FAILED", subject, explain(error))
    return Finding("passed" if has_passed else "FAILED", subject, detail)


def _check_arithmetic(runtime: Runtime) -> tuple[bool, str]:
    """Compare with a closed form that TF32, with its 10-bit mantissa, cannot represent."""
    with configure_inference(runtime):
        values = torch.full((64, 64, 8, 8), 1 + 2**-12, device=runtime.device)
        ones = torch.ones(64, 64, 1, 1, device=runtime.device)
        products = torch.nn.functional.conv2d(values, ones), values.movedim(1, -1) @ ones.view(64, 64)
        is_exact = all(bool((product == 64 + 2**-6).all()) for product in products)
    return is_exact, f"float32 convolutions and matrix products are {'exact' if is_exact else 'rounded'}"


def _check_network(extractor: Extractor, device: str | None, precision: Precision) -> tuple[bool, str]:
    frames = torch.from_numpy(render_probe_frames(max(extractor.span, 2))).movedim(-1, 1)
    frames = frames / 255 if isinstance(extractor, Encoder) else frames
    need, runtime, reference = Extracted("", extractor), Runtime(device, precision), Runtime("cpu", "float32")
    with configure_inference(reference):
        expected = _flatten(need.compute(frames, reference))
    with configure_inference(runtime):
        error = _compute_relative_error(expected, _flatten(need.compute(frames, runtime)))
        batch = torch.cat([frames] * max(runtime.batch_size(cpu=1, gpu=64) // len(frames), 1))
        if len(batch) > len(frames):
            need.compute(batch, runtime)  # the first call with a shape selects its kernels
        frame_count, start_time = 0, time.perf_counter()
        while time.perf_counter() - start_time < _MIN_TIMING_SECONDS:
            output = need.compute(batch, runtime)
            _flatten(output[-1:])  # waits for the device
            frame_count += len(batch)
        rate = frame_count / (time.perf_counter() - start_time)
    used = runtime.get_usage()["precision"]
    return error <= _TOLERANCES[used], f"weights cached, {used}, error {error:.1e}, {rate:,.1f} frames/s at 224x224"


def _check_metric(example: Example, metric: Metric, device: str | None) -> tuple[bool, str]:
    recipe = Recipe(dataset=example.dataset, task=example.task, metrics=[metric])
    expected, actual = (
        evaluate(recipe, example.model, device=name, precision="float32", distributed=False, progress=False).scalars()
        for name in ("cpu", device)
    )
    for key in expected.keys() | actual.keys():
        if not np.isclose(actual.get(key, np.nan), expected.get(key, np.nan), rtol=_SCORE_TOLERANCE, atol=1e-4):
            return False, f"{key} is {actual.get(key)}, and {expected.get(key)} on the CPU"
    return True, f"{len(expected)} scores on the example of {example.task.name}"


def _can_score(example: Example, metric: Metric) -> bool:
    try:
        return not find_missing_fields(metric.configure(example.dataset, example.task), example.task)
    except UserError:
        return False


def _list_networks(metrics: list[Metric]) -> dict[str, Extractor]:
    extractors = [*_build_default_parts("extractor"), *(need.extractor for need in list_extracted_needs(metrics))]
    networks: dict[tuple[Any, ...], Extractor] = {}
    for extractor in extractors:
        if files := tuple(file.name for file in extractor.required_weights()):
            networks.setdefault((type(extractor), files), extractor)
    return {network.name: network for network in networks.values()}


def run_checks(device: str | None, precision: Precision, *, fetches_weights: bool) -> Iterator[Finding]:
    """Check the arithmetic, every registered network, and every metric that needs no network.

    Args:
        device: The device to check. By default a GPU, if there is one.
        precision: The precision of the networks on it.
        fetches_weights: Whether to download the weights that are not cached. Otherwise their networks are skipped.
    """
    runtime = Runtime(device, precision)
    _ = runtime.device
    yield _run_check(f"device {runtime.get_usage()['device']}", _check_arithmetic, runtime)
    metrics = list(_build_default_parts("metric"))
    with _disable_downloads(is_disabled=not fetches_weights):
        for name, extractor in sorted(_list_networks(metrics).items()):
            try:
                for file in extractor.required_weights():
                    file.fetch()
            except UserError:
                yield Finding("skipped", f"network {name}", f"{file.name} is not cached")
            else:
                yield _run_check(f"network {name}", _check_network, extractor, device, precision)
    for example in iterate_examples(lambda task: True):
        for metric in [metric for metric in metrics if _can_score(example, metric)]:
            if not any(list_weights(example.task, [metric], example.model)):
                metrics = [other for other in metrics if other is not metric]
                yield _run_check(f"metric {metric.name}", _check_metric, example, metric, device)
