"""CSV as spreadsheets save it: any usual separator, a title above the header, empty rows, decimal commas."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import attrs
import numpy as np
from numpy.typing import NDArray

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.columns import Column, Schema, match_column, match_columns, normalize_name

_SEPARATORS = ",;\t|"
_MAX_HEADER_ROW = 50
_ROW_CHUNK_SIZE = 8192
_THOUSANDS_SEPARATORS = " '\u00a0\u202f\u2019"
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{other_mark}{_THOUSANDS_SEPARATORS}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other_mark in [(".", ","), (",", ".")]
}


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 file, and translate I/O and decoding errors to `UserError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise wm.UserError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in Excel).") from error
    except OSError as error:
        raise wm.UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@attrs.frozen(eq=False)
class Table:
    """The cells of a CSV file, or of a chunk of its rows, by column."""

    path: Path
    columns: Mapping[str, Sequence[str]]
    """Names are in lower case, with underscores for spaces and hyphens."""
    lines: Sequence[int]
    """Each row's line in the file."""
    _decimal_mark: str | None = None
    fields: Mapping[str, Column] = attrs.field(factory=dict)
    """The columns that the schema matched, with their units."""

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def create_error(self, row: int, problem: str) -> wm.UserError:
        """Return a `UserError` that reports `problem` at the line of the row with index `row`."""
        return wm.UserError(f"{self.path}, line {self.lines[row]}: {problem}")

    def get_text(self, column: str, *, blanks: bool = False) -> list[str]:
        """Return the stripped cells of `column`. An empty cell is an error unless `blanks` is true."""
        cells = list(map(str.strip, self.columns[column]))
        if not blanks and "" in cells:
            raise self.create_error(cells.index(""), f"the column '{column}' is empty. Fill it in, or delete the row.")
        return cells

    def get_labels(self, column: str) -> list[str]:
        """Return the cells of a column that groups rows. An empty cell or a second spelling is an error."""
        return self._check_spellings(column, self.get_text(column))

    def get_tags(self, column: str) -> list[str]:
        """Return the cells as `get_labels` does, but in lower case, and with empty cells allowed."""
        return self._check_spellings(column, list(map(str.lower, self.get_text(column, blanks=True))))

    def _check_spellings(self, column: str, cells: list[str]) -> list[str]:
        """Return `cells`, rejecting two spellings of one label, which would split its group."""
        spellings = dict[str, str]()
        for cell in filter(None, dict.fromkeys(cells)):
            first = spellings.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
            if first != cell:
                raise self.create_error(
                    cells.index(cell), f"'{cell}' and '{first}' may be one {column}. Use one spelling."
                )
        return cells

    def parse_numbers(self, column: str, *, blanks: bool = False) -> NDArray[Any]:
        """Parse `column` as float64 metres, seconds or radians. An empty cell is an error, or NaN with `blanks`."""
        return self._parse_cells(column, blanks) * (self.fields[column].scale if column in self.fields else 1)

    def _parse_cells(self, column: str, blanks: bool) -> NDArray[Any]:
        if self._decimal_mark != ",":
            try:
                return np.array(self.columns[column], np.float64)
            except ValueError:
                pass  # a cell is empty, has thousands separators, or is not a number
        return np.array(
            [self._parse_cell(cell, row, column) for row, cell in enumerate(self.get_text(column, blanks=blanks))]
        )

    def _parse_cell(self, cell: str, row: int, column: str) -> float:
        if cell.lower() in ("", "nan"):
            return np.nan
        mark, cell = self._decimal_mark or ".", cell.replace("\u2212", "-")
        if not (_NUMBER_PATTERNS[mark].fullmatch(cell) and re.match(r"[^eE]*\d", cell)):
            raise self.create_error(
                row, f"'{cell}' in the column '{column}' is not a number like 12{mark}5. Correct it."
            )
        if "," in cell and not self._decimal_mark:
            raise self.create_error(
                row, f"the comma of '{cell}' may mark decimals or thousands. Save the numbers with a decimal point."
            )
        return float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", "."))


def _find_decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """Return the decimal mark if a cell determines it: `0,5` does, and `1,500` does not."""
    for (mark, other_mark), cells in itertools.product([(",", "."), (".", ",")], columns):
        marked = (cell.strip() for cell in cells if mark in cell) if mark in "".join(cells) else ()
        if any(
            _NUMBER_PATTERNS[mark].fullmatch(cell) and not _NUMBER_PATTERNS[other_mark].fullmatch(cell)
            for cell in marked
        ):
            return mark
    return None


