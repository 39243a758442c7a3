"""The charts of a benchmark: SVG documents for a report, or one figure for a notebook."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import matplotlib
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from wmeval_sdk.errors import UserError
from wmeval_sdk.reporting.report_sections import list_headline_columns
from wmeval_sdk.reporting.tables import ARROWS
from wmeval_sdk.results.comparison import Benchmark, Comparison
from wmeval_sdk.results.scores import Score
from wmeval_sdk.text import escape_control_characters

_STYLE: Any = {
    "text.parse_math": False,  # dollar signs in names are literal
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_LINE_STYLES = ("-", "--", ":", "-.")
_CURVE_SIZE = 3.7, 2.7
_MAX_FIGURE_WIDTH = 11.2
type _Series = dict[tuple[str, str], list[tuple[Any, Score]]]
"""(x value or label, score) points by (run name, part)."""


@attrs.frozen
class _Chart:
    title: str
    size: tuple[float, float]
    """(width, height) in inches."""
    draw: Callable[[FigureBase], None]


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot's inline backend is not active."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def _format_axis_labels(title: str, score: Score) -> tuple[str, str]:
    """Return the labels of the value axis and of the other axis, from a title such as `IoU by class`."""
    quantity, _, variable = escape_control_characters(title).partition(" by ")
    unit = score.unit and f"({escape_control_characters(score.unit)})"
    return " ".join(filter(None, (quantity, unit, ARROWS[score.better]))), variable


def _get_values(points: Sequence[tuple[Any, Score]], field: str) -> list[float]:
    return [float("nan") if (value := getattr(score, field)) is None else value for _, score in points]


def _plot_curves(title: str, lines: _Series, run_names: Sequence[str], figure: FigureBase) -> None:
    axes, parts = figure.subplots(), list(dict.fromkeys(part for _, part in lines))
    handles = []
    for (run, part), unordered in lines.items():
        points = sorted(unordered, key=lambda point: point[0])
        x, colour = [x_value for x_value, _ in points], f"C{run_names.index(run)}"
        style: Any = {
            "linestyle": _LINE_STYLES[parts.index(part) % 4],
            "marker": "o" if len(x) < 20 else "",
            "markersize": 3,
        }
        handles += axes.plot(x, _get_values(points, "value"), color=colour, **style)
        axes.fill_between(
            x, _get_values(points, "low"), _get_values(points, "high"), color=colour, alpha=0.15, linewidth=0
        )
    y_label, x_label = _format_axis_labels(title, points[0][1])
    axes.set(title=escape_control_characters(title), xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(handles, [escape_control_characters(" ".join(filter(None, line))) for line in lines])


def _list_bar_labels(lines: _Series) -> list[Any]:
    return list(
        dict.fromkeys(x_value for points in lines.values() for x_value, score in points if score.value is not None)
    )


def _plot_bars(title: str, lines: _Series, run_names: Sequence[str], figure: FigureBase) -> None:
    labels, parts = _list_bar_labels(lines), list(dict.fromkeys(part for _, part in lines))
    panels = figure.subplots(1, len(parts), sharex=True, sharey=True, squeeze=False)[0]
    handles = {}
    for (run, part), points in lines.items():
        visible = [point for point in points if point[0] in labels]
        index, height = run_names.index(run), 0.8 / len(run_names)
        y_positions = [labels.index(x_value) - 0.4 + (index + 0.5) * height for x_value, _ in visible]
        panel = panels[parts.index(part)]
        handles[run] = panel.barh(y_positions, _get_values(visible, "value"), height, color=f"C{index}")
        panel.hlines(y_positions, _get_values(visible, "low"), _get_values(visible, "high"), color="0.2", linewidth=0.7)
        x_label, y_label = _format_axis_labels(title, points[0][1])
        panel.set(title=escape_control_characters(part), xlabel=x_label)
    panels[0].set_ylabel(y_label)
    panels[0].set_yticks(range(len(labels)), [escape_control_characters(str(label)) for label in labels])
    panels[0].set_ylim(max(len(labels), 1) - 0.5, -0.5)
    figure.suptitle(escape_control_characters(title), fontsize=10)
    names = [escape_control_characters(name) for name in handles]
    figure.legend(handles.values(), names, loc="outside lower center", ncols=min(len(run_names), 4))


def _build_chart(title: str, lines: _Series, run_names: Sequence[str]) -> _Chart:
    if not any(isinstance(x_value, str) for points in lines.values() for x_value, _ in points):
        return _Chart(title, _CURVE_SIZE, functools.partial(_plot_curves, title, lines, run_names))
    width = 1.5 + 2.1 * len({part for _, part in lines})
    height = max(_CURVE_SIZE[1], 1.2 + len(_list_bar_labels(lines)) * (0.08 + 0.08 * len(run_names)))
    return _Chart(title, (width, height), functools.partial(_plot_bars, title, lines, run_names))


def _collect_horizon_series(benchmark: Benchmark) -> dict[str, _Series]:
    """Collect each metric's first score against the forecast offset in frames, if the parts are horizons."""
    series: dict[str, _Series] = {}
    for name, run in benchmark.runs.items():
        for part, horizon in run.provenance["plan"].get("horizons", {}).items():
            for metric in run.provenance["metrics"]:
                if key := next((key for key in run if f"{key}/".startswith(f"{part}/{metric}/")), None):
                    title = f"{key.removeprefix(f'{part}/')} by frames ahead"
                    points = series.setdefault(title, {}).setdefault((name, ""), [])
                    points.append((horizon["target"] - horizon["context"][-1], run[key]))
    return series


