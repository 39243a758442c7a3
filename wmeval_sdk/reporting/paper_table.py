"""The content of a paper's table, independent of its format: headline columns, rounded cells and brief notes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from wmeval_sdk.contracts.metric import ColumnStyle
from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.reporting.notes import INTERVAL_LEGEND, list_paper_notes
from wmeval_sdk.reporting.tables import ARROWS
from wmeval_sdk.results.comparison import Benchmark, Comparison, Difference
from wmeval_sdk.results.scores import Score

_MAX_DECIMALS = 12


@attrs.frozen(eq=False)
class Column:
    """One score of one benchmark, under its headings for the dataset, the metric and the part."""

    benchmark: Benchmark
    key: str
    headings: tuple[str, str, str]
    decimals: int

    def format_value(self, value: float, sign: str = "") -> str:
        """Format `value` with the column's decimals. `sign` is a format specifier's sign option."""
        return f"{value:{sign}z.{self.decimals}f}"


@attrs.frozen
class Cell:
    """A formatted value. It is empty where a model was not scored, and `n/a` where the score is undefined."""

    value: str = ""
    interval: str = ""
    is_best: bool = False
    is_significant: bool = False


@attrs.frozen
class Row:
    """A model's cells."""

    name: str
    cells: Mapping[Column, Cell]


@attrs.frozen
class Section:
    """Rows of one kind: measured scores, differences or published numbers."""

    heading: str
    rows: Sequence[Row]


@attrs.frozen
class _ScoreName:
    """A score key in its components, with the style that its run recorded for the metric."""

    key: str
    part: str
    metric: str
    detail: str
    style: ColumnStyle


def _parse_score_key(benchmark: Benchmark, key: str) -> _ScoreName:
    provenances = [run.provenance for run in benchmark.runs.values() if key in run]
    segments = key.split("/")
    index = next((index for index, segment in enumerate(segments) if segment in provenances[0]["metrics"]), 0)
    styles = (provenance.get("column_styles", {}).get(segments[index]) for provenance in provenances)
    style = ColumnStyle(**next(filter(None, styles), {}))  # runs of earlier releases have none
    return _ScoreName(key, "/".join(segments[:index]), segments[index], "/".join(segments[index + 1 :]), style)


def _select_scores(comparison: Comparison, benchmark: Benchmark) -> list[_ScoreName]:
    """Select the requested or else the headline scores, with the parts of each metric adjacent."""
    names = [_parse_score_key(benchmark, key) for key in comparison.select_score_keys(benchmark)]
    if not comparison.scores:
        main_keys = set(benchmark.list_main_score_keys())
        headline = [
            name
            for name in names
            if (name.key in main_keys if name.style.headline is None else name.detail in name.style.headline)
        ]
        names = headline or [name for name in names if name.key in main_keys]
    order = list(dict.fromkeys((name.metric, name.detail) for name in names))
    return sorted(names, key=lambda name: order.index((name.metric, name.detail)))


def _select_decimals(benchmark: Benchmark, name: _ScoreName) -> int:
    """Select the metric's decimals, or else enough for the significant digits of the column's values."""
    score = benchmark.get_score(name.key)
    if name.style.decimals is not None and (not name.detail or score.better != "neither"):
        return name.style.decimals
    if score.unit == "%":
        return 1
    scores = [run[name.key] for run in benchmark.runs.values() if name.key in run]
    values = [abs(score.value) for score in scores if score.value]
    if score.better == "neither" and all(value.is_integer() for value in values):
        return 0
    values = values or [1.0]
    # Four digits of the largest value, or three if it is below 1; and two of the smallest, unless it is negligible.
    largest, smallest = (math.floor(math.log10(select(values))) for select in (max, min))
    decimals = (3 if largest >= 0 else 2) - largest
    return min(max(decimals, min(1 - smallest, decimals + 2), 0), _MAX_DECIMALS)