@attrs.frozen(eq=False)
class CsvReader:
    """A CSV file whose header has been parsed, and whose rows are read on demand."""

    path: Path
    _separator: str
    _header_index: int
    _header: list[str]
    _names: list[str]
    fields: Mapping[str, Column]
    """The columns that the schema matched, with their units."""
    unread_names: Sequence[str]
    """The header cells that it did not match."""

    def __contains__(self, column: str) -> bool:
        return column in self._names

    def read_all(self) -> Table:
        """Read all rows into one table."""
        (table,) = self._read_chunks(None)
        return attrs.evolve(table, decimal_mark=_find_decimal_mark(table.columns.values()))

    def iter_chunks(self) -> Iterator[Table]:
        """Yield the rows as tables of at most `_ROW_CHUNK_SIZE` rows."""
        mark = self._scan_decimal_mark()
        return (attrs.evolve(table, decimal_mark=mark) for table in self._read_chunks(_ROW_CHUNK_SIZE))

    def _scan_decimal_mark(self) -> str | None:
        """Find the decimal mark in a separate pass, since the last cell may determine how the first is parsed."""
        indicator, mark = '"' if self._separator == "," else ",", None
        with open_text(self.path) as file:
            if not any(indicator in text for text in iter(lambda: file.read(1 << 16), "")):
                return None
        for table in self._read_chunks(_ROW_CHUNK_SIZE):
            if (mark := _find_decimal_mark(table.columns.values()) or mark) == ",":
                break
        return mark

    def _read_chunks(self, chunk_size: int | None) -> Iterator[Table]:
        """Yield tables of `chunk_size` rows, or one of all rows, without a decimal mark."""
        path, header = self.path, self._header
        column_indices = {name: index for index, name in enumerate(self._names) if name}
        width = max(index for index, cell in enumerate(header) if cell.strip()) + 1

        def build_table(cells: list[str], lines: list[int]) -> Table:
            columns = {name: cells[index::width] for name, index in column_indices.items()}
            return Table(path, columns, lines, fields=self.fields)

        cells: list[str] = []  # flat, since a list for each row would slow garbage collection
        lines: list[int] = []
        with open_text(path) as file:
            reader = _parse_rows(file, self._separator)
            try:
                for row in itertools.islice(reader, self._header_index, None):
                    if row == header or not "".join(row).strip():
                        continue
                    if len(row) != width:
                        if "".join(row[width:]).strip():
                            raise wm.UserError(
                                f"{path}, line {reader.line_num}: the row has more cells than the header. "
                                "Name every column, and quote any cell that contains the separator."
                            )
                        row = (row + [""] * width)[:width]
                    if len(lines) == chunk_size:
                        yield build_table(cells, lines)
                        cells, lines = [], []
                    cells += row
                    lines.append(reader.line_num)
            except csv.Error as error:
                raise wm.UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
        if not lines:
            raise wm.UserError(f"{path} has a header and no rows. Check that it is not truncated.")
        if cells[-width].strip(" :").lower() in ("total", "totals", "sum"):
            raise wm.UserError(f"{path}, line {lines[-1]}: this looks like a row of totals. Delete it.")
        yield build_table(cells, lines)


def _parse_rows(file: IO[str], separator: str) -> Any:
    return csv.reader(file, delimiter=separator, skipinitialspace=True)


def _find_header(path: Path, required: Sequence[str], schema: Schema) -> tuple[str, int, list[str]]:
    """Return the separator, the index and the cells of the first row that has every `required` field."""
    fewest_missing = set(required)
    for separator in _SEPARATORS:
        with open_text(path) as file, suppress(csv.Error):  # quotes may be invalid under a wrong separator
            for header_index, row in enumerate(itertools.islice(_parse_rows(file, separator), _MAX_HEADER_ROW)):
                fields = {column.field for cell in row if (column := match_column(cell, schema))}
                if not (missing := set(required) - fields):
                    return separator, header_index, row
                fewest_missing = min(fewest_missing, missing, key=len)
    raise wm.UserError(
        f"{path} has no column {wm.first_few(sorted(fewest_missing))}. Its header row needs: {', '.join(required)}."
    )


def open_csv(path: Path, required: Sequence[str], schema: Schema) -> CsvReader:
    """Open a CSV file and parse its header.

    Args:
        path: The file.
        required: Fields of `schema`. The header is the first row that has them all.
        schema: The accepted column names.
    """
    separator, header_index, header = _find_header(path, required, schema)
    fields = match_columns(header, schema, path)
    unread_names = [cell for cell in header if cell.strip() and match_column(cell, schema) is None]
    field_by_cell = {column.name: field for field, column in fields.items()}
    names = [field_by_cell.get(cell) or (normalize_name(cell) if cell in unread_names else "") for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise wm.UserError(f"{path} has two columns for '{name}'. Keep one.")
    return CsvReader(path, separator, header_index, header, names, fields, unread_names)


def read_table(path: Path, required: Sequence[str], *, aliases: Mapping[str, str] | None = None) -> Table:
    """Read all rows of a CSV file.

    Args:
        path: The file.
        required: The columns that it must have.
        aliases: The column for each further name. Units in the header of these and the required columns are converted.
    """
    aliases = {name: name for name in (*required, *(aliases or {}).values())} | dict(aliases or {})
    reader = open_csv(path, required, Schema(aliases=aliases))
    for column in reader.fields.values():
        if column.is_step_index:
            raise wm.UserError(f"{path}: the column '{column.name}' counts steps. Give it in seconds.")
    return reader.read_all()