def _list_series_charts(benchmark: Benchmark) -> list[_Chart]:
    series = _collect_horizon_series(benchmark)
    for name, run in benchmark.runs.items():
        for key, score in run.items():
            if score.series:
                key_prefix = key.partition("/")[0]
                part = "" if key_prefix in run.provenance["metrics"] else key_prefix
                series.setdefault(score.series[0], {}).setdefault((name, part), []).append((score.series[1], score))
    return [_build_chart(title, lines, list(benchmark.runs)) for title, lines in series.items()]


def _plot_score(benchmark: Benchmark, key: str, figure: FigureBase) -> None:
    axes, points = figure.subplots(), [(name, run[key]) for name, run in benchmark.runs.items() if key in run]
    colours = [f"C{list(benchmark.runs).index(name)}" for name, _ in points]
    axes.barh(range(len(points)), _get_values(points, "value"), 0.6, color=colours)
    axes.hlines(range(len(points)), _get_values(points, "low"), _get_values(points, "high"), color="0.2")
    labels = [escape_control_characters(name) + " (n/a)" * (score.value is None) for name, score in points]
    axes.set_yticks(range(len(points)), labels)
    axes.set(xlabel=_format_axis_labels(key, points[0][1])[0], ylim=(len(points) - 0.5, -0.5))


def _list_score_charts(benchmark: Benchmark, keys: Sequence[str]) -> list[_Chart]:
    size = _CURVE_SIZE[0], 1 + 0.3 * len(benchmark.runs)
    return [_Chart(key, size, functools.partial(_plot_score, benchmark, key)) for key in keys]


def render_charts(benchmark: Benchmark) -> Iterator[tuple[str, bytes]]:
    """Yield the title and the SVG document of each chart of a benchmark."""
    for chart in _list_series_charts(benchmark):
        with matplotlib.rc_context(_STYLE):
            chart.draw(figure := Figure(figsize=chart.size))
            figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        yield chart.title, buffer.getvalue()


def plot_comparison(comparison: Comparison) -> Figure:
    """Draw each benchmark's charts in one figure, or bars if it has none or the comparison selects scores."""
    rows: list[tuple[str, Sequence[_Chart]]] = []
    for benchmark in comparison.benchmarks:
        keys = comparison.select_score_keys(benchmark)
        charts = [] if comparison.scores else _list_series_charts(benchmark)
        keys = keys if comparison.scores else [column.key for column in list_headline_columns(benchmark)]
        if charts := charts or _list_score_charts(benchmark, keys):
            column_count = max(1, int(_MAX_FIGURE_WIDTH // max(chart.size[0] for chart in charts)))
            for index, row in enumerate(itertools.batched(charts, column_count, strict=False)):
                rows.append(("" if index else escape_control_characters(benchmark.title), row))
    if not rows:
        raise UserError("There is no score to plot. Select other `scores`.")
    heights = [max(chart.size[1] for chart in charts) + 0.3 * bool(title) for title, charts in rows]
    width = max(sum(chart.size[0] for chart in charts) for _, charts in rows)
    with matplotlib.rc_context(_STYLE):
        figure = _NotebookFigure(figsize=(width, sum(heights)))
        row_figures = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0]
        for (title, row_charts), row_figure in zip(rows, row_figures, strict=True):
            if title:
                row_figure.suptitle(title, fontweight="bold")
            widths = [chart.size[0] for chart in row_charts]
            cells = row_figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths)[0]
            for chart, cell in zip(row_charts, cells, strict=True):
                chart.draw(cell)
    return figure