class _Labels:
    """The user's replacements of names. It records the names that were looked up, to reject a mistyped one."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        self._known_names: set[str] = set()

    def get_label(self, name: str, default: str | None = None) -> str:
        """Return the replacement of `name` or of its `default` heading, or else that heading."""
        default = name if default is None else default
        self._known_names |= {name, default}
        return self._replacements.get(name, self._replacements.get(default, default))

    def check_all_used(self) -> None:
        for name in self._replacements:
            if name not in self._known_names:
                raise unknown("name in `labels`:", name, self._known_names - {""})


def _format_metric_heading(name: _ScoreName, score: Score, labels: _Labels) -> str:
    heading = labels.get_label(name.metric, name.style.heading or name.metric.replace("_", " "))
    if name.detail:
        heading = labels.get_label(f"{name.metric}/{name.detail}", f"{heading}, {name.detail.replace('_', ' ')}")
    return " ".join(filter(None, (heading, score.unit and f"({score.unit})", ARROWS[score.better])))


def _build_columns(comparison: Comparison, labels: _Labels, decimals: int | Mapping[str, int] | None) -> list[Column]:
    scores = [
        (benchmark, name) for benchmark in comparison.benchmarks for name in _select_scores(comparison, benchmark)
    ]
    metrics = {name.metric for _, name in scores}
    overrides = dict.fromkeys(metrics, decimals) if isinstance(decimals, int) else decimals or {}
    for metric, count in overrides.items():
        if metric not in metrics:
            raise unknown("metric in `decimals`:", metric, metrics)
        if not isinstance(count, int) or not 0 <= count <= _MAX_DECIMALS:
            raise UserError(f"`decimals` must be an integer from 0 to {_MAX_DECIMALS}, got {count!r}.")
    columns = []
    for benchmark, name in scores:
        headings = (
            labels.get_label(benchmark.title),
            _format_metric_heading(name, benchmark.get_score(name.key), labels),
            labels.get_label(name.part, name.part[:1].upper() + name.part[1:]),
        )
        columns.append(
            Column(benchmark, name.key, headings, overrides.get(name.metric, _select_decimals(benchmark, name)))
        )
    return columns


def _format_cell(column: Column, item: Score | Difference | None, *, intervals: bool) -> Cell:
    if item is None or item.value is None:
        return Cell("" if item is None else "n/a")
    sign = "+" if isinstance(item, Difference) else ""
    if not intervals or item.low is None or item.high is None or item.low == item.high:
        return Cell(column.format_value(item.value, sign))
    value, low, high = (column.format_value(number, sign) for number in (item.value, item.low, item.high))
    return Cell(value, f"[{low}, {high}]")


def _format_measured_cells(column: Column, name: str, *, intervals: bool) -> tuple[Cell, Cell]:
    """Format the score of the run `name`, and its difference from the baseline."""
    benchmark, key = column.benchmark, column.key
    if name not in benchmark.runs or key not in benchmark.runs[name]:
        return Cell(), Cell()
    change = None if name == benchmark.baseline else benchmark.compute_difference(name, key)
    score_cell = attrs.evolve(
        _format_cell(column, benchmark.runs[name][key], intervals=intervals),
        is_best=name in benchmark.find_best_runs(key, column.decimals),
        is_significant=bool(change and change.verdict),
    )
    return score_cell, _format_cell(column, change, intervals=intervals)


def _build_published_rows(comparison: Comparison, columns: Sequence[Column], labels: _Labels) -> list[Row]:
    def format_cell(name: str, column: Column) -> Cell:
        value = comparison.published.get_value(name, column.benchmark.title, column.key)
        return Cell("" if value is None else column.format_value(value))

    return [
        Row(labels.get_label(name), {column: format_cell(name, column) for column in columns})
        for name in comparison.published.rows
    ]


def group_columns(columns: Sequence[Column], level: int) -> list[list[Column]]:
    """Group adjacent columns of one benchmark that share their headings up to the index `level`."""
    groups = itertools.groupby(columns, lambda column: (column.benchmark, column.headings[: level + 1]))
    return [list(group) for _, group in groups]


@attrs.frozen
class PaperTable:
    """A row for each model and a column for each headline score. No text is escaped."""

    columns: Sequence[Column]
    sections: Sequence[Section]
    notes: Sequence[str]

    @classmethod
    def from_comparison(
        cls,
        comparison: Comparison,
        *,
        intervals: bool = False,
        differences: bool = False,
        labels: Mapping[str, str] | None = None,
        decimals: int | Mapping[str, int] | None = None,
    ) -> PaperTable:
        """Build the table. The options are those of `Comparison.to_latex`."""
        lookup = _Labels(labels or {})
        columns = _build_columns(comparison, lookup, decimals)
        if not columns:
            raise UserError("The runs have only the points of charts. Select those to tabulate with `scores`.")
        benchmarks = list(dict.fromkeys(column.benchmark for column in columns))
        candidates = [name for benchmark in benchmarks for name in benchmark.candidates]
        baselines = list(dict.fromkeys(benchmark.baseline for benchmark in benchmarks))
        score_rows: list[Row] = []
        difference_rows: list[Row] = []
        for name in dict.fromkeys([*candidates, *baselines]):
            cells = {column: _format_measured_cells(column, name, intervals=intervals) for column in columns}
            for index, rows in enumerate((score_rows, difference_rows)):
                rows.append(Row(lookup.get_label(name), {column: pair[index] for column, pair in cells.items()}))
        baseline = lookup.get_label(baselines[0]) if len(baselines) == 1 else "the baseline"
        rows_by_heading = {
            "": score_rows,
            f"Difference from {baseline}": difference_rows if differences else [],
            "Published": _build_published_rows(comparison, columns, lookup),
        }
        sections = [
            Section(heading, filled_rows)
            for heading, rows in rows_by_heading.items()
            if (filled_rows := [row for row in rows if any(cell.value for cell in row.cells.values())])
        ]
        keys = {item: [column.key for column in columns if column.benchmark is item] for item in benchmarks}
        notes = list_paper_notes(keys, lookup.get_label, with_intervals=intervals)
        all_cells = [cell for section in sections for row in section.rows for cell in row.cells.values()]
        if any(cell.interval for cell in all_cells):
            notes.insert(0, INTERVAL_LEGEND)
        if any(cell.is_significant for cell in all_cells):
            notes.insert(0, f"* The 95% interval of the difference from {baseline} excludes 0.")
        if sections[-1].heading == "Published":
            notes.append(comparison.published.format_note())
        lookup.check_all_used()
        return cls(columns, sections, notes)

    def split_columns(self, does_fit: Callable[[Sequence[Column]], bool]) -> list[list[Column]]:
        """Split the columns into panels that fit, between datasets if possible, and otherwise between metrics."""

        def split_group(columns: list[Column], level: int) -> list[list[Column]]:
            if level == len(columns[0].headings) or does_fit(columns):
                return [columns]
            return [block for group in group_columns(columns, level) for block in split_group(group, level + 1)]

        panels: list[list[Column]] = []
        for block in split_group(list(self.columns), 0):
            if panels and does_fit(panels[-1] + block):
                panels[-1] += block
            else:
                panels.append(block)
        return panels
