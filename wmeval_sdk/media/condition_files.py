"""Parsing the files that store a prompt, or one vector for each frame."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.media.array_files import ArrayFile
from wmeval_sdk.media.limits import check_text_size

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_INDEX_COLUMN = re.compile(r"unnamed: 0|index|step|t|time|timestamp|time_?step|frame([ _]?(index|idx|id|number))?")


@attrs.frozen
class ArrayMember:
    """The vectors of one video in an array file."""

    file: ArrayFile
    index: int | None = None
    """The video's index on the first axis, if the file contains several videos."""

    def __str__(self) -> str:
        return str(self.file)


@attrs.frozen
class SideFiles:
    """The files that could store one condition of a video."""

    paths: list[Path]

    def get_path(self, name: str, label: str) -> Path:
        """Return the file of the condition `name` of the video `label`, or raise `UserError` if there are several."""
        if len(self.paths) > 1:
            raise UserError(f"Several files could be the {name} of {label}: {first_few(self.paths)}. Retain only one.")
        return self.paths[0]


def read_text(path: Path) -> str:
    """Read a UTF-8 file."""
    try:
        check_text_size(path.stat().st_size, path)
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore it, or check its permissions.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def parse_json(text: str, source: object) -> Any:
    """Parse the JSON `text` of the file or line `source`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON ({error}). Correct or restore it.") from error


def read_prompt(path: Path) -> str:
    """Read a prompt, without surrounding whitespace."""
    return read_text(path).strip()


def _split_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each non-empty row, with decimal commas converted."""
    lines = [re.sub(r"^# (?=[^\W\d])", "", line) for line in read_text(path).split("\n")]  # NumPy's header prefix
    last_line = next((line.strip() for line in reversed(lines) if re.search(r"\d", line)), "")
    delimiter = next((character for character in "\t;|, " if character in last_line), ",")
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{path} is not a readable table ({error}). Save it as CSV.") from error
    return [
        (line_number, [cell.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-") for cell in row])
        for line_number, row in enumerate(rows, 1)
        if "".join(row).strip()
    ]


def _list_column_numbers(width: int) -> list[str]:
    return list(map(str, range(width)))


def _find_index_columns(headers: list[list[str]], width: int) -> dict[int, str]:
    """Return the name of each column that identifies the frame. `headers` may include a title and a row of units."""
    columns = {i: name for header in headers for i, name in enumerate(header[:width]) if _INDEX_COLUMN.fullmatch(name)}
    first_names = {header[0] for header in headers if len(header) >= width > 1 and all(header[1:width])}
    return columns | ({0: ""} if first_names == {""} else {})


def _read_table(path: Path, frame_count: int) -> Array:
    """Read the numbers of a CSV file, without its title, its header and its index columns."""
    rows = _split_rows(path)
    headers: list[list[str]] = []
    # pandas writes `,0,1` as the header of unnamed columns.
    while rows and (
        not any(map(_NUMBER.fullmatch, rows[0][1])) or rows[0][1] == ["", *_list_column_numbers(len(rows[0][1]) - 1)]
    ):
        headers.append([cell.lower() for cell in rows.pop(0)[1]])
    if not rows:
        raise UserError(f"{path} has no row of numbers. Store one row for each frame.")
    width = max(
        i + 1 for cells in (*headers[-1:], *(cells for _, cells in rows)) for i, cell in enumerate(cells) if cell
    )
    for line_number, cells in rows:
        if len(cells) < width or not all(map(_NUMBER.fullmatch, cells[:width])):
            raise UserError(f"Line {line_number} of {path} must contain {width} numbers, got {cells}. Correct it.")
    has_decimals = any("." in cell for _, cells in rows for cell in cells)
    if not headers and has_decimals and rows[0][1] == _list_column_numbers(width):
        raise UserError(f"Line {rows[0][0]} of {path} could be column numbers or values. Add a header of names.")
    table = np.array([cells[:width] for _, cells in rows], np.float64)
    index_columns = _find_index_columns(headers, width)
    for column, name in index_columns.items():
        if not (np.diff(table[:, column]) > 0).all():
            raise UserError(
                f"The column '{name}' of {path} must increase from row to row. "
                "Sort the rows by frame or, if the column is part of the vector, rename it."
            )
    # Only the last action may be absent: a missing earlier row would shift the later ones by a frame.
    steps = np.diff([[line_number for line_number, _ in rows], *table[:, list(index_columns)].T])
    if len(rows) == frame_count - 1 > 1 and (is_gap := (steps > 1.5 * steps.min(1, keepdims=True)).any(0)).any():
        raise UserError(f"A row is missing after line {rows[is_gap.argmax()][0]} of {path}. Store one for each frame.")
    return np.delete(table, list(index_columns), axis=1)


def read_vectors(source: Path | ArrayMember, frame_count: int) -> Any:
    """Read the rows for `frame_count` frames from an npy, CSV or JSON file, or from a member of an array file."""
    if isinstance(source, ArrayMember):
        return source.file.read() if source.index is None else source.file.read()[source.index]
    if source.suffix.lower() == ".npy":
        return ArrayFile(source).read()
    return (
        parse_json(read_text(source), source) if source.suffix.lower() == ".json" else _read_table(source, frame_count)
    )
