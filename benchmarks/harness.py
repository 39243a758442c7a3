"""Timing wmeval beside a peer on the same input, and checking that both give the same values."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
lazy import torch


@attrs.frozen(kw_only=True)
class BenchmarkCase:
    """wmeval's and a peer's implementation of one computation, each a function that returns the values."""

    input: str
    run_wmeval: Callable
    peer: Callable | None = None
    peer_name: str = ""
    target: str = ""
    rtol: float = 0.0
    atol: float = 1e-9
    is_accuracy: bool = False
    """Whether the values are accuracies, which may exceed the peer's by any amount."""
    repeat_count: int = 3
    """The shortest time of this many runs is reported. With 1, the time includes any warm-up."""
    peer_scale: float = 1.0
    """If the peer processes only a prefix of the input, the input's size over the prefix's."""
    run_directory: Path | None = None
    """wmeval's run directory, if the size of its rows is to be reported."""


CASES = {}


def case(function):
    """Register `function(large: bool, scratch: Path) -> BenchmarkCase`, which builds the input outside the timing."""
    CASES[function.__name__.replace("_", "-")] = function
    return function


def select_device():
    """Return wmeval's default device, which a torch peer must use too."""
    torch.backends.cudnn.allow_tf32 = False  # as in a run, or the two sides' values would differ
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_cli(*arguments):
    """Run the command line in a new process, and return its scores by key."""
    command = [sys.executable, "-m", "wmeval_sdk", *map(str, arguments), "--json"]
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return {key: score["value"] for key, score in json.loads(stdout)["scores"].items()}


def _measure_best_time(function, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        values = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), values


def run_case(benchmark):
    """Time both implementations, and check that their values agree.

    Peak memory is read before the peer runs, and includes the input.
    """
    seconds, values = _measure_best_time(benchmark.run_wmeval, benchmark.repeat_count)
    peak = max(resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    row = {"input": benchmark.input, "seconds": seconds, "peak_mb": peak / 1024, "target": benchmark.target}
    if benchmark.run_directory:
        files = [benchmark.run_directory / "samples.json", *benchmark.run_directory.glob("units/*")]
        row["rows_mb"] = sum(file.stat().st_size for file in files) / 2**20
    if benchmark.peer:
        peer_seconds, expected = _measure_best_time(benchmark.peer, benchmark.repeat_count)
        if expected is not None:
            values = values if benchmark.peer_scale == 1 else values[: len(expected)]
            values = np.minimum(values, expected) if benchmark.is_accuracy else values
            np.testing.assert_allclose(values, expected, rtol=benchmark.rtol, atol=benchmark.atol)
        row |= {"peer": benchmark.peer_name, "peer_seconds": peer_seconds * benchmark.peer_scale}
    return row
