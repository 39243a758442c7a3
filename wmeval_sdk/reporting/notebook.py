"""Results and comparisons in a notebook: HTML tables and data frames."""

from collections.abc import Sequence
from typing import Any

import attrs

from wmeval_sdk.errors import import_extra, unknown
from wmeval_sdk.results.comparison import Benchmark, Comparison, Difference
from wmeval_sdk.results.result import Result
lazy from wmeval_sdk.reporting.templates import render_template

_SCORE_COLUMNS = ("value", "low", "high", "n", "episodes", "unit", "better", "reason", "warning")
_FLOAT_COLUMNS = ("value", "low", "high", "difference", "difference_low", "difference_high")


def build_comparison(result: Result, scores: Sequence[str] = ()) -> Comparison:
    """Wrap one run. Raises `UserError` if a key or glob pattern of `scores` matches none of its scores."""
    benchmark = Benchmark.from_runs(result.provenance["recipe"], [result], {})
    for pattern in scores:
        if not Comparison([benchmark], (pattern,)).select_score_keys(benchmark):
            raise unknown("score", pattern, Comparison([benchmark]).select_score_keys(benchmark))
    return Comparison([benchmark], tuple(scores))


def format_html(comparison: Comparison) -> str:
    """Format each benchmark's table and notes as an HTML fragment."""
    return render_template("notebook.html.jinja", comparison=comparison)


def _build_row(result: Result, key: str) -> dict[str, Any]:
    fields = attrs.asdict(result[key])
    return {"score": key} | {name: fields[name] for name in _SCORE_COLUMNS}


def _build_dataframe(rows: list[dict[str, Any]]) -> Any:
    frame = import_extra("pandas", extra="pandas", feature="to_dataframe").DataFrame(rows)
    return frame.astype({name: float for name in _FLOAT_COLUMNS if name in frame})  # also a column of only None


def _describe_run(result: Result) -> dict[str, Any]:
    return {
        "scored": result.coverage["scored"],
        "listed": result.coverage["listed"],
        "privileged": bool(result.provenance["privileged"] or result.provenance.get("privileged_inputs")),
    }


def build_result_dataframe(result: Result) -> Any:
    """Build a data frame with a row for each score, indexed by key."""
    return _build_dataframe([_build_row(result, key) | _describe_run(result) for key in result]).set_index("score")


def build_comparison_dataframe(comparison: Comparison) -> Any:
    """Build a data frame with a row for each benchmark, run and selected score."""
    rows = []
    for benchmark in comparison.benchmarks:
        keys = comparison.select_score_keys(benchmark)
        for name, run in benchmark.runs.items():
            for key in filter(run.scores.__contains__, keys):
                is_candidate = name in benchmark.candidates
                change = benchmark.compute_difference(name, key) if is_candidate else Difference(value=None)
                rows.append({
                    "benchmark": benchmark.title, "run": name, **_build_row(run, key), **_describe_run(run),
                    "baseline": benchmark.baseline, "difference": change.value, "difference_low": change.low,
                    "difference_high": change.high, "verdict": change.verdict, "difference_reason": change.reason,
                })  # fmt: skip
    return _build_dataframe(rows)
