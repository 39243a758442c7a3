"""A comparison as a booktabs table that fits the page."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from wmeval_sdk.reporting.paper_table import Cell, Column, PaperTable, group_columns
from wmeval_sdk.reporting.tables import format_single_line
from wmeval_sdk.results.comparison import Comparison

_GREEK_LETTERS = {
    letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθκλμνξπρστφχψω"
}
_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | _GREEK_LETTERS | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
    "↑": r"$\uparrow$", "↓": r"$\downarrow$", "Δ": r"$\Delta$", "²": r"$^2$", "³": r"$^3$", "°": r"$^\circ$",
    "₁": r"$_1$", "₂": r"$_2$", "≤": r"$\le$", "≥": r"$\ge$",
}  # fmt: skip
_COLUMN_PADDING = 4
"""In points, on each side. A significance mark overhangs into it, so that the digits stay aligned."""
_FONT_SIZE, _BOLD_SCALE, _SCRIPT_SCALE = 9.25, 1.15, 0.87
r"""The em of `\small` in a 10 pt document, and the relative widths of bold text and of `\scriptsize`."""
_CHARACTER_WIDTHS = {
    char: width
    for chars, width in [
        ("il.,:;![]'", 0.28), (" -fjIrst()", 0.4), ("0123456789acegozJ/*↑↓", 0.5), ("bdhknpquvxyS", 0.56),
        ("BCEFLPTZw", 0.73), ("ADGHKNOQRUVXY+", 0.78), ("m%M", 0.92),
    ]
    for char in chars
}  # fmt: skip
"""Upper bounds in em for Computer Modern, which is wider than Times."""


def _escape_text(text: str) -> str:
    escaped = "".join(_ESCAPES.get(char, char) for char in format_single_line(text))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would be set as a dash


def _estimate_text_width(text: str) -> float:
    return _FONT_SIZE * sum(_CHARACTER_WIDTHS.get(char, 1.03) for char in text)


def _estimate_width(table: PaperTable, columns: Sequence[Column]) -> float:
    """Estimate in points the width of a tabular with `columns`."""
    rows = [row for section in table.sections for row in section.rows]

    def estimate_cell(cell: Cell) -> float:
        value, interval = (_estimate_text_width(text.replace("-", "+")) for text in (cell.value, cell.interval))
        return max(value * (_BOLD_SCALE if cell.is_best else 1), interval * _SCRIPT_SCALE)

    def estimate_group(group: Sequence[Column], level: int) -> float:
        if level + 1 < len(group[0].headings):
            content = sum(estimate_group(subgroup, level + 1) for subgroup in group_columns(group, level + 1))
        else:
            content = sum(max(estimate_cell(row.cells[item]) for row in rows) + 2 * _COLUMN_PADDING for item in group)
        return max(content, _estimate_text_width(group[0].headings[level]) + 2 * _COLUMN_PADDING)

    name_width = max(_estimate_text_width(name) for name in ["Model", *(row.name for row in rows)])
    return name_width + 2 * _COLUMN_PADDING + sum(estimate_group(group, 0) for group in group_columns(columns, 0))


def _format_line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_value(cell: Cell) -> str:
    if cell.value in ("", "n/a"):
        return cell.value or "--"
    value = f"$\\mathbf{{{cell.value}}}$" if cell.is_best else f"${cell.value}$"
    return value + r"\rlap{$^*$}" * cell.is_significant


def _format_header(columns: Sequence[Column]) -> Iterator[str]:
    """Format a line for the datasets, one for the metrics, and one for the parts if there are any."""
    last_level = 2 if any(column.headings[2] for column in columns) else 1
    for level in range(last_level):
        spans, rules, first_index = [], [], 2
        for group in group_columns(columns, level):
            spans.append(f"\\multicolumn{{{len(group)}}}{{c}}{{{_escape_text(group[0].headings[level])}}}")
            rules.append(f"\\cmidrule(lr){{{first_index}-{first_index + len(group) - 1}}}")
            first_index += len(group)
        yield _format_line(["", *spans])
        if level == last_level - 1 or len(spans) < len(group_columns(columns, level + 1)):
            yield " ".join(rules)
    yield _format_line(["Model", *(_escape_text(column.headings[last_level]) for column in columns)])


def _format_tabular(table: PaperTable, columns: Sequence[Column]) -> Iterator[str]:
    yield from (f"\\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", *_format_header(columns))
    for section in table.sections:
        yield r"\midrule"
        if section.heading:
            yield _format_line(
                [f"\\multicolumn{{{len(columns) + 1}}}{{l}}{{\\emph{{{_escape_text(section.heading)}}}}}"]
            )
        for row in section.rows:
            cells = [row.cells[column] for column in columns]
            yield _format_line([_escape_text(row.name), *map(_format_value, cells)])
            if any(cell.interval for cell in cells):
                yield _format_line(["", *(cell.interval and f"{{\\scriptsize ${cell.interval}$}}" for cell in cells)])
    yield from (r"\bottomrule", r"\end{tabular}\par\smallskip")


def format_latex(comparison: Comparison, *, max_width: float, **options: Any) -> str:
    """Format tabulars of at most `max_width` points, and a note. `options` are those of `Comparison.to_latex`."""
    table = PaperTable.from_comparison(comparison, **options)
    panels = table.split_columns(lambda columns: _estimate_width(table, columns) <= max_width)
    lines = [
        r"% \usepackage{booktabs}",
        f"\\begingroup\\centering\\small\\setlength{{\\tabcolsep}}{{{_COLUMN_PADDING}pt}}",
        *(line for columns in panels for line in _format_tabular(table, columns)),
        r"\parbox{\linewidth}{\footnotesize",
        *map(_escape_text, table.notes),
        r"}\par\endgroup",
    ]
    return "\n".join(lines) + "\n"
