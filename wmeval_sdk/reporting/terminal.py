"""Score tables for the terminal."""

import io
from collections.abc import Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from wmeval_sdk.reporting.notes import list_display_notes
from wmeval_sdk.reporting.paper_table import Cell, Column, PaperTable, group_columns
from wmeval_sdk.reporting.tables import ARROWS, format_estimate
from wmeval_sdk.results.comparison import Benchmark, Comparison, Difference
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.scores import Score
from wmeval_sdk.text import escape_control_characters

_VERDICT_STYLES = {"better": "green", "worse": "red", None: ""}


def _escape_text(text: str) -> Text:
    return Text(escape_control_characters(text))


def _create_console(file: TextIO | None = None) -> Console:
    console = Console(highlight=False, file=file)
    console.width = console.width if console.is_terminal else 400  # do not wrap lines in a file or a pipe
    return console


def _format_cell(item: Score | Difference | None, unit: str, style: str = "") -> Text:
    value, interval = format_estimate(item, unit)
    return Text.assemble((value, style), (interval and f" {interval}", "dim"))


def _print_benchmark(
    benchmark: Benchmark, keys: Sequence[str], with_differences: bool, file: TextIO | None = None
) -> None:
    candidates = benchmark.candidates if with_differences else []
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(_escape_text(benchmark.title), overflow="fold")
    table.add_column(no_wrap=True)
    for heading in (*benchmark.runs, *(f"Δ {name}" for name in candidates)):
        table.add_column(_escape_text(heading), justify="right", overflow="fold")
    for key in keys:
        score, best_runs = benchmark.get_score(key), benchmark.find_best_runs(key)
        cells = [
            _format_cell(run.get(key), score.unit, "bold" * (name in best_runs)) for name, run in benchmark.runs.items()
        ]
        for change in (benchmark.compute_difference(name, key) for name in candidates):
            cells.append(
                _format_cell(change, score.unit, _VERDICT_STYLES[change.verdict]).append(
                    " *" if change.verdict else "  "
                )
            )
        table.add_row(_escape_text(key), _escape_text(f"{ARROWS[score.better]:1} {score.unit}"), *cells)
    lines = list_display_notes(benchmark, keys, with_differences=with_differences)
    if candidates:
        lines.append(f"Δ is the difference from {benchmark.baseline}; * marks an interval that excludes 0.")
        lines += [f"{name}: {note}" for name, note in benchmark.format_footnotes().items()]
    console = _create_console(file)
    console.print(table)
    for line in lines:
        console.print(_escape_text(line), soft_wrap=True)


def print_results(results: Sequence[Result], file: TextIO | None = None) -> None:
    """Print runs of one recipe side by side."""
    benchmark = Benchmark.from_runs(results[0].provenance["recipe"], results, {})
    _print_benchmark(benchmark, Comparison([benchmark]).select_score_keys(benchmark), with_differences=False, file=file)


def format_result(result: Result) -> str:
    """Format one run's table without colours."""
    print_results([result], buffer := io.StringIO())
    return buffer.getvalue().rstrip()


def print_comparison(comparison: Comparison) -> None:
    """Print each benchmark, with the differences from its baseline."""
    for benchmark in comparison.benchmarks:
        _print_benchmark(benchmark, comparison.select_score_keys(benchmark), with_differences=True)


def _format_paper_cell(cell: Cell) -> Text:
    return Text.assemble((cell.value, "bold" * cell.is_best), "*" if cell.is_significant else " ")


def _format_headings(columns: Sequence[Column]) -> list[Text]:
    """Format a heading for each column. A group's heading is above its first column."""
    lines = [
        [
            group[0].headings[level] if index == 0 else ""
            for group in group_columns(columns, level)
            for index in range(len(group))
        ]
        for level in range(len(columns[0].headings))
    ]
    return [Text("\n").join(map(_escape_text, heading)) for heading in zip(*filter(any, lines), strict=True)]


def print_paper_table(comparison: Comparison) -> None:
    """Print the table of `Comparison.to_latex`: a row for each model, and a column for each headline score."""
    paper_table, console = PaperTable.from_comparison(comparison), _create_console()

    def measure_width(columns: Sequence[Column]) -> float:
        return console.measure(build_table(columns), options=console.options.update_width(10_000)).maximum

    def build_table(columns: Sequence[Column]) -> Table:
        table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in _format_headings(columns):
            table.add_column(heading, justify="right", overflow="fold")
        for section in paper_table.sections:
            if section.heading:
                table.add_row()
                table.add_row(Text(section.heading, "italic"))
            for row in section.rows:
                table.add_row(_escape_text(row.name), *(_format_paper_cell(row.cells[column]) for column in columns))
        return table

    for columns in paper_table.split_columns(lambda columns: measure_width(columns) <= console.width):
        console.print(build_table(columns))
    for note in paper_table.notes:
        console.print(_escape_text(note), soft_wrap=True)
