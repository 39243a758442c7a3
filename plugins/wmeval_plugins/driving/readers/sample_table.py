"""Tables with a row for each sample: their ids, the logs that group them, and their tags."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.csv_table import Table
from wmeval_plugins.driving.readers.files import describe_missing_log, group_rows

type Tags = Mapping[str, str]
MAX_TAG_VALUES = 50


def find_table(directory: Path, name: str) -> Path:
    """Return the file in `directory` whose name in lower case is `name`."""
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if path.name.lower() == name:
            return path
    setting = wm.format_setting("data", "PATH")
    raise wm.UserError(f"{directory} is not a directory with a file {name}. Pass the one that has it as {setting}.")


def read_unique_ids(table: Table, column: str) -> list[str]:
    """Return the cells of `column`, rejecting duplicates."""
    ids = table.get_text(column)
    if len(set(ids)) < len(ids):
        first, duplicate = min((rows[:2] for rows in group_rows(ids).values() if rows[1:]), key=max)
        raise table.create_error(
            duplicate, f"'{ids[first]}' is on line {table.lines[first]} too. Each {column} must be unique."
        )
    return ids


def read_optional_text(table: Table, column: str) -> list[str]:
    """Return the cells of `column`, or empty strings if `table` has no such column."""
    return table.get_text(column, blanks=True) if column in table else [""] * len(table)


def read_tags(table: Table, tag_columns: Sequence[str] | None, known: Collection[str]) -> list[Tags]:
    """Read each row's tags.

    Args:
        table: A row for each sample.
        tag_columns: The columns to read, or None for all but `known`.
        known: The columns that the reader interprets.

    Returns:
        Each row's non-empty cells in lower case, by column. Rows with equal tags reference one dict.
    """
    names = (
        [name for name in table.columns if name not in known] if tag_columns is None else [*map(str.lower, tag_columns)]
    )
    columns = {}
    for name in names:
        if name not in table:
            raise wm.unknown(f"column of {table.path}:", name, table.columns)
        columns[name] = table.get_tags(name)
        if len(set(columns[name]) - {""}) > MAX_TAG_VALUES:
            raise wm.UserError(
                f"The column '{name}' of {table.path} has over {MAX_TAG_VALUES} values, too many for a tag. "
                f"Name the columns that are tags with {wm.format_setting('dataset.tags', 'A,B')}."
            )
    rows = list(zip(*columns.values(), strict=True)) or [()] * len(table)
    tags_by_row = {row: {name: cell for name, cell in zip(columns, row, strict=True) if cell} for row in set(rows)}
    return [tags_by_row[row] for row in rows]


def explain_missing_log(table: Table, *, is_independent: bool) -> str | None:
    """Return the reason for `Episode.explain_dependence` if any row of `table` has no log, and else None.

    Args:
        table: A row for each sample.
        is_independent: Whether rows without a log are known to be independent.
    """
    return None if is_independent or all(read_optional_text(table, "log")) else describe_missing_log("the column `log`")


def group_by_log(table: Table, ids: Sequence[str], tags: Sequence[Tags]) -> Iterator[tuple[str, list[int], Tags]]:
    """Group the rows of `table` by its column `log`.

    Args:
        table: A row for each sample.
        ids: Each row's id, which is also the log of a row that has none.
        tags: Each row's tags.

    Yields:
        Each log's name, row indices and tags, without the tags that vary within any log.
    """
    logs = group_rows(log or name for log, name in zip(read_optional_text(table, "log"), ids, strict=True))
    varying_tags = {
        name
        for name in set().union(*tags)
        if any(tags[row].get(name) != tags[rows[0]].get(name) for rows in logs.values() for row in rows)
    }
    for log, rows in logs.items():
        yield log, rows, {name: value for name, value in tags[rows[0]].items() if name not in varying_tags}
