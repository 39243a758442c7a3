"""The parts of a report that combine runs: the summary across datasets, and each fixed sample across models."""

from collections.abc import Sequence
from typing import Any

import attrs

from wmeval_sdk.reporting.paper_table import Column, PaperTable
from wmeval_sdk.results.comparison import Benchmark, Comparison
from wmeval_sdk.results.result import Result

_MAX_SUMMARY_SCORE_COUNT = 6


def list_headline_columns(benchmark: Benchmark) -> Sequence[Column]:
    """List the columns that a paper's table has for `benchmark`, or none if it has only the points of charts."""
    comparison = Comparison([benchmark])
    return PaperTable.from_comparison(comparison).columns if comparison.select_score_keys(benchmark) else ()


def has_caveat(run: Result) -> bool:
    """Return whether the run has partial coverage, a warning or a privileged input."""
    is_partial = run.coverage["scored"] < run.coverage["listed"]
    return bool(is_partial or run.warnings() or run.provenance.get("privileged_inputs"))


@attrs.frozen
class SummaryTable:
    """A row for each run name, and the first headline scores of each benchmark as columns."""

    run_names: list[str]
    columns: list[tuple[Benchmark, Sequence[Column]]]


def build_summary_tables(benchmarks: Sequence[Benchmark]) -> list[SummaryTable]:
    """Build one table for the benchmarks that share a run name, so that unrelated models leave no empty cells."""
    tables: list[SummaryTable] = []
    for benchmark in benchmarks:
        if columns := list_headline_columns(benchmark)[:_MAX_SUMMARY_SCORE_COUNT]:
            table = next((table for table in tables if benchmark.runs.keys() & set(table.run_names)), None)
            if table is None:
                tables.append(table := SummaryTable([], []))
            table.run_names.extend(name for name in benchmark.runs if name not in table.run_names)
            table.columns.append((benchmark, columns))
    return tables


@attrs.frozen
class SampleComparison:
    """One part of one sample, as each run drew it."""

    sample: str
    part: str
    shared_panels: dict[str, Any]
    """The panels that are identical in all runs, such as the ground truth."""
    pictures: dict[str, dict[str, Any]]
    """By run name, the picture with its remaining panels."""


def _merge_legends(legends: Sequence[Any]) -> dict[str, Any] | None:
    """Return the union of the runs' legends, or None unless all are legends whose colours agree."""
    if not all(isinstance(legend, dict) and "legend" in legend for legend in legends):
        return None
    colours = {name: colour for legend in legends for name, colour in legend["legend"].items()}
    return {"legend": colours} if all(legend["legend"].items() <= colours.items() for legend in legends) else None


def build_sample_comparisons(benchmark: Benchmark) -> list[SampleComparison]:
    """Group the runs' pictures of the fixed samples that at least two of them drew."""
    groups: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    for name, run in benchmark.runs.items():
        for picture in run.fixed_pictures:
            groups.setdefault((picture["sample"], picture["part"]), {})[name] = picture
    comparisons = []
    for (sample, part), pictures in sorted(groups.items(), key=lambda group: group[0][0]):
        if len(pictures) < min(2, len(benchmark.runs)):
            continue
        shared = {}
        for caption, panel in next(iter(pictures.values()))["panels"].items() if len(pictures) > 1 else ():
            versions = [picture["panels"].get(caption) for picture in pictures.values()]
            if merged := panel if all(version == panel for version in versions) else _merge_legends(versions):
                shared[caption] = merged
        remainders = {
            name: picture | {"panels": {key: panel for key, panel in picture["panels"].items() if key not in shared}}
            for name, picture in pictures.items()
        }
        comparisons.append(SampleComparison(sample, part, shared, remainders))
    return comparisons
