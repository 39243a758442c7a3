"""Markdown, CSV and JSON formats of a comparison. Each escapes user-supplied text."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from wmeval_sdk.errors import UserError
from wmeval_sdk.reporting.notes import INTERVAL_LEGEND, list_run_notes, list_table_notes
from wmeval_sdk.results.comparison import Benchmark, Comparison, Difference
from wmeval_sdk.results.scores import Score
from wmeval_sdk.text import escape_control_characters

ARROWS = {"higher": "↑", "lower": "↓", "neither": ""}


def format_number(value: float, unit: str = "", sign: str = "") -> str:
    """Format a value to the precision of a paper. `sign` is a format specifier's sign option."""
    if abs(value) >= 1e12:
        return f"{value:{sign}.3e}"
    if unit != "%" and value.is_integer() and (not unit or abs(value) >= 100):
        return f"{value:{sign}.0f}"
    if unit == "%" or abs(value) >= 100:
        return f"{value:{sign}.2f}"
    return f"{value:{sign}.3f}" if abs(value) >= 0.1 or not value else f"{value:{sign}.3g}"


def format_estimate(item: Score | Difference | None, unit: str) -> tuple[str, str]:
    """Format a score or a difference as its value and its interval, such as `57.05` and `[55.10, 58.92]`."""
    if item is None or item.value is None:
        return "n/a", ""
    sign = "+" if isinstance(item, Difference) else ""
    value = format_number(item.value, unit, sign)
    if item.low is None or item.high is None or item.low == item.high:
        return value, ""
    return value, f"[{format_number(item.low, unit, sign)}, {format_number(item.high, unit, sign)}]"


def format_single_line(text: str) -> str:
    """Collapse the whitespace of `text`, and escape its control characters."""
    return escape_control_characters(" ".join(text.split()))


@attrs.frozen
class _Cell:
    value: str
    interval: str = ""
    is_bold: bool = False


@attrs.frozen
class _MarkdownTable:
    """A table with a row for each model, and a column for each selected score of each benchmark."""

    columns: list[tuple[Benchmark, str]]
    scores: dict[str, list[_Cell]]
    differences: dict[str, list[_Cell]]
    notes: list[str]

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> _MarkdownTable:
        columns = [
            (benchmark, key)
            for benchmark in comparison.benchmarks
            for key in (
                comparison.select_score_keys(benchmark) if comparison.scores else benchmark.list_main_score_keys()
            )
        ]
        names = dict.fromkeys(name for benchmark in comparison.benchmarks for name in benchmark.runs)
        scores = {name: [_Cell("") for _ in columns] for name in names}
        differences: dict[str, list[_Cell]] = {}
        for index, (benchmark, key) in enumerate(columns):
            unit = benchmark.get_score(key).unit
            for name, run in benchmark.runs.items():
                scores[name][index] = _Cell(*format_estimate(run.get(key), unit), name in benchmark.find_best_runs(key))
                if name != benchmark.baseline:
                    row = differences.setdefault(f"Δ {name} vs {benchmark.baseline}", [_Cell("") for _ in columns])
                    row[index] = _Cell(*format_estimate(benchmark.compute_difference(name, key), unit))
        published = comparison.published
        for name in published.rows:
            values = (published.get_value(name, benchmark.title, key) for benchmark, key in columns)
            scores[f"{name} (published)"] = [_Cell("" if value is None else str(value)) for value in values]
        notes = [published.format_note()] if published.rows else []
        for benchmark in comparison.benchmarks:
            keys = [key for column_benchmark, key in columns if column_benchmark is benchmark]
            prefix = f"{benchmark.title}: " if len(comparison.benchmarks) > 1 else ""
            notes += [prefix + note for note in list_table_notes(benchmark, keys)]
        notes += [
            f"{name} on {benchmark.title}: {note}"
            for benchmark in comparison.benchmarks
            for name, note in benchmark.format_footnotes().items()
        ]
        if any(cell.interval for row in (*scores.values(), *differences.values()) for cell in row):
            notes.insert(0, INTERVAL_LEGEND)
        return cls(columns, scores, differences, notes)

    def format_heading(self, index: int) -> str:
        benchmark, key = self.columns[index]
        score = benchmark.get_score(key)
        return " ".join(filter(None, (key, score.unit and f"({score.unit})", ARROWS[score.better])))


