"""CSV files with a row for each series and time, in any order."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import files
from wmeval_plugins.driving.readers.csv_table import CsvReader, Table
from wmeval_sdk.arrays import Array

_FLAGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}


def _parse_flags(table: Table, column: str) -> Array:
    flags = [_FLAGS.get(cell.lower()) for cell in table.get_text(column)]
    if None in flags:
        raise table.create_error(
            flags.index(None), f"the column '{table.fields[column].name}' must be 0, 1, true or false."
        )
    return np.array(flags, bool)


class SeriesTable:
    """The columns of a CSV file as arrays, parsed in chunks.

    `table["line"]` is each row's line in the file, and `table["t"]` its time. A label is stored as its index in the
    order of first use. `valid` and `mask` are read as flags. A column of numbers with no filled cell is omitted.
    """

    def __init__(self, reader: CsvReader, label_columns: Sequence[str], numeric_columns: Sequence[str]) -> None:
        self.path = reader.path
        indices: dict[str, dict[str, int]] = {column: {} for column in label_columns if column in reader}
        chunks: dict[str, list[Array]] = defaultdict(list)
        for table in reader.iter_chunks():
            chunks["line"].append(np.array(table.lines, np.uint32))
            for column, code_by_label in indices.items():
                names, name_indices = files.encode_labels(table.get_text(column))
                codes = np.array([code_by_label.setdefault(name, len(code_by_label)) for name in names], np.int32)
                chunks[column].append(codes[name_indices])
            for column in filter(reader.__contains__, numeric_columns):
                chunks[column].append(table.parse_numbers(column, blanks=True))
            for column in filter(reader.__contains__, ("valid", "mask")):
                chunks[column].append(_parse_flags(table, column))
            if not np.isfinite(seconds := table.parse_numbers("t")).all():
                raise table.create_error(
                    int(np.isfinite(seconds).argmin()), "the time is not a number. Give it in seconds."
                )
            if reader.fields["t"].is_step_index and (fractions := seconds % 1).any():
                raise table.create_error(
                    int(fractions.argmax()), "the step is not an integer. For seconds, name the column `t`."
                )
            chunks["t"].append(seconds.round(6))
        self._columns = {column: np.concatenate(chunks.pop(column)) for column in list(chunks)}
        for column in numeric_columns:
            if column in self and column not in ("x", "y") and np.isnan(self[column]).all():
                del self._columns[column]
        self._names = {column: list(code_by_label) for column, code_by_label in indices.items()}

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def __getitem__(self, column: str) -> Array:
        return self._columns[column]

    def __len__(self) -> int:
        return len(self["line"])

    def get_labels(self, column: str) -> list[str]:
        """Return the labels of a column, by index. Two spellings of one label are an error."""
        first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(self[column]), prepend=-1))
        return self.get_cells(column, first_rows).get_labels(column)

    def get_cells(self, column: str, rows: Array) -> Table:
        """Return the labels in `rows` as a table."""
        names = self._names[column]
        cells = [names[index] for index in self[column][rows].tolist()]
        return Table(self.path, {column: cells}, self["line"][rows].tolist())

    def reject_duplicates(self, rows: Array, cells: Array, label_column: str) -> None:
        """Reject two of `rows` that have the same index in `cells`, and so the same series and time."""
        sorted_cells = np.sort(cells)
        if (sorted_cells[1:] == sorted_cells[:-1]).any():
            row = np.delete(rows, np.unique(cells, return_index=True)[1])[0]
            name = self._names[label_column][self[label_column][row]]
            raise wm.UserError(
                f"{self.path}, line {self['line'][row]}: a duplicate row for {name} at {self['t'][row]:g} s. Keep one."
            )
