"""Building a comparison: loading runs, grouping them by dataset, and rejecting those that cannot be ranked."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from wmeval_sdk.errors import UserError, first_few, format_setting, unknown
from wmeval_sdk.results.comparison import (
    Benchmark,
    Comparison,
    build_benchmarks,
    group_runs,
    list_incompatibility_causes,
)
from wmeval_sdk.results.compatibility import describe_inputs, find_incompatibilities, list_shared_metrics
from wmeval_sdk.results.result import Result, load

type Runs = Result | str | Path | Comparison | Mapping[str, Runs] | Iterable[Runs]
"""A result or a run directory, a comparison's runs, a list of those, or a dict of those by display name."""


def _flatten_runs(runs: Any, name: str | None = None) -> Iterator[tuple[Result, str | None]]:
    if isinstance(runs, Result):  # before Mapping, which it also is
        yield runs, name
    elif isinstance(runs, str | os.PathLike):
        yield load(os.fspath(runs)), name
    elif isinstance(runs, Comparison):
        yield from _flatten_runs([benchmark.runs for benchmark in runs.benchmarks])
    elif isinstance(runs, Mapping):
        for key, item in runs.items():
            yield from _flatten_runs(item, str(key) if name is None else f"{name} {key}")
    elif isinstance(runs, Iterable):
        for item in runs:
            yield from _flatten_runs(item, name)
    else:
        raise UserError(f"A run must be a Result, a run directory, or a list or dict of those; got {runs!r}.")


def collect_runs(runs: Runs, names: Sequence[str] = ()) -> tuple[list[Result], dict[Result, str]]:
    """Load `runs` in order, and return them with the display names that `names` or the keys of dicts give them."""
    pairs = list(_flatten_runs(runs))
    results = [result for result, _ in pairs]
    if not results:
        raise UserError("`runs` is empty. Pass at least one result or run directory.")
    if isinstance(names, str) or len(names) not in (0, len(results)):
        raise UserError(f"`names` must have one name for each of the {len(results)} runs, got {names!r}.")
    display_names = {result: name for result, name in pairs if name is not None}
    return results, display_names | dict(zip(results, names, strict=False))


def _check_comparable(first: Result, second: Result) -> None:
    """Raise `UserError`, with the causes and their remedies, if two runs cannot be compared."""
    if causes := list_incompatibility_causes(first, second):
        remedies = dict.fromkeys(incompatibility.remedy for incompatibility in find_incompatibilities(first, second))
        remedy = " ".join(remedies) or f"Run both with the same {format_setting('metrics')}."
        raise UserError(
            f"{first.directory or first.model} and {second.directory or second.model} cannot be compared. "
            f"They differ in {first_few(causes, 4)}. {remedy}"
        )


def _is_same_benchmark(first: Result, second: Result) -> bool:
    left, right = first.provenance, second.provenance
    same_parts = all(left[part]["name"] == right[part]["name"] for part in ("dataset", "task"))
    same_inputs = describe_inputs(first, second) == describe_inputs(second, first)
    return same_parts and (left["data"] == right["data"] or left["root"] == right["root"] or same_inputs)


def _slice_benchmark(benchmark: Benchmark, tag: str) -> Iterator[Benchmark]:
    """Yield a benchmark for each value of `tag` that every run has."""
    slices_by_run = {name: run.by(tag) for name, run in benchmark.runs.items()}
    for value in next(iter(slices_by_run.values())):
        if all(value in slices for slices in slices_by_run.values()):
            runs = {name: slices[value] for name, slices in slices_by_run.items()}
            yield Benchmark(f"{benchmark.title}, {tag}={value}", runs)


def check_group(runs: Sequence[Result]) -> None:
    """Raise `UserError` unless `runs` can be ranked against each other, and against the last one as their baseline."""
    for run in runs[:-1]:
        _check_comparable(run, runs[-1])
    for first, second in itertools.combinations(runs[:-1], 2):  # on metrics that the baseline may lack
        if list_shared_metrics(first, second):
            _check_comparable(first, second)


def check_score_patterns(benchmarks: Sequence[Benchmark], patterns: Sequence[str]) -> None:
    """Raise `UserError` if one of `patterns` matches no score of `benchmarks`."""
    for pattern in patterns:
        if not any(map(Comparison(benchmarks, (pattern,)).select_score_keys, benchmarks)):
            raise unknown("score", pattern, set().union(*map(Comparison(benchmarks).select_score_keys, benchmarks)))


def compare(*runs: Runs, names: Sequence[str] = (), scores: Sequence[str] = (), by: str | None = None) -> Comparison:
    """Compare runs with a baseline, using paired intervals, or tabulate the runs of one model.

    Args:
        *runs: Results or run directories, lists of them, or dicts by display name, such as
            `{"Ours": [vspw, kitti], "Copy-Last": [...]}`. The last run of each dataset is its baseline.
        names: A display name for each run. By default, its key in a dict, or else its model's name.
        scores: Keys or glob patterns, such as `*/miou`. By default, all scores but the points of charts.
        by: An episode tag. Each of its values gets a table.

    Returns:
        The comparison.

    Raises:
        UserError: If runs on one dataset differ in their samples or protocol, or a pattern matches no score.
    """
    results, display_names = collect_runs(runs, names)
    groups = group_runs(results, _is_same_benchmark)
    is_one_model = len({display_names.get(result, result) for result in results}) == 1
    for group in groups:
        check_group(group)
        if len(group) == 1 and not is_one_model:  # checked against all other runs, so that the error states the cause
            for other in results:
                if other is not group[0]:
                    _check_comparable(other, group[0])
    benchmarks = build_benchmarks(groups, display_names)
    if by:
        benchmarks = [sliced for benchmark in benchmarks for sliced in _slice_benchmark(benchmark, by)]
    patterns = (scores,) if isinstance(scores, str) else tuple(scores)
    check_score_patterns(benchmarks, patterns)
    return Comparison(benchmarks, patterns)