def format_markdown(comparison: Comparison) -> str:
    """Format a Markdown table with the best scores in bold, followed by the differences and the notes."""
    table = _MarkdownTable.from_comparison(comparison)

    def escape_text(text: str) -> str:
        # Besides inline markup: the marker of a list, and the punctuation that makes a bare address a link.
        markup = r"[\\`*_\[\]<>|&$~#!@]|^[-+]|:(?=//)|(?<=www)\."
        escaped = re.sub(markup, r"\\\g<0>", format_single_line(text), flags=re.IGNORECASE)
        return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)

    def format_cell(cell: _Cell) -> str:
        return f"{f'**{cell.value}**' if cell.is_bold else cell.value} {cell.interval}".strip()

    has_several_benchmarks = len(comparison.benchmarks) > 1
    headings = [
        f"{benchmark.title} " * has_several_benchmarks + table.format_heading(index)
        for index, (benchmark, _) in enumerate(table.columns)
    ]
    rows = [["Model", *map(escape_text, headings)], ["---", *["---:"] * len(headings)]]
    rows += [
        [escape_text(name), *map(format_cell, cells)] for name, cells in (table.scores | table.differences).items()
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *(f"- {escape_text(note)}" for note in table.notes), ""])


def _iterate_records(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for benchmark in comparison.benchmarks:
        footnotes = benchmark.format_footnotes()
        for name, run in benchmark.runs.items():
            notes = " | ".join(filter(None, [*list_run_notes(benchmark, name), footnotes.get(name)]))
            for key in filter(run.__contains__, comparison.select_score_keys(benchmark)):
                score = run[key]
                change = (
                    Difference(value=None) if name == benchmark.baseline else benchmark.compute_difference(name, key)
                )
                yield {
                    "benchmark": benchmark.title, "run": name, "score": key, "unit": score.unit, "n": score.n,
                    "value": score.value, "low": score.low, "high": score.high, "baseline": benchmark.baseline,
                    "difference": change.value, "difference_low": change.low, "difference_high": change.high,
                    "verdict": change.verdict, "reason": change.reason or score.reason,
                    "scored": run.coverage["scored"], "listed": run.coverage["listed"], "notes": notes,
                }  # fmt: skip


def _list_records(comparison: Comparison) -> list[dict[str, Any]]:
    """List the records of the measured scores, and then those of the published ones."""
    records, published = list(_iterate_records(comparison)), comparison.published
    for benchmark, name in itertools.product(comparison.benchmarks, published.rows):
        for key in comparison.select_score_keys(benchmark):
            if (value := published.get_value(name, benchmark.title, key)) is not None:
                record = {
                    "benchmark": benchmark.title, "run": f"{name} (published)", "score": key, "value": value,
                    "unit": benchmark.get_score(key).unit, "notes": published.format_note(),
                }  # fmt: skip
                records.append(dict.fromkeys(records[0]) | record)
    return records


def format_csv(comparison: Comparison) -> str:
    """Format CSV with a row for each run and score."""

    def escape_formula(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = escape_control_characters(value)
        is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
        return f"'{text}" if is_formula else text

    rows, buffer = _list_records(comparison), io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons does not find a formula inside a name.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([*rows[:1], *(map(escape_formula, row.values()) for row in rows)])
    return buffer.getvalue()


def format_json(comparison: Comparison) -> str:
    """Format JSON with the CSV's rows, the regressions or why they are `inconclusive`, and the footnotes."""
    footnotes = {benchmark.title: benchmark.format_footnotes() for benchmark in comparison.benchmarks}
    document: dict[str, Any] = {"rows": _list_records(comparison), "regressions": [], "footnotes": footnotes}
    try:
        document |= {"regressions": comparison.regressions(), "inconclusive": None}
    except UserError as error:
        document["inconclusive"] = str(error)
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


FORMATTERS: dict[str, Callable[[Comparison], str]] = {
    "markdown": format_markdown,
    "latex": Comparison.to_latex,
    "csv": format_csv,
    "json": format_json,
}
