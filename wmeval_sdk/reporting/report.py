"""The HTML report: one file with no script and no external resource."""

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wmeval_sdk.contracts.batch import Shape
from wmeval_sdk.errors import UserError, format_setting
from wmeval_sdk.reporting.charts import render_charts
from wmeval_sdk.reporting.report_sections import build_sample_comparisons, build_summary_tables, has_caveat
from wmeval_sdk.reporting.tables import format_number
from wmeval_sdk.reporting.templates import render_template
from wmeval_sdk.results.comparison import (
    Comparison,
    build_benchmarks,
    group_runs,
    list_incompatibility_causes,
)
from wmeval_sdk.results.grouping import Runs, collect_runs
from wmeval_sdk.storage.files import write_atomic

_MAX_RECORD_COUNT = 120
_LAYERS = ("road", "line", "agent", "truth", "prediction", "ego", "alert")
_REPORT_HEADER = re.compile(rb"\s*<!doctype html>.*<title>wmeval report</title>", re.DOTALL)


def _project_shapes(shapes: Sequence[Shape]) -> dict[str, Any]:
    """Convert shapes to SVG coordinates (y down), in a square view around the foreground layers."""
    polylines = [
        (shape["role"], np.array(shape["points"], float).reshape(-1, 2) * [1, -1])
        for shape in shapes
        if shape["points"]
    ]
    polylines = [(role, points[np.isfinite(points).all(1)]) for role, points in polylines if role in _LAYERS]
    foreground = [points for role, points in polylines if role in _LAYERS[3:]] or [points for _, points in polylines]
    extent = np.concatenate([*foreground, np.zeros((0 if sum(map(len, foreground)) else 1, 2))])
    centre, side = (extent.min(0) + extent.max(0)) / 2, float(np.ptp(extent, axis=0).max()) * 1.1 + 16
    # Relative to the centre, since a browser draws in single precision and a map may be in UTM.
    lines = [
        (role, " ".join(f"{x:.2f},{y:.2f}" for x, y in np.repeat(points, 1 + (len(points) == 1), 0) - centre))
        for role, points in sorted(polylines, key=lambda shape: _LAYERS.index(shape[0]))
    ]
    return {"side": side, "lines": lines}


def _project_curves(curves: Mapping[str, Sequence[float | None]]) -> dict[str, Any]:
    """Convert a record's curves, each with its values at x = 0, 1, ..., to SVG coordinates in a 100 by 50 view."""
    points = {label: [(x, y) for x, y in enumerate(values) if y is not None] for label, values in curves.items()}
    x_values, y_values = zip(*([point for line in points.values() for point in line] or [(0, 0.0)]), strict=True)
    last_step, low, high = max(x_values), min(y_values), max(y_values)
    lines = {
        label: " ".join(f"{100 * x / (last_step or 1):.1f},{50 * (high - y) / (high - low or 1):.1f}" for x, y in line)
        for label, line in points.items()
    }
    return {"lines": lines, "last_step": last_step, "low": float(low), "high": float(high)}


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return format_number(value) if isinstance(value, float) else str(value)


def _check_output_path(path: Path) -> None:
    """Raise `UserError` unless writing `path` creates a file, or replaces an empty file or an earlier report."""
    remedy = f"Choose another file with {format_setting('out', 'FILE')}."
    try:
        # A run may still have to write the file, so its absence does not make it free.
        parent = path.parent.resolve()
        is_in_run = (parent / "run.json").exists() or (parent.name == "units" and (parent.parent / "run.json").exists())
        if is_in_run and path.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"{path} is in a run directory, where a report's name must end in .html. {remedy}")
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                if not (header := file.read(1024)) or _REPORT_HEADER.match(header):
                    return
    except OSError as error:
        raise UserError(f"Cannot check whether {path} is a wmeval report: {error.strerror}. {remedy}") from error
    raise UserError(f"{path} exists and is not a wmeval report, so it is left unchanged. {remedy}")


def report(*runs: Runs, names: Sequence[str] = (), out: str | Path = "report.html") -> Path:
    """Write a self-contained HTML report with a summary, tables, charts, samples, records and provenance.

    Comparable runs share a section, whose last run is its baseline.

    Args:
        *runs: Results or run directories, lists of them, dicts by display name, or a comparison.
        names: A display name for each run, as in `compare`.
        out: The HTML file to write. An earlier report is replaced.

    Returns:
        The path of the report.

    Raises:
        UserError: If `out` is any other existing file, or could be a file of a run.
    """
    output_path = Path(out).expanduser()
    _check_output_path(output_path)
    results, display_names = collect_runs(runs, names)
    sections = build_benchmarks(
        group_runs(results, lambda first, second: not list_incompatibility_causes(first, second)), display_names
    )
    filters: dict[str, Callable[..., Any]] = {
        "base64": lambda content: base64.b64encode(content).decode(),
        "project_shapes": _project_shapes,
        "project_curves": _project_curves,
        "format_value": _format_value,
        "json": lambda value: json.dumps(value, indent=1, ensure_ascii=False),
    }
    page = render_template(
        "report.html.jinja",
        filters,
        comparison=Comparison(sections),
        summary_tables=build_summary_tables(sections) if len(sections) > 1 else [],
        has_caveat=has_caveat,
        build_sample_comparisons=build_sample_comparisons,
        render_charts=render_charts,
        max_record_count=_MAX_RECORD_COUNT,
    )
    write_atomic(output_path, page.encode(errors="xmlcharrefreplace"))
    return output_path
